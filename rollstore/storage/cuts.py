"""Applying trims to what a version reads, so that no reader knows of them.

Values stay where they lie. Only spans and shifted clocks get other numbers, and those are held in memory.
"""

import uuid
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollstore.schema.arrow import is_present, list_counts, list_values
from rollstore.schema.field import EPISODE, Spec
from rollstore.schema.layout import COUNT, Layout, Page, starts_of
from rollstore.schema.layout import spans as groups
from rollstore.schema.slices import number_lists, sliced_clips, sliced_layout, sliced_lists
from rollstore.schema.sparse import FIRST, MISSING, SIZE, lengths_in
from rollstore.storage.index import Index
from rollstore.storage.pages import locate_rows
from rollstore.storage.rows import Rows
from rollstore.storage.trims import FOLLOWING, START, STOP, Trims, over_annotated, over_recorded

_AT_ONCE = 1 << 18  # entries


class Whole(Protocol):
    """A version without its trims."""

    @property
    def specs(self) -> Mapping[str, Spec]: ...
    @property
    def annotations(self) -> Mapping[str, Rows]: ...
    def read(self, index: Index, names: Collection[str]) -> dict[str, pa.Array]: ...
    def layout(self, index: Index, name: str) -> Layout: ...
    def spans(self, index: Index, name: str) -> Layout | None: ...
    def read_spans(self, index: Index, name: str) -> pa.Array | None: ...


class _Kept(NamedTuple):
    """What is kept of a field.

    values: `[n, 2]`, the range of each episode's values. respanned: the episodes whose spans are cut.
    spans: theirs, counted from the first kept value. They are NULL where no entry is ragged or missing any more.
    """

    values: np.ndarray
    respanned: np.ndarray
    spans: pa.Array | None


class Cuts:
    """The reading methods of `Version`, for some episodes of which at least one is trimmed."""

    def __init__(self, whole: Whole, index: Index, trims: Trims) -> None:
        self._whole, self.index, self.trims = whole, index, trims
        self._last: tuple[str, _Kept] | None = None  # A field's values and its spans are asked for in turn.

    def read(self, names: Collection[str]) -> dict[str, pa.Array]:
        return {name: self._cut(name, array) for name, array in self._whole.read(self.index, names).items()}

    def _cut(self, name: str, array: pa.Array) -> pa.Array:
        spec = self._whole.specs.get(name)
        if name == "length":
            return pc.coalesce(pc.subtract(self.trims.column(STOP), self.trims.column(START)), array)
        if name in FOLLOWING:
            return self._following(name, array)
        if spec is None or spec.axis == EPISODE or not pa.types.is_large_list(array.type):
            return array
        ranges = self._kept(spec).values
        if spec.is_image:
            return sliced_clips(spec, array, ranges)
        array = sliced_lists(array, ranges)
        return self._shifted(spec, array, slice(None)) if self._is_shifted(spec) else array

    def _following(self, name: str, array: pa.Array) -> pa.Array:
        # A rename to `reward` writes the trims' totals ahead of the commit that gives the episodes theirs.
        values = pc.if_else(array.is_valid(), self.trims.column(over_recorded(name)), None)
        if rows := self._whole.annotations.get(name):
            values = pc.if_else(rows.lookup(self.index.ids) >= 0, self.trims.column(over_annotated(name)), values)
        return pc.coalesce(values.cast(array.type), array)

    def layout(self, name: str) -> Layout:
        spec, layout = self._whole.specs[name], self._whole.layout(self.index, name)
        if spec.axis == EPISODE:
            return layout
        ranges = self._kept(spec).values
        layout = sliced_layout(layout, ranges)
        if not self._is_shifted(spec):
            return layout
        moved = np.flatnonzero((self.trims.shifts > 0) & (layout.rows[:, COUNT] > 0))
        times = sliced_lists(self._whole.read(self.index.take(moved), [name])[name], ranges[moved])
        return _with_held(layout, moved, spec, self._shifted(spec, times, moved)) if len(moved) else layout

    def spans(self, name: str) -> Layout | None:
        if (layout := self._whole.spans(self.index, name)) is None:
            return None
        spec = self._whole.specs[name]
        kept = self._kept(spec)
        if kept.spans is None:
            return layout
        # Spans that still count from 0 are read where they lie.
        layout, is_plain = sliced_layout(layout, self.trims.kept(spec.axis)), list_counts(kept.spans) < 0
        layout.rows[kept.respanned[is_plain]] = 0, 0, -1
        if (is_moved := ~is_plain & (kept.values[kept.respanned, 0] > 0)).any():
            moved = kept.spans if is_moved.all() else kept.spans.filter(is_moved)
            layout = _with_held(layout, kept.respanned[is_moved], spec.spans, moved)
        return layout if (layout.rows[:, COUNT] >= 0).any() else None

    def read_spans(self, name: str) -> pa.Array | None:
        if (spans := self._whole.read_spans(self.index, name)) is None:
            return None
        kept = self._kept(self._whole.specs[name])
        if kept.spans is not None:
            picks = np.arange(len(spans))
            picks[kept.respanned] = len(spans) + np.arange(len(kept.spans))
            spans = pa.concat_arrays([spans, kept.spans.cast(spans.type)]).take(picks)
        return spans if spans.null_count < len(spans) else None

    def _kept(self, spec: Spec) -> _Kept:
        if (last := self._last) is None or last[0] != spec.name:
            last = self._last = spec.name, self._find_kept(spec)
        return last[1]

    def _find_kept(self, spec: Spec) -> _Kept:
        ranges, trimmed = self.trims.kept(spec.axis), np.flatnonzero(self.trims.is_trimmed)
        whole = self._whole.read_spans(self.index.take(trimmed), spec.name)
        if whole is None:
            return _Kept(ranges, trimmed[:0], None)
        respanned, whole = trimmed[is_present(whole)], whole.drop_null() if whole.null_count else whole
        parts = [_respanned(spec, whole[part], ranges[respanned[part]]) for part in _parts(whole)]
        ranges[respanned] = np.concatenate([values for values, _ in parts])
        return _Kept(ranges, respanned, pa.concat_arrays([spans for _, spans in parts]))

    def _is_shifted(self, spec: Spec) -> bool:
        return spec.is_clock and not spec.is_timed and bool(self.trims.shifts.any())

    def _shifted(self, spec: Spec, times: pa.Array, episodes: np.ndarray | slice) -> pa.Array:
        starts, rates = self.trims.hidden[episodes, 0], self.trims.rates[episodes]
        parts = [_from_first_step(spec, times[part], starts[part], rates[part]) for part in _parts(times)]
        return pa.concat_arrays(parts) if parts else times


def _parts(array: pa.Array) -> list[slice]:
    """Groups of rows for which the temporary arrays stay small."""
    return groups(list_counts(array) + 2, _AT_ONCE)


def _respanned(spec: Spec, whole: pa.Array, ranges: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """For a range of each episode's entries: the range of its values, and its spans from the first of those."""
    kept = sliced_lists(whole, ranges)
    spans, counts = list_values(spec.spans, kept).copy(), list_counts(kept)
    edges, firsts = starts_of(counts), np.zeros(len(counts), np.int64)
    firsts[counts > 0] = spans[edges[:-1][counts > 0], FIRST]
    spans[:, FIRST] -= np.repeat(firsts, counts)
    sizes = np.diff(starts_of(lengths_in(spec, spans[:, SIZE]))[edges])
    is_needed = spec.ragged | (np.diff(starts_of(spans[:, SIZE] == MISSING)[edges]) > 0)
    spans = spans if is_needed.all() else spans.compress(np.repeat(is_needed, counts), 0)
    return np.stack([firsts, firsts + sizes], 1), number_lists(spec.spans, spans, np.where(is_needed, counts, -1))


def _from_first_step(spec: Spec, array: pa.Array, starts: np.ndarray, rates: np.ndarray) -> pa.Array:
    """A clock's times, less `starts / rates`. One that was a step's but for its rounding is that step's still."""
    counts = list_counts(array)
    starts, rates = (np.repeat(each, np.maximum(counts, 0)) for each in (starts, rates))
    times = list_values(spec, array).reshape(-1).astype(np.float64)
    with np.errstate(invalid="ignore"):
        steps = np.rint(times * rates)
        is_on_step = np.abs(times - steps / rates) <= np.abs(times) * np.finfo(spec.numpy).eps / 2
        moved = np.where(is_on_step, (steps - starts) / rates, times - starts / rates)
    return number_lists(spec, np.where(np.isnan(rates), times, moved).astype(spec.numpy), counts)


def _with_held(layout: Layout, episodes: np.ndarray, spec: Spec, array: pa.Array) -> Layout:
    """The layout, with the rows of some episodes in a page in memory. They have at least one entry."""
    values, counts = list_values(spec, array), list_counts(array)
    page = Page(f"memory:{uuid.uuid4().hex}", len(values), 0, values.nbytes, held=values.tobytes())
    held = Layout([page], Layout.absent(len(layout.rows)).rows)
    held.rows[episodes] = locate_rows([page], counts, counts < 0).rows
    return layout.overlay(held)
