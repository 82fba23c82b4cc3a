"""The player's routes. Each names an episode by its id and the stamp under which the page shows it."""

from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Body, Depends, Response

from rollstore.codecs import container
from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError
from rollstore.schema.field import TEXT
from rollstore.store import Store
from rollstore.viewer import curves, editing, frames, streams
from rollstore.viewer.opened import Opened
from rollstore.viewer.replies import HEADERS, json_reply

_Entries = Annotated[list[int], Body(embed=True, min_length=1, max_length=64)]
_Edges = Annotated[list[int], Body(embed=True, min_length=2, max_length=20_000)]


def _binary(content: bytes) -> Response:
    return Response(content, 200, HEADERS, "application/octet-stream")


def _column(one: Selection, name: str, kinds: tuple[str, ...], first: int, last: int) -> Column:
    """A field of one of these kinds, which has the entries from `first` to `last`."""
    column = one.column(name)
    if column.spec.is_scalar or streams.kind_of(column.spec) not in kinds:
        raise InputError(f"{column.spec.label} cannot be shown as {' or '.join(kinds)}")
    if first < 0 or last >= column.counts[0]:
        raise InputError(f"episode {one.ids[0]} has no entry {first if first < 0 else last} of {name!r}")
    return column


def _stretched(one: Selection, name: str, kinds: tuple[str, ...], edges: list[int]) -> Column:
    if any(start >= stop for start, stop in pairwise(edges)):
        raise InputError("the edges of stretches must increase")
    return _column(one, name, kinds, edges[0], edges[-1] - 1)


def _part(first: int) -> slice:
    return slice(max(first, 0), max(first, 0) + streams.MOST_LINES)


def routes(store: Store, opened: Opened) -> APIRouter:
    router = APIRouter(prefix="/api")
    router.include_router(editing.routes(store))

    def seen(id: int, stamp: str = "") -> Selection:
        one = opened.episode(id, stamp, must_match=True)
        one.check()
        return one

    shown = Depends(seen)

    @router.get("/player")
    def player(one: Selection = shown) -> Response:
        return json_reply(streams.describe(one))

    @router.get("/times")
    def times(axis: str, one: Selection = shown) -> Response:
        clock = streams.clocks(one)[0].get(axis)
        if clock is None or clock.times is None:
            raise InputError(f"episode {one.ids[0]} has no clock on the axis {axis!r}")
        return _binary(clock.times.tobytes())

    @router.post("/frames")
    def some_frames(
        field: str, entries: _Entries, exact: bool, low: float | None = None, high: float = 1, one: Selection = shown
    ) -> Response:
        column = _column(one, field, ("camera",), min(entries), max(entries))
        depth = None if low is None else (low, high)
        return _binary(container.pack(frames.files(column, np.array(entries), depth, exact)))

    @router.post("/values")
    def values(
        entries: _Entries, firsts: Annotated[dict[str, int], Body()], letters: int, one: Selection = shown
    ) -> Response:
        """firsts: for each field, the first dimension that is shown. A field is left out of entries beyond its end."""
        found: list[dict[str, object]] = [{} for _ in entries]
        for name, first in firsts.items():
            column = _column(one, name, ("numbers", TEXT), min(entries), -1)
            for row, entry in zip(found, entries, strict=True):
                if entry < column.counts[0]:
                    row[name] = curves.exact(column, entry, _part(first), letters)
            column.check()
        return json_reply(found)

    @router.post("/lines")
    def lines(field: str, edges: _Edges, first: int = 0, one: Selection = shown) -> Response:
        column = _stretched(one, field, ("numbers",), edges)
        return _binary(curves.extremes(column, np.array(edges), _part(first)).tobytes())

    @router.post("/spans")
    def spans(
        field: str, kind: Literal["missing", "nonzero", "label"], edges: _Edges, one: Selection = shown
    ) -> Response:
        kinds = {"missing": ("numbers", TEXT, "camera"), "nonzero": ("numbers",), "label": ("numbers", TEXT)}[kind]
        column = _stretched(one, field, kinds, edges)
        if kind == "label" and (labels := curves.labels(column, edges[0], edges[-1])) is not None:
            return json_reply(labels)
        return json_reply(curves.flagged(column, np.array(edges), "present" if kind == "label" else kind))

    @router.get("/reward")
    def reward(field: str, step: int, forward: bool, one: Selection = shown) -> Response:
        return json_reply(curves.next_nonzero(_column(one, field, ("numbers",), 0, 0), max(step, -1), forward))

    return router
