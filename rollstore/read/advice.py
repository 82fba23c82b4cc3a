"""Telling the system which mapped bytes will be read, so that it fetches them together and not one fault at a time."""

import numpy as np

from rollstore import posix
from rollstore.read.addresses import call
from rollstore.schema.compiled import kernel

_PIECE = 128 << 10  # Linux reads no more for one call than the disk's read-ahead, which by default is this.


def will_need(addresses: np.ndarray, sizes: np.ndarray) -> None:
    """It returns once the reads have been started."""
    order = np.argsort(addresses)
    firsts, stops = addresses[order] & -posix.PAGE_BYTES, (addresses + sizes)[order]
    _advise(posix.MADVISE, posix.WILL_NEED, firsts, stops)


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
