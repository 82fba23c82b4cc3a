"""The elements of language-model training, in and out."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import rollstore as rs
from tests.support import assert_same, fill, picture


@dataclasses.dataclass
class PPOElement:
    input_ids: torch.Tensor
    image_ids: torch.Tensor | None
    actions: torch.Tensor
    logprobs: torch.Tensor
    values: torch.Tensor
    rewards: torch.Tensor


def test_ppo_elements_come_out_padded(store):
    elements = [
        PPOElement(torch.arange(prompt), images, torch.arange(steps), *torch.rand(3, steps, requires_grad=True))
        for prompt, images, steps in ((2, None, 3), (4, torch.arange(5), 1))
    ]
    with store.writer(fields={"input_ids": rs.Field(axis="prompt"), "image_ids": rs.Field(axis="image")}) as writer:
        for element in elements:
            writer.add(element)
    pad = {"input_ids": rs.Pad(99, "left"), "image_ids": 99, "actions": 99}
    (batch,) = DataLoader(rs.Episodes(store.select(), pad), batch_size=2)
    assert batch["input_ids"].tolist() == [[99, 99, 0, 1], [0, 1, 2, 3]]
    assert batch["input_ids_mask"].tolist() == [[False, False, True, True], [True] * 4]
    assert batch["image_ids"].tolist() == [[99] * 5, [0, 1, 2, 3, 4]]
    assert batch["image_ids_mask"].any(1).tolist() == [False, True]
    assert batch["actions"].tolist() == [[0, 1, 2], [0, 99, 99]]
    for name in ("logprobs", "values", "rewards"):
        assert torch.equal(batch[name], pad_sequence([getattr(each, name) for each in elements], batch_first=True))


@pytest.mark.parametrize("seq2seq", [False, True])
def test_ilql_elements_come_out_padded(store, seq2seq):
    axes = {"input_ids": "input", "attention_mask": "input", "states_ixs": "state", "dones": "state"}
    elements = [
        {
            "input_ids": torch.arange(tokens) + 1,
            "attention_mask": torch.ones(tokens, dtype=torch.int64),
            "rewards": torch.rand(steps),
            "states_ixs": torch.arange(steps + 1),
            "actions_ixs": torch.arange(steps),
            "dones": torch.tensor([1] * steps + [0]),
        }
        | ({"decoder_input_ids": torch.arange(steps + 2)} if seq2seq else {})
        for tokens, steps in ((5, 2), (7, 4))
    ]
    axes["decoder_input_ids"] = "decoder"
    with store.writer(fields={name: rs.Field(axis=axis) for name, axis in axes.items()}) as writer:
        for element in elements:
            writer.add(element)
    (batch,) = DataLoader(rs.Episodes(store.select()), batch_size=2)
    for name in elements[0]:
        assert torch.equal(batch[name], pad_sequence([each[name] for each in elements], batch_first=True))
        assert batch[f"{name}_mask"].sum(1).tolist() == [len(each[name]) for each in elements]


def test_prompts_keep_their_attributes_and_pictures(store):
    with store.writer(fields={"images": rs.Field(axis="image")}) as writer:
        writer.add({"input_ids": [4, 9], "images": [picture()]}, answer="a", level=1)
        writer.add({"input_ids": [4, 5, 9]}, answer="b", level=2)
    batch = rs.Episodes(store.select(), {"input_ids": rs.Pad(9)}, resize=(4, 4)).batch([0, 1])
    assert batch["input_ids_mask"].tolist() == [[True, True, False], [True, True, True]]
    assert (batch["answer"], batch["level"].tolist()) == (["a", "b"], [1, 2])
    assert (batch["images"].shape, batch["images_mask"].tolist()) == ((2, 1, 4, 4, 3), [[True], [False]])


@pytest.mark.parametrize(("size", "split", "sizes"), [(8, (4, 2), [4, 4]), (8, (3, 3), [3, 3, 2]), (4, (2, 4), [2, 2])])
def test_minibatches_are_consecutive_and_of_the_batchs_type(size, split, sizes):
    from transformers import BatchEncoding

    parts = {"ids": torch.arange(size), "text": list(map(str, range(size))), "images": None}
    record = dataclasses.make_dataclass("Record", parts, frozen=True)
    for batch in (parts, BatchEncoding(parts), record(**parts), namedtuple("Named", parts)(**parts)):
        (minibatches,) = rs.MiniBatchIterator([batch], *split)
        assert all(type(each) is type(batch) for each in minibatches)
        get = dict.get if batch is parts else getattr
        assert [len(get(each, "ids")) for each in minibatches] == sizes
        assert torch.cat([get(each, "ids") for each in minibatches]).tolist() == list(range(size))
        assert [text for each in minibatches for text in get(each, "text")] == parts["text"]
        assert all(get(each, "images") is None for each in minibatches)
        assert len(get(batch, "ids")) == size


def test_minibatches_never_drop_rows():
    with pytest.raises(rs.InputError, match="a batch of 8 does not fit"):
        list(rs.MiniBatchIterator([{"a": torch.zeros(8)}], 3, 2))
    with pytest.raises(rs.InputError, match="numbers of rows"):
        list(rs.MiniBatchIterator([{"a": torch.zeros(4), "b": torch.zeros(3)}], 2, 2))


@pytest.mark.parametrize("transform", [None, lambda batch: {**batch, "twice": batch["action"] * 2}])
def test_packed_batches_split_by_episode_in_every_pass(store, transform):
    data = rs.Episodes(fill(store, [3, 2, 1, 4]), packed=True, transform=transform)
    minibatches = rs.MiniBatchIterator(DataLoader(data, batch_size=4), 3, 2)
    assert (minibatches.mb_size, len(minibatches)) == (3, 1)
    for found in (next(minibatches), *minibatches, *minibatches):
        for part, indices in zip(found, ([0, 1, 2], [3]), strict=True):
            expected = data.batch(indices)
            assert part.keys() == expected.keys()
            assert all(np.array_equal(part[name], expected[name]) for name in expected)


def test_the_fields_on_an_axis_stay_in_step_when_one_is_padded_on_the_left(store):
    with store.writer() as writer:
        for tokens in ([1, 2], [1, 2, 3]):
            writer.add({"tokens": tokens, "labels": tokens, "loss_mask": [token > 1 for token in tokens]})
    batch = rs.Episodes(store.select(), {"tokens": rs.Pad(9, "left"), "labels": -100}).batch([0, 1])
    assert [batch[name][0].tolist() for name in ("tokens", "labels", "loss_mask")] == [
        [9, 1, 2],
        [-100, 1, 2],
        [False, False, True],
    ]


def coinciding(store):
    """Rollouts, prompt tokens, response tokens and pictures all number three, but are shared out differently."""
    with store.writer(fields={"prompt": rs.Field(axis="prompt"), "images": rs.Field(axis="image")}) as writer:
        for at, (prompt, response, images) in enumerate([(2, 0, 1), (1, 1, 1), (0, 2, 1)]):
            fields = {"prompt": np.arange(prompt) + at, "response": np.arange(response) - at}
            writer.add(fields | {"images": [picture((at, 0, 0))] * images}, level=at)
    return rs.Episodes(store.select(), packed=True, resize=(2, 2))


@pytest.mark.parametrize("rebuild", [lambda batch: batch, lambda batch: {k: v.to("cpu") for k, v in batch.items()}])
def test_a_rebuilt_packed_batch_splits_as_before_whatever_sizes_coincide(store, rebuild):
    data = coinciding(store)
    (parts,) = rs.MiniBatchIterator([rebuild(data.batch([0, 1, 2]))], 1, 3)
    for at, part in enumerate(parts):
        assert_same(dict(part), dict(data.batch([at])))


def test_a_new_entry_that_could_be_split_in_two_ways_is_refused_unless_an_earlier_batch_has_told(store):
    data = coinciding(store)
    clear, unclear = ({**batch, "twice": batch["response"] * 2} for batch in map(data.batch, ([2, 2, 2], [0, 1, 2])))
    with pytest.raises(rs.InputError, match=r"whether to split 'twice' by cu_seqlens or by episode.*after splitting"):
        list(rs.MiniBatchIterator([unclear], 1, 3))
    _, parts = rs.MiniBatchIterator([clear, unclear], 1, 3)
    assert [part["twice"].tolist() for part in parts] == [[], [-2], [-4, -2]]


def test_a_stored_cu_seqlens_does_not_make_a_batch_packed(store):
    with store.writer() as writer:
        for _ in range(2):
            writer.add({"cu_seqlens": [0, 1, 2]})
    for data in (rs.Episodes(store.select()), rs.Transitions(store.select())):
        (parts,) = rs.MiniBatchIterator([batch := data.batch([0, 1])], 1, 2)
        assert torch.cat([part["cu_seqlens"] for part in parts]).equal(batch["cu_seqlens"])


def test_one_pad_for_every_field_names_the_way_to_pad_ids_alone(store, recwarn):
    with store.writer() as writer:
        for length in (1, 2):
            writer.add({"tokens": [5] * length, "logprobs": [-1.0] * length, "loss_mask": [True] * length})
    remedy = r"pad=\{'tokens': rs\.Pad\(50256\)\}"
    with pytest.raises(rs.InputError, match=remedy):
        rs.Episodes(store.select(), rs.Pad(50256))
    with pytest.warns(UserWarning, match=f"also puts 50256 in logprobs.*{remedy}"):
        rs.Episodes(store.select(), rs.Pad(50256), fields=["tokens", "logprobs"])
    recwarn.clear()
    rs.Episodes(store.select(), rs.Pad(50256), fields=["tokens"])
    rs.Episodes(store.select(), rs.Pad(0, "left"))
    batch = rs.Episodes(store.select(), {"tokens": rs.Pad(50256)}).batch([0, 1])
    assert [batch[name][0, 1] for name in ("tokens", "logprobs", "loss_mask")] == [50256, 0, False]
    assert not recwarn
