"""How many commits, episodes and bytes a store takes a second, from one writer and from several."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rollstore as rs
from benchmarks import s3
from benchmarks.harness import header, row

SECONDS = 12
# Each load is an episode's steps of 100 bytes, and whether every episode is flushed.
LOADS = {"commits": (20, True), "episodes": (20, False), "bytes": (10_000, False)}


def _write(store: rs.Store, load: str, barrier: Any) -> None:
    steps, flushes = LOADS[load]
    episode = {"action": np.random.default_rng(0).random((steps, 25), np.float32)}
    with store.writer() as writer:
        barrier.wait()
        stop = time.monotonic() + SECONDS
        while time.monotonic() < stop:
            writer.add(episode)
            if flushes:
                writer.flush()


def _rate(store: rs.Store, load: str, writers: int) -> float:
    """Episodes a second, until the last writer has closed."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(writers + 1)
    processes = [context.Process(target=_write, args=(store, load, barrier)) for _ in range(writers)]
    for process in processes:
        process.start()
    barrier.wait()
    began = time.perf_counter()
    for process in processes:
        process.join()
    taken = time.perf_counter() - began
    assert not any(process.exitcode for process in processes)
    return len(store) / taken


def run(data: Path) -> Iterator[str]:
    yield header("A second", "Commits, 1 writer", "Commits, 4 writers", "Episodes of 2 kB, 1 writer", "MB, 1 writer")
    with s3.running(data) as (server, ways):
        for way, options in ({"folder": None} | ways).items():
            rates = []
            for load, writers in (("commits", 1), ("commits", 4), ("episodes", 1), ("bytes", 1)):
                with tempfile.TemporaryDirectory(dir=data) as folder:
                    store = rs.open(server.new_uri() if options else folder, create=True, storage_options=options)
                    rates.append(_rate(store, load, writers))
            yield row(way, *(f"{rate:,.{int(rate < 10)}f}" for rate in rates))
