"""Arrow columns of outside files as entries of a field, and back."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import list_counts, one_array
from rollstore.schema.errors import InputError
from rollstore.schema.values import widened


def entries(column: pa.Array | pa.ChunkedArray) -> Any:
    """Numbers, in lists of any depth, as an array. Text and bytes as a list, and anything else as JSON text."""
    array = one_array(column)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    leaf, shape = array, [len(array)]
    while hasattr(leaf, "value_lengths") and not pa.types.is_map(leaf.type):
        counts = np.unique(list_counts(leaf))
        leaf = leaf.flatten()
        shape.append(int(counts[0]) if len(counts) == 1 else -1)
    kind = leaf.type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        if min(shape) < 0 or (leaf.null_count and not pa.types.is_floating(kind)):
            raise InputError("it has missing values, or rows of different lengths")
        return leaf.to_numpy(zero_copy_only=False).reshape(shape)
    values = array.to_pylist()
    if all(isinstance(value, str) for value in values) or all(isinstance(value, bytes) for value in values):
        return values
    return [json.dumps(value, default=str) for value in values]


def nested(values: np.ndarray, fixed: bool) -> pa.Array:
    """`[n, *shape]` as n values, with a level of lists for each further dimension."""
    array = pa.array(widened(values).reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
        array = array if fixed else array.cast(pa.list_(array.type.value_type))
    return array
