"""What 10,000 small commits do to a store that nobody looks after."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import rollstore as rs
from benchmarks.harness import duration, header, row

AGES, TURNS, COMMITS = (100, 1000, 10_000), 30, 13
EPISODE = {"observation": np.ones((21, 4), np.float32), "action": np.ones(20, np.int64), "reward": np.ones(20)}


def _commit(writer: rs.Writer, count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        writer.add(EPISODE)
        writer.flush()
    return (time.perf_counter() - began) / count


def _turn(store: rs.Store, writer: rs.Writer) -> tuple[float, ...]:
    committing = _commit(writer, COMMITS)
    time.sleep(0.2)  # for its upkeep to end
    began = time.perf_counter()
    episodes = len(rs.open(store.path).select())
    opening = time.perf_counter() - began
    files = sum(path.is_file() for path in Path(store.path).rglob("*"))
    return committing, opening, files, store.info()["bytes"], episodes * sum(each.nbytes for each in EPISODE.values())


def run(data: Path) -> Iterator[str]:
    """Stores of several ages take turns at a few hundred more commits."""
    data.mkdir(parents=True, exist_ok=True)
    yield header("After commits", "A commit", "Opening and selecting", "Files", "On disk", "Of which arrays")
    with tempfile.TemporaryDirectory(dir=data) as folder, ExitStack() as stack:
        stores = [rs.open(f"{folder}/{age}", create=True) for age in AGES]
        writers = [stack.enter_context(store.writer()) for store in stores]
        for writer, age in zip(writers, AGES, strict=True):
            _commit(writer, age)
        turns = [list(map(_turn, stores, writers)) for _ in range(TURNS)]
    for age, (*times, files, size, own) in zip(AGES, np.median(turns, 0), strict=True):
        yield row(f"{age:,}", *map(duration, times), f"{files:.0f}", f"{size / 1e6:.1f} MB", f"{own / 1e6:.1f} MB")
