"""A page of the table of episodes. An episode is named by its position in id order, as in a `Scan`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollstore.query.scan import Scan
from rollstore.query.sql import run_sql
from rollstore.query.views import EpisodesView
from rollstore.schema.field import INTERRUPTED, is_interrupted
from rollstore.storage.version import Version
from rollstore.viewer import filters, returns
from rollstore.viewer.attributes import HIDDEN, cell
from rollstore.viewer.filters import MARK, SQL_SECONDS

PAGE_ROWS = 50
_FIRST = ("id", MARK)
_LATE = ("terminated", "truncated", "source", "created_at", "group_id", "messages", "trimmed_start", "trimmed_end")


def page_of(
    version: Version,
    where: str = "",
    order: str = "id",
    descending: bool = False,
    page: int = 0,
    *,
    columns: Sequence[str] | None = None,
    around: int | None = None,
    by: int = 0,
) -> dict[str, Any]:
    """A page of episodes, and the returns of all that match. A page beyond the end is the last one.

    around: an episode, whose page is wanted instead. It has a place in the order even if it does not match.
    by: 1 or -1 for the page of the match after or before that episode, which is then named as `neighbour`.
    """
    scan = Scan(version)
    view = EpisodesView(scan)
    offered = list(dict.fromkeys([*_FIRST, *(field.name for field in view.schema if not field.type.num_fields)]))
    found = filters.matches(version, where, view.schema.names)
    notes = [*found.notes, *(f"There is no column {name!r}." for name in {order, *(columns or ())} - {*offered})]
    order = order if order in offered and order in view.schema.names else "id"

    is_match = np.isin(scan.ids, found.ids) if where else np.ones(len(scan.ids), bool)
    is_listed = is_match if around is None else is_match | (scan.ids == around)
    ordered = _ordered(scan, view, np.flatnonzero(is_listed), order, descending)
    listed, neighbour = ordered[is_match[ordered]], None
    if around is not None and (place := _place(scan.ids[ordered], around, order, descending)) is not None:
        place += by if by < 0 or around in scan.ids[listed[place : place + 1]] else 0
        neighbour = scan.ids[listed[place]] if by and 0 <= place < len(listed) else None
        page = max(place, 0) // PAGE_ROWS
    pages = max(-(-len(listed) // PAGE_ROWS), 1)
    page = min(page, pages - 1)

    shown = _rows(version, view, listed[page * PAGE_ROWS :][:PAGE_ROWS], offered, columns, order)
    counts = {"page": page, "pages": pages, "matching": len(listed), "total": len(scan.ids), "neighbour": neighbour}
    curve = returns.curve(view, np.flatnonzero(is_match), scan.ids[is_match])
    return shown | counts | {"offered": offered, "words": found.words, "notes": notes, "returns": curve}


def _ordered(scan: Scan, view: EpisodesView, episodes: np.ndarray, order: str, descending: bool) -> np.ndarray:
    """Equal values stay in id order. NaN and then NULL come last either way."""
    if order == "id" or not len(episodes):
        return episodes[::-1] if descending else episodes
    if scan.is_light(order):
        keys = view.read(episodes, [order])[order]
        return episodes[pc.array_sort_indices(keys, "descending" if descending else "ascending").to_numpy()]
    # Texts may not fit in memory together, and DuckDB spills them.
    column = '"' + order.replace('"', '""') + '"'
    query = f"select id from episodes order by {column} {'desc' if descending else 'asc'} nulls last, id"
    ids = run_sql(scan.version, query, seconds=SQL_SECONDS, among=scan.ids[episodes])["id"].to_numpy()
    return np.searchsorted(scan.ids, ids)


def _place(ids: np.ndarray, id: int, order: str, descending: bool) -> int | None:
    """How many episodes come before one. Of a deleted one, that is known only in id order."""
    if order == "id":
        return int(np.count_nonzero(ids > id if descending else ids < id))
    return next(iter(np.flatnonzero(ids == id).tolist()), None)


def _rows(
    version: Version,
    view: EpisodesView,
    episodes: np.ndarray,
    offered: list[str],
    chosen: Sequence[str] | None,
    order: str,
) -> dict[str, Any]:
    """Unless columns are chosen, they are those that say something about these episodes."""
    if chosen is None:
        names = sorted((name for name in offered if name not in HIDDEN or name == order), key=_LATE.__contains__)
    else:
        names = list(dict.fromkeys(["id", *(name for name in chosen if name in offered)]))
    stored = view.read(episodes, [name for name in names if name in view.schema.names])
    arrays = {name: stored.get(name, pa.nulls(len(episodes))) for name in names}
    if chosen is None:
        names = [name for name in names if name in (*_FIRST, order) or _says_something(version, name, arrays[name])]
    cells = ([cell(name, value, str(arrays[name].type)) for value in arrays[name].to_pylist()] for name in names)
    return {"columns": names, "rows": list(zip(*cells, strict=True))}


def _says_something(version: Version, name: str, values: pa.Array) -> bool:
    if name == INTERRUPTED.name and is_interrupted(version.specs.get(name, INTERRUPTED)):
        return any(values.to_pylist())
    return bool(values.null_count < len(values))
