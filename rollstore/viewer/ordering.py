"""A few places of a sorted column, found without sorting the rest. Rows with equal values stay in their order."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_VALUE, _NAN, _NULL = range(3)  # They come in this order in both directions.


def _kinds(keys: pa.Array) -> np.ndarray:
    return _mask(keys.is_null(nan_is_null=True)).astype(np.int8) + _mask(keys.is_null())


def _mask(condition: pa.Array) -> np.ndarray:
    return np.asarray(condition.fill_null(False).to_numpy(zero_copy_only=False))


def rows_between(keys: pa.Array, descending: bool, start: int, stop: int) -> np.ndarray:
    """The rows that have the places from `start` up to `stop`."""
    kinds = _kinds(keys)
    rows = np.flatnonzero(kinds == _VALUE)
    count, rest = len(rows), np.concatenate([np.flatnonzero(kinds == kind) for kind in (_NAN, _NULL)])
    rest = rest[max(start - count, 0) : max(stop - count, 0)]
    if start >= (stop := min(stop, count)):
        return rest
    values = keys if count == len(keys) else keys.take(rows)
    ends = (count - stop, count - 1 - start) if descending else (start, stop - 1)
    low, high = (values[pc.partition_nth_indices(values, end)[end].as_py()] for end in ends)
    is_below, is_above = _mask(pc.less(values, low)), _mask(pc.greater(values, high))
    between, before = np.flatnonzero(~(is_below | is_above)), np.count_nonzero(is_above if descending else is_below)
    order = pc.array_sort_indices(values.take(between), "descending" if descending else "ascending").to_numpy()
    return np.concatenate([rows[between[order[start - before : stop - before]]], rest])


def place_of(keys: pa.Array, descending: bool, key: pa.Array, row: int) -> int:
    """How many rows would come before one that lies at `row` and has the only value of `key`."""
    kinds, (kind,) = _kinds(keys), _kinds(key)
    if kind != _VALUE:
        return int(np.count_nonzero(kinds < kind) + np.count_nonzero(kinds[:row] == kind))
    is_before = (pc.greater if descending else pc.less)(keys, key[0])
    return int(is_before.true_count + pc.equal(keys[:row], key[0]).true_count)
