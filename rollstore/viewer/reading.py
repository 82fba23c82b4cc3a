"""The routes for reading conversations and groups."""

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np
from fastapi import APIRouter, Response

from rollstore.codecs.pixels import has_pixels
from rollstore.display import alignment, conversation
from rollstore.read import groups
from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema.field import EPISODE
from rollstore.schema.messages import ROLES
from rollstore.storage.version import Version
from rollstore.store import Store, database_of
from rollstore.viewer.opened import Opened
from rollstore.viewer.pages import MARK
from rollstore.viewer.replies import json_reply

_GROUP = 32


def routes(store: Store, opened: Opened) -> APIRouter:
    router = APIRouter()

    @router.get("/api/rollouts")
    def group(id: int) -> Response:
        now = database_of(store).version()
        return json_reply(rollouts(now, load(now, now.find_one(id))))

    return router


def rollouts(version: Version, one: Selection) -> list[dict[str, Any]]:
    columns, streams = one.columns, alignment.streams(one)
    is_language = any(
        name in columns and (columns[name].spec.axis == EPISODE or columns[name].spec.is_document) for name in ROLES
    )
    is_rollout = is_language or "tokens" in columns or _pictures(one, 0, streams)
    return _rollouts(version, one, streams) if is_rollout else []


def _pictures(episode: Selection, position: int, streams: Collection[str]) -> list[dict[str, Any]]:
    """Those that do not play along with the steps, as the cameras on the axes `streams` do."""
    return [
        {"name": name, "count": int(column.counts[position])}
        for name, column in episode.columns.items()
        if has_pixels(column.spec) and column.counts[position] > 0
        if not column.spec.is_timed and column.spec.axis not in streams
    ]


def _rollouts(version: Version, one: Selection, streams: Collection[str]) -> list[dict[str, Any]]:
    """The episode's group, or the part of a large one that is around it."""
    index = version.episodes.index
    members = np.flatnonzero(index.ids == one.ids[0])
    with contextlib.suppress(KeyError):
        group = groups.attribute(one.columns["group_id"])[0][0]
        values, present = groups.attribute(load(version, index, ["group_id"]).column("group_id"))
        found = np.flatnonzero(present & (values == group))
        start = max(int(np.searchsorted(found, members[0])) - _GROUP // 2, 0) if len(found) > _GROUP else 0
        members = found[start : start + _GROUP]
    shown = load(version, index.take(members))
    return [
        {name: shown.value(name, at) for name in ("id", "length", "total_reward", MARK)}
        | {
            "turns": conversation.transcript(shown, at),
            "pictures": _pictures(shown, at, streams),
        }
        for at in range(len(shown))
    ]
