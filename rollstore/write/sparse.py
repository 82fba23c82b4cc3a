"""A field of an unfinished episode that has ragged or missing entries: a track of values, and one of their spans."""

from typing import Any

import numpy as np

from rollstore.schema.errors import InputError
from rollstore.schema.field import Spec
from rollstore.schema.sparse import FIRST, MISSING, SIZE, is_missing, lengths_in, spans_of
from rollstore.write.blocks import UNSEALED
from rollstore.write.catalog import Catalog
from rollstore.write.entries import Run, to_run
from rollstore.write.tracks import Leaves, Spill, Track, new_track

_AT_ONCE = 1 << 16  # spans that are made at a time for earlier entries


class SparseTrack:
    """It is filled as a `Track` is. Until a value shows the field's type, `values` is None."""

    def __init__(self, spec: Spec, catalog: Catalog, spill: Spill | None, values: Track | None, count: int) -> None:
        """count: the entries so far, which `values` has, or else which are all missing."""
        self.values, self._catalog, self._spill = values, catalog, spill
        self._spec, self._spans = spec, new_track(spec.spans, catalog, spill)
        length = count if values else 0
        self._last = count, length, length  # where the last run began, and the length of `values` before and after
        self._typed_at = -1
        self._first_missing = 0 if count and not values else UNSEALED
        for start in range(0, count, _AT_ONCE):
            firsts = np.arange(start, min(start + _AT_ONCE, count))
            spans = np.stack([firsts, np.ones_like(firsts)], 1) if values else np.tile([0, MISSING], (len(firsts), 1))
            self._spans.append(start, spans)

    @property
    def spec(self) -> Spec:
        return self.values.spec if self.values else self._spec

    def _length(self, count: int) -> int:
        began, before, after = self._last
        return before if count <= began else after

    def put(self, at: int, value: Any) -> None:
        if self._typed_at == at:  # by a step that was then refused
            self.values = None
        if self.values and not self._spec.ragged and not is_missing(value):
            self.values.put(self._length(at), value)
            self._note(at, np.ones(1, np.int64))
        else:
            spec = self.values.spec if self.values else None
            run = to_run(self._catalog, self._spec.name, [value], self._spec.axis, spec)
            self.admit(at, run)
            self.append(at, run)

    def admit(self, at: int, run: Run) -> None:
        if self.values and run.values:
            self.values.admit(self._length(at), run.values)

    def append(self, at: int, run: Run) -> None:
        if run.values:
            if self.values is None:
                self._typed_at, self.values = at, self._first_track(run.values.spec, self._length(at))
            self.values.append(self._length(at), run.values.entries)
        self._note(at, np.ones(run.length, np.int64) if run.sizes is None else run.sizes)

    def _first_track(self, spec: Spec, count: int) -> Track:
        """count: the frames without rows that came before."""
        track = new_track(spec, self._catalog, self._spill)
        if count:
            track.append(0, [np.empty((0, *spec.shape), spec.numpy)] * count)
        return track

    def _note(self, at: int, sizes: np.ndarray) -> None:
        first, spans = self._length(at), spans_of(self._spec, sizes)
        spans[:, FIRST] += first
        self._spans.append(at, spans)
        self._last = at, first, first + int(lengths_in(self._spec, sizes).sum())
        if self._first_missing >= at:
            self._first_missing = at if MISSING in sizes else UNSEALED

    def holds(self, at: int, value: Any) -> bool:
        first, size = self._spans.buffer[at, FIRST], self._spans.buffer[at, SIZE]
        if size == MISSING or is_missing(value):
            return size == MISSING and is_missing(value)
        if not self.values or not self._spec.ragged:
            return self.values.holds(first, value) if self.values else np.size(value) == 0
        spec = self.values.spec
        given = self._catalog.convert_rows(spec.name, value, spec.axis, spec)
        held = self.values.buffer[first : first + size] if spec.has_rows else self.values.buffer[first]
        if not given or not isinstance(held, np.ndarray):
            return bool(given and given.entries == held)
        return bool(held.astype(given.spec.numpy, copy=False).tobytes() == given.entries.tobytes())

    def list_leaves(self, count: int, leaves: Leaves) -> None:
        if (values := self.values) and count > self._typed_at:
            values.list_leaves(self._length(count), leaves)
            # A step that was refused may have been the only one with a missing entry.
            if self._spec.ragged or self._first_missing < count:
                self._spans.list_leaves(count, leaves)


def field_track(catalog: Catalog, spill: Spill | None, name: str, axis: str, run: Run, at: int) -> Track | SparseTrack:
    """A track for a field that begins with `run`, after `at` missing entries."""
    spec = run.values.spec if run.values else None
    if spec and run.sizes is None and not at:
        return new_track(spec, catalog, spill)
    if spec is None and run.sizes is None:
        raise InputError("an empty list has no type")
    untyped = Spec(name, axis, catalog.field(name).codec or "raw", ragged=catalog.is_ragged(name))
    return SparseTrack(spec or untyped, catalog, spill, None, at)
