"""What 10,000 small commits do to a store that nobody looks after."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rollstore as rs
from benchmarks.harness import duration, header, row

MARKS, LAST = (500, 1000, 3000, 10_000), 400
EPISODE = {"observation": np.ones((21, 4), np.float32), "action": np.ones(20, np.int64), "reward": np.ones(20)}


def _opening(path: str) -> float:
    began = time.perf_counter()
    rs.open(path).select()
    return time.perf_counter() - began


def run(data: Path) -> Iterator[str]:
    """Each figure is the median over the last few hundred commits, since upkeep comes in waves."""
    data.mkdir(parents=True, exist_ok=True)
    yield header("Commits", "A commit", "Opening and selecting", "Files", "On disk", "Episodes' own bytes")
    with tempfile.TemporaryDirectory(dir=data) as folder, (store := rs.open(folder, create=True)).writer() as writer:
        commits, looks = [], []
        for count in range(1, MARKS[-1] + 1):
            began = time.perf_counter()
            writer.add(EPISODE)
            writer.flush()
            commits.append(time.perf_counter() - began)
            if count % 13 == 0 and any(mark - LAST < count <= mark for mark in MARKS):
                files = sum(1 for path in Path(folder).rglob("*") if path.is_file())
                looks.append((_opening(folder), files, store.info()["bytes"]))
            if count in MARKS:
                (opening, files, size), looks = np.median(looks, 0), []
                own = (count - LAST / 2) * sum(values.nbytes for values in EPISODE.values())
                times = map(duration, (statistics.median(commits[-LAST:]), opening))
                yield row(f"{count:,}", *times, f"{files:.0f}", f"{size / 1e6:.1f} MB", f"{own / 1e6:.1f} MB")
        assert len(store) == MARKS[-1]
