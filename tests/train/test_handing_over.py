"""From the reader to the training loop: through workers and pinning, and with nothing overwritten on the way."""

import copy
import itertools
import multiprocessing
import warnings

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

import rollstore as rs
from rollstore.train.padding import joining_of, tasks_of
from tests.support import assert_same, fill, picture, random_store, sparse_store
from tests.train.test_tokens import IDS, rollouts


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    stores = [rs.open(tmp_path_factory.mktemp("handed") / "store", create=True) for _ in range(4)]
    random_store(stores[0], 0), sparse_store(stores[1], 3), rollouts(stores[2])
    with stores[3].writer() as writer:
        for at in range(8):
            message = {"role": "user", "content": [{"type": "image", "image": picture()}]}
            writer.add({"action": [at, at]}, messages=[message], settings={"level": at, "tags": ["a"]})
    plain, sparse, tokens, documents = (store.select() for store in stores)
    return {
        "transitions": rs.Transitions(plain, 2, frame_stack=2, channels_first=True),
        "windows": rs.Windows(plain, [-1, 0, 2]),
        "padded": rs.Episodes(plain),
        "packed": rs.Episodes(plain, packed=True),
        "ragged": rs.Transitions(sparse),
        "ragged episodes": rs.Episodes(sparse),
        "tokens": rs.Tokens(tokens, IDS),
        "packed tokens": rs.Tokens(tokens, IDS, packed=True),
        "documents": rs.Episodes(documents, fields=["action", "messages", "settings"]),
        "mixture": rs.Mixture([rs.Windows(documents, [0, 1]), rs.Windows(tokens, [0, 1], fields=["logprobs"])]),
        "mixed tokens": rs.Mixture([rs.Tokens(tokens, IDS, packed=True)] * 2),
        "clips": rs.ClipStream(plain, 2),
    }


@pytest.fixture
def accelerator(monkeypatch):
    """PyTorch pins as it would for a GPU, but into ordinary memory. Like the real copy, this one keeps the strides,
    and so refuses a tensor whose elements overlap."""

    def pinned(tensor):
        made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
        made.was_pinned = True
        return made

    monkeypatch.setattr(torch.Tensor, "pin_memory", pinned)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)


def tensors_in(value):
    if isinstance(value, dict | list):
        return [found for each in (value.values() if isinstance(value, dict) else value) for found in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def assert_pinned(got, expected):
    assert_same(got, expected)
    assert (type(got), joining_of(got), tasks_of(got)) == (type(expected), joining_of(expected), tasks_of(expected))
    assert {hasattr(each, "was_pinned") for each in tensors_in(got)} == {True}


def first(data, count=2, **options):
    return list(itertools.islice(DataLoader(data, **{"batch_size": 4} | options), count))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_pins_every_kind_of_batch(datasets, accelerator, workers):
    for data in datasets.values():
        for pair in zip(first(data, num_workers=workers, pin_memory=True), first(data), strict=True):
            assert_pinned(*pair)


def test_a_loader_pins_items_that_nothing_has_collated(datasets, accelerator):
    for name, data in datasets.items():
        (items,) = first(data, 1, collate_fn=lambda items: items, pin_memory=True)
        assert {hasattr(each, "was_pinned") for each in tensors_in(items)} == {True}, name
        assert_same(rs.collate(items), first(data, 1)[0])
        assert_pinned(*first(data, 1, batch_size=None, pin_memory=True), *first(data, 1, batch_size=None))


def test_a_copy_of_an_unread_item_is_its_own(datasets):
    item = next(iter(datasets["clips"]))
    del copy.copy(item)["action"]
    assert "action" in item


@pytest.mark.parametrize("options", [{"alpha": 0.6}, {"offsets": [0, 1]}, {"offsets": [0, 1], "across_episodes": True}])
def test_a_replay_buffers_batch_can_be_pinned(store, accelerator, options):
    snapshot = fill(store, [5, 7])
    with rs.ReplayBuffer(store, 100, **options) as replay:
        for batch in replay.sample(4), replay.sample(4, demos=None if "across_episodes" in options else snapshot):
            assert_pinned(pin_memory(batch), batch)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_is_held_never_changes(datasets, workers):
    for data in datasets.values():
        batches = itertools.islice(DataLoader(data, batch_size=2, num_workers=workers), 8)
        # Only views are held, and the batches themselves are gone.
        held = [(each[...], each.clone()) for batch in batches for each in tensors_in(batch)]
        for pair in held:
            assert_same(*pair)


def odd_tensors():
    square = torch.arange(6.0).reshape(2, 3)
    small = {"scalar": torch.tensor(3), "empty": torch.zeros(0, 2), "flags": square > 2, "row": square[1]}
    small |= {"conjugate": (square * 1j).conj(), "from numpy": torch.from_numpy(np.arange(3))}
    others = {"large": torch.arange(100_000), "turned": square.clone().T, "half": square.bfloat16()}
    return small, others | {"shared": torch.ones(2).share_memory_(), "learnt": torch.ones(2, requires_grad=True)}


def test_only_small_plain_tensors_leave_a_worker_without_shared_memory(store):
    def with_more(items):
        batch = default_collate(items)
        return type(batch), batch, *odd_tensors()

    ((kind, batch, *got),) = first(rs.Transitions(fill(store, [4])), num_workers=1, collate_fn=with_more)
    assert kind is type(batch) is dict and not any(each.is_shared() for each in batch.values())
    for tensors, expected, is_shared in zip(got, odd_tensors(), (False, True), strict=True):
        for name, each in tensors.items():
            torch.testing.assert_close(each, expected[name], rtol=0, atol=0, check_stride=bool(each.numel()))
            assert (each.is_shared(), each.requires_grad) == (is_shared, name == "learnt"), name
    batch["action"] += 1
    assert np.array_equal(batch["action"], [1, 2, 3, 4])


def test_a_workers_own_tensors_behave_as_they_do_without_rollstore(store):
    def through_a_pipe(items):
        default_collate(items)
        sender, receiver = multiprocessing.Pipe()
        kept, shared, square = torch.ones(2), torch.zeros(2).share_memory_(), torch.eye(2)
        with torch.no_grad():
            sender.send([kept, shared, torch.ones(2, requires_grad=True), torch.nn.Parameter(kept), square.to_sparse()])
        copied, same, learnt, parameter, sparse = receiver.recv()
        same += 1
        sender.send(resized := torch.ones(2))
        return {
            "equal": torch.equal(copied, kept) and torch.equal(sparse.to_dense(), square),
            "shared": shared.tolist() == [1, 1],
            "learnt": learnt.requires_grad and type(parameter) is torch.nn.Parameter,
            "resized": len(resized.resize_(100)) == len(receiver.recv().resize_(100)),
        }

    (found,) = first(rs.Transitions(fill(store, [4])), num_workers=1, collate_fn=through_a_pipe)
    assert found == dict.fromkeys(found, True)


def test_no_kind_of_batch_makes_a_forked_worker_use_lance(datasets):
    def forbid(_):
        warnings.filterwarnings("error", "Lance is not fork-safe")

    for data in datasets.values():
        assert first(data, num_workers=1, multiprocessing_context="fork", worker_init_fn=forbid)


def test_accelerate_moves_every_kind_of_batch(datasets):
    for name, data in datasets.items():
        (batch,) = first(data, 1)
        moved = send_to_device(batch, "meta")
        assert list(moved) == list(batch), name
        assert [(each.is_meta, each.shape) for each in tensors_in(moved)] == [
            (True, each.shape) for each in tensors_in(batch)
        ]
