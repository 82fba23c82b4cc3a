import tracemalloc

import numpy as np
import pytest

import rollstore as rs
from rollstore.analysis import stats
from tests.support import DTYPES, fill, picture


def scored(store, scores, groups=None):
    with store.writer() as writer:
        for score, group in zip(scores, groups or [0] * len(scores), strict=True):
            writer.add({"action": [1]}, total_reward=score, group_id=group)
    return store.select()


def test_equal_scores_have_exactly_no_advantage(store):
    snapshot = scored(store, [0.2] * 8)
    assert list(snapshot.advantages().values()) == list(snapshot.advantages(eps=0).values()) == [0] * 8


def test_unscored_rollouts_are_left_out_of_their_group(store):
    snapshot = scored(store, [1, None, 0, float("nan"), 3, 9], [*"aaaa", "alone", None])
    assert list(snapshot.advantages(scale=False).values()) == [0.5, 0, -0.5, 0, 0, 0]


def test_ddof(store):
    snapshot = scored(store, [1, 0, 0, 0])
    assert snapshot.advantages()[0] == pytest.approx(1.5)
    assert snapshot.advantages(ddof=0)[0] == pytest.approx(3**0.5)
    store.annotate("advantage", snapshot.advantages())
    assert str(rs.Episodes(store.select()).batch([0])["advantage"].dtype) == "torch.float64"


def test_advantages_need_groups_and_finite_scores(store):
    with pytest.raises(rs.InputError, match="no selected episode has it"):
        fill(store, [1, 1]).advantages()
    with pytest.raises(rs.InputError, match="episode 2 has an infinite"):
        scored(store, [float("inf")]).advantages()


@pytest.mark.parametrize("name", [int, str])
def test_a_split_keeps_groups_whole_and_stays_as_the_store_grows(store, name):
    groups = [name(at // 4) for at in range(400)] + [None] * 400
    train, val = scored(store, [0] * 800, groups).split(0.75, seed=1)
    assert sorted([*train.ids, *val.ids]) == list(range(800))
    assert 0.68 < len(train) / 800 < 0.82
    assert {e["group_id"] for e in train} & {e["group_id"] for e in val} == {None}
    later, _ = scored(store, [0] * 400, groups[:400]).split(0.75, seed=1)
    assert later.ids[later.ids < 800].tolist() == train.ids.tolist()
    assert (later.ids[later.ids >= 800] - 800).tolist() == train.ids[train.ids < 400].tolist()
    assert store.select().split(0.75, seed=2)[0].fingerprint != later.fingerprint


def test_quantiles_are_of_all_steps_not_of_episodes(store):
    with store.writer() as writer:
        writer.add({"action": np.zeros(900)})
        writer.add({"action": np.full(100, 50.0)})
    assert store.select().stats("action").quantile(0.99) == 50


@pytest.mark.parametrize("block", [7, 10**6])
@pytest.mark.parametrize("seed", range(6))
def test_statistics_equal_numpys(store, monkeypatch, seed, block):
    monkeypatch.setattr(stats, "BLOCK_VALUES", block)
    rng = np.random.default_rng(seed)
    dtype, shape = DTYPES[-1 - 2 * seed], [(), (3,), (2, 6)][seed % 3]
    parts = [(rng.normal(size=(count, *shape)) * 30).astype(int).astype(dtype) for count in (1, 0, 40, 2, 3)]
    if dtype.kind == "f":
        parts[2][rng.random(parts[2].shape) < 0.2] = np.nan
    with store.writer() as writer:
        writer.add({"other": [1]})
        for part in parts:
            writer.add({"action": part})
    found, values = store.select().stats("action"), np.concatenate(parts).astype(np.float64)
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(found, name), getattr(np, f"nan{name}")(values, 0), rtol=1e-12, atol=1e-12)
    assert np.array_equal(found.nan_count, np.isnan(values).sum(0))
    levels = [0, 0.01, 0.5, 0.777, 1]
    np.testing.assert_allclose(found.quantile(levels), np.nanquantile(values, levels, 0), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("shape", "axes"), [((9, 8, 3), (0, 1, 2)), ((3, 9, 8), (0, 2, 3)), ((9, 8), None)])
def test_images_have_statistics_for_each_channel(store, shape, axes):
    frames = np.random.default_rng(0).integers(3, 250, (5, *shape), np.uint8)
    with store.writer() as writer:
        writer.add({"observation": frames, "prompt": [picture()] * 5})
    found = store.select().stats("observation")
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(found, name), getattr(frames, name)(axes))
    np.testing.assert_allclose(found.quantile(0.3), np.quantile(frames, 0.3, axes))
    assert store.select().stats("prompt").mean.tolist() == [200, 30, 30]


def test_attributes_have_statistics_and_text_has_none(store):
    snapshot = fill(store, [1, 2, 6], task="a")
    assert (snapshot.stats("length").mean, snapshot.stats("length").quantile(0.5)) == (3, 2)
    with pytest.raises(rs.InputError, match="holds no numbers"):
        snapshot.stats("task")
    with pytest.raises(rs.InputError, match="did you mean 'action'"):
        snapshot.stats("acton")


@pytest.mark.parametrize("rows", [20, 3000])
def test_quantiles_of_wide_entries_take_bounded_memory(store, monkeypatch, rows):
    monkeypatch.setattr(stats, "BLOCK_VALUES", 2048)
    monkeypatch.setattr(stats, "_BINS", 1 << 14)
    values = np.random.default_rng(0).normal(size=(rows, 64, 64) if rows == 20 else (rows, 50)).astype(np.float32)
    with store.writer() as writer:
        writer.add({"depth": values[:7]})
        writer.add({"depth": values[7:]})
    found, levels = store.select().stats("depth"), [0.01, 0.5, 0.99]
    tracemalloc.start()
    quantiles = found.quantile(levels)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(quantiles, np.quantile(values.astype(np.float64), levels, 0), atol=1e-12)
    assert peak < 1.5e6
