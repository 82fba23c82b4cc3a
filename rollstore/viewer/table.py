"""A page of the table of episodes. An episode is named by its position in id order, as in a `Scan`."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.query.scan import Scan
from rollstore.query.sql import run_sql
from rollstore.query.views import EpisodesView
from rollstore.schema.arrow import one_array
from rollstore.schema.field import INTERRUPTED, is_interrupted
from rollstore.storage.version import Version
from rollstore.viewer import filters, returns
from rollstore.viewer.attributes import HIDDEN, cell
from rollstore.viewer.filters import MARK, SQL_SECONDS
from rollstore.viewer.ordering import place_of, rows_between

PAGE_ROWS, SORTED_BYTES = 50, 256 << 20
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
    found = filters.matches(version, where, view.schema)
    notes = [*found.notes, *(f"There is no column {name!r}." for name in {order, *(columns or ())} - {*offered})]
    order = order if order in offered and order in view.schema.names else "id"

    is_match = np.isin(scan.ids, found.ids) if where else np.ones(len(scan.ids), bool)
    matches, column, neighbour = np.flatnonzero(is_match), cache(partial(_column, scan, view)), None
    keys = column(order).filter(is_match)
    if around is not None:
        own = np.flatnonzero(scan.ids == around)
        key = pa.array([around]) if order == "id" else column(order).take(own)
        if len(key):  # A deleted episode has a place only in id order.
            place = place_of(keys, descending, key, int(np.count_nonzero(scan.ids[matches] < around)))
            place += by if by < 0 or is_match[own].any() else 0
            page = max(place, 0) // PAGE_ROWS
            if by and 0 <= place < len(matches):
                neighbour = place % PAGE_ROWS
    pages = max(-(-len(matches) // PAGE_ROWS), 1)
    page = min(page, pages - 1)
    episodes = matches[rows_between(keys, descending, page * PAGE_ROWS, (page + 1) * PAGE_ROWS)]

    return _rows(version, view, episodes, offered, columns, order) | {
        "page": page,
        "pages": pages,
        "matching": len(matches),
        "total": len(scan.ids),
        "neighbour": None if neighbour is None else scan.ids[episodes[neighbour]],
        "offered": offered,
        "words": found.words,
        "notes": notes,
        "returns": returns.curve(lambda name: column(name).filter(is_match)),
    }


def _column(scan: Scan, view: EpisodesView, name: str) -> pa.Array:
    """Of all episodes, since Lance scans much faster than it picks. Texts too large for memory become their ranks."""
    episodes = scan.visible
    if name == "id":
        return pa.array(scan.ids)
    if name not in scan.specs or scan.value_bytes(episodes, scan.specs[name]) * len(episodes) < SORTED_BYTES:
        return view.read(episodes, [name])[name]
    quoted = '"' + name.replace('"', '""') + '"'
    rank = f"case when {quoted} is not null then rank() over (order by {quoted}) end"
    return one_array(run_sql(scan.version, f"select {rank} from episodes order by id", seconds=SQL_SECONDS).column(0))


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
