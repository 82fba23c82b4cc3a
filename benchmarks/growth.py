"""How time and memory grow with the store. Whatever must begin afresh runs as `python -m benchmarks.growth ...`."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

import rollstore as rs
from benchmarks import prepare
from benchmarks.harness import ROOT, duration, forget, header, private_mb, race, row, verdict


def _sampler(data: Any) -> Any:
    return rs.EpisodeAwareSampler(data, 256, shuffle=True, seed=os.getpid())


def _read(data: Any, sampler: Any, seconds: float) -> None:
    stop = time.perf_counter() + seconds
    for draw in sampler:
        data.batch(draw)
        if time.perf_counter() > stop:
            break


def _probe(path: Path) -> Any:
    """The store and the sampler are kept, as a training script keeps them."""
    tiny = rs.Transitions(rs.open(path.with_name("tiny")).select())
    _read(tiny, _sampler(tiny), 0)  # imports and kernels
    before, began = private_mb(), time.perf_counter()
    store = rs.open(path)
    data = rs.Transitions(store.select())
    data.batch([0])
    opening = time.perf_counter() - began
    _read(data, sampler := _sampler(data), 2)
    alone = private_mb() - before
    batches = iter(DataLoader(data, batch_sampler=sampler, num_workers=2, multiprocessing_context="fork"))
    for _ in range(1000):
        next(batches)
    return opening, alone, private_mb() + sum(private_mb(worker.pid) for worker in batches._workers) - before


def _fresh(path: Path) -> Any:
    command = [sys.executable, "-m", "benchmarks.growth", path]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=ROOT).stdout)


def run(data: Path) -> Iterator[str]:
    folder = prepare.once(data, prepare.growth)
    if not (folder / "tiny").exists():
        rs.ingest(folder / "tiny", "CartPole-v1", seed=0)
    for name in prepare.GROWTH:  # as a reader finds them, and not as their writer left the page cache
        forget(folder / name)
    times = race([f"ours.growth:{name}" for name in prepare.GROWTH], folder)
    yield header("Store", "On disk", "A batch of 256", "Opening", "Private memory", "Target", "With 2 forked workers")
    for (name, (episodes, length)), timing in zip(prepare.GROWTH.items(), times.values(), strict=True):
        opening, alone, shared = np.median([_fresh(folder / name) for _ in range(3)], 0)
        size = rs.open(folder / name).info()["bytes"] / 1e6
        memory = f"{alone:.0f} MB", verdict("80 MB", alone <= 80), f"{shared:.0f} MB"
        yield row(f"{episodes:,} episodes of {length:,}", f"{size:,.0f} MB", timing, duration(opening), *memory)


if __name__ == "__main__":
    print(json.dumps(_probe(Path(sys.argv[1]))))
