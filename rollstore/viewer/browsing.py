"""The routes for the table, the head of an episode, marks, and following the store."""

import re
import uuid
from typing import Annotated
from urllib.parse import unquote

import numpy as np
from fastapi import APIRouter, Body, Query, Response

from rollstore.schema.errors import InputError, StorageError
from rollstore.store import Store, database_of
from rollstore.viewer import attributes
from rollstore.viewer.filters import MARK
from rollstore.viewer.replies import json_reply
from rollstore.viewer.table import page_of

_REFUSED = re.compile("Permission denied|Read-only file system|Operation not permitted|AccessDenied|403 Forbidden")


def routes(store: Store) -> APIRouter:
    router, run = APIRouter(), uuid.uuid4().hex

    @router.get("/api/version")
    def version() -> Response:
        """`run` tells the page that the server has been started anew."""
        database = database_of(store)
        identity, versions = (
            database.confirm_identity(),
            {each.name: each.latest().version for each in database.tables()},
        )
        return json_reply({"path": store.path, "identity": identity, "versions": versions, "run": run})

    @router.get("/api/table")
    def table(
        where: str = "",
        order: str = "id",
        descending: bool = False,
        page: Annotated[int, Query(ge=0)] = 0,
        columns: str | None = None,
        around: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
        by: Annotated[int, Query(ge=-1, le=1)] = 0,
    ) -> Response:
        now = database_of(store).version()
        chosen = None if columns is None else [unquote(name) for name in columns.split(",") if name]
        return json_reply(page_of(now, where.strip(), order, descending, page, columns=chosen, around=around, by=by))

    @router.get("/api/episode")
    def episode(id: str) -> Response:
        now = database_of(store).version()
        index = now.find(np.array([int(id)] if re.fullmatch("[0-9]{1,18}", id) else [], np.int64))
        if not len(index.ids):
            return json_reply({"error": f"There is no episode {id}."}, 404)
        return json_reply(attributes.episode(now, index))

    @router.post("/api/mark")
    def mark(
        id: Annotated[int, Body()],
        good: Annotated[bool | None, Body()] = None,
        identity: Annotated[str | None, Body()] = None,
    ) -> Response:
        """identity: that of the store which the page shows, since another at its path has the same ids."""
        try:
            database = database_of(store).bound(identity)
            if (spec := database.version().specs.get(MARK)) and not spec.is_scalar:
                raise InputError(
                    f"Episode {id} was not marked, since that would replace its steps' values of {MARK!r}."
                )
            return json_reply(Store(database).annotate(MARK, {id: good}))
        except StorageError as error:
            why = "The store is read-only, so episode" if _REFUSED.search(str(error)) else "Episode"
            raise StorageError(f"{why} {id} was not marked: {error}") from None

    return router
