"""How time and memory grow with the store. Whatever must begin afresh runs as `python -m benchmarks.growth ...`."""

import json
import os
import statistics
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
from benchmarks.harness import ROOT, duration, forget, header, private_mb, race, row


def _read(data: Any, seconds: float) -> None:
    stop = time.perf_counter() + seconds
    for draw in rs.EpisodeAwareSampler(data, 256, shuffle=True, seed=os.getpid()):
        data.batch(draw)
        if time.perf_counter() > stop:
            break


def _probe(path: Path) -> Any:
    _read(rs.Transitions(rs.open(path.with_name("tiny")).select()), 0)  # imports and kernels
    before, began = private_mb(), time.perf_counter()
    data = rs.Transitions(rs.open(path).select())
    data.batch([0])
    opening = time.perf_counter() - began
    _read(data, 2)
    alone = private_mb() - before
    sampler = rs.EpisodeAwareSampler(data, 256, shuffle=True)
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
    yield header("Store", "On disk", "A batch of 256", "Opening", "Private memory", "With 2 forked workers")
    for (name, (episodes, length)), timing in zip(prepare.GROWTH.items(), times.values(), strict=True):
        opening, alone, shared = np.median([_fresh(folder / name) for _ in range(3)], 0)
        size = rs.open(folder / name).info()["bytes"] / 1e6
        memory = f"{alone:.0f} MB", f"{shared:.0f} MB"
        yield row(f"{episodes:,} episodes of {length:,}", f"{size:,.0f} MB", timing, duration(opening), *memory)
    command, runs = [sys.executable, "-m", "rollstore_cli", "query", folder / "tiny", "select count(*) from steps"], []
    for _ in range(7):
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        runs.append(time.perf_counter() - began)
    yield f"\n`rollstore query` on a small store answers in {duration(statistics.median(runs))}."


if __name__ == "__main__":
    print(json.dumps(_probe(Path(sys.argv[1]))))
