"""Changing some entries of an annotation. The others stay, so processes that each save their own erase nothing."""

from collections.abc import Mapping

import numpy as np

from rollstore.read.loading import axis_counts
from rollstore.schema import names
from rollstore.schema.arrow import list_counts, list_values
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, Spec
from rollstore.schema.layout import starts_of
from rollstore.schema.sparse import MISSING, Sparse, entry_sizes, spans_of
from rollstore.schema.values import cast
from rollstore.storage import annotations
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.rows import Index
from rollstore.storage.version import Version

Patch = tuple[np.ndarray, np.ndarray]  # the numbers of some of an episode's entries, and their values


def current(version: Version, index: Index, spec: Spec) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A column's values that exist, end to end; whether each entry exists; and each episode's entries, or -1."""
    version.check_column(index, spec.name)
    array = version.read(index, [spec.name])[spec.name]
    sizes, entries = entry_sizes(spec, list_counts(array), version.read_spans(index, spec.name))
    return list_values(spec, array), sizes != MISSING, entries


def declare(database: Database, specs: list[Spec]) -> None:
    """Make annotations without values, all or none, so that no other writer gives their names another type."""
    with reported(f"write to {database.folder.uri}"), database.folder.lock():
        known = annotations.latest(database).specs
        for spec in specs:
            names.check_new(spec.name, known)
            _check_fits(spec, known.get(spec.name, spec))
        for spec in specs:
            if spec.name not in known:
                annotations.put(database, spec, np.zeros(0, np.int64), [])


def save(database: Database, spec: Spec, patches: Mapping[int, Patch]) -> None:
    """patches: by episode id. Episodes that have been deleted are passed over."""
    with reported(f"write to {database.folder.uri}"), database.folder.lock():
        version = annotations.latest(database)
        index = version.find(np.array(sorted(patches), np.int64))
        if not len(index.ids):
            return
        _check_fits(spec, stored := version.specs[spec.name])
        values, present, entries = current(version, index, stored)
        counts = entries if entries.min() >= 0 else np.where(entries < 0, _counts(version, index, spec.axis), entries)
        starts, rows = starts_of(np.maximum(entries, 0)), []
        taken = starts_of(present)[starts]
        for at, id in enumerate(index.ids.tolist()):
            exists, row = np.zeros(counts[at], bool), np.zeros((counts[at], *spec.shape), stored.numpy)
            exists[: max(entries[at], 0)] = present[starts[at] : starts[at + 1]]
            row[exists] = values[taken[at] : taken[at + 1]]
            changed, given = patches[id]
            fits = changed < counts[at]  # An episode without a final observation has no place for one.
            row[changed[fits]], exists[changed[fits]] = cast(given[fits], False, stored.numpy), True
            rows.append(row if exists.all() else Sparse(row[exists], spans_of(stored, np.where(exists, 1, MISSING))))
        annotations.put(database, stored, index.ids, rows)
    annotations.tidy(database, spec.name)


def is_alike(one: Spec, other: Spec) -> bool:
    """Whether two columns differ in their dtype at most."""
    return (one.axis, one.codec, one.shape, one.ragged) == (other.axis, other.codec, other.shape, other.ragged)


def _check_fits(spec: Spec, stored: Spec) -> None:
    if not is_alike(spec, stored):
        raise InputError(f"{spec.name!r} is stored as {stored.describe()}, and was written as {spec.describe()}")


def _counts(version: Version, index: Index, axis: str) -> np.ndarray:
    if axis != OBSERVATION:
        return version.lengths(index)
    recorded = axis_counts(version.recorded(), index, axis)
    return np.where(recorded < 0, version.lengths(index) + 1, recorded)
