"""Advice to the operating system about mapped files, and the reuse of large buffers."""

import ctypes
import mmap
import os
import sys
import weakref
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

_REUSED_BYTES = range(1 << 20, 256 << 20)
_spare: deque[np.ndarray] = deque(maxlen=4)


@cache
def allowed() -> int:
    """The machine's memory, or the least limit of the process's control groups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, kinds, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if kinds else "memory.max"
            for folder in (Path(group), *Path(group).parents) if kinds in ("", "memory") else ():
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{kinds}{folder}/{name}").read_text()))
    return min(limits)


def advise(mapped: np.ndarray, is_scarce: bool) -> None:
    """Where all fits in memory, huge pages make random reads cheaper. Where not, reading ahead evicts too much."""
    if sys.platform == "linux" and len(mapped):
        for advice in (mmap.MADV_NOHUGEPAGE, mmap.MADV_RANDOM) if is_scarce else (mmap.MADV_HUGEPAGE,):
            _libc().madvise(ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(len(mapped)), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def empty_bytes(size: int) -> np.ndarray:
    """`np.empty`, from the memory of a batch that is gone. Fresh pages would cost a third as much as decoding JPEG."""
    if size not in _REUSED_BYTES:
        return np.empty(size, np.uint8)
    room = None
    with suppress(IndexError):
        for _ in range(len(_spare)):
            if len(room := _spare.pop()) == size:
                break
            _spare.appendleft(room)
    if room is None or len(room) != size:
        room = np.empty(size, np.uint8)
    lent = np.frombuffer(room.data, np.uint8)  # every view and tensor of the batch keeps this one alive
    weakref.finalize(lent, _spare.append, room).atexit = False
    return lent
