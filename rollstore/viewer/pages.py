"""What the viewer shows, as plain data."""

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np

from rollstore.codecs.pixels import has_pixels
from rollstore.display import alignment, conversation
from rollstore.query.sql import run_sql
from rollstore.query.views import episode_rows
from rollstore.read import groups
from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema import documents
from rollstore.schema.field import EPISODE, INTERRUPTED, is_interrupted
from rollstore.schema.messages import ROLES, messages_in
from rollstore.storage.version import Version
from rollstore.viewer import timeline

PAGE_ROWS, SQL_SECONDS = 50, 5
MARK = "good"
_HIDDEN = ("start", "stop", "source_key", "metadata", "server_run")
_POINTS, _GROUP = 400, 32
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


def _pictures(episode: Selection, position: int, streams: Collection[str]) -> list[dict[str, Any]]:
    """Those that do not play along with the steps, as the cameras on the axes `streams` do."""
    return [
        {"name": name, "count": int(column.counts[position])}
        for name, column in episode.columns.items()
        if has_pixels(column.spec) and column.counts[position] > 0
        if not column.spec.is_timed and column.spec.axis not in streams
    ]


def episode(version: Version, one: Selection) -> dict[str, Any]:
    columns, length = one.columns, int(one.lengths[0])
    about = {
        name: _cell(name, one.with_placeholders().value(name, 0, as_text=True))
        for name, column in columns.items()
        if column.spec.is_scalar and name not in (*_HIDDEN, *ROLES)
    }
    one.check()
    streams = alignment.streams(one)
    is_language = any(
        name in columns and (columns[name].spec.axis == EPISODE or columns[name].spec.is_document) for name in ROLES
    )
    is_rollout = is_language or "tokens" in columns or _pictures(one, 0, streams)
    return {
        "about": about,
        "length": length,
        "fps": one.playing_rate(),
        "cameras": alignment.cameras(one),
        "plots": timeline.plots(one),
        "texts": timeline.texts(one),
        "rollouts": _rollouts(version, one, streams) if is_rollout else [],
    }


def _rollouts(version: Version, one: Selection, streams: Collection[str]) -> list[dict[str, Any]]:
    """The episode's group, or the part of a large one that is around it."""
    index = version.episodes.index
    members = np.flatnonzero(index.ids == one.ids[0])
    with contextlib.suppress(KeyError):
        group = groups.attribute(one.columns["group_id"])[0][0]
        values, present = groups.attribute(load(version, index, ["group_id"]).column("group_id"))
        found = np.flatnonzero(present & (values == group))
        start = max(int(np.searchsorted(found, members[0])) - _GROUP // 2, 0) if len(found) > _GROUP else 0
        members = found[start : start + _GROUP]
    shown = load(version, index.take(members))
    return [
        {name: shown.value(name, at) for name in ("id", "length", "total_reward", MARK)}
        | {
            "turns": conversation.transcript(shown, at),
            "pictures": _pictures(shown, at, streams),
        }
        for at in range(len(shown))
    ]
