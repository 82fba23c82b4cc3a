"""Telling the system which mapped bytes will be read, so that it fetches them together and not one fault at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import numpy as np

from rollstore import posix
from rollstore.read import threads
from rollstore.read.addresses import call
from rollstore.schema.compiled import kernel
from rollstore.schema.layout import merged

_PIECE = 128 << 10  # Linux reads no more for one call than the disk's read-ahead, which by default is this.
_LARGE_PIECE = 1 << 30
_SMALL_BYTES, _TASK_RANGES = 16 << 10, 128
Ranges = list[tuple[np.ndarray, np.ndarray]]  # the addresses at which they start and stop
_noted: ContextVar[Ranges | None] = ContextVar("announced", default=None)


def will_need(addresses: np.ndarray, sizes: np.ndarray) -> None:
    """It returns once the reads have been started."""
    firsts, stops = merged(np.stack([addresses & -posix.PAGE_BYTES, addresses + sizes], 1)).T.copy()
    ranges = firsts, stops
    _advise_all(posix.WILL_NEED, [ranges], _PIECE)
    if (noted := _noted.get()) is not None:
        noted.append(ranges)


@contextmanager
def noting() -> Iterator[Ranges]:
    """Collects what is announced inside."""
    previous = _noted.set(noted := Ranges())
    try:
        yield noted
    finally:
        _noted.reset(previous)


def load(noted: Ranges) -> None:
    """Wait for these, and have them count as used. Else they would be the first to go when memory is short."""
    _advise_all(posix.LOAD, noted)


def release(noted: Ranges) -> None:
    """These may go first when memory is short. That changes no value, whatever is mapped there by now."""
    # The pages at either end are also those of other blocks.
    _advise_all(posix.COLD, [(firsts + posix.PAGE_BYTES, stops & -posix.PAGE_BYTES) for firsts, stops in noted])


def _advise_all(advice: int | None, noted: Ranges, most: int = _LARGE_PIECE) -> None:
    """Small ranges keep the processor busy and not the disk, so threads share them."""
    if advice is None or not noted:
        return
    firsts, stops = map(np.concatenate, zip(*noted, strict=True))
    parts = (slice(at, at + _TASK_RANGES) for at in range(0, len(firsts), _TASK_RANGES))
    tasks = [partial(_advise, posix.MADVISE, advice, most, firsts[part], stops[part]) for part in parts]
    threads.run_all(tasks, (stops - firsts).sum() < len(firsts) * _SMALL_BYTES)


@kernel
def _advise(madvise: int, advice: int, most: int, firsts: np.ndarray, stops: np.ndarray) -> None:
    for at in range(len(firsts)):
        for piece in range(firsts[at], stops[at], most):
            call(madvise, piece, min(stops[at] - piece, most), advice)
