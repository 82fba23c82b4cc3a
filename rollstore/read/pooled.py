"""Columns whose episodes come and go, as a replay buffer's do.

Each row is an episode. It lies either in a part, which is the column of some selection, or in memory.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore.read.advice import will_need
from rollstore.read.arrays import ArrayColumn
from rollstore.read.columns import Column, ImageOptions
from rollstore.read.frames import frames_in_memory
from rollstore.read.kernels import page_table
from rollstore.read.selection import absent_values
from rollstore.schema.field import RAW, Spec
from rollstore.schema.layout import COUNT, PAGE


def grown(array: np.ndarray, size: int, fill: Any = 0) -> np.ndarray:
    return np.concatenate([array, np.full((size - len(array), *array.shape[1:]), fill, array.dtype)])


class PooledArrays(ArrayColumn):
    """Plain arrays, wherever they lie, behind one page table, so that a batch is still one gather.

    Page r of the table belongs to row r, for while it is in memory. The parts' pages follow.
    """

    is_fixed = False

    def __init__(self, spec: Spec) -> None:
        self.spec, self.rows, self.table = spec, np.zeros((0, 3), np.int32), np.zeros((0, 2), np.int64)
        self._buffers: dict[int, np.ndarray] = {}
        self._parts: dict[int, tuple[ArrayColumn, int]] = {}

    def grow(self, size: int) -> None:
        more = size - len(self.rows)
        self.rows[self.rows[:, PAGE] >= len(self.rows), PAGE] += more
        self._parts = {part: (column, first + more) for part, (column, first) in self._parts.items()}
        self.table = np.insert(self.table, [len(self.rows)] * more, 0, axis=0)
        self.rows = grown(self.rows, size, -1)

    def put_memory(self, row: int, buffer: np.ndarray, count: int) -> None:
        if self._buffers.get(row) is not buffer:
            self._buffers[row] = buffer
            self.table[row], self.rows[row] = page_table([buffer], self.spec.itemsize), (row, 0, 0)
        self.rows[row, COUNT] = count

    def put_stored(self, part: int, rows: np.ndarray, column: Column | None) -> None:
        self.clear(rows)
        if column:
            assert isinstance(column, ArrayColumn)
            column = column.lasting()
            self._parts[part] = column, len(self.table)
            self.rows[rows] = column.rows + np.array([len(self.table), 0, 0], np.int32)
            self.table = np.concatenate([self.table, column.table])

    def clear(self, rows: np.ndarray) -> None:
        self.rows[rows], self.table[rows] = -1, 0
        for row in self._buffers.keys() & rows.tolist():
            del self._buffers[row]

    def announce(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        will_need(*self.ranges(episodes, starts, stops, self.table)[:, 1:].T)

    def check(self) -> None:
        for column, _ in self._parts.values():
            column.check()

    def drop(self, part: int) -> None:
        """No row refers to it any more."""
        if part in self._parts:
            column, first = self._parts.pop(part)
            count = len(column.table)
            self.table = np.delete(self.table, slice(first, first + count), axis=0)
            self.rows[self.rows[:, PAGE] >= first + count, PAGE] -= count
            self._parts = {other: (kept, at - count * (at > first)) for other, (kept, at) in self._parts.items()}


class PooledColumn(Column):
    """Images, text and attributes: each part of a batch is asked of the place that holds it."""

    is_fixed = False

    def __init__(self, spec: Spec) -> None:
        self.spec, self._images = spec, ImageOptions()
        self._places = np.zeros((0, 3), np.int64)  # the part (-1: in memory), the position in it, the entry count
        self._buffers: dict[int, Sequence[Any]] = {}
        self._parts: dict[int, Column] = {}

    @property
    def counts(self) -> np.ndarray:
        return self._places[:, COUNT]

    def viewed(self, images: ImageOptions) -> "PooledColumn":
        self._images = images  # in place, since it keeps changing and has one reader
        return self

    def grow(self, size: int) -> None:
        self._places = grown(self._places, size, -1)

    def put_memory(self, row: int, buffer: Sequence[Any], count: int) -> None:
        self._buffers[row], self._places[row] = buffer, (-1, 0, count)

    def put_stored(self, part: int, rows: np.ndarray, column: Column | None) -> None:
        self.clear(rows)
        if column:
            column.pages.map()  # a map outlives its file, so a local store needs no lease
            self._parts[part] = column
            self._places[rows] = np.stack([np.full(len(rows), part), np.arange(len(rows)), column.counts], 1)

    def clear(self, rows: np.ndarray) -> None:
        self._places[rows] = -1
        for row in self._buffers.keys() & rows.tolist():
            del self._buffers[row]

    def announce(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        parts, positions, _ = self._places[episodes].T
        for part in np.unique(parts[parts >= 0]).tolist():
            chosen = parts == part
            self._parts[part].announce(positions[chosen], starts[chosen], stops[chosen])

    def check(self) -> None:
        for column in self._parts.values():
            column.check()

    def drop(self, part: int) -> None:
        self._parts.pop(part, None)

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        parts, positions, _ = self._places[episodes].T
        if len(parts) and (parts == parts[0]).all() and parts[0] >= 0 and entries.min() >= 0:
            return self._parts[parts[0]].viewed(self._images).at(positions, entries)
        blank = absent_values(self.spec, 1).viewed(self._images).at(np.zeros(1, np.int64), np.full(1, -1))
        out = np.empty((len(episodes), *blank.shape[1:]), blank.dtype)
        out[entries < 0] = blank
        for part in np.unique(parts[(parts >= 0) & (entries >= 0)]).tolist():
            chosen = np.flatnonzero((parts == part) & (entries >= 0))
            out[chosen] = self._parts[part].viewed(self._images).at(positions[chosen], entries[chosen])
        for row in np.unique(episodes[(parts < 0) & (entries >= 0)]).tolist():
            chosen = np.flatnonzero((episodes == row) & (entries >= 0))
            held = [self._buffers[row][entry] for entry in entries[chosen]]
            out[chosen] = frames_in_memory(self.spec, held, self._images) if self.spec.is_image else held
        return out


def pooled_column(spec: Spec) -> PooledArrays | PooledColumn:
    return PooledArrays(spec) if spec.codec == RAW and not spec.is_scalar else PooledColumn(spec)
