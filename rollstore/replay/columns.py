"""Columns whose rows come and go. A row lies in a snapshot's mapped files, or in an unfinished episode's memory."""

from typing import Any

import numpy as np

from rollstore.codecs import encoded, pixels
from rollstore.read.columns import AS_STORED, ArrayColumn, Column, ImageOptions, MappedColumn
from rollstore.read.frames import FrameColumn, arranged
from rollstore.read.kernels import page_table
from rollstore.read.snapshot import absent_column
from rollstore.schema.field import RAW, Spec
from rollstore.schema.layout import COUNT, PAGE
from rollstore.write.tracks import ArrayTrack, Track


def grown(array: np.ndarray, size: int, fill: Any = 0) -> np.ndarray:
    return np.concatenate([array, np.full((size - len(array), *array.shape[1:]), fill, array.dtype)])


class ShelfArrays(ArrayColumn):
    """Plain arrays, wherever they lie, behind one page table, so that a batch is still one gather.

    Page r of the table belongs to row r, for while it is in memory. The snapshots' pages follow.
    """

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

    def put_live(self, row: int, track: Track, count: int) -> None:
        assert isinstance(track, ArrayTrack)
        if self._buffers.get(row) is not track.buffer:
            self._buffers[row] = track.buffer
            self.table[row], self.rows[row] = page_table([track.buffer], self.spec.itemsize), (row, 0, 0)
        self.rows[row, COUNT] = count

    def put_stored(self, part: int, rows: np.ndarray, column: Column | None) -> None:
        self.clear(rows)
        if column:
            assert isinstance(column, ArrayColumn)
            column = column.local(np.arange(len(rows)))
            self._parts[part] = column, len(self.table)
            self.rows[rows] = column.rows + np.array([len(self.table), 0, 0], np.int32)
            self.table = np.concatenate([self.table, column.table])

    def clear(self, rows: np.ndarray) -> None:
        self.rows[rows], self.table[rows] = -1, 0
        for row in self._buffers.keys() & rows.tolist():
            del self._buffers[row]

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


class ShelfOthers(Column):
    """Images, text and attributes: each part of a batch is asked of the place that holds it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._places = np.zeros((0, 3), np.int64)  # the part (-1: in memory), the position in it, the entry count
        self._tracks: dict[int, Track] = {}
        self._parts: dict[int, Column] = {}

    @property
    def counts(self) -> np.ndarray:
        return self._places[:, COUNT]

    def grow(self, size: int) -> None:
        self._places = grown(self._places, size, -1)

    def put_live(self, row: int, track: Track, count: int) -> None:
        self._tracks[row], self._places[row] = track, (-1, row, count)

    def put_stored(self, part: int, rows: np.ndarray, column: Column | None) -> None:
        self.clear(rows)
        if column:
            if isinstance(column, FrameColumn | MappedColumn):
                column.pages.map()  # a map outlives its file, so a local store needs no lease
            self._parts[part] = column
            self._places[rows] = np.stack([np.full(len(rows), part), np.arange(len(rows)), column.counts], 1)

    def clear(self, rows: np.ndarray) -> None:
        self._places[rows] = -1
        for row in self._tracks.keys() & rows.tolist():
            del self._tracks[row]

    def check(self) -> None:
        for column in self._parts.values():
            column.check()

    def drop(self, part: int) -> None:
        self._parts.pop(part, None)

    def at(self, episodes: np.ndarray, entries: np.ndarray, look: ImageOptions = AS_STORED) -> np.ndarray:
        parts, positions, _ = self._places[episodes].T
        homes = np.where(parts < 0, -1 - positions, parts)
        if len(self._parts) == 1 and (homes == homes[0]).all() and parts[0] >= 0 and entries.min() >= 0:
            return self._parts[parts[0]].at(positions, entries, look)
        blank = absent_column(self.spec, 1).at(np.zeros(1, np.int64), np.full(1, -1), look)
        out = np.empty((len(episodes), *blank.shape[1:]), blank.dtype)
        out[entries < 0] = blank
        for home in np.unique(homes[entries >= 0]).tolist():
            chosen = np.flatnonzero((homes == home) & (entries >= 0))
            if home >= 0:
                out[chosen] = self._parts[home].at(positions[chosen], entries[chosen], look)
            else:
                out[chosen] = self._in_memory(-1 - home, entries[chosen], look)
        return out

    def _in_memory(self, row: int, entries: np.ndarray, look: ImageOptions) -> np.ndarray:
        spec, held = self.spec, self._tracks[row].entries(int(self.counts[row]))
        if not spec.is_image:
            return np.array([held[entry] for entry in entries], object)
        if spec.codec != "encoded":
            frames = np.stack([pixels.resize(held[at], look.size) for at in entries]) if look.size else held[entries]
            return arranged(frames, spec.shape, look)
        shape = pixels.resized_shape(spec.shape, look.size) if spec.shape else (*look.size, 3) if look.size else ()
        frames = np.empty((len(entries), *shape), np.uint8 if shape else object)
        for slot, entry in enumerate(entries):
            if shape:
                encoded.decode(held[entry], [0], [frames[slot]])
            else:
                frames[slot] = encoded.decode_any(held[entry])
        return arranged(frames, shape, look)


def shelf_column(spec: Spec) -> ShelfArrays | ShelfOthers:
    return ShelfArrays(spec) if spec.codec == RAW and not spec.is_scalar else ShelfOthers(spec)
