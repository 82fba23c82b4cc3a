"""What it costs to find a window's entries by their times, beside plain windows of the same size."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rollstore as rs
from benchmarks.harness import Timing, header, row

_EPISODES, _STEPS, _BATCH, _TURNS = 200, 1500, 256, 15
_FIELDS = {"joints": rs.Field(axis="joints"), "joints/time": rs.Field(axis="joints", clock=True)}


def _fill(store: rs.Store) -> None:
    """Steps at 30 Hz and joints at 200 Hz, both with a millisecond of jitter."""
    rng, readings = np.random.default_rng(0), _STEPS * 200 // 30
    with store.writer(_FIELDS) as writer:
        for _ in range(_EPISODES):
            times = [np.arange(n) / hz + rng.uniform(-1e-3, 1e-3, n) for n, hz in ((_STEPS, 30), (readings, 200))]
            joints = {"time": times[1], "position": rng.random((readings, 14), np.float32)}
            writer.add({"timestamp": times[0], "state": rng.random((_STEPS, 14), np.float32), "joints": joints})


def _turn(data: rs.Windows, batches: np.ndarray) -> float:
    began = time.perf_counter()
    for indices in batches:
        data.batch(indices)
    return (time.perf_counter() - began) / len(batches)


def run(data: Path) -> Iterator[str]:
    yield header(f"A batch of {_BATCH} windows of 14 floats", "By time", "By steps", "Ratio", "Target")
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as folder:
        _fill(store := rs.open(Path(folder) / "clocks", create=True))
        snapshot, rng = store.select(), np.random.default_rng(1)
        for width in (2, 16):
            steps = np.arange(1 - width, 1)
            timed = rs.Windows(snapshot, {"joints/position": steps / 200}, unit="seconds")
            pair = timed, rs.Windows(snapshot, {"state": steps})
            draws = (rng.integers(len(timed), size=(200, _BATCH)) for _ in itertools.count())
            turns = [[_turn(each, next(draws)) for each in pair] for _ in range(_TURNS + 1)][1:]  # The first warms up.
            by_time, by_steps = (Timing(list(each)) for each in zip(*turns, strict=True))
            ratio = by_time.over(by_steps)
            verdict = f"2x, {'met' if ratio <= 2 else '**missed**'}"
            yield row(f"windows across clocks, {width} entries", by_time, by_steps, f"{ratio:.2g}x", verdict)
