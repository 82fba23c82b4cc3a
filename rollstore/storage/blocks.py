"""The layout of a remote file's copy: a sparse file with the same offsets, and after that a mark for each block.

A mark is a byte. It is 0 unless the block is on disk, and otherwise says when it was last asked for.
"""

import os

import numpy as np

from rollstore import posix
from rollstore.schema.layout import ramps

BLOCK = 4096
MARKS = 255  # They go round, from 1.


def blocks_of(positions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The blocks, in order, that ranges of bytes touch."""
    firsts = positions // BLOCK
    counts = np.where(sizes > 0, -(-(positions + sizes) // BLOCK) - firsts, 0)
    touched = np.sort(np.repeat(firsts, counts) + ramps(counts))
    return touched[np.diff(touched, prepend=-1) > 0]


def runs_of(blocks: np.ndarray) -> np.ndarray:
    """`[n, 2]`: the start and stop of each run of consecutive blocks."""
    return np.column_stack([blocks[np.diff(blocks, prepend=-2) > 1], blocks[np.diff(blocks, append=2**62) > 1] + 1])


def count_of(file: int) -> int:
    return os.fstat(file).st_size // (BLOCK + 1)


def read_marks(file: int, start: int, stop: int) -> np.ndarray:
    return np.frombuffer(posix.read_at(file, stop - start, count_of(file) * BLOCK + start), np.uint8)


def write_marks(file: int, runs: np.ndarray, mark: int) -> None:
    first = count_of(file) * BLOCK
    for start, stop in runs.tolist():
        posix.write_at(file, bytes([mark]) * (stop - start), first + start)


def count_marks(file: int) -> np.ndarray:
    """How many blocks have each mark."""
    marks = read_marks(file, 0, count_of(file))
    return np.bincount(marks[marks > 0], minlength=MARKS + 1)


def unmark(file: int, counts: np.ndarray) -> list[tuple[int, int]]:
    """Durably clear up to `counts` of each mark, and take them off that. Returns positions and sizes to free."""
    marks = read_marks(file, 0, count_of(file))
    kept, cleared = np.flatnonzero(marks), [np.zeros(0, np.int64)]
    for mark in np.flatnonzero(counts):
        cleared.append(kept[marks[kept] == mark][: counts[mark]])
        counts[mark] -= len(cleared[-1])
    gone = np.sort(np.concatenate(cleared))
    if len(gone):
        write_marks(file, runs_of(gone), 0)
        posix.sync(file)
    if not len(kept := np.setdiff1d(kept, gone, assume_unique=True)):
        return [(0, (len(marks) + len(marks) // BLOCK + 1) * BLOCK)]
    # A hole reaches to the blocks that are kept, so it also frees what a killed process has left unmarked.
    edges, gaps = np.concatenate([[-1], kept, [len(marks)]]), np.unique(np.searchsorted(kept, gone))
    return [(int(edges[gap] + 1) * BLOCK, int(edges[gap + 1] - edges[gap] - 1) * BLOCK) for gap in gaps]
