"""The table of trims: a row of numbers for each trimmed episode. Steps and entries are numbered as recorded.

It is kept like a private annotation, so tags, leases, checksums and compaction need not know of it.
"""

import hashlib
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import is_present, one_array
from rollstore.schema.field import (
    BUILTIN,
    CHECKSUM,
    EPISODE,
    ID,
    OBSERVATION,
    RAW,
    STEP,
    TRIM,
    Spec,
    closed_to_format_1,
)
from rollstore.storage.checksums import with_checksums
from rollstore.storage.rows import Rows
from rollstore.storage.table import Table

TRIMS = "annotation_-2ftrim"  # the table's name
FOLLOWING = ("total_reward", "terminated", "truncated")  # the attributes that a trim can change
TO_THE_END = 2**62  # the stop of a range that hides nothing at the end


def _number(name: str, dtype: str = "int64") -> Spec:
    return Spec(TRIM + name, EPISODE, RAW, dtype)


RECORDED, START, STOP = _number(""), _number("/start"), _number("/stop")  # RECORDED is the whole episode's length.
RATE = _number("/fps", "float64")  # Only where the steps have no clock, so that the other clocks move with the start.


def range_of(axis: str) -> tuple[Spec, Spec]:
    """The columns of a named axis. Its name may hold any character, which a column's may not."""
    digest = hashlib.sha256(axis.encode()).hexdigest()[:16]
    return _number(f"/start/{digest}"), _number(f"/stop/{digest}")


def over_recorded(name: str) -> Spec:
    """The column whose value replaces the recorded one of an attribute."""
    return _number(f"/recorded/{name}", BUILTIN[name].dtype)


def over_annotated(name: str) -> Spec:
    """The column whose value replaces an annotation that is older than the trim."""
    return _number(f"/annotated/{name}", BUILTIN[name].dtype)


class Trims:
    """The trims of some episodes, of which any may have none. A column is read when it is first asked for."""

    def __init__(self, rows: Rows | None, ids: np.ndarray, columns: Mapping[str, pa.Array] | None = None) -> None:
        """columns: those of trims that are not stored yet, in place of `rows`."""
        self.ids, self._rows, self._columns = ids, rows, dict(columns or {})
        self._addresses = np.full(len(ids), -1) if rows is None else rows.lookup(ids)
        self.is_trimmed = is_present(self._columns[RECORDED.name]) if columns else self._addresses >= 0

    def column(self, spec: Spec) -> pa.Array:
        if spec.name not in self._columns:
            if self._rows is None or spec.name not in self._rows.specs:
                return pa.nulls(len(self.ids), spec.entry_type)
            together = [each.name for each in (RECORDED, START, STOP)]
            names = together if spec.name in together else [spec.name]
            table = self._rows.take(self._addresses, names)
            self._columns |= {name: one_array(table[name]) for name in names}
        return self._columns[spec.name]

    def _filled(self, spec: Spec, otherwise: float) -> np.ndarray:
        return self.column(spec).fill_null(otherwise).to_numpy()

    @cached_property
    def hidden(self) -> np.ndarray:
        """int64 `[n, 2]`: how many steps are hidden at the start and at the end."""
        return np.stack([self._filled(START, 0), self._filled(RECORDED, 0) - self._filled(STOP, 0)], 1)

    def kept(self, axis: str) -> np.ndarray:
        """int64 `[n, 2]`: the start and stop of the entries that are kept. A stop may lie beyond the last entry."""
        if axis in (STEP, OBSERVATION):  # The observation after the last kept step is the final one.
            return np.stack([self._filled(START, 0), self._filled(STOP, TO_THE_END) + (axis == OBSERVATION)], 1)
        start, stop = range_of(axis)
        return np.stack([self._filled(start, 0), self._filled(stop, TO_THE_END)], 1)

    @cached_property
    def rates(self) -> np.ndarray:
        """The frame rate of each episode whose clocks are shifted, and NaN for the others."""
        return self._filled(RATE, np.nan)

    @cached_property
    def shifts(self) -> np.ndarray:
        """The seconds that are taken off the clocks of named axes, since the first kept step now lies at time 0."""
        return np.nan_to_num(self.hidden[:, 0] / self.rates)


def put(table: Table, ids: np.ndarray, columns: Mapping[Spec, pa.Array]) -> None:
    """Replace the rows of these episodes in one commit. Where `RECORDED` is NULL, the row is removed.

    Call with the commit lock held.
    """
    used = {spec: array for spec, array in columns.items() if spec != RECORDED and array.null_count < len(array)}
    used = {ID: pa.array(ids), RECORDED: columns[RECORDED], **used}
    data = pa.table(list(used.values()), schema=pa.schema([spec.to_arrow() for spec in used]))
    data = with_checksums(data.filter(is_present(columns[RECORDED])).sort_by(ID.name).combine_chunks())
    table.create(closed_to_format_1(data.schema))
    if new := [spec for spec in used if spec.name not in table.latest().specs]:
        table.add_columns(new)
    rows = table.latest()
    data, old = data.select([name for name in rows.schema.names if name in data.column_names]), rows.lookup(ids)
    table.commit(table.stage(data) if len(data) else [], delete=old[old >= 0])


def give_way(table: Table, name: str, ids: np.ndarray) -> None:
    """These episodes have just been given a value of an attribute, which is newer than their trims and so holds.

    Call with the commit lock held.
    """
    if name not in FOLLOWING or not table.exists():
        return
    rows, spec = table.latest(), over_annotated(name)
    if len(ids := ids[is_present(Trims(rows, ids).column(spec))]):
        rows.check(rows.lookup(ids))
        trims = Trims(rows, ids)
        others = (each for each in rows.specs.values() if each not in (ID, CHECKSUM, spec))
        put(table, ids, {each: trims.column(each) for each in others})
