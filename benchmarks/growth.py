"""How time and memory grow with the store. Whatever must begin afresh runs as `python -m benchmarks.growth ...`."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

import rollstore as rs
from benchmarks import prepare
from benchmarks.harness import ROOT, duration, header, private_mb, race, row

LIMIT = 1 << 30


def _batches(data: Any, seconds: float) -> list[float]:
    times, stop = [], time.perf_counter() + seconds
    for draw in rs.EpisodeAwareSampler(data, 256, shuffle=True, seed=os.getpid()):
        began = time.perf_counter()
        data.batch(draw)
        times.append(time.perf_counter() - began)
        if began > stop:
            break
    return times


def _probe(kind: str, path: Path) -> Any:
    _batches(rs.Transitions(rs.open(path.with_name("tiny")).select()), 0)  # imports and kernels
    before, began = private_mb(), time.perf_counter()
    data = rs.Transitions(rs.open(path).select())
    data.batch([0])
    opening = time.perf_counter() - began
    if kind == "cold":
        times = _batches(data, 20)
        return times[0], sum(each for each in times if each > 0.001), statistics.median(times[-20:])
    _batches(data, 2)
    alone = private_mb() - before
    sampler = rs.EpisodeAwareSampler(data, 256, shuffle=True)
    batches = iter(DataLoader(data, batch_sampler=sampler, num_workers=2, multiprocessing_context="fork"))
    for _ in range(1000):
        next(batches)
    return opening, alone, private_mb() + sum(private_mb(worker.pid) for worker in batches._workers) - before


def _fresh(kind: str, path: Path, group: Path | None = None) -> Any:
    def enter() -> None:
        if group:
            (group / "cgroup.procs").write_text(str(os.getpid()))

    command = [sys.executable, "-m", "benchmarks.growth", kind, path]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=ROOT, preexec_fn=enter).stdout)


def _forget(path: Path) -> None:
    """Drop a store's files from the page cache."""
    for file in path.glob("*.lance/data/*"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def _limited() -> Iterator[Path | None]:
    """A control group inside this process's own, with a memory limit, if the system lets us make one."""
    own = {line.split(":")[1]: line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().splitlines()}
    kind, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path(f"/sys/fs/cgroup/{kind}{own[kind]}/rollstore-benchmark-{os.getpid()}")
    try:
        group.mkdir()
        (group / limit).write_text(str(LIMIT))
    except OSError:
        yield None
    else:
        yield group
    finally:
        if group.exists():
            group.rmdir()


def run(data: Path) -> Iterator[str]:
    folder = prepare.once(data, prepare.growth)
    if not (folder / "tiny").exists():
        rs.ingest(folder / "tiny", "CartPole-v1", seed=0)
    for name in prepare.GROWTH:  # as a reader finds them, and not as their writer left the page cache
        _forget(folder / name)
    times = race([f"ours.growth:{name}" for name in prepare.GROWTH], folder)
    yield header("Store", "On disk", "A batch of 256", "Opening", "Private memory", "With 2 forked workers")
    for (name, (episodes, length)), timing in zip(prepare.GROWTH.items(), times.values(), strict=True):
        opening, alone, shared = np.median([_fresh("warm", folder / name) for _ in range(3)], 0)
        size = rs.open(folder / name).info()["bytes"] / 1e6
        memory = f"{alone:.0f} MB", f"{shared:.0f} MB"
        yield row(f"{episodes:,} episodes of {length:,}", f"{size:,.0f} MB", timing, duration(opening), *memory)
    yield "\n" + header("100M steps, from a cold page cache", "First batch", "In slow batches", "A batch after 20 s")
    with _limited() as group:
        for label, limit in (("all fits in memory", None), (f"{LIMIT >> 30} GiB allowed", group)):
            _forget(folder / "100M")
            if limit is None and "allowed" in label:
                yield f"| {label}: not measured, since no control group could be made | | | |"
            else:
                yield row(label, *map(duration, _fresh("cold", folder / "100M", limit)))
    command, runs = [sys.executable, "-m", "rollstore_cli", "query", folder / "tiny", "select count(*) from steps"], []
    for _ in range(7):
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        runs.append(time.perf_counter() - began)
    yield f"\n`rollstore query` on a small store answers in {duration(statistics.median(runs))}."


if __name__ == "__main__":
    print(json.dumps(_probe(sys.argv[1], Path(sys.argv[2]))))
