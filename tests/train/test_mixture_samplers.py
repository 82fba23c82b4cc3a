import collections
import copy
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from tests.support import assert_same, fill

STRIDE = 10**12


@pytest.fixture
def stores(store, tmp_path):
    other = rs.open(tmp_path / "other", create=True)
    fill(store, [2, 2]), fill(other, [3, 3, 4])
    return store, other


def mixture(stores, **options):
    return rs.Mixture([rs.Transitions(each.select(), **options) for each in stores], [3, 1])


def test_priorities_count_within_a_part_and_the_mix_holds(stores):
    mix = mixture(stores)
    sampler = rs.PrioritizedSampler(mix, 20_000, alpha=1, beta=1, eps=0, num_samples_per_epoch=20_000)
    keys = mix.batch([0, 1, 2, 3, *range(30, 40)])["key"]
    given = np.array([1, 2, 3, 4] + [1000] * 5 + [3000] * 5)
    sampler.update(keys, given)
    with pytest.raises(rs.InputError, match="position 13"):
        sampler.update(keys, [9] * 13 + [np.nan])
    sampler.update([[2 * STRIDE, 0], [77, 0], [-1, 0]], [5, 5, 5])
    (batch,) = DataLoader(mix, batch_sampler=sampler)
    chances = np.concatenate([given[:4] / 10 * 0.75, given[4:] / 20_000 * 0.25])
    which = (batch["key"][:, None] == keys).all(2).int().argmax(1).numpy()
    np.testing.assert_allclose(np.bincount(which) / 20_000, chances, atol=0.01)
    correction = np.array([0.75 / 4] * 4 + [0.25 / 10] * 10) / chances
    np.testing.assert_allclose(batch["weight"], (correction / correction.max())[which], rtol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [lambda batch: {f"x.{name}": each for name, each in batch.items()}, lambda batch: {"w": batch["weight"]}],
)
def test_keys_and_weights_outlast_a_transform(stores, transform):
    mix = mixture(stores, transform=transform)
    sampler = rs.PrioritizedSampler(mix, 32)
    sampler.update([[0, 1], [STRIDE, 1]], [7, 9])
    draw = next(iter(sampler))
    batch, plain = mix.batch(draw), mixture(stores).batch(draw)
    assert len(set(plain["weight"].tolist())) > 1
    assert_same([batch["key"], batch["weight"]], [plain["key"], plain["weight"]])


def test_priorities_are_saved_to_each_parts_own_store(stores):
    first, second = stores
    snapshots = [first.select(), second.select("id < 2"), second.select("id > 0")]
    mix = rs.Mixture([rs.Transitions(each, fields=["action"]) for each in snapshots])
    sampler = copy.deepcopy(rs.PrioritizedSampler(mix, 4))
    sampler.update([[1, 0], [STRIDE + 1, 0], [2 * STRIDE + 1, 2], [2 * STRIDE + 2, 3]], [2, 3, 4, 5])
    sampler.save()
    query = "select episode_id, step, priority from steps where priority > 0 order by all"
    rows = [[tuple(row.values()) for row in each.sql(query).to_pylist()] for each in stores]
    assert rows == [[(1, 0, 2)], [(1, 0, 3), (1, 2, 4), (2, 3, 5)]]
    assert rs.PrioritizedSampler(mixture(stores), 4).state_dict()["default"] == [2, 5]


def test_a_prioritised_mixture_resumes_exactly(stores):
    mix = mixture(stores)
    sampler, resumed = rs.PrioritizedSampler(mix, 4, seed=3), rs.PrioritizedSampler(mix, 4)
    batches = iter(DataLoader(mix, batch_sampler=sampler))
    for batch in itertools.islice(batches, 3):
        sampler.update(batch["key"], batch["action"] + 0.5)
    resumed.load_state_dict(state := sampler.state_dict())
    assert_same(list(DataLoader(mix, batch_sampler=resumed)), list(batches))
    with pytest.raises(rs.InputError, match="other episodes"):
        rs.PrioritizedSampler(mixture(stores[::-1]), 4).load_state_dict(state)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("by", [None, "group_id"])
def test_a_token_budget_holds_over_parts_with_other_axes(tmp_path, packed, by):
    parts, rng = [], np.random.default_rng(0)
    for number, count in enumerate((6, 20)):
        store = rs.open(tmp_path / str(number), create=True)
        with store.writer(fields={"prompt": rs.Field(axis="prompt")}) as writer:
            for episode in range(count):
                prompt = {"prompt": np.arange(rng.integers(1, 6))} if number else {}
                writer.add({"ids": np.arange(rng.integers(1, 9))} | prompt, group_id=episode // 2)
        parts.append(rs.Episodes(store.select(), packed=packed))
    mix, seen = rs.Mixture(parts, [1, 1]), collections.Counter()
    for batch in DataLoader(mix, batch_sampler=rs.TokenBudgetSampler(mix, 40, by)):
        assert batch["ids"].numel() + batch["prompt"].numel() <= 40
        ids = collections.Counter(batch["key"][:, 0].tolist())
        assert by is None or all(ids[id ^ 1] == count for id, count in ids.items())
        seen += ids
    assert seen.total() == 40
    assert [seen[STRIDE + id] for id in range(20)] == [1] * 20
    assert {seen[id] for id in range(6)} == {3, 4}


def test_a_stream_goes_on_with_new_clips_at_another_world_size(store):
    snapshot = fill(store, [2000] * 2)

    def clips(stream):
        return rs.collate(list(itertools.islice(stream, 20)))["key"]

    state, drawn = None, []
    for world in (1, 2, 1):
        streams = [rs.ClipStream(snapshot, 2, rank=rank, world_size=world) for rank in range(world)]
        for stream in streams:
            if state:
                stream.load_state_dict(state)
            drawn.append(clips(stream))
        state = streams[0].state_dict()
    assert len(torch.cat(drawn)[:, 1].unique()) > 75
    resumed = rs.ClipStream(snapshot, 2)
    resumed.load_state_dict(state)
    assert clips(resumed).equal(rs.collate(list(itertools.islice(streams[0], 40)))["key"][20:])


@pytest.mark.parametrize("is_mixed", [False, True])
def test_the_rest_of_a_prioritised_epoch_is_shared_among_other_ranks(store, is_mixed):
    data = rs.Transitions(fill(store, [5000, 5000]))
    data = rs.Mixture([data, data], [1, 2]) if is_mixed else data

    def ranks(world, state=None):
        samplers = [
            rs.PrioritizedSampler(data, 4, num_samples_per_epoch=96, rank=r, world_size=world) for r in range(world)
        ]
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        return samplers

    state, drawn = None, []
    for world in (2, 3):
        samplers = ranks(world, state)
        for sampler in samplers:
            drawn += list(itertools.islice(sampler, 5))[:3]  # Workers had drawn two more.
        samplers[0].update([[0, world]], [2])
        state = samplers[0].state_dict(consumed=3)
    assert len(list(ranks(3, state)[0])) == 3
    last = ranks(2, state)
    rest = [list(sampler) for sampler in last]
    assert [list(map(len, each)) for each in rest] == [[4, 4, 4, 4, 2]] * 2
    indices = [index for draw in [*drawn, *rest[0], *rest[1]] for index in draw]
    assert len(indices) == 96
    assert len(set(indices)) > 93
    assert last[1].state_dict()["priorities"][2:4].tolist() == [2, 2]
    assert list(map(len, last[0])) == [4] * 12


@pytest.mark.parametrize("by", [None, "id"])
def test_a_token_budget_keeps_copies_apart(store, tmp_path, by):
    snapshots = fill(store, [2, 3]), fill(rs.open(tmp_path / "many", create=True), [2, 3, 4] * 3)
    mix = rs.Mixture([rs.Episodes(each, fields=["action"]) for each in snapshots], [1, 1])
    batches = [mix.batch(draw)["key"][:, 0].tolist() for draw in rs.TokenBudgetSampler(mix, 100, by)]
    assert (len(batches), sum(map(len, batches))) == (5, 18)
    assert all(len(set(ids)) == len(ids) for ids in batches)


def test_a_sampler_that_shifts_the_mix_warns(stores):
    with pytest.warns(UserWarning, match="shares are 100.0%, 0.0%, where the mixture has 75.0%, 25.0%"):
        rs.EpisodeAwareSampler(mixture(stores), 4, episodes=[0, 1])
    with pytest.warns(UserWarning, match="shares are 68.2%, 31.8%"):
        rs.EpisodeAwareSampler(mixture(stores), 4, drop_n_last_frames=1)


def test_a_state_of_other_weights_says_so(stores):
    mix = mixture(stores)
    with pytest.raises(rs.InputError, match="other weights, another order"):
        rs.EpisodeAwareSampler(rs.Mixture(mix.datasets), 4).load_state_dict(rs.EpisodeAwareSampler(mix, 4).state_dict())


def test_a_state_of_other_fields_says_so(stores):
    state = rs.EpisodeAwareSampler(mixture(stores), 4, memory=1e6).state_dict()
    with pytest.raises(rs.InputError, match="fields, offsets or sizes have changed"):
        rs.EpisodeAwareSampler(mixture(stores, fields=["reward"]), 4, memory=1e6).load_state_dict(state)
