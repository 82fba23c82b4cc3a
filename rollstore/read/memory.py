"""How much memory there is for mapped files, and the reuse of large buffers."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from rollstore import posix

MANY_EPISODES = 1 << 16  # From here on, tables with a row for each are worth some time to shrink.
_LEAST_REUSED, _MOST_REUSED = 1 << 20, 256 << 20  # bytes


@cache
def allowed() -> int:
    """The machine's memory, or the least limit of the process's control groups."""
    limits = [posix.physical_memory()]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, kinds, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if kinds else "memory.max"
            for folder in (Path(group), *Path(group).parents) if kinds in ("", "memory") else ():
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{kinds}{folder}/{name}").read_text()))
    return min(limits)


@contextmanager
def giving_back(episodes: int) -> Iterator[None]:
    """For work on tables of this many episodes, of which allocators would keep as much again as the result takes."""
    if episodes < MANY_EPISODES:
        yield
        return
    with posix.returning_memory():
        yield
    pa.default_memory_pool().release_unused()
    posix.trim_heap()


class Buffers:
    """Large arrays from the memory of those that are gone. Fresh pages would cost a third as much as decoding JPEG."""

    def __init__(self, kept: int) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=kept)

    def empty_bytes(self, size: int) -> np.ndarray:
        if not _LEAST_REUSED <= size < _MOST_REUSED:
            return np.empty(size, np.uint8)
        room = self._take(size)
        lent = np.frombuffer(room.data, np.uint8, size)  # Every view and tensor of it keeps this array alive.
        weakref.finalize(lent, self._spare.append, room).atexit = False
        return lent

    def _take(self, size: int) -> np.ndarray:
        """Padded batches differ in width, so a larger buffer will do."""
        with suppress(IndexError):  # Another thread took the last one.
            for _ in range(len(self._spare)):
                if size <= len(room := self._spare.pop()) < 2 * size:
                    return room
                self._spare.appendleft(room)
        return np.empty(size, np.uint8)

    def clear(self) -> None:
        self._spare.clear()


empty_bytes = Buffers(8).empty_bytes  # for batches
