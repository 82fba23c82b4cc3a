"""How much memory there is for mapped files, and the reuse of large buffers."""

import weakref
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from rollstore import posix

_REUSED_BYTES = range(1 << 20, 256 << 20)
_spare: deque[np.ndarray] = deque(maxlen=4)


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


def empty_bytes(size: int) -> np.ndarray:
    """`np.empty`, from the memory of a batch that is gone. Fresh pages would cost a third as much as decoding JPEG."""
    if size not in _REUSED_BYTES:
        return np.empty(size, np.uint8)
    room = _take_spare(size)
    lent = np.frombuffer(room.data, np.uint8)  # Every view and tensor of the batch keeps this array alive.
    weakref.finalize(lent, _spare.append, room).atexit = False
    return lent


def _take_spare(size: int) -> np.ndarray:
    with suppress(IndexError):  # Another thread took the last one.
        for _ in range(len(_spare)):
            if len(room := _spare.pop()) == size:
                return room
            _spare.appendleft(room)
    return np.empty(size, np.uint8)
