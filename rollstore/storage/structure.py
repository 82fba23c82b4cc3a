"""Checking and restoring the small files that say what a store holds. Rows are `verify`'s business."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rollstore.schema.errors import StorageError
from rollstore.storage import aside, copies, tags
from rollstore.storage.checksums import holds
from rollstore.storage.database import Database
from rollstore.storage.failures import is_damage, reported
from rollstore.storage.rows import Rows
from rollstore.storage.table import Table, version_of


def problems(database: Database) -> list[str]:
    found = [problem for table in database.tables() for problem in _table_problems(table)]
    problem = tags.examine(database)[1]
    try:
        aside.repairs(database.folder)
    except StorageError as error:
        found.append(str(error))
    return list(dict.fromkeys([*found, *filter(None, [problem])]))


def _table_problems(table: Table) -> Iterator[str]:
    if problem := table.loss():
        yield problem
    failures = {version: _failure(table, version) for version in table.manifests()}
    retained = table.manifests()  # Others may have been cleaned up meanwhile, or set aside as torn.
    yield from (failure for version, failure in failures.items() if failure and version in retained)
    try:
        with reported(f"read the tags of {table.home}"):
            table.latest().dataset.tags.list()
    except StorageError as error:
        if not is_damage(error):
            raise
        yield _briefly(error)


def _failure(table: Table, version: int) -> str | None:
    """Why a version cannot be opened."""
    try:
        table.latest() if version == max(table.manifests(), default=0) else table.at(version)
    except StorageError as error:
        if not is_damage(error):
            raise
        return _briefly(error)
    return None


def _briefly(error: StorageError) -> str:
    return str(error).rpartition("`rollstore verify`: ")[2]


def is_replaced(table: Table) -> bool:
    """Whether another tool has written the table anew: it has data files, and no copy of a manifest names any."""
    folder, place = table.folder, copies.place_of(table.versions)
    kept = b"".join(folder.read(f"{place}/{name}") or b"" for name in folder.names(place))
    newest = folder.read(max(table.manifests().items())[1]) if table.manifests() else None
    files = [name.encode() for name in folder.names(f"{table.home}/data")]
    is_new = any(name in (newest or b"") for name in files) and not any(name in kept for name in files)
    return bool(kept) and is_new and any(_table_problems(table))


def forget_copies(table: Table) -> None:
    """Take a table as it is now."""
    table.folder.each(table.folder.remove, table.folder.files(f"{copies.COPIES}/{table.name}"))
    table.copy_files(table.latest())


def restore(database: Database, home: str) -> None:
    """Put back what has a sound copy. home: where to keep what is replaced. Call with both locks held."""
    tagged = tags.examine(database)[0].values()
    for table in database.tables():
        needed = {table.acknowledged(), *(pinned[table.name] for pinned in tagged if table.name in pinned)}
        deletions = table.folder.names(copies.place_of(f"{table.home}/_deletions"))
        names = [
            *map(table.manifest, needed | table.manifests().keys()),
            *(f"{table.home}/_deletions/{n}" for n in deletions),
        ]
        for name in names:
            if copies.problem(table.folder, name):
                table.folder.copy(name, f"{home}/replaced/{name}")
                table.folder.write(name, copies.read(table.folder, name) or b"")
        table.forget()
        _rebuild(table, home)
    tags.restore(database)


def _rebuild(table: Table, home: str) -> None:
    """Without a copy, go back to the newest version that opens, and add the intact rows of files that came later."""
    folder, acknowledged = table.folder, table.acknowledged()
    unreadable = {version: name for version, name in table.manifests().items() if _failure(table, version)}
    if not (sound := sorted(table.manifests().keys() - unreadable.keys())):
        raise StorageError(
            f"cannot repair {table.uri}: none of its manifests can be read. Its data files are untouched"
        )
    is_behind = max(acknowledged, *unreadable, 0) > sound[-1]
    rows, staged = table.at(sound[-1]), []
    known = set().union(*(table.at(version).files for version in sound))
    present = rows.index.ids if is_behind else np.zeros(0, np.int64)
    files = {name.removeprefix(f"{table.home}/"): entry for name, entry in folder.files(f"{table.home}/data").items()}
    for name in sorted(files.keys() - known, key=lambda name: -files[name].modified) if is_behind else ():
        folder.copy(f"{table.home}/{name}", f"{home}/{table.home}/{name}")
        for part in _intact_parts(rows, name):
            part = part.filter(~np.isin(part["id"], present))
            present = np.concatenate([present, part["id"].to_numpy()])
            staged += table.stage(part, rows) if len(part) else []
    for name in unreadable.values():
        folder.copy(name, f"{home}/replaced/{name}")
    place = copies.place_of(table.versions)
    later = [f"{place}/{name}" for name in folder.names(place) if (version_of(name) or 0) > sound[-1]]
    folder.each(folder.remove, [*later, *unreadable.values(), *([table.hint] if is_behind else [])])
    table.forget()
    if is_behind:
        table.commit(staged)


def _intact_parts(rows: Rows, name: str) -> Iterator[pa.Table]:
    """A file that cannot be read, or has columns that the table lacks, is only set aside."""
    try:
        with reported(f"read {rows.uri}/{name}"):
            for batch in rows.file_reader(name).read_all(batch_size=256).to_batches():
                part = pa.table(
                    batch.columns, schema=pa.schema([rows.schema.field(name) for name in batch.schema.names])
                )
                yield part.filter(holds(part))
    except StorageError as error:
        if not is_damage(error):
            raise
