"""Running SQL over one version of a store. It reads, and nothing else: no files, no settings, no extensions."""

import re
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from rollstore.query.conversations import MessagesView, ToolCallsView
from rollstore.query.entries import axis_views, steps_view
from rollstore.query.findings import findings_views
from rollstore.query.scan import Scan, mentions
from rollstore.query.statements import check_condition, is_query, ranked_columns
from rollstore.query.views import EpisodesView, View
from rollstore.schema.errors import QueryError, ranges, suggest
from rollstore.schema.layout import find
from rollstore.schema.spelling import argument
from rollstore.storage.index import Index
from rollstore.storage.version import Version

SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_AXIS_VIEW = "_rollstore_axis_{}"
_CONDENSED_ROWS = 1 << 17
# DuckDB's errors for a list where one value belongs, in a comparison, a cast or a function.
_LIST_AS_VALUE = re.compile(
    r"(Binder|Conversion) Error: (Cannot (compare|mix) values|Unimplemented type for cast|No function matches)"
    r".*\[\d*\]"
)


def run_sql(
    version: Version,
    query: str,
    parameters: Sequence[Any] | None = None,
    seconds: float | None = None,
    warn: Callable[[str], None] = warnings.warn,
    among: np.ndarray | None = None,
    condense: Callable[[pa.RecordBatchReader], pa.Table] | None = None,
    condition: str | None = None,
) -> pa.Table:
    """seconds: a time limit. warn: is told where NaN may have changed the result.

    among: the ids of the only episodes that the query sees.
    condense: makes the result from rows that come a batch at a time. A join then keeps only its right side in memory.
    condition: a part of the query that someone else typed, and that must be no more than a condition.
    """
    if not isinstance(query, str):
        raise QueryError(f"expected SQL text, got {type(query).__name__}")
    if isinstance(parameters, str) or not isinstance(parameters, Iterable | None):
        raise QueryError(f"parameters are a list with a value for each ?, got {type(parameters).__name__}")
    scan = Scan(version, query, among)
    axes = axis_views(scan) if mentions(query.lower(), "entries") else {}
    views: dict[str, View] = {"episodes": EpisodesView(scan), "steps": steps_view(scan)}
    views |= {"messages": MessagesView(scan), "tool_calls": ToolCallsView(scan)} | findings_views(scan, query)
    views |= {_AXIS_VIEW.format(number): view for number, view in enumerate(axes.values())}
    with tempfile.TemporaryDirectory(prefix="rollstore-") as spill, duckdb.connect(config=SETTINGS) as connection:

        def stop() -> None:
            scan.is_stopped = True
            connection.interrupt()

        timer = threading.Timer(seconds or 0, stop)
        try:
            for name, view in views.items():
                connection.register(name, view)
            if axes:
                connection.execute(_entries_macro(list(axes)))
            if seconds:  # a query that must be brief must be small too
                connection.execute("set memory_limit = '1GB'; set max_temp_directory_size = '1GB'")
            if condense:  # DuckDB cannot tell the sizes of views, and so might swap the sides.
                connection.execute("set disabled_optimizers = 'join_order,build_side_probe_side'")
            connection.execute(
                f"set temp_directory = {_literal(spill)}; set enable_progress_bar = false; set TimeZone = 'UTC';"
                "set enable_external_access = false; set lock_configuration = true"
            )
            # Text from outside is not even parsed until the connection is locked down.
            if condition is not None:
                check_condition(connection, condition)
            if not is_query(connection, query):
                raise QueryError("expected one SELECT, PIVOT or EXPLAIN of one: SQL only reads the store")
            if seconds:
                timer.start()
            rows = connection.sql(query, params=_plain(parameters))
            result = condense(rows.to_arrow_reader(_CONDENSED_ROWS)) if condense else rows.to_arrow_table()
            ranked = ranked_columns(connection, query) if scan.with_nan else set()
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if scan.is_stopped or isinstance(error, duckdb.InterruptException):
                raise QueryError(f"the query was stopped after {seconds} seconds") from None
            for view in views.values():
                if view.failure:
                    raise view.failure from None
            message, columns = str(error).strip(), views["episodes"].schema.names
            named = (views[name].schema.names for name in ("messages", "tool_calls") if mentions(query.lower(), name))
            columns = [*columns, *chain.from_iterable(named)]
            raise QueryError(_undecoded(message, scan) or _explained(message, columns, bool(axes))) from None
        finally:
            timer.cancel()
    for name, ids in scan.with_nan.items():
        if name.lower() in ranked:
            column = name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
            warn(
                f"{name} is NaN in {'episodes' if len(ids) > 1 else 'episode'} {ranges(sorted(ids))}. SQL counts NaN "
                f"as larger than every number; to leave it out, add the condition: not isnan({column})"
            )
    return result


def _literal(text: str) -> str:
    """SQL for a text. A quoted one cannot hold the character 0."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def _entries_macro(axes: list[str]) -> str:
    """`entries(axis)` stands for that axis's view. DuckDB chooses it before it plans, so filters still reach it."""
    cases = " ".join(f"when {_literal(axis)} then '{_AXIS_VIEW.format(number)}'" for number, axis in enumerate(axes))
    known = _literal(f"; there are: {', '.join(map(repr, axes))}")
    unknown = f"error(concat('there is no axis ', coalesce(chr(39) || axis::text || chr(39), 'NULL'), {known}))"
    return f"create temp macro entries(axis) as table from query_table(case axis::text {cases} else {unknown} end)"


def _plain(value: Any) -> Any:
    """DuckDB takes neither numpy's numbers nor tensors."""
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _undecoded(message: str, scan: Scan) -> str | None:
    """Why a field that the store has is not a column, if that is for its codec."""
    unknown = re.match(r'Binder Error: (?:Referenced column|.* does not have a column named) "(.+?)"', message)
    for name, spec in scan.specs.items():
        if unknown and spec.is_image and name.lower() == unknown[1].lower():
            return (
                f"{spec.label} is stored as {spec.codec}, which SQL does not decode, so it is not a column of steps "
                f"or entries; read it with store.episode(id, fields=[{name!r}]) or a dataset"
            )
    return None


def _explained(message: str, columns: list[str], has_entries: bool) -> str:
    """DuckDB offers several columns in place of one that it does not know. One that is near is more use."""
    unknown = re.match(r'Binder Error: Referenced column "(.+?)" (was )?not found', message)
    known = {*columns, "episode_id", "entry" if has_entries else "step"}
    advice = suggest(unknown[1], known - {unknown[1]}) if unknown else ""
    if unknown and (nested := [name for name in columns if name.startswith(f"{unknown[1]}/")]):
        # Without quotes, SQL reads the slash as a division.
        meant = f"did you mean {nested[0]!r}? In SQL, a name with a slash needs double quotes"
        return f"there is no column {unknown[1]!r}; {meant}"
    if unknown and unknown[1] not in columns and "did you mean" in advice:
        return f"there is no column {unknown[1]!r}{advice}"
    if listed := re.match(r"Binder Error: No function matches [^']*'(avg|sum)\(\w+\[\]\)'", message):
        return (
            f"{listed[1]}() takes numbers, and got lists. In episodes a field is a list of its steps, and in steps a "
            f"vector is one: select from steps, pick an element as in x[1], or use list_{listed[1]}(x)"
        )
    if _LIST_AS_VALUE.match(message):
        return (
            f"{message}\nIn episodes a field is a list of its steps: use a value of the whole episode, "
            f"such as total_reward or list_max(x), or choose steps with {argument('steps')} or from the view steps. "
            "In steps a vector is a list: pick an element as in x[1]"
        )
    return message.removeprefix("Invalid Input Error: ") if "there is no axis" in message else message


def _check_form(where: str) -> None:
    if not isinstance(where, str) or re.match(r"\s*($|select\b)", where, re.IGNORECASE):
        raise QueryError(f"expected an SQL condition, such as 'length > 10' or 'id in (select ...)', got {where!r}")


def check_truth(version: Version, where: str, parameters: Sequence[Any] | None = None) -> None:
    """For what changes the store. To SQL any number but 0 is true, so `3` would mean every episode."""
    _check_form(where)
    if run_sql(version, f"select ({where}\n) from episodes limit 0", parameters).schema.types != [pa.bool_()]:
        raise QueryError(f"expected a condition that is true or false, such as 'id = 3', got {where!r}")


def matching(version: Version, where: str, parameters: Sequence[Any] | None = None) -> Index:
    """The episodes for which an SQL condition holds."""
    index = version.episodes.index
    _check_form(where)
    version = replace(version, is_checked=False)  # The chosen episodes are checked when they are read.
    ids = run_sql(version, f"select id from episodes where ({where}\n)", parameters).column(0).to_numpy()
    found = np.unique(find(index.ids, ids))
    return index.take(found[found >= 0])
