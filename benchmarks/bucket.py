"""An epoch from a bucket, first with an empty cache and then again, beside a download and an epoch from a folder."""

import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import botocore.config
import botocore.session
import numpy as np
from torch.utils.data import DataLoader

import rollstore as rs
from benchmarks import prepare, s3, sources
from benchmarks.harness import duration, header, row

TURNS, TARGET = 3, 1.5
TUNINGS = [(threads, megabytes << 20) for threads in (8, 16, 32) for megabytes in (2, 8)]


def ten_million(folder: Path) -> None:
    with rs.open(folder / "steps", create=True).writer() as writer:
        for _ in range(10):
            for observation, action, reward in zip(*sources.episodes(), strict=True):
                writer.add({"observation": observation, "action": action, "reward": reward}, terminated=True)


class _Download:
    """Every file of a store, in ranges and in parallel, over connections that stay open. Nothing is synced."""

    def __init__(self, uri: str, options: dict[str, str], data: Path) -> None:
        _, _, self._bucket, self._prefix = uri.split("/", 3)
        self._data, self._client = (
            data,
            botocore.session.Session().create_client(
                "s3",
                options["region"],
                endpoint_url=options["endpoint"],
                aws_access_key_id=options["access_key_id"],
                aws_secret_access_key=options["secret_access_key"],
                config=botocore.config.Config(max_pool_connections=64, response_checksum_validation="when_required"),
            ),
        )

    def seconds(self, threads: int, part: int) -> float:
        def fetch(job: tuple[str, int, int]) -> None:
            key, file, start = job
            reply = self._client.get_object(Bucket=self._bucket, Key=key, Range=f"bytes={start}-{start + part - 1}")
            os.pwrite(file, reply["Body"].read(), start)

        with ExitStack() as stack:
            began, jobs = time.perf_counter(), []
            listing = self._client.get_paginator("list_objects_v2")
            for page in listing.paginate(Bucket=self._bucket, Prefix=self._prefix):
                for each in page["Contents"]:
                    if "/leases/" not in each["Key"]:
                        file = stack.enter_context(tempfile.TemporaryFile(dir=self._data)).fileno()
                        jobs += [(each["Key"], file, start) for start in range(0, each["Size"], part)]
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(fetch, jobs))
            return time.perf_counter() - began


def _epochs(path: str | Path, options: dict[str, str] | None, **sampling: int) -> Iterator[tuple[float, float, float]]:
    """Each epoch's seconds, the first's with opening the store; those of opening; and a sum of what it read."""
    began = time.perf_counter()
    snapshot = rs.open(path, storage_options=options).select()
    opening = time.perf_counter() - began
    data = rs.Transitions(snapshot, fields=["observation", "action", "reward"])
    loader = DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, shuffle=True, **sampling))
    while True:
        total = sum(float(batch["next_observation"][0].sum()) for batch in loader)
        yield time.perf_counter() - began, opening, total
        began = time.perf_counter()


def _row(path: Path, uri: str, options: dict[str, str], data: Path, **sampling: int) -> list[str]:
    download, turns = _Download(uri, options, data), []
    tuning = min(TUNINGS, key=lambda each: download.seconds(*each))
    for _ in range(TURNS):
        with tempfile.TemporaryDirectory(dir=data) as os.environ["ROLLSTORE_CACHE"]:
            pairs = zip(_epochs(path, None, **sampling), _epochs(uri, options, **sampling), strict=True)
            ((local, *_), (first, opening, _)), ((again, _, expected), (second, _, total)) = next(pairs), next(pairs)
        assert total == expected
        copying = download.seconds(*tuning)
        turns.append((copying, local, first, opening, second, first / (copying + local), second / again))
    *times, first_ratio, second_ratio = np.median(turns, 0)
    verdict = "met" if first_ratio <= TARGET else "**missed**"
    return [*map(duration, times), f"{first_ratio:.2f}x, {verdict}", f"{second_ratio:.2f}x"]


def run(data: Path) -> Iterator[str]:
    stores = {
        "10M steps of 17 + 6 floats": (prepare.once(data, ten_million) / "steps", 256, 240_000_000),
        "1M such steps": (prepare.once(data, prepare.arrays) / "steps", 256, 24_000_000),
        "20 MsPacman episodes": (prepare.once(data, prepare.atari) / "atari", 32, 256_000_000),
    }
    times = "Download", "From a folder", "First", "Of that, opening", "Second"
    ratios = f"First over download and folder (target {TARGET}x)", "Second over folder"
    yield header("A shuffled epoch", "On disk", *times, *ratios)
    with s3.running(data) as (server, ways):
        *_, far = ways.values()
        for label, (path, batch_size, memory) in stores.items():
            rs.ingest(rs.open(uri := server.new_uri(), create=True, storage_options=server.options), path)
            size = f"{rs.open(path).info()['bytes'] / 1e6:.0f} MB"
            yield row(label, size, *_row(path, uri, far, data, batch_size=batch_size))
            limited = _row(path, uri, far, data, batch_size=batch_size, memory=memory)
            yield row(f"{label}, `memory=` {memory / 1e6:.0f} MB", size, *limited)
    del os.environ["ROLLSTORE_CACHE"]
