"""Changing some entries of an annotation, for labels, priorities and a replay buffer's `write`.

The others are read and written back under the commit lock, so processes that each change their own erase nothing.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollstore.read.loading import axis_counts
from rollstore.schema import names
from rollstore.schema.arrow import list_counts, list_values
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, TEXT, Spec
from rollstore.schema.layout import ramps, starts_of
from rollstore.schema.sparse import MISSING, SIZE, Sparse, entry_sizes, lengths_in, spans_of
from rollstore.schema.values import cast
from rollstore.storage import annotations
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.index import Index
from rollstore.storage.version import Version

Patch = tuple[np.ndarray, np.ndarray]  # the numbers of some of an episode's entries, and their values


class Entries(NamedTuple):
    """Some episodes' entries in one column, end to end.

    values: those that exist, or the rows of ragged ones. sizes: one for each entry, as in spans.
    counts: how many entries each episode has, and -1 if it lacks the column.
    """

    spec: Spec
    values: np.ndarray
    sizes: np.ndarray
    counts: np.ndarray

    @staticmethod
    def read(version: Version, index: Index, spec: Spec) -> "Entries":
        """What these episodes have now, checked, since it is about to get a new checksum."""
        stored = version.specs.get(spec.name)
        if stored is None or not is_alike(spec, stored):  # A name without values may be given another type.
            return Entries.of(spec, [None] * len(index.ids))
        version.check_column(index, spec.name)
        array = version.read(index, [spec.name])[spec.name]
        sizes, counts = entry_sizes(stored, list_counts(array), version.read_spans(index, spec.name))
        if spec.codec == TEXT:
            return Entries(spec, array.flatten().to_numpy(zero_copy_only=False), sizes, counts)
        return Entries(spec, cast(list_values(stored, array), False, spec.numpy), sizes, counts)

    @staticmethod
    def of(spec: Spec, rows: list[Any]) -> "Entries":
        """rows: as `annotations.put` takes them."""
        dtype = np.dtype(object) if spec.codec == TEXT else spec.numpy
        values, sizes, counts = [np.empty((0, *spec.shape), dtype)], [np.zeros(0, np.int64)], np.full(len(rows), -1)
        for at, row in enumerate(rows):
            if row is not None:
                values.append(np.asarray(row.values if isinstance(row, Sparse) else row, dtype))
                sizes.append(row.spans[:, SIZE] if isinstance(row, Sparse) else np.ones(len(row), np.int64))
                counts[at] = len(sizes[-1])
        return Entries(spec, np.concatenate(values), np.concatenate(sizes), counts)

    def run(self, firsts: np.ndarray, counts: np.ndarray) -> "Entries":
        """Each episode's `counts` entries from its entry `firsts` on. Those that it does not have are missing."""
        return self._picked(self._numbers(firsts, counts), counts)

    def patched(self, counts: np.ndarray, owners: np.ndarray, entries: np.ndarray, given: "Entries") -> "Entries":
        """With `given` at some `entries` of the episodes `owners`. Each gets `counts` entries: new ones are missing."""
        which = self._numbers(np.zeros_like(counts), counts)
        which[starts_of(counts)[owners] + entries] = len(self.sizes) + np.arange(len(entries))
        values, sizes = np.concatenate([self.values, given.values]), np.concatenate([self.sizes, given.sizes])
        return self._replace(values=values, sizes=sizes)._picked(which, counts)  # noqa: SLF001

    def spliced(self, counts: np.ndarray, firsts: np.ndarray, given: "Entries") -> "Entries":
        """As `patched`, where `given` has a run for each episode, which goes to its entries from `firsts` on."""
        owners = np.repeat(np.arange(len(counts)), given.counts)
        return self.patched(counts, owners, firsts[owners] + ramps(given.counts), given)

    def _numbers(self, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        had, entries = np.maximum(self.counts, 0), np.repeat(firsts, counts) + ramps(counts)
        return np.where(entries < np.repeat(had, counts), np.repeat(starts_of(had)[:-1], counts) + entries, -1)

    def _picked(self, which: np.ndarray, counts: np.ndarray) -> "Entries":
        """Episodes of `counts` entries, which are these by their number. -1 is a missing one."""
        lengths = np.append(lengths_in(self.spec, self.sizes), 0)
        firsts, taken = starts_of(lengths[:-1])[which], lengths[which]
        rows = np.repeat(firsts, taken) + ramps(taken) if self.spec.ragged else firsts[taken > 0]
        return Entries(self.spec, self.values[rows], np.append(self.sizes, MISSING)[which], counts)

    def rows(self) -> list[Any]:
        """As `annotations.put` takes them."""
        spec, edges, rows = self.spec, starts_of(self.counts), []
        bounds = starts_of(lengths_in(spec, self.sizes))[edges].tolist()
        for at, count in enumerate(self.counts.tolist()):
            values = self.values[bounds[at] : bounds[at + 1]]
            row = values.tolist() if spec.codec == TEXT else values
            is_plain = len(values) == count and not spec.ragged
            rows.append(row if is_plain else Sparse(row, spans_of(spec, self.sizes[edges[at] : edges[at + 1]])))
        return rows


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
    """patches: by episode id, with entries numbered as recorded. Episodes that have been deleted are passed over."""
    with reported(f"write to {database.folder.uri}"), database.folder.lock():
        version = annotations.latest(database).untrimmed()
        index = version.find(np.array(sorted(patches), np.int64))
        if not len(index.ids):
            return
        _check_fits(spec, stored := version.specs[spec.name])
        old = Entries.read(version, index, stored)
        counts = old.counts
        if counts.min() < 0:
            counts = np.where(counts < 0, _counts(version, index, spec.axis), counts)
        changed, values = zip(*(patches[id] for id in index.ids.tolist()), strict=True)
        owners, entries = np.repeat(np.arange(len(changed)), list(map(len, changed))), np.concatenate(changed)
        fits = entries < counts[owners]  # An episode without a final observation has no place for one.
        given = Entries.of(stored, [cast(np.concatenate(values)[fits], False, stored.numpy)])
        annotations.put(database, stored, index.ids, old.patched(counts, owners[fits], entries[fits], given).rows())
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
