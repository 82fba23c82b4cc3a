"""Finding the rows of each episode in a step table."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollstore.formats.rollout import ENDS
from rollstore.formats.tables.columns import Plan, root_of
from rollstore.formats.tables.file import TableFile, is_number
from rollstore.schema.arrow import is_present
from rollstore.schema.errors import InputError
from rollstore.schema.layout import starts_of
from rollstore.schema.spelling import argument


class Episodes(NamedTuple):
    """rows: the table's, in order. starts: where each episode begins in them, and the last one ends.

    has_final: whether each one's last row is its final observation. counts_steps: the step column is 0, 1, 2 in each.
    """

    rows: np.ndarray
    starts: np.ndarray
    has_final: np.ndarray
    counts_steps: bool


def find_episodes(table: TableFile, plan: Plan, notes: list[str]) -> Episodes:
    is_void = _void_rows(table, plan)
    flags = [column for name in ENDS for column in plan.fields.get(name, ())]
    if plan.episode:
        owners = _ranks(table, plan.episode)
        notes.append(f"table's episodes are told by {', '.join(map(repr, plan.episode))}")
    elif flags:
        owners = _between_flags(table, flags, is_void)
        notes.append(f"table's episodes end where {' or '.join(map(repr, flags))} is set")
    else:
        owners = np.zeros(table.count, np.int32)
        notes.append("table has no episode column and no done flags, so it is one episode")
    steps = _ranks(table, plan.step) if plan.step else None
    is_sortable = steps is not None and bool(plan.episode or not flags)
    rows = np.lexsort((steps, owners)) if is_sortable and steps is not None else np.argsort(owners, kind="stable")
    starts = starts_of(np.bincount(owners))
    counts_steps = False
    if steps is not None:
        is_inner = np.diff(owners[rows]) == 0
        if len(wrong := np.flatnonzero(is_inner & (np.diff(steps[rows]) <= 0))):
            one, other = rows[wrong[0] : wrong[0] + 2] + 1
            raise InputError(
                f"rows {one} and {other} of its data are in one episode, but {plan.step[0]!r} does not rise; "
                f"name the columns that tell an episode, as by {argument('map', {'episode': 'env,episode'})}, "
                f"or the step's, by {argument('map', {'step': 'NAME'})}"
            )
        notes.append(f"table's steps are in the order of {', '.join(map(repr, plan.step))}")
        counts_steps = _check_steps(table, plan.step, rows, starts, is_inner, notes)
    elif np.count_nonzero(np.diff(owners)) >= len(starts) - 1:
        notes.append("table's episodes are interleaved, and each one's steps are taken in the order of its rows")
    return Episodes(rows, starts, is_void[rows[starts[1:] - 1]], counts_steps)


def _check_steps(
    table: TableFile, columns: list[str], rows: np.ndarray, starts: np.ndarray, is_inner: np.ndarray, notes: list[str]
) -> bool:
    if len(columns) > 1 or not is_number(table.types[columns[0]]):
        return False
    steps = table.whole(columns[0]).to_numpy(zero_copy_only=False)[rows]
    has_gaps = bool((is_inner & (np.diff(steps) != 1)).any())
    if has_gaps and steps.dtype.kind != "f":
        notes.append(f"table's {columns[0]!r} skips numbers, and the rows are still taken as consecutive steps")
    return not has_gaps and not steps[starts[:-1]].any()


def _ranks(table: TableFile, columns: list[str]) -> np.ndarray:
    """For each row, the place of its values among those that occur."""
    ranks = np.zeros(table.count, np.int64)
    for column in columns:
        values = table.whole(column)
        if (at := pc.index(values.is_null(nan_is_null=True), True).as_py()) >= 0:
            raise InputError(f"column {column!r} is empty in row {at + 1} of its data, and every row needs it")
        encoded = values.dictionary_encode()
        own = pc.rank(encoded.dictionary).to_numpy().astype(np.int32)[encoded.indices.to_numpy()] - 1
        ranks = np.unique(ranks * np.int64(table.count) + own, return_inverse=True)[1] if ranks.any() else own
    return ranks


def _void_rows(table: TableFile, plan: Plan) -> np.ndarray:
    """Those whose action and reward are empty, even if the user leaves these out."""
    named = plan.usual | {column: name for name, columns in plan.fields.items() for column in columns}
    columns = [column for column, name in named.items() if root_of(name) in ("action", "reward")]
    is_void = np.full(table.count, bool(columns))
    for column in columns:
        for start in range(0, table.count, size := table.block_rows):
            if is_void[start : start + size].any():
                rows = np.arange(start, min(start + size, table.count))
                is_void[rows] &= ~is_present(table.take(column, rows))
    return is_void


def _between_flags(table: TableFile, columns: list[str], is_void: np.ndarray) -> np.ndarray:
    ends = np.zeros(table.count, bool)
    for column in columns:
        values = table.whole(column)
        flags = values.cast(pa.float64()).fill_null(0).to_numpy() if is_number(values.type) else None
        if flags is None or not np.isin(flags, (0, 1)).all():
            raise InputError(f"column {column!r} tells where episodes end, so it must be true or false, or 1 or 0")
        ends |= flags == 1
    # A final observation follows the step that has the flag.
    follows = np.flatnonzero(ends[:-1] & is_void[1:] & ~is_void[:-1])
    ends[follows], ends[follows + 1] = False, True
    return np.cumsum(ends) - ends
