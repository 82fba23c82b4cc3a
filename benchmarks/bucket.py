"""An epoch from a bucket, first with an empty cache and then again, beside one from a folder."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

import rollstore as rs
from benchmarks import prepare, s3
from benchmarks.harness import duration, header, row

TURNS = 5


def _epochs(path: str | Path, options: dict[str, str] | None, batch_size: int) -> Iterator[tuple[float, float]]:
    """Each epoch's seconds, the first's with opening the store, and a sum of what it read."""
    began = time.perf_counter()
    snapshot = rs.open(path, storage_options=options).select()
    data = rs.Transitions(snapshot, fields=["observation", "action", "reward"])
    loader = DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, batch_size, shuffle=True))
    while True:
        total = sum(float(batch["next_observation"][0].sum()) for batch in loader)
        yield time.perf_counter() - began, total
        began = time.perf_counter()


def run(data: Path) -> Iterator[str]:
    stores = {
        "1M steps of 17 + 6 floats": (prepare.once(data, prepare.arrays) / "steps", 256),
        "20 MsPacman episodes": (prepare.once(data, prepare.atari) / "atari", 32),
    }
    yield header("A shuffled epoch", "On disk", "From a folder", "First", "Second", "Second over folder")
    with s3.running(data) as (server, ways):
        for label, (path, batch_size) in stores.items():
            rs.ingest(rs.open(uri := server.new_uri(), create=True, storage_options=server.options), path)
            for way, options in ways.items():
                turns = []
                for _ in range(TURNS):
                    with tempfile.TemporaryDirectory(dir=data) as os.environ["ROLLSTORE_CACHE"]:
                        pairs = zip(_epochs(path, None, batch_size), _epochs(uri, options, batch_size), strict=True)
                        (_, (first, _)), ((local, expected), (second, total)) = next(pairs), next(pairs)
                    assert total == expected
                    turns.append((local, first, second, second / local))
                *times, ratio = np.median(turns, 0)
                size = rs.open(path).info()["bytes"] / 1e6
                yield row(f"{label}, {way}", f"{size:.0f} MB", *map(duration, times), f"{ratio:.2f}x")
    del os.environ["ROLLSTORE_CACHE"]
