"""Tags: one file names the version of every table for each, so a tag is whole or absent."""

import json
from collections.abc import Callable

from rollstore.schema.errors import InputError, StorageError, suggest
from rollstore.schema.values import as_text
from rollstore.storage.backends.base import HOME
from rollstore.storage.database import Database
from rollstore.storage.failures import reported

TAGS = f"{HOME}/tags.json"
Tags = dict[str, dict[str, int]]


def read(database: Database) -> Tags:
    with reported(f"read {database.folder.path(TAGS)}"):
        return dict(json.loads(database.folder.read(TAGS) or b"{}"))


def versions(database: Database, name: str) -> dict[str, int]:
    known = read(database)
    if name not in known:
        raise StorageError(f"there is no tag {name!r} in {database.folder.uri}{suggest(name, known)}")
    return known[name]


def add(database: Database, name: str, exist_ok: bool) -> None:
    if not as_text(name):
        raise InputError("a tag needs a name")
    with reported(f"tag {database.folder.uri}"), database.folder.lock():
        is_new = name not in read(database)
        if is_new:
            for table in database.tables():
                table.sync_latest()
            pinned = {table.name: table.latest().version for table in database.tables()}
            is_new = _change(database, lambda known: known | {name: known.get(name, pinned)}).get(name) == pinned
        if not is_new and not exist_ok:
            raise InputError(f"the tag {name!r} exists, and a tag never moves; delete it or choose another name")


def remove(database: Database, name: str) -> None:
    with reported(f"write to {database.folder.uri}"), database.folder.lock():
        versions(database, name)
        _change(database, lambda known: {other: pinned for other, pinned in known.items() if other != name})


def _change(database: Database, edit: Callable[[Tags], Tags]) -> Tags:
    """Each version also gets a tag of Lance's own, so that other tools' clean-up spares it."""
    database.folder.confirm_lock()
    database.folder.change(TAGS, lambda content: json.dumps(edit(json.loads(content or b"{}"))).encode())
    tags = read(database)
    for table in database.tables():
        theirs = table.latest().dataset.tags
        wanted = {
            f"rollstore_{pinned[table.name]}": pinned[table.name] for pinned in tags.values() if table.name in pinned
        }
        present = {name for name in theirs.list() if name.startswith("rollstore_")}
        for name in present - wanted.keys():
            theirs.delete(name)
        for name in wanted.keys() - present:
            theirs.create(name, wanted[name])
            database.folder.sync([f"{table.home}/_refs/tags/{name}.json"])
    return tags
