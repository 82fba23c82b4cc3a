"""What `write` has changed. An episode's entries of a field are copied when first written, and drawn from the copy."""

import warnings
from collections.abc import Iterator

import numpy as np

from rollstore.read.addresses import memcpy, memset
from rollstore.read.columns import Column
from rollstore.read.pooled import PooledArrays, grown
from rollstore.schema.compiled import kernel
from rollstore.schema.field import Spec
from rollstore.schema.sparse import FIRST, MISSING, SIZE
from rollstore.write.journal import Leaves
from rollstore.write.patches import Patch, is_alike

VALUES, UNSAVED, SPANS, COUNT = range(4)  # An overlay's three addresses, and its number of entries.
_SAVED_AT_ONCE = 1 << 27  # bytes
_ONE, _BYTE = np.ones(1, np.int64), np.dtype(np.uint8)


@kernel
def _are_laid(table: np.ndarray, rows: np.ndarray, entries: np.ndarray) -> bool:
    found = True
    for i in range(len(rows)):
        found &= entries[i] < 0 or table[rows[i], COUNT] > 0
    return found


@kernel
def _scatter(
    table: np.ndarray, rows: np.ndarray, entries: np.ndarray, values: np.ndarray, size: int, one: np.ndarray
) -> None:
    """Consecutive entries of a row are one copy. values: flat bytes."""
    start, source = 0, np.int64(values.ctypes.data)
    while start < len(rows):
        row, first, count = rows[start], entries[start], 1
        if first >= 0 and first < table[row, COUNT]:
            most = min(len(rows) - start, table[row, COUNT] - first)
            while count < most and rows[start + count] == row and entries[start + count] == first + count:
                count += 1
            memcpy(table[row, VALUES] + first * size, source + start * size, count * size)
            memset(table[row, UNSAVED] + first, 1, count)
            if table[row, SPANS]:
                for entry in range(first, first + count):
                    memcpy(table[row, SPANS] + 8 * (2 * entry + SIZE), np.int64(one.ctypes.data), 8)
        start += count


class Overlay:
    """One episode's entries. Each has its place in `values`, and has spans only once one of them is missing."""

    def __init__(self, spec: Spec) -> None:
        self.count = 0
        self.values, self.unsaved = np.zeros((0, *spec.shape), spec.numpy), np.zeros(0, bool)
        self.spans: np.ndarray | None = None

    def extend(self, count: int, values: np.ndarray | None, exists: np.ndarray | None) -> None:
        """values: those of the new entries that exist. exists: which those are, unless all are or none."""
        start, self.count = self.count, count
        if count > len(self.values):
            size = max(count, 2 * len(self.values))
            # Zeros take no memory until they are written.
            old, self.values = self.values, np.zeros((size, *self.values.shape[1:]), self.values.dtype)
            self.values[:start], self.unsaved = old[:start], grown(self.unsaved, size)
            self.spans = None if self.spans is None else self._longer_spans(self.spans)
        if values is not None:
            self.values[start:count][slice(None) if exists is None else exists] = values
        if values is None or not (exists is None or exists.all()):
            self.spans = self._longer_spans(np.zeros((0, 2), np.int64)) if self.spans is None else self.spans
            self.spans[start:count, SIZE] = MISSING if exists is None else np.where(exists, 1, MISSING)

    def _longer_spans(self, spans: np.ndarray) -> np.ndarray:
        spans = grown(spans, len(self.values), 1)
        spans[:, FIRST] = np.arange(len(spans))
        return spans

    def patch(self, hidden: int) -> Patch:
        """hidden: the recorded steps before its first."""
        changed = np.flatnonzero(self.unsaved)
        return changed + hidden, self.values[changed]


class Overlays:
    """Those of one field, by the pool's row."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.by_row = spec, dict[int, Overlay]()
        self.table = np.zeros((0, 4), np.int64)

    def grow(self, size: int) -> None:
        self.table = grown(self.table, size)

    def copy(self, row: int, column: Column, count: int, otherwise: int, moved: int) -> None:
        """Begin a row's overlay with what `column` has there, and keep over that whatever is not saved yet.

        count: the row's entries in the column. otherwise: how many it is to get if it lacks the column.
        moved: by how many steps a trim has moved its start since the old overlay was begun.
        """
        old, new = self.by_row.get(row), Overlay(self.spec)
        if count <= 0:
            new.extend(otherwise, None, None)
        else:
            values, exists = column.picked(np.array([row]), np.arange(count)[None])
            column.check()
            new.extend(count, *((values[0], None) if exists is None else (values[exists], exists[0])))
        if old:
            changed = np.flatnonzero(old.unsaved) - moved
            changed = changed[(changed >= 0) & (changed < new.count)]
            new.values[changed], new.unsaved[changed] = old.values[changed + moved], True
            if new.spans is not None:
                new.spans[changed, SIZE] = 1
        self.by_row[row] = new

    def follow(self, row: int, leaves: Leaves, count: int) -> None:
        """Take in what an episode in memory has gained. count: the entries on the field's axis."""
        overlay, recorded, spans = self.by_row[row], leaves.get(self.spec.name), leaves.get(self.spec.spans.name)
        if recorded is None:
            overlay.extend(count, None, None)
        elif spans is None:
            overlay.extend(recorded[1], np.asarray(recorded[0].buffer)[overlay.count : recorded[1]], None)
        else:
            firsts, sizes = np.asarray(spans[0].buffer)[overlay.count : spans[1]].T
            overlay.extend(spans[1], np.asarray(recorded[0].buffer)[firsts[sizes != MISSING]], sizes != MISSING)

    def lay(self, row: int, values: PooledArrays, spans: PooledArrays | None) -> None:
        """Have the pool's columns read a row from its overlay."""
        overlay = self.by_row[row]
        values.put_memory(row, overlay.values, overlay.count)
        if spans and overlay.spans is not None:
            spans.put_memory(row, overlay.spans, overlay.count)
        elif spans:
            spans.clear(np.array([row]))
        has_spans = 0 if overlay.spans is None else overlay.spans.ctypes.data
        self.table[row] = overlay.values.ctypes.data, overlay.unsaved.ctypes.data, has_spans, overlay.count

    def retype(self, spec: Spec) -> None:
        """The rows must then be laid again."""
        if not is_alike(spec, self.spec):
            warnings.warn(f"{spec.label} has become {spec.describe()}, so its unsaved values are gone", stacklevel=2)
            self.drop(list(self.by_row))
        self.spec, self.table[:] = spec, 0
        for overlay in self.by_row.values():
            overlay.values = overlay.values.astype(spec.numpy)

    def drop(self, rows: list[int]) -> None:
        self.table[rows] = 0
        for row in self.by_row.keys() & rows:
            del self.by_row[row]

    def lacking(self, rows: np.ndarray, entries: np.ndarray) -> list[int]:
        """The rows that need an overlay before `scatter`."""
        if _are_laid(self.table, rows, entries):
            return []
        return np.unique(rows[(entries >= 0) & (self.table[rows, COUNT] == 0)]).tolist()

    def scatter(self, rows: np.ndarray, entries: np.ndarray, values: np.ndarray) -> None:
        """Put values at these entries, in order. Entries below 0 or beyond their episode are passed over."""
        size = self.spec.itemsize
        assert values.nbytes == len(rows) * size == len(entries) * size
        _scatter(self.table, rows, entries, values.ravel().view(_BYTE), size, _ONE)

    def unsaved(self, is_stored: np.ndarray) -> Iterator[dict[int, Overlay]]:
        """The overlays to be saved, by row, in groups that are small enough to be copied."""
        group, size = {}, 0
        for row, overlay in self.by_row.items():
            if is_stored[row] and overlay.unsaved.any():
                group[row], size = overlay, size + overlay.values.nbytes
            if size >= _SAVED_AT_ONCE:
                yield group
                group, size = {}, 0
        if group:
            yield group
