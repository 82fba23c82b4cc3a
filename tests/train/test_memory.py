"""`EpisodeAwareSampler(memory=)`, and resuming any epoch with another number of ranks."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from tests.support import fill, run_python


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    """Short episodes in groups of one to four, and a few long ones."""
    rng, store = np.random.default_rng(0), rs.open(tmp_path_factory.mktemp("memory") / "store", create=True)
    with store.writer() as writer:
        for group in range(60):
            for _ in range(rng.integers(1, 5)):
                length = 150 if group % 25 == 3 else int(rng.integers(1, 12))
                fields = {"observation": rng.random((length + 1, 512), np.float32), "reward": np.arange(length)}
                writer.add(fields, group_id=group)
    return store.select()


def random_options(rng, snapshot):
    """A dataset, and a sampler's arguments."""
    kind = rng.choice(["transitions", "windows", "episodes", "groups", "mixture", "mixed groups"])
    options = {"shuffle": bool(rng.random() < 0.8), "last": str(rng.choice(["keep", "keep", "drop", "wrap"]))}
    options |= {"batch_size": int(rng.choice([1, 4, 7, 16])), "seed": int(rng.integers(100))}
    if kind in ("transitions", "windows"):
        data = rs.Transitions(snapshot, 3) if kind == "transitions" else rs.Windows(snapshot, [-2, 0, 1], pad=False)
        options |= {"drop_n_first_frames": int(rng.integers(3)), "drop_n_last_frames": int(rng.integers(3))}
    elif kind == "mixture":
        data = rs.Mixture([rs.Transitions(part) for part in snapshot.split(0.2)], weights=[2, 1])
    else:
        parts = snapshot.split(0.3) if kind == "mixed groups" else None
        data = rs.Mixture(map(rs.Episodes, parts), weights=[1, 1]) if parts else rs.Episodes(snapshot)
        options |= {"by": "group_id", "batch_size": int(rng.integers(4, 10))} if "groups" in kind else {}
    if "mix" not in kind and rng.random() < 0.4:
        options["episodes"] = snapshot.ids[rng.random(len(snapshot)) < 0.7]
    return data, options


def ranks(make, world):
    return [make(rank=rank, world_size=world) for rank in range(world)]


def counted(batches):
    return Counter(itertools.chain.from_iterable(batches))


def check_epoch(batches, everything, options, world):
    """batches: those of all ranks."""
    drawn, size, last = counted(batches), options["batch_size"], options["last"]
    assert all(0 < len(batch) <= size for batch in batches) and drawn.keys() <= everything.keys()
    if last != "keep" and "by" not in options:
        assert {len(batch) for batch in batches} <= {size}
    if last == "drop":
        assert drawn <= everything
        assert (everything - drawn).total() < size * world or "by" in options
    else:
        assert drawn >= everything
        assert drawn == everything or last == "wrap" or size == 1 or everything.total() < 3 * size * world


@pytest.mark.parametrize("seed", range(40))
def test_each_item_comes_once_and_any_point_resumes_exactly(snapshot, seed):
    rng = np.random.default_rng(seed)
    data, options = random_options(rng, snapshot)
    memory, world = float(rng.choice([4e5, 1e6, 2e6, 1e12])), int(rng.choice([1, 1, 2, 3]))
    everything = counted(rs.EpisodeAwareSampler(data, **options | {"last": "keep"}))

    def make(**place):
        return rs.EpisodeAwareSampler(data, **options, memory=memory, **place)

    samplers = ranks(make, world)
    lengths, epochs = [len(each) for each in samplers], [list(each) for each in samplers]
    assert lengths == [len(epochs[0])] * world == list(map(len, epochs))
    check_epoch([batch for epoch in epochs for batch in epoch], everything, options, world)
    if "by" in options and isinstance(data, rs.Episodes):
        groups = np.array([episode["group_id"] for episode in snapshot])
        sizes = Counter(groups[list(everything)].tolist())
        assert all(count % sizes[group] == 0 for batch in epochs[0] for group, count in Counter(groups[batch]).items())
    taken, resumed = int(rng.integers(lengths[0] + 1)), make(rank=world - 1, world_size=world)
    resumed.load_state_dict(json.loads(json.dumps(samplers[-1].state_dict(consumed=taken))))
    assert list(resumed) == epochs[-1][taken:]
    following = list(samplers[-1])
    assert list(resumed) == following and (following != epochs[-1]) == options["shuffle"]


@pytest.mark.parametrize("seed", range(60))
def test_an_epoch_goes_on_with_other_world_sizes(snapshot, seed):
    rng = np.random.default_rng(seed)
    data, options = random_options(rng, snapshot)
    everything = counted(rs.EpisodeAwareSampler(data, **options | {"last": "keep"}))
    memory = [None, 7e5, 2e6][seed % 3]
    if is_budget := seed % 12 == 0:
        data, options = rs.Episodes(snapshot), {"batch_size": 999, "last": "keep", "by": None}
        everything = Counter(range(len(data)))

    def make(**place):
        if is_budget:
            return rs.TokenBudgetSampler(data, 151, **place)
        return rs.EpisodeAwareSampler(data, **options, memory=memory, **place)

    batches, state = [], None
    for stretch, world in enumerate(rng.integers(1, 5, 4).tolist()):
        samplers = ranks(make, world)
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        epochs = [list(sampler) for sampler in samplers]
        assert len(set(map(len, epochs))) == 1
        taken = len(epochs[0]) if stretch == 3 else int(rng.integers(len(epochs[0]) * 0.6 + 1))
        batches += [batch for epoch in epochs for batch in epoch[:taken]]
        state = json.loads(json.dumps(samplers[0].state_dict(consumed=taken)))
    drawn = counted(batches)
    if options["last"] == "drop":
        assert (everything - drawn).total() < options["batch_size"] * world or "by" in options
    else:
        assert drawn >= everything
    # Only the last round can repeat items, to give each rank a batch or to fill one.
    spare = {"drop": 0, "keep": 4 * world if "by" in options else world, "wrap": 3 * options["batch_size"] * world}
    assert (drawn - everything).total() <= spare[options["last"]]
    fresh = make(rank=0, world_size=world)
    fresh.set_epoch(1)
    assert list(samplers[0]) == list(fresh)


def test_a_memory_that_holds_no_item_still_gives_each_once(snapshot):
    data = rs.Episodes(snapshot)
    assert counted(rs.EpisodeAwareSampler(data, 8, shuffle=True, memory=1024)) == Counter(range(len(data)))


@pytest.mark.parametrize("memory", [None, 1e6])
def test_a_finished_epoch_leaves_nothing_for_another_world_size(snapshot, memory):
    data = rs.Transitions(snapshot)
    first, second = (rs.EpisodeAwareSampler(data, 64, memory=memory, rank=0, world_size=world) for world in (3, 2))
    list(first)
    second.load_state_dict(first.state_dict())
    assert list(second) == [] and len(list(second)) == len(second)


def test_a_state_fits_only_the_same_memory_and_fields(snapshot):
    data, rewards = rs.Transitions(snapshot), rs.Transitions(snapshot, fields=["reward"])
    state = rs.EpisodeAwareSampler(data, 8, shuffle=True, memory=1e6).state_dict()
    for other, memory, name in ((data, None, "memory"), (data, 2e6, "memory"), (rewards, 1e6, "bytes_to_read")):
        with pytest.raises(rs.InputError, match=f"saved with {name}"):
            rs.EpisodeAwareSampler(other, 8, shuffle=True, memory=memory).load_state_dict(state)


@pytest.mark.parametrize("memory", [2, -1e9, float("nan"), "2GB", True])
def test_memory_is_a_number_of_bytes(snapshot, memory):
    with pytest.raises(rs.InputError, match="memory"):
        rs.EpisodeAwareSampler(rs.Transitions(snapshot), 8, memory=memory)


def test_what_is_in_use_stays_within_memory_and_ranks_keep_apart(snapshot):
    data, memory = rs.Transitions(snapshot, fields=["observation"]), 6e5
    owners = np.zeros(len(data), int)
    for rank in range(2):
        batches = list(rs.EpisodeAwareSampler(data, 8, shuffle=True, memory=memory, rank=rank, world_size=2))
        times = np.full(len(data), -1)
        for time, batch in enumerate(batches):
            times[batch], owners[batch] = time, rank
        # An item's bytes are in use until its neighbour, which shares them, has come too.
        pairs = np.stack([times[:-1], times[1:]])[:, (times[:-1] >= 0) & (times[1:] >= 0)]
        assert np.quantile(np.abs(pairs[0] - pairs[1]), 0.9) * 8 * 2048 < memory
    assert np.count_nonzero(np.diff(owners)) < len(data) / 10


def test_a_batch_draws_from_many_episodes_even_if_each_would_fill_the_memory(tmp_path):
    store = rs.open(tmp_path / "store", create=True)
    with store.writer() as writer:
        for _ in range(20):
            writer.add({"action": np.zeros((4000, 128), np.float32)})
    data = rs.Windows(store.select(), [0])
    sampler = rs.EpisodeAwareSampler(data, 64, shuffle=True, memory=2e6)
    assert np.mean([len({index // 4000 for index in batch}) for batch in sampler]) > 15


def test_the_order_outlasts_compaction(tmp_path):
    store = rs.open(tmp_path / "store", create=True)
    for _ in range(3):
        with store.writer() as writer:
            writer.add({"action": np.zeros((300, 64)), "note": ["a text"] * 300})
    before = list(rs.EpisodeAwareSampler(rs.Transitions(store.select()), 16, shuffle=True, memory=1e5))
    store.compact()
    assert list(rs.EpisodeAwareSampler(rs.Transitions(store.select()), 16, shuffle=True, memory=1e5)) == before


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_equal_those_read_without_a_window(snapshot, workers):
    data = rs.Windows(snapshot, [-1, 0, 3])
    batches = list(rs.EpisodeAwareSampler(data, 100, shuffle=True, memory=1e6))
    sampler = rs.EpisodeAwareSampler(data, 100, shuffle=True, memory=1e6)
    for batch, indices in zip(DataLoader(data, batch_sampler=sampler, num_workers=workers), batches, strict=True):
        torch.testing.assert_close(batch, data.batch(list(indices)), rtol=0, atol=0)


def test_a_program_may_end_within_a_pass(store):
    fill(store, [50] * 4)
    code = """
import sys, rollstore as rs
from torch.utils.data import DataLoader
data = rs.Transitions(rs.open(sys.argv[1]).select())
batches = iter(DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 4, shuffle=True, memory=1e4)))
print(len(next(batches)["key"]))
"""
    result = run_python(code, str(store.path))
    assert (result.stdout, result.stderr) == ("4\n", "")
