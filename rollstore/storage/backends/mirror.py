"""Fetching blocks of remote files into their copies in the cache.

Processes that fetch the same block write the same bytes, so they need not take turns.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from rollstore import posix
from rollstore.schema.errors import StorageError
from rollstore.storage import cache
from rollstore.storage.backends.s3 import THREADS, Client, in_parallel
from rollstore.storage.blocks import BLOCK, blocks_of, read_marks, runs_of, write_marks

_REQUEST_BLOCKS = 256, 2048  # A long run is cut into parts of a size between these, so that all threads have work.
_GAP_BLOCKS = 32  # A longer gap takes more time than another request.
_OPEN_FILES = 64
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
    def opened(self, create: bool = False) -> Iterator[int]:
        """A descriptor of the copy. Call it while the cache is held.

        create: only for a first look at the marks. Later, a new file would pass for the one that had the blocks.
        """
        file = os.open(self.path, os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
        try:
            if os.fstat(file).st_size < self.blocks * (BLOCK + 1):
                os.ftruncate(file, self.blocks * (BLOCK + 1))
            yield file
        finally:
            os.close(file)

    def read(self, start: int, stop: int) -> bytes:
        with fetched({self: blocks_of(np.array([start]), np.array([stop - start]))}), self.opened() as file:
            return posix.read_at(file, stop - start, start)


Wanted = Mapping[Remote, np.ndarray]  # each file's blocks, in order


class Fetched(NamedTuple):
    ledger: int  # a descriptor
    size: int  # the bytes that were lacking


@contextmanager
def fetched(wanted: Wanted) -> Iterator[Fetched]:
    """Fetch those of the blocks that the cache lacks. All of them stay there during the `with`."""
    runs: dict[Remote, np.ndarray] = {}

    def lacking() -> int:
        runs.update(_bridged({remote: runs_of(_missing(remote, blocks)) for remote, blocks in wanted.items()}))
        return BLOCK * sum(int(np.diff(each).sum()) for each in runs.values())

    with _reported(wanted), cache.held(lacking, BLOCK * (sum(map(len, wanted.values())) * 9 // 8)) as (ledger, mark):
        remotes = list(wanted)
        for first in range(0, len(remotes), _OPEN_FILES):
            with ExitStack() as stack:
                files = {each: stack.enter_context(each.opened()) for each in remotes[first : first + _OPEN_FILES]}
                _fill(files, runs)
                for remote, file in files.items():
                    write_marks(file, np.concatenate([runs[remote], runs_of(wanted[remote])]), mark)
        yield Fetched(ledger, BLOCK * sum(int(np.diff(each).sum()) for each in runs.values()))


def lacks(wanted: Wanted) -> bool:
    with _reported(wanted), cache.locked("ledger"):
        return any(len(_missing(remote, blocks)) for remote, blocks in wanted.items())


@contextmanager
def _reported(wanted: Wanted) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = next(iter(wanted)).uri if wanted else "anything"
        raise StorageError(f"cannot fetch {what} into the cache {cache.folder()}: {error}") from None


def _missing(remote: Remote, blocks: np.ndarray) -> np.ndarray:
    with remote.opened(create=True) as file:
        if not len(blocks):
            return blocks
        return blocks[read_marks(file, int(blocks[0]), int(blocks[-1]) + 1)[blocks - blocks[0]] == 0]


def _bridged(runs: dict[Remote, np.ndarray]) -> dict[Remote, np.ndarray]:
    """Runs joined across the smallest gaps, as long as that adds no more than an eighth."""
    gaps = {remote: each[1:, 0] - each[:-1, 1] for remote, each in runs.items()}
    sizes = np.bincount(np.concatenate([[0], *(each[each <= _GAP_BLOCKS] for each in gaps.values())]))
    spare = sum(np.diff(each).sum() for each in runs.values()) // 8
    widest = np.searchsorted(np.cumsum(sizes * np.arange(len(sizes))), spare, "right") - 1
    joined = {remote: 2 * np.flatnonzero(each <= widest) for remote, each in gaps.items()}
    return {remote: np.delete(runs[remote], [at + 1, at + 2]).reshape(-1, 2) for remote, at in joined.items()}


def _fill(files: dict[Remote, int], runs: dict[Remote, np.ndarray]) -> None:
    step = int(np.clip(sum(np.diff(runs[remote]).sum() for remote in files) // (2 * THREADS), *_REQUEST_BLOCKS))
    requests = [
        (remote, file, first, min(step, stop - first))
        for remote, file in files.items()
        for start, stop in runs[remote].tolist()
        for first in range(start, stop, step)
    ]
    _progress.resume()
    in_parallel(_fetch, requests)
    in_parallel(posix.sync, {file for _, file, _, _ in requests})  # A crash must not leave marks without their blocks.


def _fetch(request: tuple[Remote, int, int, int]) -> None:
    remote, file, first, count = request
    start, stop = first * BLOCK, min((first + count) * BLOCK, remote.size)
    content = remote.client.get_range(remote.key, start, stop)
    if len(content) != stop - start:
        raise StorageError(f"{remote.uri} is cut short; run `rollstore verify`")
    posix.write_at(file, content, start)
    posix.begin_sync(file, start, len(content))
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
