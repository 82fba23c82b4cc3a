"""Saving priorities. Only the given items change, so processes that each save their own do not erase the others'."""

import numpy as np

from rollstore.schema import names
from rollstore.schema.arrow import list_counts, list_values, one_array
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, RAW, STEP, Spec
from rollstore.storage import annotations
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.rows import Rows
from rollstore.write.annotations import checked_name, lengths_at


def save_priorities(database: Database, name: str, ids: np.ndarray, steps: np.ndarray | None, raw: np.ndarray) -> None:
    """steps: None where the items are whole episodes. Episodes that have been deleted are passed over."""
    name = checked_name(name)
    with reported(f"write to {database.folder.uri}"), database.folder.lock():
        episodes, old = database.episodes.latest(), annotations.stored(database, name)
        known = database.specs().get(name)
        spec = Spec(name, STEP if steps is not None or (known and known.axis == STEP) else EPISODE, RAW, "float64")
        names.check_new(name, [*database.specs(), *BUILTIN])
        is_fixed = name in episodes.specs or (known and (known.codec, known.shape) != (RAW, ()))
        if known and is_fixed and not known.same_type(spec):
            raise InputError(f"{name!r} is {known.describe()}, and priorities are {spec.describe()}: use another name=")
        alive = episodes.lookup(ids) >= 0
        ids, raw, steps = ids[alive], raw[alive], None if steps is None else steps[alive]
        if not len(ids):
            return
        # Priorities that were seeded as integers, or one to an episode, are widened to hold these.
        widen = old is not None and not old.specs[name].same_type(spec)
        written = np.union1d(ids, old.index.ids) if old and widen else np.unique(ids)
        written = written[episodes.lookup(written) >= 0]
        counts = np.ones(len(written), int)
        if spec.axis == STEP:
            counts = lengths_at(episodes, episodes.lookup(written))
        starts = np.cumsum(counts) - counts
        flat = np.full(counts.sum(), np.nan)
        for layer in (episodes if name in episodes.specs else None, old):
            if layer:
                _overlay(flat, layer, name, written, counts)
        owners = np.searchsorted(written, ids)
        if steps is None:
            given = np.full(len(written), np.nan)
            given[owners] = raw
            spread = np.repeat(given, counts)
            flat = np.where(np.isnan(spread), flat, spread)
        else:
            flat[starts[owners] + steps] = raw
        annotations.put(database, spec, written, np.split(flat, starts[1:]) if spec.axis == STEP else list(flat), widen)
    annotations.tidy(database, name)


def _overlay(flat: np.ndarray, rows: Rows, name: str, ids: np.ndarray, counts: np.ndarray) -> None:
    """Write what a table holds for `ids` over `flat`, which has `counts` entries for each."""
    array, spec = one_array(rows.take(rows.lookup(ids), [name]).column(0)), rows.specs[name]
    if spec.is_scalar:
        values = np.repeat(array.cast("float64").to_numpy(zero_copy_only=False), counts)
        np.copyto(flat, values, where=~np.isnan(values))
    else:
        flat[np.repeat(list_counts(array) >= 0, counts)] = list_values(spec, array)
