"""Trimming and labelling from the player. An edit is refused unless the episode is still as the user saw it."""

import json
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Response

from rollstore.read.loading import load
from rollstore.schema.errors import InputError
from rollstore.storage.annotations import latest
from rollstore.storage.database import Database
from rollstore.store import Store, database_of
from rollstore.viewer.filters import MARK
from rollstore.viewer.opened import changed, stamp_of
from rollstore.viewer.replies import json_reply
from rollstore.write import annotations, trims


def _number(text: str) -> Any:
    """It is parsed here, since JavaScript would round a large integer."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, int | float):
        raise InputError(f"expected a number such as 3 or 0.5, or true or false, got {text!r}")
    return value


def _check(database: Database, id: int, stamp: str) -> None:
    """It runs under the edit's own commit lock, so no other edit can come between."""
    version = latest(database)
    if stamp != stamp_of(version, index := version.find_one(id), load(version, index)):
        raise changed(id)


def routes(store: Store) -> APIRouter:
    router = APIRouter()

    @router.post("/trim")
    def trim(id: int, stamp: str, steps: Annotated[tuple[int, int] | None, Body(embed=True)] = None) -> Response:
        database = database_of(store).writable()
        return json_reply(trims.trim(database, {id: steps}, check=partial(_check, database, id, stamp)))

    @router.post("/label")
    def label(
        id: int,
        stamp: str,
        steps: Annotated[tuple[int, int], Body()],
        name: Annotated[str, Body()],
        kind: Annotated[Literal["text", "number", "nothing"], Body()],
        value: Annotated[str, Body()] = "",
    ) -> Response:
        if name == MARK and kind != "nothing":
            raise InputError(f"{MARK!r} holds the marks of whole episodes, so a label of steps needs another name")
        given = None if kind == "nothing" else _number(value) if kind == "number" else value
        database = database_of(store).writable()
        check = partial(_check, database, id, stamp)
        return json_reply(annotations.annotate(database, name, {id: given}, None, steps, check=check))

    return router
