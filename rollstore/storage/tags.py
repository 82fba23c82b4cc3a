"""Tags: one file names the version of every table for each, so a tag is whole or absent."""

import json
from collections.abc import Callable

from rollstore.schema.errors import InputError, StorageError, suggest
from rollstore.schema.values import as_text
from rollstore.storage import copies
from rollstore.storage.copies import TAGS
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.table import Table

Tags = dict[str, dict[str, int]]


def read(database: Database) -> Tags:
    tags, problem = examine(database)
    if problem:
        raise copies.damaged(database.folder, problem)
    return tags


def examine(database: Database) -> tuple[Tags, str | None]:
    """The tags as they should be, and what is wrong with their file.

    The second copy gains a tag after the file and loses one before it, so the file always has all that the copy has.
    """
    folder = database.folder
    with reported(f"read {folder.path(TAGS)}"):
        copy, content = copies.read(folder, TAGS), folder.read(TAGS)
        acknowledged = json.loads(copy or b"{}")
        try:
            tags = json.loads(b"{}" if content is None else content)
            tags = {name: {table: int(at) for table, at in pinned.items()} for name, pinned in tags.items()}
        except (ValueError, TypeError, AttributeError):
            return acknowledged, f"{TAGS} cannot be read"
        lost = [name for name, pinned in acknowledged.items() if tags.get(name) != pinned]
        if lost and copies.read(folder, TAGS) != copy:  # A tag was removed meanwhile.
            return examine(database)
        if lost and _is_deliberate(database, tags, acknowledged):
            return tags, None
    return (tags | acknowledged, f"{TAGS} has lost the tag {lost[0]!r}") if lost else (tags, None)


def _is_deliberate(database: Database, tags: Tags, copied: Tags) -> bool:
    """Whether Lance's own tags side with the file against its copy, as after a release that keeps no copies."""
    try:
        with reported(f"read the tags of {database.folder.uri}"):
            present = {table.name: _present(table) for table in database.tables()}
    except StorageError:
        return False
    by_file, by_copy = ({name: set(_wanted(each, name)) for name in present} for each in (tags, copied))
    return present == by_file != by_copy


def _present(table: Table) -> set[str]:
    return {name for name in table.latest().dataset.tags.list() if name.startswith("rollstore_")}


def _wanted(tags: Tags, table: str) -> dict[str, int]:
    return {f"rollstore_{pinned[table]}": pinned[table] for pinned in tags.values() if table in pinned}


def restore(database: Database, home: str) -> None:
    """Write the tags' file again, and Lance's own tags. Call with the commit lock held."""
    folder = database.folder
    folder.copy(TAGS, f"{home}/replaced/{TAGS}")
    folder.write(TAGS, content := json.dumps(examine(database)[0]).encode())
    copies.write(folder, TAGS, content)
    for table in database.tables():
        ours = (name for name in folder.names(f"{table.home}/_refs/tags") if name.startswith("rollstore_"))
        folder.each(folder.remove, [f"{table.home}/_refs/tags/{name}" for name in ours])
    _change(database, lambda known: known)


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
            pinned = {name: rows.version for name, rows in database.latest().items()}
            is_new = _change(database, lambda known: known | {name: known.get(name, pinned)}).get(name) == pinned
        if not is_new and not exist_ok:
            raise InputError(f"the tag {name!r} exists, and a tag never moves; delete it or choose another name")


def remove(database: Database, name: str) -> None:
    with reported(f"write to {database.folder.uri}"), database.folder.lock():
        versions(database, name)

        def without(known: Tags) -> Tags:
            return {other: pinned for other, pinned in known.items() if other != name}

        copies.write(database.folder, TAGS, json.dumps(without(read(database))).encode())
        _change(database, without)


def _change(database: Database, edit: Callable[[Tags], Tags]) -> Tags:
    """Each version also gets a tag of Lance's own, so that other tools' clean-up spares it."""
    database.folder.confirm_lock()
    database.folder.change(TAGS, lambda content: json.dumps(edit(json.loads(content or b"{}"))).encode())
    tags = read(database)
    copies.write(database.folder, TAGS, json.dumps(tags).encode())
    for table in database.tables():
        theirs = table.latest().dataset.tags
        wanted, present = _wanted(tags, table.name), _present(table)
        for name in present - wanted.keys():
            theirs.delete(name)
        for name in wanted.keys() - present:
            if wanted[name] in table.manifests():  # Otherwise the tag is damaged, which `verify` tells.
                theirs.create(name, wanted[name])
                database.folder.sync([f"{table.home}/_refs/tags/{name}.json"])
    return tags
