"""What the viewer shows, as plain data."""

from typing import Any

from rollstore.display import conversation
from rollstore.query.sql import run_sql
from rollstore.query.views import episode_rows
from rollstore.read.loading import load
from rollstore.schema import documents
from rollstore.schema.field import INTERRUPTED, is_interrupted
from rollstore.schema.messages import ROLES, messages_in
from rollstore.storage.version import Version
from rollstore.viewer import opened

PAGE_ROWS, SQL_SECONDS = 50, 5
MARK = "good"
_HIDDEN = ("start", "stop", "source_key", "metadata", "server_run")
_POINTS = 400
_CURVES = {"mean": "avg", "low": "min", "high": "max"}


def table(version: Version, where: str, order: str, descending: bool, page: int) -> dict[str, Any]:
    """A page of episodes, and the returns of all that match."""
    column = '"' + order.replace('"', '""') + '"'
    chosen = f"from episodes where ({where or 'true'}\n)"
    ordered = f"select id {chosen} order by {column} {'desc' if descending else 'asc'} nulls last, id"
    notes: list[str] = []
    paged = f"{ordered} limit {PAGE_ROWS} offset {page * PAGE_ROWS}"
    ids = run_sql(version, paged, seconds=SQL_SECONDS, warn=notes.append)["id"].to_numpy()
    rows = episode_rows(version, ids[:PAGE_ROWS])
    names = [
        name
        for name in rows.column_names
        if name not in _HIDDEN and (name == order or rows[name].null_count < len(rows))
    ]
    flag = version.specs.get(INTERRUPTED.name, INTERRUPTED)
    if flag.name in names and flag.name != order and is_interrupted(flag) and not any(rows[flag.name].to_pylist()):
        names.remove(flag.name)
    late = ("terminated", "truncated", "source", "created_at", "group_id", "messages")
    names.sort(key=lambda name: (name not in ("id", MARK), name in late))
    curve, drawn = _curve(version, chosen, "total_reward"), "return"
    if curve["mean"].null_count == len(curve):
        curve, drawn = _curve(version, chosen, "length"), "length"
    return {
        "columns": names,
        "rows": [[_cell(name, row[name]) for name in names] for row in rows.select(names).to_pylist()],
        "matching": sum(curve["episodes"].to_pylist()),
        "total": len(version.episodes.index.ids),
        "pageRows": PAGE_ROWS,
        "notes": notes,
        "returns": curve.to_pydict() | {"drawn": drawn},
    }


def _curve(version: Version, chosen: str, column: str) -> Any:
    """The mean and range of a column over stretches of consecutive episodes."""
    parts = f"select id, {column} as y, ntile({_POINTS}) over (order by id) as part {chosen}"
    figures = ", ".join(f"{figure}(y) filter (isfinite(y)) as {name}" for name, figure in _CURVES.items())
    return _query(version, f"select min(id) id, count(*) episodes, {figures} from ({parts}) group by part order by 1")


def _query(version: Version, query: str) -> Any:
    return run_sql(version, query, seconds=SQL_SECONDS, warn=lambda _: None)  # The table's own query has told.


def _cell(name: str, value: Any) -> Any:
    if name in ROLES and isinstance(value, str):
        value = "".join(map(conversation.shown, messages_in(value, ROLES[name])[-1:]))
    if hasattr(value, "strftime"):
        return value.strftime("%Y-%m-%d %H:%M:%S")
    if isinstance(value, int) and abs(value) > 2**53:  # JavaScript would round it
        return str(value)
    return value.removesuffix(documents.MARK)[:200] if isinstance(value, str) else value


def episode(version: Version, id: int) -> dict[str, Any]:
    one = load(version, index := version.find_one(id))
    about = {
        name: _cell(name, one.with_placeholders().value(name, 0, as_text=True))
        for name, column in one.columns.items()
        if column.spec.is_scalar and name not in (*_HIDDEN, *ROLES)
    }
    stamp, trimmed = opened.stamp_of(version, index, one), opened.trimmed(version, index)
    return {"id": id, "length": int(one.lengths[0]), "stamp": stamp, "about": about, "trimmed": trimmed}
