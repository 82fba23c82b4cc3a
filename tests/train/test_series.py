"""A sampler's small batches are read several at a time. That must not show."""

import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore.train.dataset import core_of
from rollstore.train.reader import Reader
from tests.support import assert_same, fill, random_store, sparse_store

NUMBERS = ["observation/state", "action", "reward", "extra", "late", "level", "is_last"]


@pytest.fixture
def gathers(monkeypatch):
    """The number of items in each gather."""
    sizes, batch = [], Reader.batch
    monkeypatch.setattr(Reader, "batch", lambda self, at, *rest: sizes.append(len(at)) or batch(self, at, *rest))
    return sizes


def alone(data, draws):
    return [data.batch(list(draw)) for draw in draws]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{}, {"memory": 4000}, {"rank": 1, "world_size": 3, "drop_n_last_frames": 1}])
def test_batches_read_together_equal_those_read_alone(store, gathers, seed, options):
    random_store(store, seed)
    snapshot = store.select()
    for data in (rs.Transitions(snapshot, 3, 0.9, 2, fields=NUMBERS), rs.Windows(snapshot, [-2, 0, 5], fields=NUMBERS)):
        draws = list(rs.EpisodeAwareSampler(data, 3, shuffle=True, seed=seed, **options))
        gathers.clear()
        together = [data.batch(draw) for draw in draws]
        assert len(gathers) < len(draws) / 2 and sum(gathers) == sum(map(len, draws))
        assert_same(together, alone(data, draws))


def test_what_depends_on_its_batch_is_read_alone(store, gathers):
    sparse_store(store, 0)
    snapshot = store.select()
    for data in (rs.Transitions(snapshot, fields=["observation/points"]), rs.Episodes(snapshot, fields=["reward"])):
        gathers.clear()
        assert len(list(DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 2)))) == len(gathers)


def test_a_draw_that_is_read_again_or_changed_gets_a_batch_of_its_own(store):
    data = rs.Transitions(fill(store, [40]))
    draws = list(rs.EpisodeAwareSampler(data, 2))
    draws[5].reverse()
    expected = alone(data, draws)
    for draw, right in zip(draws, expected, strict=True):
        for _ in range(2):
            assert_same(batch := data.batch(draw), right)
            batch["action"].fill_(-1)


def test_a_saved_batch_has_only_its_own_values(store):
    with store.writer() as writer:
        writer.add({"action": np.arange(4000).astype(ml_dtypes.bfloat16), "reward": np.ones(4000)})
    data = rs.Windows(store.select(), [0])
    draws = list(rs.EpisodeAwareSampler(data, 100))
    together, expected = [data.batch(draw) for draw in draws], alone(data, draws)
    assert_same(together, expected)
    assert torch.save(together[5], ours := io.BytesIO()) is torch.save(expected[5], theirs := io.BytesIO())
    assert ours.tell() == theirs.tell()


def test_nothing_is_read_ahead_for_a_loop_that_skips_draws(store, gathers):
    data = rs.Transitions(fill(store, [64]))
    for draw in list(rs.EpisodeAwareSampler(data, 2))[::4]:
        data.batch(draw)
    assert gathers == [2] * 8


def test_beyond_memory_only_what_a_sampler_has_announced_is_read_ahead(store, gathers, monkeypatch):
    monkeypatch.setattr("rollstore.read.maps.is_scarce", lambda: True)
    data = rs.Transitions(fill(store, [64]))
    for memory, sizes in ((None, [2] * 32), (1e6, [2, 62])):
        gathers.clear()
        for draw in rs.EpisodeAwareSampler(data, 2, shuffle=True, memory=memory):
            data.batch(draw)
        assert gathers == sizes


def test_two_datasets_and_several_threads_can_share_draws(store):
    snapshot = fill(store, [300, 200])
    near, far = rs.Transitions(snapshot), rs.Transitions(snapshot, n_step=4, transform=lambda batch: batch["reward"])
    draws = list(rs.EpisodeAwareSampler(near, 2, shuffle=True))
    with ThreadPoolExecutor(3) as pool:
        pairs = list(pool.map(lambda draw: [near.batch(draw), far.batch(draw)], draws))
    assert_same(pairs, [list(pair) for pair in zip(alone(near, draws), alone(far, draws), strict=True)])


def test_a_batch_for_training_is_untouched_by_an_earlier_one_for_inference(store):
    data = rs.Transitions(fill(store, [40]))
    batches = iter(DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 2)))
    with torch.inference_mode():
        next(batches), next(batches)
    assert not next(batches)["reward"].is_inference()


def test_draws_that_are_kept_do_not_keep_a_snapshot(store):
    data = rs.Transitions(fill(store, [40]))
    draws, selection = list(rs.EpisodeAwareSampler(data, 2)), weakref.ref(core_of(data).selection)
    draws[0].label = "for validation"
    assert [len(data.batch(draw)["key"]) for draw in draws[:3]] == [2, 2, 2]
    del data
    gc.collect()
    assert selection() is None


def test_damage_stops_only_the_batch_that_has_it(store):
    with store.writer() as writer:
        for episode in range(8):
            writer.add({"action": np.full(4, 123456789 + episode)})
    (path,) = Path(store.path).glob("episodes.lance/data/*")
    path.write_bytes(path.read_bytes().replace(np.full(4, 123456789 + 5).tobytes(), bytes(32)))
    data, failed = rs.Windows(rs.open(store.path, check=True).select(), [0]), []
    for episode, draw in enumerate(rs.EpisodeAwareSampler(data, 4)):
        try:
            assert data.batch(draw)["action"].unique().tolist() == [123456789 + episode]
        except rs.StorageError:
            failed.append(episode)
    assert failed == [5]
