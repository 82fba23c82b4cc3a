"""The cache folder, and keeping it within its size.

Space is freed by punching holes into the copies of remote files, which works whoever has them mapped. So a reader
either holds the cache still, or sees afterwards that `Ledger.evictions` has not changed since it looked at the marks.
"""

import hashlib
import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np

from rollstore import posix
from rollstore.schema.errors import InputError
from rollstore.storage import blocks

DEFAULT_GB = 50
MIRROR, DECODED = ".blocks", ".arrow"
# Older versions remove any file of this name at any time. They expect no holes, so theirs can only be removed whole.
_OLD_MIRROR = ".mirror"
_SPARED_SECONDS = 86400  # A snapshot cannot make a decoded file again, so those are spared for a while.
_TICKS = 64  # of the clock, while as much is added as the cache holds
_LEDGER = struct.Struct("=qqqd")
_descriptors: set[int] = set()  # those that may hold a lock


def folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.environ.get("ROLLSTORE_CACHE") or os.path.join(home, "rollstore"))


def name_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def limit() -> int:
    given = os.environ.get("ROLLSTORE_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError, OverflowError):
        if (size := int(float(given) * 1e9)) > 0:
            return size
    raise InputError(f"ROLLSTORE_CACHE_GB must be a number above 0, got {given!r}")


class Ledger(NamedTuple):
    """What the processes share. room: what may be added under `limit` before the folder is measured again."""

    evictions: int = 0
    room: int = 0
    limit: int = 0
    clock: float = 0.0

    @property
    def mark(self) -> int:
        return int(self.clock) % blocks.MARKS + 1


@contextmanager
def locked(name: str) -> Iterator[int]:
    """A descriptor of a small file in the cache, which nobody else has meanwhile."""
    os.makedirs(folder(), 0o700, exist_ok=True)
    with _opened(os.path.join(folder(), name), os.O_RDWR | os.O_CREAT) as file:
        posix.lock(file)
        yield file


@contextmanager
def _opened(path: str, flags: int = os.O_RDWR) -> Iterator[int]:
    file = os.open(path, flags, 0o666)
    _descriptors.add(file)
    try:
        yield file
    finally:
        posix.unlock(file)  # Closing is not enough while a child that was just forked has a copy.
        _descriptors.discard(file)
        os.close(file)


def _close_inherited() -> None:
    """A child's copies would keep the locks of a parent that is killed, and every reader of the host would wait."""
    while _descriptors:
        os.close(_descriptors.pop())


posix.after_fork(_close_inherited)


@contextmanager
def held(lacking: Callable[[], int], most: int) -> Iterator[tuple[int, int]]:
    """Make room, and let nothing be evicted meanwhile. Yields the ledger's descriptor and the mark for new blocks.

    lacking: gives the bytes that will be added, which an eviction can raise to `most`. It is not re-entrant.
    """
    with ExitStack() as stack:
        with locked("ledger") as file:
            home, bound = stack.enter_context(_opened(folder(), os.O_RDONLY)), limit()
            ledger, size = _read_ledger(file), lacking()
            for needed in (size, most):
                if size and (size > ledger.room or ledger.limit != bound):
                    posix.lock(home)  # It waits for those that are adding, and newcomers wait for the ledger.
                    ledger = _evict(file, ledger._replace(limit=bound), needed)
                    size = lacking()
            if size:
                ledger = ledger._replace(room=ledger.room - size, clock=ledger.clock + min(size / bound, 1) * _TICKS)
                posix.write_at(file, _LEDGER.pack(*ledger), 0)
            posix.lock(home, shared=True)
            stack.callback(os.close, copy := os.dup(file))
        yield copy, ledger.mark


def make_room(size: int) -> None:
    """Call before adding a file of `size` bytes."""
    with held(lambda: size, size):
        pass


def _read_ledger(file: int) -> Ledger:
    if len(content := posix.read_at(file, _LEDGER.size, 0)) == _LEDGER.size:
        return Ledger(*_LEDGER.unpack(content))
    for path in _files(MIRROR):  # Their readers watch a ledger that is gone, so they must never get a hole.
        os.unlink(path)
    posix.write_at(file, _LEDGER.pack(*Ledger()), 0)
    return Ledger()


def _files(*suffixes: str) -> dict[str, os.stat_result]:
    found = {}
    for entry in os.scandir(folder()):
        with suppress(FileNotFoundError):
            if entry.name.endswith(suffixes):
                found[entry.path] = entry.stat()
    return found


def _used() -> int:
    return sum(stat.st_blocks * 512 for stat in _files(MIRROR, _OLD_MIRROR, DECODED).values())


def _can_go_whole(path: str, stat: os.stat_result) -> bool:
    is_stale = stat.st_mtime < time.time() - _SPARED_SECONDS
    return is_stale and not stat.st_blocks if path.endswith(MIRROR) else is_stale or path.endswith(_OLD_MIRROR)


def _evict(file: int, ledger: Ledger, size: int) -> Ledger:
    """Make room for `size` bytes, and if that takes evicting, for a sixteenth of the limit besides."""
    usable = ledger.limit * 63 // 64  # The rest is for the marks, and for the file system's own records.
    if (excess := _used() + size - usable) > 0:
        excess += ledger.limit // 16
        for path, stat in sorted(_files(MIRROR, _OLD_MIRROR, DECODED).items(), key=lambda each: each[1].st_mtime):
            if _can_go_whole(path, stat) and (excess > 0 or not stat.st_blocks):
                with suppress(FileNotFoundError):  # An older version may have been first.
                    os.unlink(path)
                excess -= stat.st_blocks * 512
    if excess > 0:
        ledger = _evict_blocks(file, ledger, excess)
    return ledger._replace(room=usable - _used())


def _evict_blocks(file: int, ledger: Ledger, size: int) -> Ledger:
    """Those that were fetched or announced longest ago go first."""
    paths, counts = [path for path, stat in _files(MIRROR).items() if stat.st_blocks], np.zeros(256, np.int64)
    for path in paths:
        with _opened(path) as copy:
            counts += blocks.count_marks(copy)
    for mark in (np.arange(blocks.MARKS) + ledger.mark) % blocks.MARKS + 1:
        counts[mark], size = min(counts[mark], max(-(-size // blocks.BLOCK), 0)), size - counts[mark] * blocks.BLOCK
    for path in paths:
        with _opened(path) as copy:
            holes = blocks.unmark(copy, counts)
            ledger = ledger._replace(evictions=ledger.evictions + 1)
            posix.write_at(file, _LEDGER.pack(*ledger), 0)  # Readers must learn of it before they can meet a hole.
            try:
                for position, length in holes:
                    posix.punch_hole(copy, position, length)
            except OSError:  # The file system has no holes.
                os.unlink(path)
    return ledger
