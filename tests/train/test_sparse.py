"""Ragged and missing entries under loaders, samplers and transforms. `test_against_reference` checks their values."""

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, DataLoader, default_collate

import rollstore as rs
from rollstore.schema.field import INTERRUPTED
from rollstore.store import database_of
from tests.support import SPARSE_FIELDS, assert_same, fill, sparse_store

RAGGED = rs.Field(ragged=True)


def written(path, *episodes, **fields):
    store = rs.open(path, create=True)
    with store.writer(fields=fields) as writer:
        for episode in episodes:
            writer.add(episode)
    return store


def everything(data):
    return data.batch(range(len(data)))


def test_the_codec_the_place_and_checking_make_no_difference(store, tmp_path, bucket):
    packed = rs.open(tmp_path / "lossless", create=True)
    sparse_store(store, 3)
    sparse_store(bucket, 3)
    lossless = dict.fromkeys(["observation/points", "boxes"], rs.Field(ragged=True, codec="lossless"))
    sparse_store(packed, 3, fields=SPARSE_FIELDS | lossless)
    for make in (lambda snapshot: rs.Transitions(snapshot, 2, frame_stack=2, resize=(3, 3)), rs.Episodes):
        expected = everything(make(store.select()))
        for other in (packed, bucket, rs.open(store.path, check=True)):
            assert_same(everything(make(other.select())), expected)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_and_the_default_collate_give_the_same_batches(store, method):
    sparse_store(store, 0)
    data = rs.Transitions(store.select(), 2, frame_stack=2)
    sampler = rs.EpisodeAwareSampler(data, 16, shuffle=True)
    draws = list(sampler)
    sampler.set_epoch(0)
    loaded = list(DataLoader(data, batch_sampler=sampler, num_workers=1, multiprocessing_context=method))
    assert_same(loaded, [data.batch(draw) for draw in draws])
    assert_same(default_collate([data[index] for index in draws[0]]), loaded[0])


def test_clips_are_windows(store):
    sparse_store(store, 1)
    batch = next(iter(DataLoader(rs.ClipStream(store.select(), 3), batch_size=20)))
    windows = rs.Windows(store.select(), range(3), pad=False)
    keys = everything(windows)["key"].tolist()
    assert_same(batch, windows.batch([keys.index(key) for key in batch["key"].tolist()]))
    assert batch["observation/points_mask"].ndim == 3 and batch["reward_mask"].shape == (20, 3)


def test_only_a_selection_with_missing_entries_has_a_mask_for_each_stacked_frame(tmp_path):
    episodes = {"observation": [1, 2], "action": [0]}, {"action": [0]}, {"observation": [None, 4], "action": [0]}
    store = written(tmp_path / "store", *episodes)
    plain, gaps = (rs.Transitions(store.select(where), frame_stack=2) for where in ("id < 2", "id = 2"))
    assert everything(plain)["observation_mask"].tolist() == [True, False]
    assert everything(gaps)["next_observation_mask"].tolist() == [[False, True]]
    (batch,) = DataLoader(ConcatDataset([plain, gaps]), batch_size=3)
    assert batch["next_observation_mask"].tolist() == [[True, True], [False, False], [False, True]]


def test_a_batch_of_only_missing_or_empty_entries_has_no_width(tmp_path):
    store = written(tmp_path / "store", {"boxes": [np.ones((2, 4)), None, np.ones((0, 4))]}, boxes=RAGGED)
    batch = rs.Windows(store.select(), [0]).batch([1, 2])
    assert (batch["boxes"].shape, batch["boxes_mask"].shape) == ((2, 1, 0, 4), (2, 1, 0))


def test_to_lerobot_takes_no_ragged_bytes_for_an_image(tmp_path):
    colours = [np.full((size, 3), 7, np.uint8) for size in (1, 2)]
    store = written(tmp_path / "store", {"colours": colours, "action": [None, 1.0]}, colours=RAGGED)
    batch = rs.Windows(store.select(), [0, 1], transform=rs.to_lerobot).batch([0])
    assert_same(batch["colours"], np.array([[[[7] * 3, [0] * 3], [[7] * 3] * 2]], np.uint8))
    assert batch["colours_is_pad"].tolist() == [[[False, True], [False, False]]]
    assert batch["action_is_pad"].tolist() == [[True, False]]


@pytest.mark.parametrize("packed", [False, True])
def test_a_token_budget_counts_ragged_integers(tmp_path, packed):
    rng = np.random.default_rng(0)
    turns = [[np.ones(rng.integers(1, 20), int) for _ in range(rng.integers(1, 6))] for _ in range(60)]
    episodes = ({"ids": each, "prompt": np.ones(rng.integers(1, 30), int)} for each in turns)
    store = written(tmp_path / "store", *episodes, ids=RAGGED, prompt=rs.Field(axis="prompt"))
    data = rs.Episodes(store.select(), packed=packed)
    sampler = rs.TokenBudgetSampler(data, 400)
    batches = [data.batch(draw) for draw in sampler]
    tokens = [batch["ids"].numel() + batch["prompt"].numel() for batch in batches]
    assert max(tokens) <= 400 and np.mean(tokens) > 280 and len(sampler) == len(batches)
    assert sorted(id for batch in batches for id in batch["key"][:, 0].tolist()) == list(range(60))


def test_a_missing_priority_is_one_that_was_never_set(tmp_path):
    episode = {"action": [0, 1, 2], "priority": [0.0, None, 2.0], "reward": [[1.0]] * 3}
    snapshot = written(tmp_path / "store", episode, reward=RAGGED).select()
    data = rs.Transitions(snapshot)
    (draw,) = rs.PrioritizedSampler(data, 200, alpha=1, eps=0, num_samples_per_epoch=200)
    assert set(draw) == {1, 2} and (data.batch(draw)["weight"] == 1).all()
    with pytest.raises(rs.InputError, match="'reward' is ragged"):
        rs.PrioritizedSampler(data, 1, name="reward")
    with pytest.raises(rs.InputError, match="cannot sum field 'reward', which is ragged"):
        rs.Transitions(snapshot, n_step=2)


def test_interrupted_is_read_only_by_name_and_is_false_where_absent(store, tmp_path):
    def asked(snapshot):
        batch = everything(rs.Episodes(snapshot, fields=["interrupted"]))
        assert sorted(batch) == ["interrupted", "key"]
        return batch["interrupted"].tolist()

    assert asked(fill(store, [1])) == [False]
    database_of(store).register([INTERRUPTED])
    assert asked(store.select()) == [False]
    snapshot = fill(store, [1], interrupted=True)
    assert asked(snapshot) == [False, True]
    for data in (rs.Transitions(snapshot), rs.Windows(snapshot, [0]), rs.Episodes(snapshot)):
        assert "interrupted" not in everything(data)
    own = fill(rs.open(tmp_path / "own", create=True), [1], interrupted=3)
    assert everything(rs.Transitions(own))["interrupted"].tolist() == [3]
