"""Surviving a file that is cut short while it is mapped, or a disk that fails to read a page.

Linux answers such a read with SIGBUS, which ends the process. For an address in one of our maps, the handler here
puts a page of zeros in its place and notes the map, so that the read finishes and its caller can raise an error.
The signal arrives in the thread that was copying, and never inside the interpreter's own work.
"""

import ctypes
import mmap
import platform
import signal
import sys
import weakref
from functools import cache
from typing import Any

_SA_SIGINFO, _MAP_FIXED = 4, 0x10
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


happened: list[str] = []  # the paths of the maps that have faulted
_watched: weakref.WeakSet[Any] = weakref.WeakSet()
_previous = _Action()


def watch(file: Any) -> None:
    """file: has a `path`, its mapped `bytes`, and a flag `faulted`."""
    _watched.add(file)
    _install()


@cache
def _install() -> Any:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return None
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_size_t

    def handle(_: int, info: Any, __: Any) -> None:
        address = info[2]  # si_addr
        for file in list(_watched):
            if 0 <= address - file.bytes.ctypes.data < len(file.bytes):
                page, flags = address & -mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
                size, start = ctypes.c_size_t(mmap.PAGESIZE), ctypes.c_size_t(0)
                if libc.mmap(ctypes.c_void_p(page), size, mmap.PROT_READ, flags, -1, start) == page:
                    if not file.faulted:
                        happened.append(file.path)
                    file.faulted = True
                    return
        libc.sigaction(signal.SIGBUS, ctypes.byref(_previous), None)  # not ours: whoever had the signal gets it
        signal.raise_signal(signal.SIGBUS)

    handler = _Handler(handle)
    action = _Action(handler=ctypes.cast(handler, ctypes.c_void_p), flags=_SA_SIGINFO)
    libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_previous))
    return handler  # the cache keeps it alive
