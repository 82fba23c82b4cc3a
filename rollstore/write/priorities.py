"""Saving priorities. Only the given items change, so processes that each save their own do not erase the others'."""

import hashlib
import json
from dataclasses import replace

import numpy as np

from rollstore.read.columns import Column
from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, PRIVATE, RAW, STEP, Spec
from rollstore.schema.layout import ramps
from rollstore.schema.sparse import MISSING
from rollstore.storage import annotations
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.index import Index
from rollstore.storage.origin import Origin
from rollstore.storage.trims import TRIMS
from rollstore.storage.version import Version
from rollstore.write.annotations import checked_name
from rollstore.write.patches import Entries


def _database_of(origin: Origin) -> Database:
    return Database(origin.folder).bound(origin.identity)


def _name_at(origin: Origin, name: str) -> str:
    """On a tag, a private name. It covers the versions, so that a tag made again under its name starts afresh."""
    if origin.tag is None:
        return checked_name(name)
    digest = hashlib.sha256(json.dumps([checked_name(name), origin.tag, origin.versions], sort_keys=True).encode())
    return f"{PRIVATE}priority/{digest.hexdigest()[:16]}"


def saved_at_tag(selection: Selection, name: str) -> Column | None:
    """The priorities that samplers on a selection's tag have saved."""
    database, name = _database_of(selection.origin), _name_at(selection.origin, name)
    version = database.version().untrimmed().checked().with_private()
    if name not in version.annotations:
        return None
    if selection.trimmed is not None:  # They are newer than the tag, but it is the tag's trims that count.
        trims = database.version(selection.origin.versions).tables[TRIMS]
        version = replace(version, tables=version.tables | {TRIMS: trims})
    column = load(version, Index(selection.ids, version.episodes.lookup(selection.ids)), [name]).column(name)
    column.pages.map()
    return column


def save_for_snapshot(
    selection: Selection, name: str, episodes: np.ndarray, steps: np.ndarray | None, raw: np.ndarray
) -> None:
    """steps: as the selection has them, whatever has been trimmed since. None where the items are whole episodes."""
    origin, ids = selection.origin, selection.ids[episodes]
    firsts = np.zeros_like(ids) if selection.trimmed is None else selection.trimmed[episodes, 0]
    if steps is None:
        save(_database_of(origin), _name_at(origin, name), ids, firsts, raw, selection.lengths[episodes])
    else:
        save(_database_of(origin), _name_at(origin, name), ids, firsts + steps, raw)


def save(
    database: Database,
    name: str,
    ids: np.ndarray,
    steps: np.ndarray,
    raw: np.ndarray,
    lengths: np.ndarray | None = None,
) -> None:
    """steps: numbered as recorded. Episodes that have been deleted are passed over.

    lengths: if the items are whole episodes, each one's number of steps, of which `steps` has the first.
    """
    with reported(f"write to {database.folder.uri}"), database.folder.lock():
        version = annotations.latest(database).untrimmed().with_private()
        spec = _spec(version, name, by_step=lengths is None)
        alive = version.episodes.lookup(ids) >= 0
        if not alive.any():
            return
        # Priorities that were seeded as integers, or one to an episode, are widened to hold these.
        old = version.annotations.get(name)
        widen = old is not None and not old.specs[name].same_type(spec)
        index = version.find(np.union1d(ids, old.index.ids) if old and widen else np.unique(ids))
        counts = version.lengths(index) if spec.axis == STEP else np.ones(len(index.ids), int)
        owners, entries, raw = np.searchsorted(index.ids, ids[alive]), steps[alive], raw[alive]
        if spec.axis == EPISODE:
            entries = np.zeros_like(entries)
        elif lengths is not None:  # An episode's priority is that of each of its steps.
            owners, entries, raw = (np.repeat(each, lengths[alive]) for each in (owners, entries, raw))
            entries += ramps(lengths[alive])
        rows = _current(version, index, spec, counts).patched(counts, owners, entries, Entries.of(spec, [raw])).rows()
        annotations.put(database, spec, index.ids, rows if spec.axis == STEP else [row[0] for row in rows], widen)
    annotations.tidy(database, name)


def _spec(version: Version, name: str, by_step: bool) -> Spec:
    known = version.specs.get(name)
    spec = Spec(name, STEP if by_step or (known and known.axis == STEP) else EPISODE, RAW, "float64")
    if not name.startswith(PRIVATE):
        names.check_new(name, version.specs)
    if known and not known.same_type(spec):
        can_widen = name not in version.episodes.specs and (known.codec, known.shape) == (RAW, ())
        if not can_widen:
            raise InputError(f"{name!r} is {known.describe()}, and priorities are {spec.describe()}: use another name=")
    return spec


def _current(version: Version, index: Index, spec: Spec, counts: np.ndarray) -> Entries:
    """`counts` priorities for each episode. Where it has none they are NaN, which format 1 can hold."""
    flat = np.full(counts.sum(), np.nan)
    if (known := version.specs.get(spec.name)) and known.is_scalar:
        version.check_column(index, spec.name)
        scalars = version.read(index, [spec.name])[spec.name]
        flat = np.repeat(scalars.cast("float64").to_numpy(zero_copy_only=False), counts)
    elif known:
        old = Entries.read(version, index, known).run(np.zeros_like(counts), counts)
        flat[old.sizes != MISSING] = old.values
    return Entries(spec, flat, np.ones(len(flat), np.int64), counts)
