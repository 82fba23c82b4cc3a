"""The rows of a SELECT as an annotation's value for each episode."""

from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.read.loading import axis_counts, load
from rollstore.schema.arrow import one_array
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, OBSERVATION, STEP
from rollstore.schema.sparse import is_missing
from rollstore.schema.values import cast, widened
from rollstore.storage.index import Index
from rollstore.storage.version import Version
from rollstore.write.catalog import default_axis


def checked_ids(keys: Any, version: Version) -> Index:
    if isinstance(keys, list) and any(isinstance(key, tuple) for key in keys):
        raise InputError("episode ids must be integers, got a tuple; give a list of values for an episode's steps")
    ids = np.asarray(keys if len(keys) else np.zeros(0, int))
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InputError(f"episode ids must be integers, got {ids.dtype.name} such as {keys[0]!r}")
    index = version.find(ids.astype(np.int64))
    if len(index.ids) < len(ids):
        raise InputError(f"there is no episode {ids[~np.isin(ids, index.ids)][0]} in {version.origin.folder.uri}")
    unique, counts = np.unique(ids, return_counts=True)
    if len(unique) < len(ids):
        raise InputError(f"episode {unique[counts > 1][0]} is given more than once")
    return index


def check_same_steps(seen: Version | None, version: Version, index: Index) -> None:
    """seen: the version in which a SELECT has numbered the steps of these episodes."""
    if seen and (is_stale := (seen.trimmed(index) != version.trimmed(index)).any(1)).any():
        raise InputError(f"episode {index.ids[is_stale][0]} was trimmed by another while the query ran; try again")


def from_rows(table: pa.Table, version: Version, name: str, axis: str | None) -> dict[int, Any]:
    """Rows of id and value, or of episode id, step and value. On another axis the step is the entry's number."""
    if table.num_columns not in (2, 3) or any(column.null_count for column in table.columns[:-1]):
        raise InputError(
            "expected the columns id and value, or episode_id, step and value, with NULL only in the value; "
            f"got {', '.join(table.column_names)}"
        )
    values, ids = one_array(table.columns[-1]), table.column(0).to_numpy()
    if pa.types.is_decimal(values.type):  # what SQL makes of 0.5, and of a sum of integers
        values = values.cast(pa.string()).cast(pa.float64() if values.type.scale else pa.int64())
    if table.num_columns == 2:
        return dict(zip(checked_ids(ids, version).ids.tolist(), values.to_pylist(), strict=True))
    ids, owners = np.unique(ids, return_inverse=True)
    index, steps = checked_ids(ids, version), table.column(1).to_numpy()
    before, spec = load(version, index, [name]), version.specs.get(name)
    axis = axis or (spec.axis if spec else default_axis(name))
    counts = before.lengths if axis in (STEP, EPISODE) else _counts(version, index, axis, before.lengths)
    limits = counts
    if axis not in (STEP, EPISODE):  # Only a recording fixes an axis, so others' annotations do not rule out a step.
        limits = np.maximum(counts, _counts(version.recorded(), index, axis, before.lengths))
    if steps.dtype.kind not in "iu" or ((steps < 0) | (steps >= limits[owners])).any():
        numbers = "step numbers" if axis in (STEP, OBSERVATION, EPISODE) else f"entry numbers of the {axis} axis"
        hint = "; for the entries of another axis, name it with axis=" if axis == STEP and not spec else ""
        raise InputError(f"the second column must hold {numbers} within each episode{hint}")
    order = np.lexsort((steps, owners))
    if ((np.diff(owners[order]) == 0) & (np.diff(steps[order]) == 0)).any():
        raise InputError("a step is given more than once")
    is_kept = name in before.columns and before.specs[name].axis != EPISODE
    if is_kept:  # Steps that are not named keep their values, which get a new checksum.
        version.check_column(index.take(np.bincount(owners) < before.column(name).counts), name)
    has_gaps = version.has_spans(name) or bool(spec and spec.ragged)
    given, result = _given(values, has_gaps), {}
    for position, rows in enumerate(np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(ids) else ()):
        old = before.value(name, position) if is_kept else None
        usual = before.lengths[position] if axis == OBSERVATION else counts[position]  # without a final observation
        count = max(int(usual) if old is None else len(old), int(steps[rows[-1]]) + 1)
        result[int(ids[position])] = _with_steps(old, count, steps[rows], given[rows], has_gaps)
    return result


def _counts(version: Version, index: Index, axis: str, lengths: np.ndarray) -> np.ndarray:
    """An axis on which an episode has nothing yet gets an entry for each step."""
    counts = axis_counts(version, index, axis)
    return np.where(counts < 0, lengths, counts)


def _given(values: pa.Array, has_gaps: bool) -> np.ndarray:
    """has_gaps: NULL is None, as in a column that has missing entries. Otherwise it is NaN or empty text."""
    kind = values.type
    if not has_gaps:
        is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        return (values.fill_null("") if is_text else values).to_numpy(zero_copy_only=False)
    given = np.full(len(values), None)
    for at, value in enumerate(values):
        given[at] = _entry(value) if value.is_valid else None
    return given


def _entry(value: pa.Scalar) -> Any:
    """The rows of a large entry are many, so numbers stay in an array where they can."""
    if not isinstance(value, pa.ListScalar) or not len(rows := value.values) or rows.null_count:
        return value.as_py()
    is_vectors = (
        bool(rows.type.num_fields) and hasattr(rows, "value_lengths") and len(rows.value_lengths().unique()) == 1
    )
    leaves = rows.flatten() if is_vectors else rows
    if leaves.null_count or not (pa.types.is_floating(leaves.type) or pa.types.is_integer(leaves.type)):
        return value.as_py()
    return leaves.to_numpy().reshape((len(rows), len(leaves) // len(rows)) if is_vectors else -1)


def _with_steps(old: Any, count: int, steps: np.ndarray, given: np.ndarray, has_gaps: bool) -> Any:
    """An episode's entries, with new values at some steps. A step without a value is NaN, empty text, or missing."""
    if len(steps) == count:
        return list(given) if given.dtype == object else given
    if given.dtype.kind in "iuf" and (old is None or (isinstance(old, np.ndarray) and old.ndim == 1)):
        entries = np.full(count, np.nan, given.dtype if given.dtype.kind == "f" else np.float64)
        if old is not None:  # It can lack only the final observation, which is then among the steps.
            entries = np.resize(cast(old, False, np.result_type(widened(old), given)), count)
        entries[steps] = cast(given, False, entries.dtype)
        return entries
    listed = [] if old is None else [None if is_missing(entry) else entry for entry in old]
    listed += ["" if isinstance(given[0], str) and not has_gaps else None] * (count - len(listed))
    for step, value in zip(steps.tolist(), given, strict=True):
        listed[step] = value
    return listed
