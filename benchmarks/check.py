"""What `rollstore.open(check=True)` costs: a first and a second shuffled epoch, beside the same without it."""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import rollstore as rs
from benchmarks import prepare, sources
from benchmarks.harness import duration, header, row

_RUNS = 5


def _epochs(path: Path, check: bool, batch: int) -> list[float]:
    """Seconds for opening, and for each of two epochs."""
    marks = [time.perf_counter()]
    data = rs.Transitions(rs.open(path, check=check).select(), fields=["observation", "action", "reward"])
    marks.append(time.perf_counter())
    for _ in range(2):
        for indices in rs.EpisodeAwareSampler(data, batch, shuffle=True):
            data.batch(indices)
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]


def run(data: Path) -> Iterator[str]:
    yield header("Without the check, and with it", "Opening", "First epoch", "Second")
    for label, path, batch in (
        ("1M steps of 17 + 6 floats", prepare.once(data, prepare.arrays) / "steps", sources.BATCH),
        ("20 MsPacman episodes", prepare.once(data, prepare.atari) / "atari", 32),
    ):
        runs = [[_epochs(path, check, batch) for check in (False, True)] for _ in range(_RUNS)]
        without, checked = (map(statistics.median, zip(*each, strict=True)) for each in zip(*runs, strict=True))
        yield row(label, *(f"{duration(a)} and {duration(b)}" for a, b in zip(without, checked, strict=True)))
