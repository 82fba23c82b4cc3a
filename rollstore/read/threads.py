"""The threads that decode and copy frames, and announce scattered reads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from rollstore import posix


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_cores(), "rollstore_decode")


@cache
def _cores() -> int:
    return min(8, posix.cores())


posix.after_fork(_pool.cache_clear)


def run_all(tasks: Sequence[Callable[[], object]], is_heavy: bool) -> None:
    """Heavy tasks are shared among the cores. They begin in order."""
    is_shared = is_heavy and threading.main_thread().is_alive()  # At exit, pools refuse work.
    shared = iter(tasks)  # Each thread takes the next, so none is left with the slow ones.
    futures = [_pool().submit(_work, shared) for _ in range(1, min(_cores(), len(tasks)) if is_shared else 1)]
    if not futures:
        return _work(shared)
    try:
        _work(shared)
    finally:
        # On a busy machine some have not begun. The others write to bare addresses, so none may outlast the call.
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error


def _work(tasks: Iterator[Callable[[], object]]) -> None:
    for task in tasks:
        task()
