"""The episodes that are being looked at, so that each frame need not load its episode again."""

import hashlib
import threading

from fastapi import HTTPException

from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema.errors import RollstoreError
from rollstore.schema.field import CHECKSUM
from rollstore.schema.messages import ROLES
from rollstore.storage.index import Index
from rollstore.storage.version import Version
from rollstore.store import Store, database_of
from rollstore.viewer.replies import HEADERS

_KEPT_SECONDS, _MOST_KEPT = 5, 64


class Opened:
    """An episode is forgotten soon, since its lease keeps `compact` from freeing anything."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: dict[tuple[int, str], Selection] = {}

    def episode(self, id: int, stamp: str = "", must_match: bool = False) -> Selection:
        """One episode. With the `stamp` that the page has, the store is asked only every few seconds.

        must_match: refuse if the episode no longer has that stamp.
        """
        if (kept := self._kept.get((id, stamp))) is not None:
            return kept
        version = database_of(self._store).version()
        one = load(version, index := version.find_one(id))
        matches = bool(stamp) and stamp == stamp_of(version, index, one)
        if must_match and stamp and not matches:
            raise changed(id)
        if len(self._kept) < _MOST_KEPT and matches:
            self._kept[id, stamp] = one
            forget = threading.Timer(_KEPT_SECONDS, self._kept.pop, [(id, stamp), None])
            forget.daemon = True
            forget.start()
        return one


class _ChangedError(HTTPException, RollstoreError):
    """It is the store's own kind of error too, so that a write which it stops lets it through as it is."""


def changed(id: int) -> HTTPException:
    return _ChangedError(409, f"episode {id} has changed since the page showed it", HEADERS)


def trimmed(version: Version, index: Index) -> list[int]:
    """How many recorded steps of an episode are hidden at each end."""
    return list(version.trimmed(index)[0].tolist())


def stamp_of(version: Version, index: Index, one: Selection) -> str:
    """It changes with the store's identity, and with the episode's steps, fields, conversation and labels by step."""
    fields = {name: column for name, column in one.columns.items() if not column.spec.is_scalar or name in ROLES}
    shapes = [(column.spec, int(column.counts[0])) for column in fields.values()]
    annotated = (rows for name, rows in version.annotations.items() if name in fields)
    labels = [rows.take(rows.lookup(index.ids), [CHECKSUM.name]).to_pylist() for rows in annotated]
    recording = (version.origin.identity, one.ids, one.value("created_at", 0), one.lengths, trimmed(version, index))
    return hashlib.sha256(repr((recording, shapes, labels)).encode()).hexdigest()[:16]
