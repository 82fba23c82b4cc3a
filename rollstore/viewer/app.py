"""The viewer's routes. They serve its own page, and are no API for others."""

import importlib.resources
import socket
from typing import Annotated

from fastapi import Body, FastAPI, Query, Request, Response

from rollstore import listening
from rollstore.schema.errors import RollstoreError
from rollstore.store import Store, database_of
from rollstore.viewer import pages, playing, reading
from rollstore.viewer.opened import Opened
from rollstore.viewer.replies import HEADERS, json_reply

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def run(store: Store, listener: socket.socket, host: str) -> None:
    names = {"localhost", host.lower()} | (set() if listening.is_loopback(listener) else {socket.gethostname().lower()})
    listening.run(listening.guarded(_app(store), names), listener)


def _app(store: Store) -> FastAPI:
    app = FastAPI(openapi_url=None)
    files = {file.name: file for file in (importlib.resources.files("rollstore.viewer") / "static").iterdir()}
    files["plotly.js"] = importlib.resources.files("plotly") / "package_data/plotly.min.js"

    @app.exception_handler(RollstoreError)
    async def failed(_: Request, error: RollstoreError) -> Response:
        return json_reply({"error": str(error)}, 400)

    @app.get("/")
    @app.get("/static/{name}")
    def static(name: str = "index.html") -> Response:
        if name not in files:
            return json_reply({"error": "there is no such file"}, 404)
        return Response(files[name].read_bytes(), 200, HEADERS, _TYPES[name.rpartition(".")[2]])

    @app.get("/api/version")
    def version() -> Response:
        database = database_of(store)
        identity, versions = database.confirm_identity(), [each.latest().version for each in database.tables()]
        return json_reply({"path": store.path, "version": [identity, *versions]})

    @app.get("/api/table")
    def table(
        where: str = "", order: str = "id", descending: bool = False, page: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        return json_reply(pages.table(database_of(store).version(), where.strip(), order, descending, page))

    @app.get("/api/episode")
    def episode(id: int) -> Response:
        return json_reply(pages.episode(database_of(store).version(), id))

    @app.post("/api/mark")
    def mark(id: Annotated[int, Body()], good: Annotated[bool | None, Body()] = None) -> Response:
        return json_reply(store.annotate(pages.MARK, {id: good}))

    opened = Opened(store)
    app.include_router(playing.routes(store, opened))
    app.include_router(reading.routes(store, opened))
    return app
