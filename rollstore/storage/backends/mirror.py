"""A remote file's local copy: a sparse file with the same offsets, filled a block at a time.

After the content comes a byte for each block, which is set once the block is on disk. Processes that fetch the
same block write the same bytes, so they need no lock.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from rollstore import posix
from rollstore.schema.errors import StorageError
from rollstore.schema.layout import ramps
from rollstore.storage import cache
from rollstore.storage.backends.s3 import Client, in_parallel

BLOCK = 4096
_REQUEST_BLOCKS = 2048
PROGRESS_SECONDS = 5.0


class Remote(NamedTuple):
    """A data file in a bucket. Such files never change."""

    client: Client
    key: str
    size: int

    @property
    def uri(self) -> str:
        return f"s3://{self.client.bucket}/{self.key}"

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK)

    @property
    def path(self) -> str:
        return os.path.join(cache.folder(), cache.name_of(f"{self.uri} {self.size}") + cache.MIRROR)

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor of the copy, which stays good even if the cache drops the file meanwhile."""
        try:
            os.makedirs(cache.folder(), 0o700, exist_ok=True)
            file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                if os.fstat(file).st_size < self.blocks * (BLOCK + 1):
                    os.ftruncate(file, self.blocks * (BLOCK + 1))
                yield file
            finally:
                os.close(file)
        except OSError as error:
            raise StorageError(f"cannot fetch {self.uri} into the cache {cache.folder()}: {error}") from None

    def read(self, start: int, stop: int) -> bytes:
        with self.opened() as file:
            fill([(self, file, blocks_of(np.array([[start, stop]])))])
            return posix.read_at(file, stop - start, start)


def blocks_of(ranges: np.ndarray) -> np.ndarray:
    """The blocks, in order, that `[n, 2]` ranges of bytes touch."""
    first, stop = ranges[:, 0] // BLOCK, -(-ranges[:, 1] // BLOCK)
    counts = np.where(ranges[:, 1] > ranges[:, 0], stop - first, 0)
    return np.unique(np.repeat(first, counts) + ramps(counts))


def fill(wanted: list[tuple[Remote, int, np.ndarray]]) -> None:
    """Fetch those of the blocks that the open copies lack."""
    requests = []
    for remote, file, blocks in wanted:
        if len(blocks):
            marks = posix.read_at(file, int(blocks[-1] - blocks[0]) + 1, remote.blocks * BLOCK + int(blocks[0]))
            missing = blocks[np.frombuffer(marks, np.uint8)[blocks - blocks[0]] == 0]
            edges = np.flatnonzero((np.diff(missing) > 1) | (missing[1:] % _REQUEST_BLOCKS == 0)) + 1
            requests += [(remote, file, int(run[0]), len(run)) for run in np.split(missing, edges) if len(run)]
    if not requests:
        return
    cache.make_room(BLOCK * sum(count for *_, count in requests))
    _progress.resume()
    in_parallel(_fetch, requests)
    for file in {file for _, file, _, _ in requests}:
        posix.sync(file)  # Otherwise a crash could leave marks without their blocks.
    for remote, file, first, count in requests:
        posix.write_at(file, b"\1" * count, remote.blocks * BLOCK + first)


def _fetch(request: tuple[Remote, int, int, int]) -> None:
    remote, file, first, count = request
    start, stop = first * BLOCK, min((first + count) * BLOCK, remote.size)
    content = remote.client.get_range(remote.key, start, stop)
    if len(content) != stop - start:
        raise StorageError(f"{remote.uri} is cut short; run `rollstore verify`")
    posix.write_at(file, content, start)
    _progress.add(len(content), remote)


class _Progress:
    """A line on standard error for every few seconds of waiting. Lines suit logs, and ranks that share a terminal."""

    def __init__(self) -> None:
        self._bytes, self._waited, self._said, self._since = 0, 0.0, 0.0, 0.0

    def resume(self) -> None:
        self._since = time.monotonic()

    def add(self, size: int, remote: Remote) -> None:
        now = time.monotonic()
        self._bytes, self._waited, self._since = self._bytes + size, self._waited + now - self._since, now
        if self._waited - self._said > PROGRESS_SECONDS:
            self._said, store = self._waited, remote.uri.rsplit("/", 3)[0]
            done = f"{self._bytes / 1e6:,.0f} MB in {self._waited:.0f} s"
            print(f"rollstore: fetching from {store} into {cache.folder()}: {done}", file=sys.stderr, flush=True)


_progress = _Progress()
