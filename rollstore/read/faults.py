"""Surviving a file that is cut short while it is mapped, or a disk that fails to read a page.

Linux answers such a read with SIGBUS, which ends the process. In one of our maps the read gets zeros instead and the
map is marked, so that its reader can raise an error. The signal arrives in the thread that was copying.
"""

import weakref
from typing import Protocol

import numpy as np

from rollstore import posix


class Mapped(Protocol):
    path: str
    bytes: np.ndarray
    faulted: bool


happened: list[str] = []  # the paths of the maps that have faulted
_watched: weakref.WeakSet[Mapped] = weakref.WeakSet()
_handlers: list[object] = []  # They must be kept alive.
_armed: list[bool] = []
posix.after_fork(_armed.clear)


def watch(file: Mapped) -> None:
    _watched.add(file)
    rearm()


def rearm() -> None:
    """Call before reading. A DataLoader's forked worker puts a handler of its own in place of the inherited one."""
    if not _armed:
        _armed.append(True)
        _handlers.append(posix.survive_bus_errors(_mark))


def _mark(address: int) -> bool:
    for file in list(_watched):
        if 0 <= address - file.bytes.ctypes.data < len(file.bytes):
            if not file.faulted:
                happened.append(file.path)
            file.faulted = True
            return True
    return False
