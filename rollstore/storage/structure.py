"""Checking and restoring the small files that say what a store holds. Rows are `verify`'s business."""

import warnings
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata

from rollstore.schema.errors import StorageError
from rollstore.storage import aside, copies, marker, tags
from rollstore.storage.checksums import holds
from rollstore.storage.database import Database
from rollstore.storage.failures import is_damage, reported
from rollstore.storage.rows import Rows
from rollstore.storage.table import Table, version_of
from rollstore.storage.version import ANNOTATION


def problems(database: Database) -> list[str]:
    found = [problem for table in database.tables() for problem in _table_problems(table)]
    tagged, problem = tags.examine(database)
    for tag, pinned in tagged.items():
        lost = [copies.problem(database.folder, database.table(name).manifest(at)) for name, at in pinned.items()]
        if any(lost) and tags.examine(database)[0].get(tag) == pinned:  # It was not removed meanwhile.
            found += filter(None, lost)
    try:
        aside.repairs(database.folder)
    except StorageError as error:
        found.append(str(error))
    return list(dict.fromkeys([*found, *filter(None, [problem, _marker_problem(database)])]))


def _needed_format(database: Database) -> int:
    try:
        return database.needed_format()
    except StorageError as error:  # A table that does not open is a problem of its own.
        if not is_damage(error):
            raise
        return 1


def _marker_problem(database: Database) -> str | None:
    needed = _needed_format(database)  # This is read first, since the marker is raised before a column is added.
    if needed == 1 or (found := marker.format_of(database.folder)) >= needed:
        return None
    return f"{marker.MARKER} says format {found}, and some columns need format {needed}"


def _table_problems(table: Table) -> Iterator[str]:
    table.forget()
    if problem := table.loss():
        yield problem
    failures = {version: _failure(table, version) for version in table.manifests()}
    retained = table.manifests()  # Others may have been cleaned up meanwhile, or set aside as torn.
    yield from (failure for version, failure in failures.items() if failure and version in retained)
    if all(problems := [_tags_failure(table) for _ in range(3)]):  # One can be removed while they are listed.
        yield str(problems[-1])


def _tags_failure(table: Table) -> str | None:
    try:
        with reported(f"read the tags of {table.home}"):
            table.latest().dataset.tags.list()
    except StorageError as error:
        if not is_damage(error):
            raise
        return _briefly(error)
    return None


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
    """Take a table as it is now, or as gone."""
    table.folder.each(table.folder.remove, table.folder.files(f"{copies.COPIES}/{table.name}"))
    table.forget()
    if table.exists():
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
        before = table.manifests()
        for name in names:
            if copies.problem(table.folder, name):
                table.folder.copy(name, f"{home}/replaced/{name}")
                table.folder.write(name, copies.read(table.folder, name) or b"")
        table.forget()
        # A backup can have the copy of a manifest whose files it lacks. The version before may be whole.
        if before and (newest := max(table.manifests())) > max(before) and not _has_its_files(table, newest):
            warnings.warn(
                f"version {newest} of {table.home} lacks data files, so what it added may be lost", stacklevel=2
            )
            table.folder.remove(table.manifest(newest))
            table.forget()
        _rebuild(table, home)
    tags.restore(database, home)
    marker.require(database.folder, _needed_format(database))


def _has_its_files(table: Table, version: int) -> bool:
    try:
        rows = table.at(version)
        table.folder.each(rows.check_sizes, rows.fragments)
    except StorageError as error:
        if not is_damage(error):
            raise
        return False
    return True


def _rebuild(table: Table, home: str) -> None:
    """Without a copy, go back to the newest version that opens, and add the intact rows of files that came later."""
    folder, acknowledged = table.folder, table.acknowledged()
    unreadable = {version: name for version, name in table.manifests().items() if _failure(table, version)}
    if not (sound := sorted(table.manifests().keys() - unreadable.keys())):
        raise StorageError(
            f"cannot repair {table.uri}: none of its manifests can be read. Its data files are untouched"
        )
    for name in unreadable.values():
        folder.copy(name, f"{home}/replaced/{name}")
    if max(acknowledged, *unreadable, 0) <= sound[-1]:
        folder.each(folder.remove, unreadable.values())
        return
    staged, replaced = _later_rows(table, sound, home)
    place = copies.place_of(table.versions)
    later = {f"{place}/{name}" for name in folder.names(place) if (version_of(name) or 0) > sound[-1]}
    # An empty copy of a version beyond the next keeps the loss known, should this be killed before its commit.
    folder.write(note := copies.place_of(table.manifest(sound[-1] + 2)), b"")
    folder.each(folder.remove, [*(later - {note}), *unreadable.values(), table.hint])
    table.forget()
    table.commit_recovered(staged, replaced)
    folder.remove(note)


def _later_rows(table: Table, sound: list[int], home: str) -> tuple[list[FragmentMetadata], np.ndarray]:
    """Stage the rows of files that no sound version has. Also returns the addresses of the rows that they replace."""
    folder, rows, staged = table.folder, table.at(sound[-1]), []
    known = set().union(*(table.at(version).files for version in sound))
    kept = np.zeros(0, np.int64) if table.name.startswith(ANNOTATION) else rows.index.ids  # Only annotations change.
    present = kept
    files = {name.removeprefix(f"{table.home}/"): entry for name, entry in folder.files(f"{table.home}/data").items()}
    for name in sorted(files.keys() - known, key=lambda name: -files[name].modified):
        folder.copy(f"{table.home}/{name}", f"{home}/{table.home}/{name}")
        for part in _intact_parts(rows, name, home):
            part = part.filter(~np.isin(part["id"], present))
            present = np.concatenate([present, part["id"].to_numpy()])
            staged += table.stage(part, rows) if len(part) else []
    addresses = rows.lookup(present[len(kept) :])
    return staged, addresses[addresses >= 0]


def _intact_parts(rows: Rows, name: str, home: str) -> Iterator[pa.Table]:
    """A file that cannot be read, or has columns that the table lacks, is only set aside."""
    try:
        with reported(f"read {rows.uri}/{name}"):
            for batch in rows.file_reader(name).read_all(batch_size=256).to_batches():
                if "id" not in batch.schema.names:  # It has only the totals that a rename gave to other files' rows.
                    return
                schema = pa.schema([rows.schema.field(name) for name in batch.schema.names])
                part = pa.table(batch.columns, schema=schema)
                if not (is_intact := holds(part)).all():
                    warnings.warn(f"some rows of {rows.home}/{name} are damaged; it is kept in {home}", stacklevel=2)
                yield part.filter(is_intact)
    except StorageError as error:
        if not is_damage(error):
            raise
        warnings.warn(f"{error}; its rows are not back, and it is kept in {home}", stacklevel=2)
