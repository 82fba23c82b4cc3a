"""The player's routes."""

import io

from fastapi import APIRouter, Response

from rollstore.codecs.pixels import has_pixels
from rollstore.display import alignment, film
from rollstore.schema.errors import InputError
from rollstore.store import Store
from rollstore.viewer import timeline
from rollstore.viewer.opened import Opened
from rollstore.viewer.replies import HEADERS, json_reply


def routes(store: Store, opened: Opened) -> APIRouter:
    router = APIRouter()

    @router.get("/api/player")
    def player(id: int, stamp: str = "") -> Response:
        one = opened.episode(id, stamp)
        one.check()
        shown = {"cameras": alignment.cameras(one), "plots": timeline.plots(one), "texts": timeline.texts(one)}
        return json_reply(shown | {"fps": one.playing_rate()})

    @router.get("/api/frame")
    def frame(id: int, field: str, entry: int, stamp: str = "") -> Response:
        column = opened.episode(id, stamp).column(field)
        if not has_pixels(column.spec) or not 0 <= entry < column.counts[0]:
            raise InputError(f"episode {id} has no frame {entry} of {field!r}")
        if timeline.is_missing(column, entry):
            return Response(None, 204, HEADERS)
        kind, file = "jpeg" if column.spec.codec in ("jpeg", "video") else "png", io.BytesIO()
        film.picture(column, 0, entry).save(file, kind, quality=90, compress_level=1)
        return Response(file.getvalue(), 200, HEADERS, f"image/{kind}")

    return router
