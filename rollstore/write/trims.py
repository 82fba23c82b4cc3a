"""Trimming episodes: checking the ranges, and working out all that follows from them."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import is_present, one_array
from rollstore.schema.errors import InputError
from rollstore.schema.field import TRIM, Spec
from rollstore.storage import annotations, marker, trims
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.index import Index
from rollstore.storage.trims import RECORDED, START, STOP
from rollstore.storage.version import Version
from rollstore.write.selected import check_same_steps, checked_ids
from rollstore.write.trimmed_axes import cut_by_time
from rollstore.write.trimmed_endings import endings, totals
from rollstore.write.trimmed_turns import check_conversations

_LARGEST = 2**63 - 1


def trim(
    database: Database,
    ranges: Mapping[int, Any] | pa.Table,
    seen: Version | None = None,
    *,
    check: Callable[[], None] = lambda: None,
) -> int:
    """seen: the version whose steps a SELECT has numbered. check: as in `annotate`."""
    ids, starts, stops, is_undone = _from_rows(ranges) if isinstance(ranges, pa.Table) else _from_dict(ranges)
    with reported(f"trim {database.folder.uri}"), database.folder.lock():
        check()
        version = annotations.latest(database)
        index = checked_ids(ids, version)
        if rows := version.tables.get(trims.TRIMS):
            rows.check(rows.index.lookup(index.ids)[version.trims(index).is_trimmed])
        hidden, lengths = version.trimmed(index), version.lengths(index)
        check_same_steps(seen, version, index)
        kept = _checked(index, starts, stops, lengths)
        is_cut = (kept[:, 1] - kept[:, 0]) < lengths
        cut, undone = index.take(is_cut), index.ids[is_undone & hidden.any(1)]
        if len(cut.ids) or len(undone):
            columns = _rows(version, cut, kept[is_cut]) if len(cut.ids) else {RECORDED: pa.array([], pa.int64())}
            for spec, array in columns.items():
                columns[spec] = pa.concat_arrays([array, pa.nulls(len(undone), array.type)])
            marker.require(database.folder, RECORDED.format_version)
            trims.put(database.annotation(TRIM), np.append(cut.ids, undone), columns)
    annotations.tidy(database, TRIM)
    return len(index.ids)


def _rows(version: Version, index: Index, kept: np.ndarray) -> dict[Spec, pa.Array]:
    """The new trims of episodes that lose some steps. kept: in the numbering that they have now."""
    hidden, recorded = version.trimmed(index), version.untrimmed().lengths(index)
    check_conversations(version, index, kept)
    steps = kept + hidden[:, :1]
    columns = {RECORDED: pa.array(recorded), START: pa.array(steps[:, 0]), STOP: pa.array(steps[:, 1])}
    columns |= cut_by_time(version.untrimmed(), index, steps)
    return columns | totals(version, index, columns) | endings(version, index, steps[:, 1] < recorded - hidden[:, 1])


def _checked(index: Index, starts: pa.Array, stops: pa.Array, lengths: np.ndarray) -> np.ndarray:
    """`[n, 2]` ranges with both of their ends."""
    kept = np.stack([starts.fill_null(0).to_numpy(), stops.fill_null(0).to_numpy()], 1)
    kept[:, 1] = np.where(is_present(stops), kept[:, 1], lengths)
    is_outside = (kept.min(1) < 0) | (kept.max(1) > lengths)
    is_empty = (kept[:, 0] >= kept[:, 1]) & (is_present(starts) | is_present(stops))
    if (is_wrong := is_outside | is_empty).any():
        at = int(is_wrong.argmax())
        given, id, length = f"the range ({starts[at]}, {stops[at]})", index.ids[at], lengths[at]
        if kept[at].min() < 0:
            raise InputError(f"{given} of episode {id} is negative; count from its first step, up to its {length}")
        if is_outside[at]:
            raise InputError(f"{given} lies outside episode {id}, which has {length} step{'s' * int(length != 1)}")
        raise InputError(f"{given} would leave episode {id} no step; to remove an episode, delete it")
    return kept


def _from_dict(ranges: Any) -> tuple[Any, pa.Array, pa.Array, np.ndarray]:
    """The ids, the starts and stops with NULL for an end that stays, and whether each episode's trims are undone."""
    if not isinstance(ranges, Mapping):
        raise InputError(f"expected a dict from episode id to (start, stop), or a SELECT, got {type(ranges).__name__}")
    starts, stops = [], []
    for id, given in ranges.items():
        if isinstance(id, bool | np.bool_):
            raise InputError(f"episode ids must be integers, got bool such as {id!r}")
        pair = (None, None) if given is None else given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"expected (start, stop) for episode {id}, or None to undo its trims, got {given!r}")
        starts.append(_step(pair[0], "start", id))
        stops.append(_step(pair[1], "stop", id))
    is_undone = np.array([given is None for given in ranges.values()], bool)
    return list(ranges), pa.array(starts, pa.int64()), pa.array(stops, pa.int64()), is_undone


def _step(value: Any, name: str, id: Any) -> int | None:
    if value is None or (type(value) is int and abs(value) <= _LARGEST):
        return value
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or abs(int(value)) > _LARGEST:
        raise InputError(f"the {name} of episode {id} must be the number of a step, or None; got {value!r}")
    return int(value)


def _from_rows(table: pa.Table) -> tuple[Any, pa.Array, pa.Array, np.ndarray]:
    """As `_from_dict`. NULL leaves an end as it is."""
    if table.num_columns != 3:
        raise InputError(f"expected the three columns id, start and stop, got {', '.join(table.column_names)}")
    ids, starts, stops = map(_integers, table.columns, ("id", "start", "stop"))
    if ids.null_count:
        raise InputError("the first column must hold an episode's id in every row, and it has NULL")
    return ids.to_numpy(), starts, stops, np.zeros(len(ids), bool)


def _integers(column: pa.ChunkedArray, name: str) -> pa.Array:
    kind = column.type
    is_whole = pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and not kind.scale)  # SQL's sum of integers
    if not is_whole and column.null_count < len(column):
        raise InputError(f"the column for {name} must hold integers, got {kind}; round it, as by floor(x)::int")
    try:
        return one_array(column).cast(pa.int64()) if is_whole else pa.nulls(len(column), pa.int64())
    except pa.ArrowInvalid:
        raise InputError(f"the column for {name} holds a number that is too large") from None
