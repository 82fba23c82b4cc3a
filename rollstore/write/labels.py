"""Where an annotation's entries go when they are not all of an episode's: in a span, or between trimmed ends.

Users number steps as they see them, and annotations are stored as recorded, so that undoing a trim finds them in place.
"""

from typing import Any, NamedTuple

import numpy as np

from rollstore.read.loading import axis_counts
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import OBSERVATION, STEP, Spec
from rollstore.schema.slices import within
from rollstore.schema.sparse import MISSING, SIZE, Sparse
from rollstore.storage.index import Index
from rollstore.storage.trims import TO_THE_END, TRIMS
from rollstore.storage.version import Version
from rollstore.write.entries import check_clock
from rollstore.write.patches import Entries

Span = tuple[int, int | None]


def checked_span(steps: Any) -> Span:
    if not isinstance(steps, tuple | list) or len(steps) != 2:
        raise InputError(f"steps must be a pair (start, stop), got {steps!r}")
    start = 0 if steps[0] is None else whole_number("the start of steps", steps[0], 0)
    stop = None if steps[1] is None else whole_number("the stop of steps", steps[1], 0)
    if stop is not None and stop <= start:
        raise InputError(f"the steps {start}:{stop} are none, since a span ends before its stop")
    return start, stop


class Extent(NamedTuple):
    """An axis in some episodes. A count is -1 where nothing recorded fixes it.

    counts: the entries that are seen. firsts: how many are hidden before those. whole: all of them.
    """

    counts: np.ndarray
    firsts: np.ndarray
    whole: np.ndarray
    is_end_cut: np.ndarray


def extent_of(version: Version, index: Index, axis: str) -> Extent:
    untrimmed, trims = version.untrimmed(), version.trims(index)
    if version.has_trims:  # Entries that a damaged range has misplaced would be stored with a sound checksum.
        rows = version.tables[TRIMS]
        rows.check(rows.lookup(index.ids[trims.is_trimmed]))
    whole = np.full(len(index.ids), -1) if axis == STEP else axis_counts(untrimmed.recorded(), index, axis)
    kept = trims.kept(axis)
    if axis in (STEP, OBSERVATION):
        whole, is_end_cut = np.where(whole < 0, untrimmed.lengths(index), whole), trims.hidden[:, 1] > 0
    else:
        is_end_cut = kept[:, 1] < TO_THE_END
        if (is_open := (whole < 0) & (is_end_cut | (kept[:, 0] > 0))).any():  # An annotated clock has cut it.
            whole = np.where(is_open, axis_counts(untrimmed, index, axis), whole)
    return Extent(within(kept, whole)[1], kept[:, 0], whole, is_end_cut)


def span_sizes(span: Span, ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How many entries a span has in episodes of `counts` entries."""
    start, stop = span
    if len(short := np.flatnonzero(counts < (stop or start + 1))):
        raise InputError(
            f"the steps {start}:{stop or ''} do not lie within episode {ids[short[0]]}, "
            f"which has {max(counts[short[0]], 0)}"
        )
    return np.full(len(ids), stop - start) if stop else counts - start


def in_span(version: Version, index: Index, spec: Spec, span: Span, rows: list[Any]) -> list[Any]:
    """Each episode's whole value, with its row in the span.

    A row of None uncovers what was recorded there. An episode that is left with no value at all gets None.
    """
    extent, untrimmed = extent_of(version, index, spec.axis), version.untrimmed()
    firsts, sizes = extent.firsts + span[0], span_sizes(span, index.ids, extent.counts)
    old, is_bare = Entries.read(untrimmed, index, spec), np.array([row is None for row in rows])
    if len(cleared := np.flatnonzero(is_bare)):
        beneath = Entries.read(untrimmed.recorded(), index.take(cleared), spec)
        uncovered = iter(beneath.run(firsts[cleared], sizes[cleared]).rows())
        rows = [next(uncovered) if row is None else row for row in rows]
        is_bare[cleared] = beneath.counts < 0
    rows = old.spliced(np.maximum(old.counts, extent.whole), firsts, Entries.of(spec, rows)).rows()
    rows = [None if may_go and _is_empty(row) else row for row, may_go in zip(rows, is_bare, strict=True)]
    _check_clocks(version, index, spec, rows)
    return rows


def with_hidden(version: Version, index: Index, spec: Spec, rows: list[Any]) -> list[Any]:
    """Each episode's whole value: its row, between the entries that a trim hides. None stays None."""
    extent = extent_of(version, index, spec.axis)
    cut = np.flatnonzero(((extent.firsts > 0) | extent.is_end_cut) & [row is not None for row in rows])
    if not len(cut):
        return rows
    index, extent, rows = index.take(cut), Extent(*(each[cut] for each in extent)), list(rows)
    if (is_gone := extent.whole < 0).any():  # The old range would cut the new entries.
        raise InputError(
            f"a trim has cut the {spec.axis} axis of episode {index.ids[is_gone][0]}, which no longer has entries "
            "on it; undo that trim and make it again"
        )
    old, given = Entries.read(version.untrimmed(), index, spec), Entries.of(spec, [rows[at] for at in cut])
    # A final observation that was left out is a missing entry if hidden ones follow it.
    sizes = np.where(extent.is_end_cut, np.maximum(extent.counts, given.counts), given.counts)
    counts = np.maximum(extent.firsts + sizes, np.maximum(old.counts, extent.whole) * extent.is_end_cut)
    whole = old.spliced(counts, extent.firsts, given.run(np.zeros_like(sizes), sizes)).rows()
    _check_clocks(version, index, spec, whole)
    for at, row in zip(cut.tolist(), whole, strict=True):
        rows[at] = row
    return rows


def _is_empty(row: Any) -> bool:
    return isinstance(row, Sparse) and bool((row.spans[:, SIZE] == MISSING).all())


def _check_clocks(version: Version, index: Index, spec: Spec, rows: list[Any]) -> None:
    if not spec.is_clock:
        return
    trims = version.trims(index)
    for at, row in enumerate(rows):
        try:
            if isinstance(row, Sparse):
                raise InputError("a clock needs a time for every entry, and some would have none")
            if row is not None and not spec.is_timed and trims.shifts[at]:
                raise InputError("a trim has moved the clock's times")
            if row is not None:
                check_clock(row)
        except InputError as error:
            advice = "; undo its trim, annotate all of its times, and trim it again" if trims.is_trimmed[at] else ""
            raise InputError(f"{error} in episode {index.ids[at]}{advice}") from None
