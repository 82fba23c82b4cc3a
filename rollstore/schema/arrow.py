"""Between numpy entries and the Arrow arrays that tables hold."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema import documents
from rollstore.schema.field import TEXT, TIMESTAMP, Spec
from rollstore.schema.values import cast


def build_column(spec: Spec, rows: Sequence[Any]) -> pa.Array:
    """One Arrow value a row, from `[n, *shape]` arrays, lists of text or scalars. None is NULL.

    A single row is not copied, and its text may be an Arrow array already.
    """
    if len(rows) == 1 and isinstance(rows[0], pa.Array):
        return pa.LargeListArray.from_arrays([0, len(rows[0])], rows[0])
    if spec.codec == TEXT:
        return pa.array(rows, spec.to_arrow().type)
    absent = np.array([row is None for row in rows], dtype=bool)
    mask = absent if absent.any() else None
    if spec.is_scalar:
        scalars = np.array([0 if row is None else row for row in rows], spec.numpy)
        return pa.array(scalars.view(_stored(spec.entry_type)), spec.entry_type, mask=mask)
    offsets = np.cumsum([0, *(0 if row is None else len(row) for row in rows)], dtype=np.int64)
    present = [row for row in rows if row is not None]
    kind = spec.entry_type
    leaf = kind.value_type if pa.types.is_fixed_size_list(kind) else kind
    # Always an Arrow array of its own: Lance cuts a slice of a larger one into many tiny pages.
    flat = np.ascontiguousarray(present[0]) if len(present) == 1 else np.concatenate(present) if present else None
    values = pa.array([] if flat is None else flat.reshape(-1).view(_stored(leaf)), leaf)
    if leaf is not kind:
        values = pa.FixedSizeListArray.from_arrays(values, kind.list_size)
    return pa.LargeListArray.from_arrays(offsets, values, mask=None if mask is None else pa.array(mask))


def _stored(kind: pa.DataType) -> np.dtype:
    return np.dtype(TIMESTAMP if pa.types.is_timestamp(kind) else kind.to_pandas_dtype())


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def is_present(array: pa.Array) -> np.ndarray:
    return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else np.ones(len(array), bool)


def list_counts(array: pa.Array) -> np.ndarray:
    """Entries in each row of a list array, and -1 for NULL."""
    return array.value_lengths().fill_null(-1).to_numpy().astype(np.int64)


def leaves(entries: pa.Array) -> pa.Array:
    """The plain values inside entries that may be vectors."""
    if not pa.types.is_fixed_size_list(entries.type):
        return entries
    size = entries.type.list_size
    return entries.values.slice(entries.offset * size, len(entries) * size)


def list_values(spec: Spec, array: pa.Array) -> np.ndarray:
    """The entries of all rows, end to end: `[n, *shape]`, or `[n, 3]` references for images."""
    flat = leaves(array.flatten()).to_numpy(zero_copy_only=False)
    if spec.is_image:
        return flat.reshape(-1, 3)
    return flat.view(spec.numpy).reshape(len(flat) // math.prod(spec.shape), *spec.shape)


def scalar_values(spec: Spec, array: pa.Array) -> np.ndarray:
    """A numeric attribute, with 0 for NULL."""
    if array.null_count == len(array):
        return np.zeros(len(array), spec.numpy)
    if array.null_count:
        array = array.fill_null(pa.array(np.zeros(1, _stored(array.type)), array.type)[0])
    return array.to_numpy(zero_copy_only=False).view(spec.numpy)


def retyped(array: pa.Array, old: Spec, new: Spec) -> pa.Array:
    """A column in another dtype, or numbers as text. Raises `InputError` unless every value stays exact."""
    if old.dtype == new.dtype:
        return array
    if new.codec == TEXT and old.shape:
        vectors = iter(list_values(old, array))
        texts = [documents.dumps(next(vectors).tolist()) if has_value else None for has_value in is_present(array)]
        return pa.array(texts, pa.large_string())
    if new.codec == TEXT:
        return array.cast(pa.large_string())
    if old.is_scalar:
        rows: Any = cast(scalar_values(old, array), False, new.numpy)
    else:
        entries = cast(list_values(old, array), False, new.numpy)
        rows = np.split(entries, np.cumsum(np.maximum(list_counts(array), 0)))
    return build_column(new, [rows[at] if has_value else None for at, has_value in enumerate(is_present(array))])
