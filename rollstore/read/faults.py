"""Surviving a file that is cut short while it is mapped, or a disk that fails to read a page.

Linux answers such a read with SIGBUS, which ends the process. In one of our maps the read gets zeros instead and the
map is marked, so that its reader can raise an error. The signal arrives in the thread that was copying.
"""

import weakref
from functools import cache
from typing import Protocol

import numpy as np

from rollstore import posix


class Mapped(Protocol):
    path: str
    bytes: np.ndarray
    faulted: bool


happened: list[str] = []  # the paths of the maps that have faulted
_watched: weakref.WeakSet[Mapped] = weakref.WeakSet()
_install_once = cache(posix.survive_bus_errors)  # The cache also keeps the handler alive.


def watch(file: Mapped) -> None:
    _watched.add(file)
    _install_once(_mark)


def _mark(address: int) -> bool:
    for file in list(_watched):
        if 0 <= address - file.bytes.ctypes.data < len(file.bytes):
            if not file.faulted:
                happened.append(file.path)
            file.faulted = True
            return True
    return False
