"""Each dataset equals its slow reference over random schemas and lengths, however the store is read."""

import numpy as np
import pytest

import rollstore as rs
from tests import reference
from tests.reference import without_full_masks
from tests.support import SPARSE_FIELDS, assert_holds, assert_same, random_store, sparse_store

TIMED = ["observation/state", "observation/camera", "action", "reward", "extra", "late", "note"]


@pytest.fixture(params=range(6))
def case(request, store, read_path, cache):
    episodes = random_store(store, request.param)
    store = read_path(store)
    snapshot = store.select("id % 5 != 1")
    assert bool(list(cache.iterdir())) == (read_path.name == "cached")
    if read_path.name == "straddling":
        column = snapshot._selection.columns["reward"]
        assert any(offset + count > column.pages.pages[page].entries for page, offset, count in column.rows)
    return snapshot, [episode for episode in episodes if episode["id"] % 5 != 1], np.random.default_rng(request.param)


def compare(data, items, rng):
    assert len(data) == len(items)
    indices = [*rng.permutation(len(items)), *rng.integers(len(items), size=260)]  # more than are gathered at once
    assert_same(without_full_masks(data.batch(indices)), without_full_masks(reference.batch(items, indices)))
    assert_same(rs.collate([data[index] for index in indices[:5]]), data.batch(indices[:5]))


def test_snapshot_items(case):
    snapshot, episodes, _ = case
    for got, given in zip(snapshot, episodes, strict=True):
        assert_holds(got, given)
        assert ("extra" in got) == ("extra" in given)


def test_transitions(case):
    snapshot, episodes, rng = case
    for n_step, frame_stack in ((1, 1), (3, 1), (2, 4)):
        data = rs.Transitions(snapshot, n_step, 0.5, frame_stack, fields=TIMED)
        compare(data, reference.transitions(episodes, TIMED, n_step, 0.5, frame_stack), rng)


@pytest.mark.parametrize("pad", [True, False])
def test_windows(case, pad):
    snapshot, episodes, rng = case
    scattered = {name: rng.integers(-3, 4, rng.integers(1, 5)).tolist() for name in TIMED}
    compare(rs.Windows(snapshot, scattered, pad), reference.windows(episodes, scattered, pad), rng)
    data = rs.Windows(snapshot, range(-1, 5), pad, fields=TIMED)
    compare(data, reference.windows(episodes, dict.fromkeys(TIMED, range(-1, 5)), pad), rng)


def test_episodes(case):
    snapshot, episodes, rng = case
    pads = {"prompt": rs.Pad(1, "left"), "extra": rs.Pad(1), "observation/camera": rs.Pad(9, "left")}
    data, packed = rs.Episodes(snapshot, pads), rs.Episodes(snapshot, packed=True)
    indices = rng.integers(len(episodes), size=7)
    batch, flat, chosen = data.batch(indices), packed.batch(indices), [episodes[index] for index in indices]
    for name in [*TIMED, "prompt"]:
        like = name if name.startswith(("observation", "prompt")) else "action"
        lengths = [len(episode[like]) for episode in chosen]
        pad = pads.get(name, rs.Pad(0, "left" if name == "observation/state" else "right"))
        values, mask = reference.padded(episodes, chosen, name, max(lengths), pad.value, pad.side)
        assert_same([batch[name], batch[f"{name}_mask"]], [values, mask], name)
        rows, _ = reference.padded(episodes, chosen, name, max(lengths))
        rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        assert_same(
            flat[name], [text for row in rows for text in row] if name == "note" else np.concatenate(rows), name
        )
    assert batch["task"] == [episode["task"] for episode in chosen]
    assert batch["level"].tolist() == [episode.get("level", 0) for episode in chosen]
    assert batch["level_mask"].tolist() == ["level" in episode for episode in chosen]
    assert_same(rs.collate([data[index] for index in indices]), batch)
    assert_same(rs.collate([packed[index] for index in indices]), flat)


SPARSE = ["observation/points", "observation/state", "observation/wrist", "boxes", "action", "reward", "note", "words"]


@pytest.fixture(params=range(3))
def sparse_case(request, store, read_path):
    episodes = [episode for episode in sparse_store(store, request.param) if episode["id"] % 5 != 4]
    snapshot = read_path(store).select("id % 5 != 4")
    return snapshot, reference.Sparse(episodes, SPARSE_FIELDS), np.random.default_rng(request.param)


def compare_sparse(data, slow, items, rng):
    assert len(data) == len(items)
    for indices in (rng.permutation(len(items)).tolist(), *rng.integers(len(items), size=(3, 2)).tolist()):
        got = {
            name: each for name, each in data.batch(indices).items() if name not in ("key", "terminated", "discount")
        }
        assert_same(without_full_masks(got), without_full_masks(slow.batch(items, indices)))
        assert_same(rs.collate([data[index] for index in indices[:6]]), data.batch(indices[:6]))


def test_sparse_transitions_and_windows(sparse_case):
    snapshot, slow, rng = sparse_case
    for n_step, frame_stack in ((1, 1), (3, 1), (2, 3)):
        data = rs.Transitions(snapshot, n_step, 0.5, frame_stack, fields=SPARSE)
        compare_sparse(data, slow, slow.transitions(SPARSE, n_step, 0.5, frame_stack), rng)
    offsets = {name: rng.integers(-3, 4, rng.integers(1, 5)).tolist() for name in SPARSE}
    compare_sparse(rs.Windows(snapshot, offsets), slow, slow.windows(offsets), rng)


@pytest.mark.parametrize("side", ["left", "right"])
def test_sparse_episodes(sparse_case, side):
    snapshot, slow, rng = sparse_case
    pads = {name: rs.Pad(int(rng.integers(2)), side) for name in [*SPARSE, "scan"]}
    data, packed = rs.Episodes(snapshot, pads), rs.Episodes(snapshot, pads, packed=True)
    indices = rng.integers(len(slow.episodes), size=7)
    batch, flat, chosen = data.batch(indices), packed.batch(indices), [slow.episodes[index] for index in indices]
    for name, pad in pads.items():
        like = "observation/points" if name.startswith("observation") else name if name == "scan" else "action"
        rows = [[slow.entry(episode, name, step) for step in range(len(episode[like]))] for episode in chosen]
        gaps = [[(None, False)] * (max(map(len, rows)) - len(row)) for row in rows]
        padded = [gap + row if side == "left" else row + gap for row, gap in zip(rows, gaps, strict=True)]
        values, mask = slow.arrays(name, padded, pad.value)
        values = [episode[name] for episode in chosen] if name in ("note", "words") else values
        assert_same([batch[name], batch[f"{name}_mask"]], [values, mask], name)
        values, mask = slow.arrays(name, [pair for row in rows for pair in row], pad.value)
        assert_same([flat[name], flat.get(f"{name}_mask", np.ones_like(mask))], [values, mask], name)
    assert_same(rs.collate([data[index] for index in indices]), batch)
    assert_same(rs.collate([packed[index] for index in indices]), flat)
    for whole, dataset in ((batch, data), (flat, packed)):
        (first, second), alone = next(iter(rs.MiniBatchIterator([whole], 4, 2))), dataset.batch(indices[4:])
        for name in ("observation/points", "boxes", "scan", "reward"):
            assert_same(second[name][second[f"{name}_mask"]], alone[name][alone[f"{name}_mask"]], name)
        assert len(first["key"]) == 4
