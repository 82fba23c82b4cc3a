import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from tests.support import cli, fill, run_python


def shares(sampler, count):
    drawn = np.concatenate(list(sampler))
    return np.bincount(drawn, minlength=count) / len(drawn)


def sampler_of(data, **options):
    return rs.PrioritizedSampler(data, 1000, **{"alpha": 1, "eps": 0, "num_samples_per_epoch": 40_000} | options)


def all_keys(data):
    return data.batch(range(len(data)))["key"]


@pytest.mark.parametrize("capacity", [1, 2, 7, 8, 9, 64, 65, 1000])
def test_a_tree_finds_what_a_running_sum_does(capacity):
    rng, tree, values = np.random.default_rng(capacity), rs.SumTree(capacity), np.zeros(capacity)
    for _ in range(6):
        indices, new = rng.integers(len(values), size=50), rng.integers(0, 4, 50)
        new[-1] = 1
        tree.update(indices, new)
        for index, value in zip(indices, new, strict=True):
            values[index] = value
        masses = np.arange(0, values.sum(), 0.5)
        assert (tree.total, tree[:].tolist()) == (values.sum(), values.tolist())
        assert np.array_equal(tree.find(masses), np.searchsorted(values.cumsum(), masses, "right"))
        assert tree.find([tree.total]) == np.flatnonzero(values)[-1]
        values = np.pad(values, (0, rng.integers(20)))
        tree.grow(len(values))


@pytest.mark.parametrize(
    ("indices", "values"),
    [([0, 1], [1, np.nan]), ([0], [np.inf]), ([0], [-1]), ([0, 1], [1]), ([0, 3], [1, 1]), ([0.5], [1])],
)
def test_a_bad_update_leaves_the_tree_unchanged(indices, values):
    tree = rs.SumTree(3)
    tree.update([0, 1, 2], [4, 5, 6])
    with pytest.raises(rs.InputError):
        tree.update(indices, values)
    assert (tree[:].tolist(), tree.total) == ([4, 5, 6], 15)


@pytest.mark.parametrize("make", [rs.Transitions, lambda snapshot: rs.Windows(snapshot, [-1, 1], False), rs.Episodes])
def test_draws_fit_the_priorities_and_weights_follow(store, make):
    fill(store, [3, 1, 5] * 12)
    data = make(store.select("id % 5 > 0"))
    raw = np.random.default_rng(0).normal(size=len(data))
    sampler = sampler_of(data, alpha=0.6, eps=0.01, beta=0.5)
    sampler.update(all_keys(data), raw)
    expected = (abs(raw) + 0.01) ** 0.6 / ((abs(raw) + 0.01) ** 0.6).sum()
    chi = (40_000 * (shares(sampler, len(data)) - expected) ** 2 / expected).sum()
    assert chi < len(data) + 4 * (2 * len(data)) ** 0.5
    for sampler.beta in (0.5, 1):
        draw = next(iter(sampler))
        weights = (len(data) * expected[draw]) ** -sampler.beta
        np.testing.assert_allclose(data.batch(draw)["weight"], weights / weights.max(), rtol=1e-5)


def test_lowering_all_priorities_in_mid_epoch_keeps_them_even(store):
    data = rs.Transitions(fill(store, [4]))
    batches = iter(sampler := sampler_of(data))
    next(batches)
    sampler.update(all_keys(data), [0.1] * 4)
    np.testing.assert_allclose(shares(batches, 4), 0.25, atol=0.01)
    batches = iter(sampler)
    next(batches)
    sampler.update(all_keys(data), [0, 0, 0, 1])
    assert set(next(batches)) == {3}


def test_a_million_updates_leave_no_drift(store):
    data, rng = rs.Transitions(fill(store, [3])), np.random.default_rng(0)
    sampler, keys = sampler_of(data), all_keys(data).numpy()
    for _ in range(1000):
        sampler.update(keys[rng.integers(3, size=1000)], 10 ** rng.uniform(-9, 9, 1000))
    sampler.update(keys, [0, 1, 0])
    assert shares(sampler, 3).tolist() == [0, 1, 0]


def test_updates_take_magnitudes_keep_no_graph_and_refuse_what_is_not_finite(store):
    data = rs.Transitions(fill(store, [2]))
    sampler, keys = sampler_of(data), all_keys(data)
    sampler.update(keys, torch.tensor([[-3.0], [1.0]], requires_grad=True) * 1)
    for wrong in ([9, np.nan], [9, -np.inf], [9], [[9, 9], [9, 9]], ["a", "b"]):
        with pytest.raises(rs.InputError):
            sampler.update(keys, wrong)
    with pytest.raises(rs.InputError, match="no item at step 2 of episode 0"):
        sampler.update([[0, 0], [0, 2]], [9, 9])
    np.testing.assert_allclose(shares(sampler, 2), [0.75, 0.25], atol=0.01)
    sampler.save()
    assert store.episode(0)["priority"].tolist() == [3, 1]


def test_weights_reach_the_batch_through_spawned_workers(store):
    data = rs.Transitions(fill(store, [2]))
    sampler = sampler_of(data, beta=1, num_samples_per_epoch=1000)
    sampler.update(all_keys(data), [1, 4])
    (batch,) = DataLoader(data, batch_sampler=sampler, num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(batch["weight"], torch.tensor([1, 0.25])[batch["action"]])


def test_saved_priorities_show_in_sql_and_a_new_process_draws_from_them(store):
    sampler = rs.PrioritizedSampler(rs.Transitions(fill(store, [2, 2, 1])), 4)
    sampler.update([[0, 0], [1, 0], [1, 1]], [1, -3, 2])
    sampler.save()
    query = "select id, start, stop, priority from episodes order by priority desc"
    rows = json.loads(cli("query", store.path, query, "--format", "json").stdout)
    assert [list(row.values()) for row in rows] == [[1, 2, 4, 2.5], [0, 0, 2, 1], [2, 4, 5, None]]
    code = """
        import sys, numpy as np, rollstore as rs
        sampler = rs.PrioritizedSampler(rs.Transitions(rs.open(sys.argv[1]).select()), 60_000, 1, num_samples_per_epoch=60_000)
        print(np.rint(np.bincount(*sampler) / 5000).tolist())
    """  # noqa: E501
    assert json.loads(run_python(code, store.path).stdout) == [1, 3, 3, 2, 3]


def test_priorities_seeded_from_sql_can_be_refined_step_by_step(store):
    fill(store, [1, 3])
    store.annotate("priority", "select id, length from episodes")
    np.testing.assert_allclose(shares(sampler_of(rs.Episodes(store.select())), 2), [0.25, 0.75], atol=0.01)
    sampler = sampler_of(rs.Transitions(store.select()))
    np.testing.assert_allclose(shares(sampler, 4), [0.1, 0.3, 0.3, 0.3], atol=0.01)
    sampler.update([[1, 1]], [0.75])
    sampler.save()
    assert [episode["priority"].tolist() for episode in store.select()] == [[1], [3, 0.75, 3]]
    sampler = sampler_of(rs.Episodes(store.select()))
    np.testing.assert_allclose(shares(sampler, 2), np.array([1, 2.25]) / 3.25, atol=0.01)
    sampler.update([[0, 0]], [7])
    sampler.save()
    assert [episode["priority"].tolist() for episode in store.select()] == [[7], [3, 0.75, 3]]


def test_samplers_that_save_do_not_erase_each_other(store):
    data = rs.Transitions(fill(store, [3]))
    one, other = (rs.PrioritizedSampler(data, 8, rank=rank, world_size=2, num_samples_per_epoch=64) for rank in (0, 1))
    assert len(one) == len(other) == 4
    assert list(one) != list(other)
    for sampler, step, value in ((one, 0, 5), (other, 1, 6), (other, 0, 7), (one, 2, 8)):
        sampler.update([[0, step]], [value])
        sampler.save()
    assert store.episode(0)["priority"].tolist() == [7, 6, 8]
