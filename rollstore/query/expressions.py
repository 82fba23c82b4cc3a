"""An SQL expression's value for each episode or step of a snapshot, in the store as the snapshot saw it."""

import re

import numpy as np
import pyarrow as pa

from rollstore.analysis.advantages import Values
from rollstore.query.scan import mentions
from rollstore.query.sql import run_sql
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError, QueryError
from rollstore.schema.field import STEP
from rollstore.schema.layout import ramps
from rollstore.storage.database import Database
from rollstore.storage.version import Version

_NAME = re.compile(r"[^\W\d][\w/.]*")


def evaluate(selection: Selection, expression: str, prefers_steps: bool) -> Values:
    """One that names a step's field is tried by episodes and by steps, until it gives a plain value for each."""
    origin, failures = selection.origin, dict[bool, Exception]()
    version = Database(origin.folder, check=bool(selection.checks)).bound(origin.identity).version(origin.versions)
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


def _values(version: Version, selection: Selection, expression: str, is_per_step: bool) -> Values:
    timed = [name for name, spec in version.specs.items() if spec.is_timed]
    if is_per_step:
        keys = [np.repeat(selection.ids, selection.lengths), ramps(selection.lengths)]
        query = f"select id, step, ({expression}\n) from steps join {_without(timed)} on episode_id = id order by 1, 2"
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
