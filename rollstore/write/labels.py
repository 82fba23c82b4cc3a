"""Labels: an annotation's values for a span of each episode's steps."""

from typing import Any

import numpy as np

from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import Spec
from rollstore.schema.layout import ramps
from rollstore.schema.sparse import MISSING, SIZE, Sparse
from rollstore.storage.rows import Index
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


def span_sizes(span: Span, ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How many entries a span has in episodes of `counts` entries."""
    start, stop = span
    if len(short := np.flatnonzero(counts < (stop or start + 1))):
        raise InputError(
            f"the steps {start}:{stop or ''} do not lie within episode {ids[short[0]]}, "
            f"which has {max(counts[short[0]], 0)}"
        )
    return np.full(len(ids), stop - start) if stop else counts - start


def spliced(
    version: Version,
    index: Index,
    spec: Spec,
    firsts: np.ndarray,
    sizes: np.ndarray,
    counts: np.ndarray,
    rows: list[Any],
) -> list[Any]:
    """Each episode's whole value, of at least `counts` entries, with its row as the `sizes` entries from `firsts` on.

    A row of None uncovers what was recorded there. An episode that is left with no value at all gets None.
    """
    old, is_cleared = Entries.read(version, index, spec), np.array([row is None for row in rows])
    if is_cleared.any():
        cleared, recorded = np.flatnonzero(is_cleared), version.recorded()
        beneath = Entries.read(recorded, index.take(cleared), spec)
        uncovered = iter(beneath.picked(beneath.numbers(firsts[cleared], sizes[cleared]), sizes[cleared]).rows())
        rows = [next(uncovered) if row is None else row for row in rows]
        is_cleared[cleared] = beneath.counts < 0
    owners, entries = np.repeat(np.arange(len(rows)), sizes), np.repeat(firsts, sizes) + ramps(sizes)
    rows = old.patched(np.maximum(old.counts, counts), owners, entries, Entries.of(spec, rows)).rows()
    rows = [None if is_bare and _is_empty(row) else row for row, is_bare in zip(rows, is_cleared, strict=True)]
    if spec.is_clock:
        _check_clocks(index.ids, rows)
    return rows


def _is_empty(row: Any) -> bool:
    return isinstance(row, Sparse) and bool((row.spans[:, SIZE] == MISSING).all())


def _check_clocks(ids: np.ndarray, rows: list[Any]) -> None:
    for id, row in zip(ids.tolist(), rows, strict=True):
        try:
            if isinstance(row, Sparse):
                raise InputError("a clock needs a time for every entry, and some would have none")
            if row is not None:
                check_clock(row)
        except InputError as error:
            raise InputError(f"{error} in episode {id}") from None
