"""Stored columns as the values that SQL sees. A missing entry is NULL, and a ragged one is a list of its rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollstore.read.frames import FrameColumn
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.arrow import leaves, list_counts, list_values
from rollstore.schema.field import EPISODE, TEXT, Spec, is_float
from rollstore.schema.layout import starts_of
from rollstore.schema.sparse import FIRST, MISSING, SIZE, entry_sizes, lengths_in

# A run of frames as it is stored. As a list of numbers it would pass for pixels.
_CLIP = pa.struct({"chunk": pa.int64(), "first_frame": pa.int64(), "frames": pa.int64()})
FILES = pa.large_list(pa.large_binary())
TEXTS = pa.large_string()


def entry_type(spec: Spec) -> pa.DataType:
    return pa.large_list(_value_type(spec)) if spec.has_rows else _value_type(spec)


def _value_type(spec: Spec) -> pa.DataType:
    """The type of an entry, or of a ragged entry's row. SQL has no 16-bit floats, and a vector is a list."""
    if spec.is_image:
        return _CLIP
    if spec.codec == TEXT or (spec.is_scalar and spec.dtype not in ("float16", "bfloat16")):
        return spec.entry_type
    dtype = spec.numpy
    leaf = pa.float32() if is_float(dtype) and dtype.itemsize == 2 else pa.from_numpy_dtype(dtype)
    return pa.large_list(leaf) if spec.shape else leaf


def _values(spec: Spec, array: pa.Array, nan_is_null: bool = False) -> pa.Array:
    """Stored values in their SQL type."""
    kind = _value_type(spec)
    if array.type == kind and not nan_is_null:
        return array
    leaf = leaves(array)
    if spec.is_image:
        return pa.StructArray.from_arrays(list(leaf.to_numpy().reshape(-1, 3).T), fields=list(_CLIP))
    if spec.dtype == "bfloat16":
        leaf = pc.shift_left(leaf.cast(pa.uint32()), pa.scalar(16, pa.uint32())).view(pa.float32())
    leaf = leaf.cast(kind.value_type if pa.types.is_large_list(kind) else kind)
    if nan_is_null and pa.types.is_floating(leaf.type):
        leaf = pc.if_else(pc.is_nan(leaf), None, leaf)
    if not pa.types.is_large_list(kind):
        return leaf
    return pa.LargeListArray.from_arrays(np.arange(len(array) + 1) * array.type.list_size, leaf)


def entries(
    spec: Spec, array: pa.Array, spans: pa.Array | None, nan_is_null: bool = False
) -> tuple[pa.Array, np.ndarray]:
    """The entries of some episodes, end to end, and how many each has (-1 if it lacks the column)."""
    values, counts = _values(spec, array.flatten(), nan_is_null), list_counts(array)
    if spans is None and not spec.has_rows:
        return values, counts
    if spec.is_image:
        return _clips(spec, array, spans)
    sizes, counts = entry_sizes(spec, counts, spans)
    starts, is_missing = starts_of(lengths_in(spec, sizes)), sizes == MISSING
    if spec.has_rows:
        return pa.LargeListArray.from_arrays(starts, values, mask=pa.array(is_missing)), counts
    return values.take(pa.array(starts[:-1], mask=is_missing)), counts


def _clips(spec: Spec, array: pa.Array, spans: pa.Array | None) -> tuple[pa.Array, np.ndarray]:
    """Clips are cut where frames are missing, and a gap is a clip without a chunk. So `frames` adds up to the step."""
    clips, stored = list_values(spec, array), list_counts(array)
    starts = starts_of(clips[:, 2])
    frames = np.where(stored < 0, -1, np.diff(starts[starts_of(np.maximum(stored, 0))]))
    sizes, counts = entry_sizes(spec, frames, spans)
    exists, edges = sizes != MISSING, starts_of(np.maximum(counts, 0))
    numbers = starts_of(exists)[:-1]
    clip = np.where(exists, np.searchsorted(starts, numbers, "right") - 1, -1)
    cuts = np.union1d(np.flatnonzero(np.diff(clip)) + 1, edges)
    firsts = cuts[:-1]
    clip = pa.array(clip[firsts], mask=~exists[firsts])
    first_frames = pc.add(pa.array(clips[:, 1] - starts[:-1]).take(clip), numbers[firsts])
    parts = [pa.array(clips[:, 0]).take(clip), first_frames, pa.array(np.diff(cuts))]
    return pa.StructArray.from_arrays(parts, fields=list(_CLIP)), np.diff(np.searchsorted(cuts, edges))


def whole(spec: Spec, array: pa.Array, spans: pa.Array | None) -> pa.Array:
    """One value for each episode: an attribute, or the list of a field's entries."""
    if spec.is_scalar:
        return _values(spec, array)
    values, counts = entries(spec, array, spans)
    starts = starts_of(np.maximum(counts, 0))
    if spec.axis == EPISODE and not spec.is_image:
        return values.take(pa.array(starts[:-1], mask=np.diff(starts) == 0))
    return pa.LargeListArray.from_arrays(starts, values, mask=array.is_null())


def files(selection: Selection, name: str) -> pa.Array:
    """Each episode's picture files."""
    column = selection.column(name)
    frames, rows = column.values if isinstance(column, SparseColumn) else column, []
    assert isinstance(frames, FrameColumn)
    for episode, count in enumerate(column.counts.tolist()):
        pictures = pa.array(frames.files(episode) if count > 0 else [], FILES.value_type)
        if isinstance(column, SparseColumn) and count > 0:
            spans = column.spans_between(episode, 0, count)
            pictures = pictures.take(pa.array(spans[:, FIRST], mask=spans[:, SIZE] == MISSING))
        rows.append(pictures)
    joined = pa.concat_arrays([pa.array([], FILES.value_type), *rows])
    return pa.LargeListArray.from_arrays(
        starts_of(np.maximum(column.counts, 0)), joined, mask=pa.array(column.counts < 0)
    )


def texts(values: Sequence[str | None]) -> pa.Array:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot. Such a half stays an escape."""
    return pa.array([text and text.encode(errors="backslashreplace") for text in values], TEXTS)


def mean(spec: Spec, array: pa.Array) -> pa.Array:
    """The mean of the steps that have a value. NaN stands for none."""
    values = list_values(spec, array).astype(np.float64)
    owners = np.repeat(np.arange(len(array)), np.maximum(list_counts(array), 0))[~np.isnan(values)]
    counts = np.bincount(owners, minlength=len(array))
    sums = np.bincount(owners, values[~np.isnan(values)], len(array))
    return pa.array(sums / np.maximum(counts, 1), mask=counts == 0)
