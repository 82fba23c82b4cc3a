"""Trimming and labelling from the player. An edit is refused unless the episode is still as the user saw it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Response

from rollstore.read.loading import load
from rollstore.schema.errors import InputError
from rollstore.store import Store, database_of
from rollstore.viewer.opened import changed, stamp_of
from rollstore.viewer.replies import json_reply


def _number(text: str) -> Any:
    """It is parsed here, since JavaScript would round a large integer."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, int | float):
        raise InputError(f"expected a number such as 3 or 0.5, or true or false, got {text!r}")
    return value


def routes(store: Store) -> APIRouter:
    router = APIRouter()

    @contextmanager
    def unchanged(id: int, stamp: str) -> Iterator[None]:
        database = database_of(store).writable()
        with database.folder.lock():
            version = database.version()
            if stamp != stamp_of(version, index := version.find_one(id), load(version, index)):
                raise changed(id)
            yield

    @router.post("/trim")
    def trim(id: int, stamp: str, steps: Annotated[tuple[int, int] | None, Body(embed=True)] = None) -> Response:
        with unchanged(id, stamp):
            return json_reply(store.trim({id: steps}))

    @router.post("/label")
    def label(
        id: int,
        stamp: str,
        steps: Annotated[tuple[int, int], Body()],
        name: Annotated[str, Body()],
        kind: Annotated[Literal["text", "number", "nothing"], Body()],
        value: Annotated[str, Body()] = "",
    ) -> Response:
        given = None if kind == "nothing" else _number(value) if kind == "number" else value
        with unchanged(id, stamp):
            return json_reply(store.annotate(name, {id: given}, steps=steps))

    return router
