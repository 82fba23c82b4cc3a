"""The viewer's routes. They serve its own page, and are no API for others."""

import importlib.resources
import socket

from fastapi import FastAPI, Request, Response

from rollstore import listening
from rollstore.schema.errors import RollstoreError
from rollstore.store import Store
from rollstore.viewer import browsing, playing, reading
from rollstore.viewer.opened import Opened
from rollstore.viewer.replies import HEADERS, json_reply

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def run(store: Store, listener: socket.socket, host: str) -> None:
    names = {"localhost", host.lower()} | (set() if listening.is_loopback(listener) else {socket.gethostname().lower()})
    listening.run(listening.guarded(_app(store), names), listener)


def _app(store: Store) -> FastAPI:
    app = FastAPI(openapi_url=None)
    files = {file.name: file for file in (importlib.resources.files("rollstore.viewer") / "static").iterdir()}

    @app.exception_handler(RollstoreError)
    async def failed(_: Request, error: RollstoreError) -> Response:
        return json_reply({"error": str(error)}, 400)

    @app.get("/")
    @app.get("/static/{name}")
    def static(name: str = "index.html") -> Response:
        if name not in files:
            return json_reply({"error": "there is no such file"}, 404)
        return Response(files[name].read_bytes(), 200, HEADERS, _TYPES[name.rpartition(".")[2]])

    app.include_router(browsing.routes(store))
    opened = Opened(store)
    app.include_router(playing.routes(store, opened))
    app.include_router(reading.routes(store, opened))
    return app
