"""Declaring a field to be the clock of its axis."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rollstore.schema.clocks import check_one_each, holds_seconds
from rollstore.schema.errors import InputError
from rollstore.schema.field import Field, Spec
from rollstore.storage.database import Database

_MOST_ROUNDING = 1e-3  # seconds


def adopt(database: Database, known: Mapping[str, Spec], declared: Mapping[str, Field]) -> bool:
    """Mark the existing columns that are declared as clocks, all or none. True if there were any."""
    names = [name for name, field in declared.items() if field.clock]
    for name in names:
        if nested := next((each for each in known if each.startswith(f"{name}/")), None):
            raise _not_one_field(name, nested)
    planned = [Spec(name, axis, is_clock=True) for name in names if name not in known and (axis := declared[name].axis)]
    adopted = [replace(known[name], is_clock=True) for name in names if name in known and not known[name].is_clock]
    for spec in adopted:
        if spec.shape or not holds_seconds(spec):
            raise InputError(f"a clock has one float an entry, and {spec.label} is stored as {spec.describe()}")
    check_one_each([*known.values(), *adopted, *planned])
    if adopted:
        with database.writing():
            check_one_each([*database.specs().values(), *adopted])
            stored = list(map(database.episodes.latest().renames.stored_spec, adopted))
            for table in database.tables():
                held = table.latest().specs if table is not database.media else {}
                wanted = adopted if table is database.episodes else stored
                if specs := [replace(held[spec.name], is_clock=True) for spec in wanted if spec.name in held]:
                    table.describe_columns(specs)
    return bool(adopted)


def check_new(name: str, declared: Mapping[str, Field], first: object) -> None:
    """For a new column that a clock's declaration covers. first: its first entry."""
    if name not in declared:
        raise _not_one_field(max((each for each in declared if name.startswith(f"{each}/")), key=len), name)
    if isinstance(first, str | bytes):
        raise InputError(f"a clock counts seconds as numbers, got {first[:40]!r}")


def check_rounding(spec: Spec, times: np.ndarray) -> None:
    """A clock that was declared as float32 takes Python floats, but not once they are too large to stay apart."""
    if spec.dtype == "float32" and times.dtype == np.float64:
        with np.errstate(over="ignore", invalid="ignore"):
            is_moved = np.abs(times.astype(np.float32) - times) > _MOST_ROUNDING
        if is_moved.any():
            raise InputError(
                f"the clock is float32, which would round {times[is_moved][0]} by more than a millisecond; "
                "count seconds from the start of the episode"
            )


def _not_one_field(parent: str, nested: str) -> InputError:
    return InputError(
        f"fields[{parent!r}] has clock=True, but covers nested fields such as {nested!r}; "
        f"declare the one with the times, as in {parent + '/time'!r}: Field(axis=..., clock=True)"
    )
