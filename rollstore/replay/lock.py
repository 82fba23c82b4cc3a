"""The lock that every public method of a buffer takes."""

import threading
import weakref
from typing import Any, NoReturn

from rollstore import posix
from rollstore.schema.errors import InputError

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Enter `held`, which is the interpreter's own lock, since one written in Python would slow every step."""

    def __init__(self) -> None:
        self.held: Any = threading.RLock()
        _locks.add(self)


class _Refusal:
    """In a forked process, it stands for a lock that nobody is left to release."""

    def __enter__(self) -> NoReturn:
        raise InputError(
            "another thread was using the replay buffer when this process was forked; make a new one on the same store"
        )

    def __exit__(self, *_: object) -> None:
        pass


def _after_fork() -> None:
    for lock in list(_locks):
        if not isinstance(lock.held, _Refusal) and lock.held.acquire(blocking=False):
            lock.held.release()
        else:
            lock.held = _Refusal()


posix.after_fork(_after_fork)
