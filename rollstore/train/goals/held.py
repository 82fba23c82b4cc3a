"""Entries of a column that are read once and then handed out several times, which spares decoding a frame again."""

import copy
from collections.abc import Iterable

import numpy as np

from rollstore.read.columns import HERE, Column
from rollstore.read.sparse import SparseColumn

Windows = tuple[np.ndarray, np.ndarray, np.ndarray]  # the arguments of `Column.window`
_ENTRY_BITS = 32
_copies = np.frompyfunc(copy.copy, 1, 1)


def counts_at(column: Column, episodes: np.ndarray) -> np.ndarray:
    return column.counts_of(episodes) if isinstance(column, SparseColumn) else column.counts[episodes]


def unshared(values: np.ndarray) -> np.ndarray:
    """Pictures of varying size are objects, which two places in a batch must not share."""
    return _copies(values) if values.dtype == object else values


class HeldColumn(Column):
    """It has only the entries of these windows. For any other it gives some entry that it has."""

    def __init__(self, column: Column, windows: Iterable[Windows]) -> None:
        self.spec, self._column = column.spec, column
        self._keys = np.unique(np.concatenate([self._keys_of(*each)[0].ravel() for each in windows]))
        values, exists = column.window(*np.divmod(self._keys, 1 << _ENTRY_BITS), HERE)
        self._values, self._exists = values[:, 0], exists[:, 0]

    def _keys_of(self, episodes: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A number for each entry, and a mask of those that are not clamped."""
        wanted, lasts = steps[:, None] + offsets, np.maximum(counts_at(self._column, episodes) - 1, 0)
        entries = np.clip(wanted, 0, lasts[:, None])
        return (episodes[:, None] << _ENTRY_BITS) + entries, entries == wanted

    def window(self, episodes: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys, is_inside = self._keys_of(episodes, steps, offsets)
        places = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return unshared(self._values[places]), self._exists[places] & is_inside
