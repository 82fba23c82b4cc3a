"""A range of each row of a column: as its place in files, as an Arrow array, and as clips."""

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import list_counts, list_values
from rollstore.schema.field import Spec
from rollstore.schema.layout import COUNT, OFFSET, PAGE, Layout, ramps, starts_of


def within(ranges: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and the count of each of `[n, 2]` ranges in a row of `counts` entries. A count of -1 stays."""
    starts, stops = np.clip(ranges, 0, np.maximum(counts, 0)[:, None]).T
    return starts, np.where(counts < 0, -1, np.maximum(stops - starts, 0))


def lists(entries: pa.Array, counts: np.ndarray) -> pa.Array:
    """Rows of `counts` entries each, of which -1 is NULL."""
    mask = pa.array(counts < 0) if (counts < 0).any() else None
    return pa.LargeListArray.from_arrays(starts_of(np.maximum(counts, 0)), entries, mask=mask)


def number_lists(spec: Spec, values: np.ndarray, counts: np.ndarray) -> pa.Array:
    """As `lists`, from what `list_values` gives for times, spans or clips."""
    entries, kind = pa.array(values.reshape(-1)), spec.entry_type
    is_vector = pa.types.is_fixed_size_list(kind)
    return lists(pa.FixedSizeListArray.from_arrays(entries, kind.list_size) if is_vector else entries, counts)


def sliced_layout(layout: Layout, ranges: np.ndarray) -> Layout:
    starts, counts = within(ranges, layout.rows[:, COUNT])
    rows, moved = layout.rows.copy(), np.flatnonzero((starts > 0) & (counts > 0))
    edges = starts_of(np.array([page.entries for page in layout.pages], np.int64))
    firsts = edges[rows[moved, PAGE]] + rows[moved, OFFSET] + starts[moved]
    pages = np.searchsorted(edges[1:-1], firsts, "right")
    rows[moved, PAGE], rows[moved, OFFSET], rows[:, COUNT] = pages, firsts - edges[pages], counts
    return Layout(layout.pages, rows)


def sliced_lists(array: pa.Array, ranges: np.ndarray) -> pa.Array:
    starts, counts = within(ranges, whole := list_counts(array))
    if np.array_equal(counts, whole):
        return array
    firsts, sizes = array.offsets.to_numpy()[:-1] + starts, np.maximum(counts, 0)
    if len(array) == 1:  # A long episode is not copied.
        return lists(array.values.slice(firsts[0], sizes[0]), counts)
    return lists(array.values.take(np.repeat(firsts, sizes) + ramps(sizes)), counts)


def sliced_clips(spec: Spec, array: pa.Array, ranges: np.ndarray) -> pa.Array:
    """ranges: of frames. A clip at either end then begins or ends inside its chunk."""
    clips, listed = list_values(spec, array).copy(), list_counts(array)
    edges, frames = starts_of(np.maximum(listed, 0)), starts_of(clips[:, 2])
    owners = np.repeat(np.arange(len(listed)), np.diff(edges))
    is_damaged = clips[:, 1:].min(1) < 0  # It stays as it is, for the reader to refuse.
    skipped, counts = within(ranges[owners] - (frames[:-1] - frames[edges[owners]])[:, None], clips[:, 2])
    clips[:, 1] += skipped * ~is_damaged
    clips[:, 2], is_kept = counts, (counts > 0) | is_damaged
    return number_lists(spec, clips[is_kept], np.where(listed < 0, -1, np.diff(starts_of(is_kept)[edges])))
