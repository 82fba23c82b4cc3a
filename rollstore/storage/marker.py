"""`rollstore.json`, which makes a folder a store. It has the format's version and the store's identity."""

import json
import uuid
from typing import Any

from rollstore.schema.errors import StorageError
from rollstore.storage.backends.base import Backend

FORMAT_VERSION = 2  # the newest that is read. A store has the oldest that holds its columns.
MARKER = "rollstore.json"


def new(format_version: int) -> bytes:
    return json.dumps({"format_version": format_version, "id": uuid.uuid4().hex}).encode()


def parse(folder: Backend, content: bytes) -> dict[str, Any]:
    try:
        marker = dict(json.loads(content))
        found = int(marker["format_version"])
    except (ValueError, KeyError, TypeError):
        raise StorageError(
            f"{folder.path(MARKER)} is damaged: it names no format_version; remove it and open with create=True"
        ) from None
    if found > FORMAT_VERSION:
        raise StorageError(
            f"{folder.uri} has format {found}, and this rollstore reads up to {FORMAT_VERSION}: upgrade rollstore"
        )
    return marker


def confirm(folder: Backend, expected: str | None) -> str:
    """The store's identity, which is empty if it has none yet. It must be `expected`, if that is given."""
    if not (content := folder.read(MARKER)):
        raise StorageError(f"the store at {folder.uri} is gone: {MARKER} is missing")
    marker = parse(folder, content)
    found = str(marker.get("id", ""))
    if expected not in (None, found) and not (expected == "" and marker.get("adopted")):
        raise StorageError(f"the store at {folder.uri} was replaced by another after it was opened; open it again")
    return found


def format_of(folder: Backend) -> int:
    return int(parse(folder, folder.read(MARKER) or b"")["format_version"])


def require(folder: Backend, format_version: int) -> None:
    """Shut out the releases that cannot read this format. Call before anything is written in it."""

    def raised(content: bytes | None) -> bytes | None:
        marker = parse(folder, content or b"")
        is_enough = int(marker["format_version"]) >= format_version
        return None if is_enough else json.dumps(marker | {"format_version": format_version}).encode()

    if format_version > 1:
        folder.change(MARKER, raised)


def adopt(folder: Backend) -> None:
    """Give a store an identity. `adopted` tells those who opened it without one that it is still the same."""

    def adopted(content: bytes | None) -> bytes | None:
        marker = parse(folder, content or b"")
        return None if "id" in marker else json.dumps(marker | {"id": uuid.uuid4().hex, "adopted": True}).encode()

    folder.change(MARKER, adopted)
