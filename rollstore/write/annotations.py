"""Checking annotations against the episodes that they describe."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.read.loading import load
from rollstore.schema import names
from rollstore.schema.arrow import one_array
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, OBSERVATION, STEP, TEXT, Field, Spec
from rollstore.schema.values import cast, widened
from rollstore.storage import annotations, widening
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.rows import Index
from rollstore.storage.version import Version
from rollstore.write.catalog import Catalog, default_axis

_FIXED = ("created_at", "source_key", "metadata")


def checked_name(name: str) -> str:
    name = names.clean(name)
    names.check_new(name, ())
    if name in _FIXED:
        raise InputError(f"{name!r} is part of the recording and cannot be annotated")
    return name


def annotate(database: Database, name: str, values: Mapping[int, Any] | pa.Table, axis: str | None) -> int:
    name, axis = checked_name(name), Field(axis=axis).axis
    while True:
        with reported(f"annotate {database.folder.uri}"), database.folder.lock():
            outcome = _put(database, name, values, axis)
        if isinstance(outcome, int):
            annotations.tidy(database, name)
            return outcome
        widening.widen(database, *outcome)


def _put(
    database: Database, name: str, values: Mapping[int, Any] | pa.Table, axis: str | None
) -> int | tuple[Spec, Spec]:
    """Store the values and count them. If their column is too narrow, return it and the one that they need."""
    version, catalog = annotations.latest(database), Catalog(database)
    old = version.annotations.get(name)
    is_unused = old is not None and not len(old.index.ids) and name not in version.episodes.specs
    if is_unused:  # every value was removed, which frees the name for another type
        del catalog.known[name]
    if isinstance(values, pa.Table):
        values = _from_rows(values, version, name)
    if not isinstance(values, Mapping):
        raise InputError(f"expected a dict from episode id to value, or a SELECT, got {type(values).__name__}")
    index, given = _checked_ids(list(values), version), list(values.values())
    present = np.flatnonzero([value is not None for value in given])
    if not len(present):
        if old and given:
            annotations.put(database, old.specs[name], index.ids, given)
        return len(given)
    try:
        spec, rows = _converted(catalog, version, name, axis, index.take(present), [given[at] for at in present])
    except InputError as error:
        raise InputError(f"annotation {name!r}: {error}") from None
    if (known := catalog.known.get(name, spec)).dtype != spec.dtype:
        return known, spec
    for at, row in zip(present.tolist(), rows, strict=True):
        given[at] = row
    annotations.put(database, spec, index.ids, given, replace=is_unused)
    return len(given)


def _checked_ids(keys: Any, version: Version) -> Index:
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


def _is_one(value: Any) -> bool:
    return isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def _converted(
    catalog: Catalog, version: Version, name: str, axis: str | None, index: Index, given: list[Any]
) -> tuple[Spec, list[Any]]:
    if any(isinstance(value, Mapping) for value in given):
        raise InputError("a dict cannot be a value; give each of its keys an annotation, or give text, by json.dumps")
    spec = catalog.known.get(name)
    if spec and axis not in (None, spec.axis):
        raise InputError(f"it is stored as {spec.describe()}; its axis cannot change")
    axis = spec.axis if spec else axis or (EPISODE if _is_one(given[0]) else default_axis(name))
    if axis == EPISODE:
        spec, entries = _typed(catalog, name, given, axis, spec)
        return spec, list(entries) if spec.is_scalar else [entry[None] for entry in entries]
    counts = _counts(version, axis, index)
    if axis == OBSERVATION and name not in version.episodes.specs:  # as in a recording, the final one may be left out
        for at, length in enumerate(version.lengths(index).tolist()):
            if not _is_one(given[at]) and len(given[at]) == length:
                counts[at] = length
    given = [[value] * max(count, 0) if _is_one(value) else value for value, count in zip(given, counts, strict=True)]
    if spec is None:  # from all values, so that [1, 0] and [0.5] make a float annotation
        first = next((value for value in given if len(value)), given[0])
        are_lists = all(type(value) is list for value in given)
        sample = [entry for value in given for entry in value] if are_lists else first
        spec = _typed(catalog, name, sample, axis, None)[0]
    rows = []
    for episode, value, count in zip(index.ids.tolist(), given, counts, strict=True):
        try:
            spec, entries = _typed(catalog, name, value, axis, spec)
            rows.append(entries)
            if count >= 0 and len(value) != count:
                raise InputError(
                    f"expected {count} entries on the {axis} axis, got {len(value)} "
                    "(for one vector an episode, pass axis='episode')"
                )
        except InputError as error:
            raise InputError(f"{error} in episode {episode}") from None
    return spec, rows if spec.codec == TEXT else [cast(entries, False, spec.numpy) for entries in rows]


def _typed(catalog: Catalog, name: str, entries: Any, axis: str, spec: Spec | None) -> tuple[Spec, Any]:
    spec = spec or catalog.infer(name, entries, axis)
    if spec is None:
        raise InputError("an empty list has no type")
    if spec.is_image:
        raise InputError("images cannot be annotations")
    if name in BUILTIN and not (spec.is_scalar and (spec.codec == TEXT or spec.same_type(BUILTIN[name]))):
        raise InputError(f"expected {BUILTIN[name].describe()}, got {spec.describe()}")
    converted = catalog.convert(name, entries, axis, spec)
    assert converted
    return converted


def _counts(version: Version, axis: str, index: Index) -> list[int]:
    """The length of an axis in each episode, and -1 where nothing recorded fixes it."""
    counts = np.full(len(index.ids), -1)
    if axis != STEP:
        on_axis = [name for name, spec in version.episodes.specs.items() if spec.axis == axis]
        recorded = load(version.recorded(), index, on_axis)
        for name in on_axis:
            counts = np.maximum(counts, recorded.column(name).counts)
    if axis in (STEP, OBSERVATION):
        counts = np.where(counts < 0, version.lengths(index), counts)
    return list(counts.tolist())


def _from_rows(table: pa.Table, version: Version, name: str) -> dict[int, Any]:
    """Rows of id and value, or of episode id, step and value."""
    if table.num_columns not in (2, 3) or any(column.null_count for column in table.columns[:-1]):
        raise InputError(
            "expected the columns id and value, or episode_id, step and value, with NULL only in the value; "
            f"got {', '.join(table.column_names)}"
        )
    values, ids = one_array(table.columns[-1]), table.column(0).to_numpy()
    if pa.types.is_decimal(values.type):  # what SQL makes of 0.5, and of a sum of integers
        values = values.cast(pa.string()).cast(pa.float64() if values.type.scale else pa.int64())
    if table.num_columns == 2:
        return dict(zip(_checked_ids(ids, version).ids.tolist(), values.to_pylist(), strict=True))
    ids, owners = np.unique(ids, return_inverse=True)
    index, steps = _checked_ids(ids, version), table.column(1).to_numpy()
    before = load(version, index, [name])
    if steps.dtype.kind not in "iu" or ((steps < 0) | (steps >= before.lengths[owners])).any():
        raise InputError("the second column must hold step numbers within each episode")
    order = np.lexsort((steps, owners))
    if ((np.diff(owners[order]) == 0) & (np.diff(steps[order]) == 0)).any():
        raise InputError("a step is given more than once")
    is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
    given = (values.fill_null("") if is_text else values).to_numpy(zero_copy_only=False)
    is_timed = name in before.columns and before.specs[name].is_timed
    if is_timed:  # Steps that are not named keep their values, which get a new checksum.
        version.check_column(index.take(np.bincount(owners) < before.column(name).counts), name)
    result = {}
    for position, rows in enumerate(np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(ids) else ()):
        old = before.value(name, position) if is_timed else None
        result[int(ids[position])] = _with_steps(old, int(before.lengths[position]), steps[rows], given[rows])
    return result


def _with_steps(old: Any, length: int, steps: np.ndarray, given: np.ndarray) -> Any:
    """An episode's entries, with new values at some steps. A step without a value is NaN, or empty text."""
    if len(steps) == (length if old is None else len(old)):
        return list(given) if given.dtype == object else given
    if given.dtype.kind in "iuf" and (old is None or (isinstance(old, np.ndarray) and old.ndim == 1)):
        entries = np.full(length, np.nan, given.dtype if given.dtype.kind == "f" else np.float64)
        entries = entries if old is None else cast(old, False, np.result_type(widened(old), given)).copy()
        entries[steps] = cast(given, False, entries.dtype)
        return entries
    if old is None and not isinstance(given[0], str):
        raise InputError('some steps have no value, which only numbers and text can express (as NaN and "")')
    listed = [""] * length if old is None else list(old)
    for step, value in zip(steps.tolist(), given, strict=True):
        listed[step] = value
    return listed
