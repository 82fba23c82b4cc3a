"""A selection of very many episodes is held in less memory, and is otherwise like any other."""

import pickle
import tracemalloc

import numpy as np
import pytest

import rollstore as rs
from rollstore.read import memory
from rollstore.read.columns import ScalarColumn
from rollstore.read.packed import packed
from rollstore.schema.field import BUILTIN
from tests.support import assert_same, random_store


@pytest.mark.parametrize("name", ["length", "total_reward", "created_at"])
def test_packing_keeps_every_bit(name):
    rng, spec = np.random.default_rng(0), BUILTIN[name]
    bits, present = rng.integers(-(2**63), 2**63, 5000), rng.random(5000) < 0.9
    column = pickle.loads(pickle.dumps(packed(ScalarColumn(spec, bits.view(spec.numpy), present))))
    assert column.values.dtype == spec.numpy and not column.values.flags.writeable
    assert np.array_equal(column.values.view(np.int64), bits) and np.array_equal(column.counts > 0, present)


@pytest.mark.parametrize("where", [None, "id % 3 > 0"])
def test_it_gives_what_a_plain_one_gives(store, monkeypatch, where):
    random_store(store, 0)
    plain = store.select(where)
    monkeypatch.setattr(memory, "MANY_EPISODES", 1)
    small = store.select(where)
    assert small.fingerprint == plain.fingerprint
    for kind in (rs.Transitions, rs.Episodes):
        ours, theirs = pickle.loads(pickle.dumps(kind(small))), kind(plain)
        assert_same(ours.batch(np.arange(len(ours))), theirs.batch(np.arange(len(theirs))))
    assert np.array_equal(small.lengths, plain.lengths)
    assert_same(list(small.split(0.5)[0]), list(plain.split(0.5)[0]))
    assert_same(store.episode(int(plain.ids[1])), plain[1])


def test_a_reader_holds_few_bytes_for_each_episode(store, monkeypatch):
    monkeypatch.setattr(memory, "MANY_EPISODES", 1)
    with store.writer() as writer:
        for _ in range(2000):
            writer.add({"observation": np.zeros((4, 2)), "action": np.zeros(3), "reward": np.ones(3)})
    rs.Transitions(store.select()).batch([0])  # This loads the kernels.
    tracemalloc.start()
    data = rs.Transitions(store.select())
    sampler = rs.EpisodeAwareSampler(data, 4)
    data.batch(next(iter(sampler)))
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    tracemalloc.stop()
    assert sum(trace.size for trace in arrays.traces) < 2000 * 66
