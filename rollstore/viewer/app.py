"""The viewer's routes. They serve its own page, and are no API for others."""

import functools
import importlib.resources
import io
import json
import socket
import threading
from typing import Annotated, Any

from fastapi import Body, FastAPI, Query, Request, Response

from rollstore import listening
from rollstore.codecs.pixels import has_pixels
from rollstore.display import film
from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError, RollstoreError
from rollstore.store import Store, database_of
from rollstore.viewer import pages, timeline

_HEADERS = {
    # Plotly writes style rules of its own. Scripts come only from these routes.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
}
_PLAYING_SECONDS = 5
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def run(store: Store, listener: socket.socket, host: str) -> None:
    names = {"localhost", host.lower()} | (set() if listening.is_loopback(listener) else {socket.gethostname().lower()})
    listening.run(listening.guarded(_app(store), names), listener)


def _json(value: Any, status: int = 200) -> Response:
    """NaN and infinity, which strict JSON lacks, become the strings that JavaScript reads back."""
    strict = json.loads(json.dumps(value, default=_plain), parse_constant=str)
    return Response(json.dumps(strict), status, _HEADERS, "application/json")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _app(store: Store) -> FastAPI:
    app = FastAPI(openapi_url=None)
    files = {file.name: file for file in (importlib.resources.files("rollstore.viewer") / "static").iterdir()}
    files["plotly.js"] = importlib.resources.files("plotly") / "package_data/plotly.min.js"

    @app.exception_handler(RollstoreError)
    async def failed(_: Request, error: RollstoreError) -> Response:
        return _json({"error": str(error)}, 400)

    @app.get("/")
    @app.get("/static/{name}")
    def static(name: str = "index.html") -> Response:
        if name not in files:
            return _json({"error": "there is no such file"}, 404)
        return Response(files[name].read_bytes(), 200, _HEADERS, _TYPES[name.rpartition(".")[2]])

    @app.get("/api/version")
    def version() -> Response:
        return _json({"path": store.path, "version": [each.latest().version for each in database_of(store).tables()]})

    @app.get("/api/table")
    def table(
        where: str = "", order: str = "id", descending: bool = False, page: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        return _json(pages.table(database_of(store).version(), where.strip(), order, descending, page))

    @app.get("/api/episode")
    def episode(id: int) -> Response:
        now = database_of(store).version()
        return _json(pages.episode(now, load(now, now.find_one(id))))

    @functools.lru_cache(4)
    def playing(id: int) -> Selection:
        """It is forgotten soon, since its lease keeps `compact` from freeing anything."""
        forget = threading.Timer(_PLAYING_SECONDS, playing.cache_clear)
        forget.daemon = True
        forget.start()
        now = database_of(store).version()
        return load(now, now.find_one(id))

    @app.get("/api/frame")
    def frame(id: int, field: str, entry: int) -> Response:
        column = playing(id).column(field)
        if not has_pixels(column.spec) or not 0 <= entry < column.counts[0]:
            raise InputError(f"episode {id} has no frame {entry} of {field!r}")
        if timeline.is_missing(column, entry):
            return Response(None, 204, _HEADERS)
        kind, file = "jpeg" if column.spec.codec in ("jpeg", "video") else "png", io.BytesIO()
        film.picture(column, 0, entry).save(file, kind, quality=90, compress_level=1)
        return Response(file.getvalue(), 200, _HEADERS, f"image/{kind}")

    @app.post("/api/mark")
    def mark(id: Annotated[int, Body()], good: Annotated[bool | None, Body()] = None) -> Response:
        return _json(store.annotate(pages.MARK, {id: good}))

    return app
