"""Checking annotations against the episodes that they describe."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema import names
from rollstore.schema.arrow import one_array
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, OBSERVATION, STEP, TEXT, Field, Spec
from rollstore.schema.layout import COUNT
from rollstore.storage import annotations
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.rows import Rows
from rollstore.write.catalog import Catalog

_FIXED = ("created_at", "source_key", "metadata")


def checked_name(name: str) -> str:
    name = names.clean(name)
    names.check_new(name, ())
    if name in _FIXED:
        raise InputError(f"{name!r} is part of the recording and cannot be annotated")
    return name


def lengths_at(episodes: Rows, addresses: np.ndarray) -> np.ndarray:
    return episodes.take(addresses, ["length"]).column(0).to_numpy()


def annotate(database: Database, name: str, values: Mapping[int, Any] | pa.Table, axis: str | None) -> int:
    name, axis = checked_name(name), Field(axis=axis).axis
    with reported(f"annotate {database.folder.uri}"), database.folder.lock():
        episodes = database.episodes.latest()
        if isinstance(values, pa.Table):
            values = _from_rows(values, episodes)
        if not isinstance(values, Mapping):
            raise InputError(f"expected a dict from episode id to value, or a SELECT, got {type(values).__name__}")
        ids, given = _checked_ids(list(values), episodes), list(values.values())
        present = np.array([at for at, value in enumerate(given) if value is not None], np.int64)
        catalog, old = Catalog(database), annotations.stored(database, name)
        if not len(present):
            if old and len(ids):
                annotations.put(database, old.specs[name], ids, given)
            return len(ids)
        is_unused = old is not None and not len(old.index.ids) and name not in episodes.specs
        if is_unused:  # every value was removed, which frees the name for another type
            del catalog.known[name]
        try:
            spec, rows = _converted(catalog, episodes, name, axis, ids[present], [given[at] for at in present])
        except InputError as error:
            raise InputError(f"annotation {name!r}: {error}") from None
        for at, row in zip(present.tolist(), rows, strict=True):
            given[at] = row
        annotations.put(database, spec, ids, given, replace=is_unused)
    annotations.tidy(database, name)
    return len(ids)


def _checked_ids(keys: Any, episodes: Rows) -> np.ndarray:
    ids = np.asarray(keys if len(keys) else np.zeros(0, int))
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InputError(f"episode ids must be integers, got {ids.dtype.name} such as {keys[0]!r}")
    ids = ids.astype(np.int64)
    if (missing := ids[episodes.lookup(ids) < 0]).size:
        raise InputError(f"there is no episode {missing[0]} in {episodes.folder.uri}")
    unique, counts = np.unique(ids, return_counts=True)
    if len(unique) < len(ids):
        raise InputError(f"episode {unique[counts > 1][0]} is given more than once")
    return ids


def _is_one(value: Any) -> bool:
    return isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def _converted(
    catalog: Catalog, episodes: Rows, name: str, axis: str | None, ids: np.ndarray, given: list[Any]
) -> tuple[Spec, list[Any]]:
    if any(isinstance(value, Mapping) for value in given):
        raise InputError("a dict cannot be a value; give each of its keys an annotation, or give text, by json.dumps")
    spec = catalog.known.get(name)
    if spec and axis not in (None, spec.axis):
        raise InputError(f"it is stored as {spec.describe()}; its axis cannot change")
    axis = spec.axis if spec else axis or (EPISODE if _is_one(given[0]) else STEP)
    if axis == EPISODE:
        spec, entries = _typed(catalog, name, given, axis, spec)
        return spec, list(entries) if spec.is_scalar else [entry[None] for entry in entries]
    counts = _counts(episodes, name, axis, ids)
    given = [[value] * max(count, 0) if _is_one(value) else value for value, count in zip(given, counts, strict=True)]
    if spec is None:  # from all values, so that [1, 0] and [0.5] make a float annotation
        sample = [entry for value in given for entry in value] if type(given[0]) is list else given[0]
        spec = _typed(catalog, name, sample, axis, None)[0]
    rows = []
    for episode, value, count in zip(ids.tolist(), given, counts, strict=True):
        try:
            rows.append(_typed(catalog, name, value, axis, spec)[1])
            if count >= 0 and len(value) != count:
                raise InputError(
                    f"expected {count} entries on the {axis} axis, got {len(value)} "
                    "(for one vector an episode, pass axis='episode')"
                )
        except InputError as error:
            raise InputError(f"{error} in episode {episode}") from None
    return spec, rows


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


def _counts(episodes: Rows, name: str, axis: str, ids: np.ndarray) -> list[int]:
    """The length of an axis in each episode, and -1 where nothing recorded fixes it."""
    addresses = episodes.lookup(ids)
    counts = lengths_at(episodes, addresses) if axis == STEP else np.full(len(ids), -1)
    for other in () if axis == STEP else episodes.specs.values():
        if other.axis == axis and other.is_image:
            clips = episodes.take(addresses, [other.name]).column(0).to_pylist()
            counts = np.maximum(counts, [-1 if row is None else sum(clip[2] for clip in row) for row in clips])
        elif other.axis == axis:
            counts = np.maximum(counts, episodes.layout(other.name, addresses).rows[:, COUNT])
    if axis == OBSERVATION:
        counts = np.where(counts < 0, lengths_at(episodes, addresses), counts)
    return list(counts.tolist())


def _from_rows(table: pa.Table, episodes: Rows) -> dict[int, Any]:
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
        return dict(zip(_checked_ids(ids, episodes).tolist(), values.to_pylist(), strict=True))
    ids, owners = np.unique(ids, return_inverse=True)
    lengths = lengths_at(episodes, episodes.lookup(_checked_ids(ids, episodes)))
    steps = table.column(1).to_numpy()
    if steps.dtype.kind not in "iu" or ((steps < 0) | (steps >= lengths[owners])).any():
        raise InputError("the second column must hold step numbers within each episode")
    places = (np.cumsum(lengths) - lengths)[owners] + steps
    picks = np.full(int(lengths.sum()), -1)
    picks[places] = np.arange(len(places))
    if (picks >= 0).sum() < len(places):
        raise InputError("a step is given more than once")
    values = values.take(pa.array(picks, mask=picks < 0))
    if values.null_count and not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)):
        raise InputError("some steps have no value, which only a numeric annotation can express (as NaN)")
    flat = values.to_numpy(zero_copy_only=False)
    parts = np.split(flat, np.cumsum(lengths)[:-1]) if len(ids) else []
    return dict(zip(ids.tolist(), (list(part) if flat.dtype == object else part for part in parts), strict=True))
