"""Telling the system which mapped bytes will be read, so that it fetches them together and not one fault at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from rollstore import posix
from rollstore.read.addresses import call
from rollstore.schema.compiled import kernel

_PIECE = 128 << 10  # Linux reads no more for one call than the disk's read-ahead, which by default is this.
Ranges = list[tuple[np.ndarray, np.ndarray]]  # addresses, ascending within each pair, and their stops
_noted: ContextVar[Ranges | None] = ContextVar("announced", default=None)


def will_need(addresses: np.ndarray, sizes: np.ndarray) -> None:
    """It returns once the reads have been started."""
    order = np.argsort(addresses)
    ranges = addresses[order] & -posix.PAGE_BYTES, (addresses + sizes)[order]
    _advise(posix.MADVISE, posix.WILL_NEED, *ranges)
    if (noted := _noted.get()) is not None:
        noted.append(ranges)


@contextmanager
def loading() -> Iterator[Ranges]:
    """What is announced inside is in memory afterwards, and counts as used. Else it would be the first to go."""
    previous = _noted.set(noted := Ranges())
    try:
        yield noted
    finally:
        _noted.reset(previous)
    _advise_all(posix.LOAD, noted)


def release(noted: Ranges) -> None:
    """These may go first when memory is short. That changes no value, whatever is mapped there by now."""
    _advise_all(posix.COLD, noted)


def _advise_all(advice: int | None, noted: Ranges) -> None:
    for ranges in noted if advice else ():
        _advise(posix.MADVISE, advice, *ranges)


@kernel
def _advise(madvise: int, advice: int, firsts: np.ndarray, stops: np.ndarray) -> None:
    """firsts: ascending. Ranges that touch are joined."""
    at = 0
    while at < len(firsts):
        first, stop = firsts[at], stops[at]
        at += 1
        while at < len(firsts) and firsts[at] <= stop:
            stop = max(stop, stops[at])
            at += 1
        for piece in range(first, stop, _PIECE):
            call(madvise, piece, min(stop - piece, _PIECE), advice)
