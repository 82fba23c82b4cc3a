"""The routes for reading conversations and groups."""

import threading
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from rollstore.read.loading import load
from rollstore.schema.errors import InputError
from rollstore.store import Store, database_of
from rollstore.viewer import group, pictures, transcript
from rollstore.viewer.filters import MARK
from rollstore.viewer.opened import Opened, changed, stamp_of
from rollstore.viewer.pieces import Pieces
from rollstore.viewer.replies import HEADERS, json_reply

_MOST_KEPT = 4


class _Transcripts:
    """The latest few are kept, so that scrolling parses nothing again. They hold text, and no lease."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._kept: dict[tuple[int, str, str, int | None], Pieces] = {}

    def get(self, id: int, stamp: str = "", search: str = "", turns: int | None = None) -> Pieces:
        """turns: only so many of the first messages."""
        if kept := self._kept.get(key := (id, stamp, search, turns)):
            return kept
        version = database_of(self._store).version()
        one = load(version, index := version.find_one(id))
        if stamp and stamp != stamp_of(version, index, one):
            raise changed(id)
        pieces = Pieces(transcript.transcript(one) if turns is None else transcript.beginning(one, turns), search)
        if pieces.blocks and stamp:
            with self._lock:
                self._kept = dict([*self._kept.items(), (key, pieces)][-_MOST_KEPT:])
        return pieces


def routes(store: Store, opened: Opened) -> APIRouter:
    router, chosen = APIRouter(), Depends(_Transcripts(store).get)

    @router.get("/api/transcript")
    def page(pieces: Annotated[Pieces, chosen], block: int = 0) -> Response:
        return json_reply(pieces.page(block))

    @router.get("/api/transcript/piece")
    def piece(pieces: Annotated[Pieces, chosen], block: int, piece: int) -> Response:
        return json_reply(pieces.runs(block, piece))

    @router.get("/api/transcript/match")
    def match(pieces: Annotated[Pieces, chosen], match: int) -> Response:
        return json_reply(pieces.match(match))

    @router.get("/api/transcript/text")
    def text(pieces: Annotated[Pieces, chosen], block: int) -> Response:
        headers = HEADERS | {"content-disposition": "attachment; filename=text.txt"}
        return Response(pieces.block(block).text.encode(errors="backslashreplace"), 200, headers, "text/plain")

    @router.get("/api/transcript/picture")
    def picture(pieces: Annotated[Pieces, chosen], block: int, id: int, stamp: str = "") -> Response:
        if (found := pieces.block(block).picture) is None:
            raise InputError(f"part {block} of the transcript of episode {id} is no picture")
        content, kind = pictures.file_of(opened.episode(id, stamp, must_match=True), found)
        return Response(content, 200, HEADERS, kind)

    @router.get("/api/group")
    def rollouts(
        id: Annotated[int, Query(ge=0, lt=2**63)], page: Annotated[int | None, Query(ge=0)] = None
    ) -> Response:
        return json_reply(group.group(database_of(store).version(), id, page, MARK))

    return router
