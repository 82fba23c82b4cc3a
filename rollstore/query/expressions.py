"""An SQL expression's value for each episode or step of a snapshot, in the store as the snapshot saw it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.analysis.advantages import Values
from rollstore.query.scan import mentions
from rollstore.query.sql import run_sql
from rollstore.query.statements import parameter_names
from rollstore.read.selection import Selection
from rollstore.read.steps import StepRuns
from rollstore.schema.errors import InputError, QueryError
from rollstore.schema.field import EPISODE, STEP
from rollstore.schema.layout import ramps
from rollstore.storage.database import Database
from rollstore.storage.version import Version

_NAME = re.compile(r"[^\W\d][\w/.]*")


def version_of(selection: Selection) -> Version:
    origin = selection.origin
    return Database(origin.folder, check=bool(selection.checks)).bound(origin.identity).version(origin.versions)


def evaluate(selection: Selection, expression: str, prefers_steps: bool) -> Values:
    """One that names a step's field is tried by episodes and by steps, until it gives a plain value for each."""
    version, failures = version_of(selection), dict[bool, Exception]()
    of_steps = [STEP, "episode_id", *(name for name, spec in version.specs.items() if spec.is_timed)]
    could_go_by_steps = any(mentions(expression.lower(), name.lower().replace('"', '""')) for name in of_steps)
    for is_per_step in (prefers_steps, not prefers_steps) if could_go_by_steps else (False,):
        try:
            return _values(version, selection, expression, is_per_step)
        except (InputError, QueryError) as failure:
            failures[is_per_step] = failure
    if _NAME.fullmatch(expression):
        selection.column(expression)  # This says which name was probably meant.
    raise failures.get(True, failures[False])  # By episodes, a step's field is a list, which was hardly meant.


def _without(names: list[str]) -> str:
    quoted = ", ".join('"' + name.replace('"', '""') + '"' for name in names)
    return f"(select * exclude ({quoted}) from episodes) as episodes" if names else "episodes"


def _steps_with_attributes(version: Version) -> str:
    timed = [name for name, spec in version.specs.items() if spec.is_timed]
    return f"steps join {_without(timed)} on episode_id = id"


def _values(version: Version, selection: Selection, expression: str, is_per_step: bool) -> Values:
    timed = [name for name, spec in version.specs.items() if spec.is_timed]
    if is_per_step:
        keys = [np.repeat(selection.ids, selection.lengths), ramps(selection.lengths)]
        query = f"select id, step, ({expression}\n) from {_steps_with_attributes(version)} order by 1, 2"
    else:
        # In `episodes` an annotation of steps is its mean, which would pass for an attribute.
        keys, means = [selection.ids], [name for name in timed if name not in version.episodes.specs]
        query = f"select id, ({expression}\n) from {_without(means)} order by 1"
    *found, values = run_sql(version, query, among=selection.ids).columns
    if len(found) != len(keys) or not all(map(np.array_equal, found, keys)) or values.type.num_fields:
        raise InputError(f"expected one plain value for each episode or step, which {expression!r} does not give")
    present = values.is_valid().to_numpy()
    known = values.drop_null()
    if pa.types.is_decimal(known.type):  # These are sums of integers, and what has a literal such as 0.1 in it.
        known = known.cast(pa.string()).cast(pa.float64())
    plain = known.to_numpy()
    spread = np.zeros(len(values), plain.dtype)
    spread[present] = plain
    return Values(spread, present, is_per_step)


def shared_out(parameters: Any, where: str | None, steps: str) -> tuple[Any, Any]:
    """The parameters of each condition. Of a list, `where` takes the first, and of a dict each takes those it names."""
    if not isinstance(steps, str) or re.match(r"\s*($|select\b|-?\d*:-?\d*\s*$)", steps, re.IGNORECASE):
        raise QueryError(f"steps is an SQL condition on a step, such as 'reward > 0' or 'step >= 10', got {steps!r}")
    if parameters is None or isinstance(parameters, str) or not isinstance(parameters, Iterable):
        return parameters, parameters
    first, second = (parameter_names(text) if isinstance(text, str) else set() for text in (where, steps))
    if isinstance(parameters, Mapping):  # One that neither names goes to `steps`, to be refused there.
        own = {name: value for name, value in parameters.items() if name in first}
        return own, {name: value for name, value in parameters.items() if name in second or name not in first}
    if len(values := list(parameters)) != len(first) + len(second):
        raise QueryError(
            f"parameters have a value for each ? of where, and then for each of steps: expected {len(first)} and "
            f"{len(second)}, got {len(values)} in all"
        )
    return values[: len(first)], values[len(first) :]


def with_steps(version: Version, selection: Selection, condition: str, parameters: Any) -> Selection:
    """The selection with only the steps at which a condition is true."""
    query = f"select episode_id, step, ({condition}\n) from {_steps_with_attributes(version)}"
    try:
        found = run_sql(version, query, parameters, among=selection.ids, condense=partial(_runs, condition))
    except QueryError as error:
        raise QueryError(f"{error}{_other_axis(version, condition) if '[]' in str(error) else ''}") from None
    ids, starts, stops = (column.to_numpy() for column in found.columns)
    return replace(selection, steps=StepRuns.joined(selection.ids.searchsorted(ids), starts, stops))


def _other_axis(version: Version, condition: str) -> str:
    """Why a field that the condition names is a list, if that is for its axis."""
    for name, spec in version.specs.items():
        if not spec.is_timed and spec.axis != EPISODE and mentions(condition.lower(), name.lower().replace('"', '""')):
            return f"\n{spec.label} lies on the {spec.axis} axis, so at every step it is the list of all its entries"
    return ""


def _runs(condition: str, rows: pa.RecordBatchReader) -> pa.Table:
    """From an id, a step and a truth in each row, to an id, a start and a stop."""
    if rows.schema.types != [pa.int64(), pa.int64(), pa.bool_()]:
        raise QueryError(f"steps is a condition that is true or false, such as 'reward != 0', got {condition!r}")
    found = [np.zeros((3, 0), np.int64)]
    for batch in rows:
        ids, steps = (batch.column(at).filter(batch.column(2)).to_numpy() for at in range(2))
        runs = StepRuns.joined(ids, steps, steps + 1)
        found.append(np.stack([runs.episodes, runs.starts, runs.stops]))
    return pa.table(list(np.hstack(found)), names=["id", "start", "stop"])
