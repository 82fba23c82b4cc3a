"""Which entries of its columns a run of items reads, and about how many bytes that takes."""

from typing import NamedTuple

import numpy as np

from rollstore.read.columns import Column, MappedColumn, Runs, TextColumn
from rollstore.read.frames import FrameColumn
from rollstore.read.sparse import SparseColumn, existing

TEXT_BYTES = 256  # what a text is taken to need. Its real size is not known without reading.


class Need(NamedTuple):
    """reuse: how many items read each entry, and 0 if an item is a whole episode."""

    column: Column
    runs: Runs
    reuse: int

    def announce(self) -> "Need":
        """Returns the need of the values that exist."""
        column, runs = self.column, self.runs
        if isinstance(column, SparseColumn):
            runs, column = column.announced_values(*runs), column.values
        column.announce(*runs)
        return Need(column, runs, self.reuse)


def within(column: Column, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Runs:
    """Runs clamped to their episodes, as windows are. starts, stops: `[N, K]`, for K runs in each episode."""
    counts = column.counts[episodes].astype(np.int64)
    has_entries = counts > 0
    lasts = counts[has_entries, None] - 1
    starts, stops = np.clip(starts[has_entries], 0, lasts), np.clip(stops[has_entries], 1, lasts + 1)
    return np.repeat(episodes[has_entries], starts.shape[1]), starts.ravel(), np.maximum(stops, starts + 1).ravel()


def around(column: Column, steps: Runs, offsets: np.ndarray) -> Runs:
    """The entries at these offsets from runs of steps."""
    (episodes, firsts, stops), offsets = steps, np.unique(offsets)
    is_apart = np.diff(offsets) > 1
    lows, highs = offsets[np.append(True, is_apart)], offsets[np.append(is_apart, True)]
    return within(column, episodes, firsts[:, None] + lows, stops[:, None] + highs)


def is_kept(column: Column, reuse: int) -> bool:
    """Whether a block's frames are decoded together, and kept for its items."""
    values = existing(column)
    return isinstance(values, FrameColumn) and reuse > 0 and values.is_worth_keeping(reuse)


def entry_bytes(column: Column) -> int:
    """It must not depend on how the files lie, since the order of an epoch follows from it."""
    values = existing(column)
    if isinstance(values, FrameColumn):
        return values.frame_bytes
    if isinstance(values, TextColumn):
        return TEXT_BYTES
    return values.spec.itemsize if isinstance(values, MappedColumn) else 0


def episode_bytes(column: Column) -> np.ndarray:
    sizes = np.maximum(existing(column).counts, 0).astype(np.int64) * entry_bytes(column)
    return sizes + episode_bytes(column.spans) if isinstance(column, SparseColumn) else sizes
