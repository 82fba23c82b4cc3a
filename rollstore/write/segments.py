"""The files of a write-ahead log: what their records hold, committing it, and waiting for that as a reader.

A segment is locked by its writer until all that it holds is committed, and is removed then. So one that is there and
free has lost its writer.
"""

import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollstore import posix
from rollstore.schema.errors import InputError, RollstoreError
from rollstore.schema.renames import summed_like
from rollstore.storage import widening
from rollstore.storage.checksums import with_checksums
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.records import DamagedJournal, RecordFile, records
from rollstore.write import logged
from rollstore.write.annotations import annotate
from rollstore.write.recovery import patiently, wait_for_commits

PATIENCE_SECONDS = 15.0  # with a writer whose commits fail, or that is suspended
_SUFFIX = ".log"
_AWAITED = "awaited"  # A reader that waits makes this file, and the writer then commits sooner.


class Mark(NamedTuple):
    """One value of an annotation, for some episodes."""

    name: str
    ids: Sequence[int]
    value: int


class Contents(NamedTuple):
    """A segment's. schema: the columns that its episodes may have."""

    schema: pa.Schema
    episodes: list[logged.Episodes]
    ids: list[int]
    marks: list[Mark]


class Segment:
    """It also keeps in memory what it has written."""

    def __init__(self, home: Path, schema: pa.Schema) -> None:
        if not home.is_dir():
            home.mkdir()
            posix.sync_path(home.parent)
        while True:
            self._file = RecordFile(home / f"{time.time_ns():020d}{_SUFFIX}")
            self._lock = self._file.path.open("xb")
            # Until it is locked it looks abandoned, so a reader may have removed it.
            if posix.lock(self._lock.fileno(), wait=False) and os.fstat(self._lock.fileno()).st_nlink:
                break
            self._lock.close()
        self.began = self.written = time.monotonic()
        self.is_sealed = False
        self.contents = Contents(schema, [], [], [])

    @property
    def size(self) -> int:
        return self._file.size

    @property
    def is_awaited(self) -> bool:
        return os.access(self._file.path.with_name(_AWAITED), os.F_OK)

    def write(self, episodes: Sequence[logged.Episodes], ids: list[int], marks: Sequence[Mark]) -> None:
        """Add one record, durably. After a failure, add no more."""
        if not self.size:
            self._file.append({}, self.contents.schema.serialize().to_pybytes())
        said, body = logged.encoded(episodes)
        before = self.size
        self._file.append({"ids": ids, "episodes": said, "annotations": marks}, body)
        try:
            self._file.sync()
        except OSError:
            with suppress(OSError):  # The client will post them again, so a recovery must not find them.
                os.truncate(self._file.path, before)
            raise
        self.contents.episodes.extend(episodes)
        self.contents.ids.extend(ids)
        self.contents.marks.extend(marks)
        self.written = time.monotonic()

    def remove(self) -> None:
        _remove(self._file.path)
        self.abandon()

    def abandon(self) -> None:
        self._lock.close()


def _remove(path: Path) -> None:
    """Durably, since a segment that came back would bring back the episodes that were deleted after it."""
    path.unlink(missing_ok=True)
    path.with_name(_AWAITED).unlink(missing_ok=True)
    posix.sync_path(path.parent)


def commit(database: Database, contents: Contents, retry: bool) -> None:
    """With `retry`, leave out the episodes that an earlier attempt has committed."""
    schema, episodes, ids, marks = contents
    if episodes:
        _commit_episodes(database, logged.table_of(episodes, ids, schema), retry)
    for name in dict.fromkeys(mark.name for mark in marks):
        _commit_marks(database, name, {id: mark.value for mark in marks if mark.name == name for id in mark.ids})


def _commit_episodes(database: Database, rows: pa.Table, retry: bool) -> None:
    table, ids = database.episodes, rows["id"].to_numpy()
    if retry:
        with database.writing("commit to"):
            table.sync_latest()
            is_missing = table.latest().lookup(ids) < 0
        rows = rows.filter(is_missing)
    database.confirm_identity()  # Another store must not get these files.
    latest = table.latest()
    stored = {field.name: field for field in latest.schema}
    summed = pa.schema([summed_like(field, stored.get(field.name, field)) for field in rows.schema])
    rows = with_checksums(pa.Table.from_arrays(rows.combine_chunks().columns, schema=summed))
    schema = pa.schema([field for field in latest.schema if field.name in rows.column_names])
    rows = rows.select(schema.names)
    parts = [rows.cast(schema)] if rows.schema.types == schema.types else _in_types(rows, schema)
    if not sum(map(len, parts)):
        return
    staged = table.stage_parts(schema, [pa.concat_tables(parts)], latest)
    try:
        with database.writing("commit to"):
            table.commit(widening.files_as_stored(table, staged))
    except RollstoreError:
        with suppress(RollstoreError, OSError):
            table.unstage(staged)
        raise


def _in_types(rows: pa.Table, schema: pa.Schema) -> list[pa.Table]:
    """After another writer has widened a column. An episode that it cannot hold must not hold up the others."""
    try:
        return [widening.in_types(rows, schema)] if len(rows) else []
    except InputError as error:
        if len(rows) > 1:
            return _in_types(rows[: len(rows) // 2], schema) + _in_types(rows[len(rows) // 2 :], schema)
        warnings.warn(str(widening.Misfit(rows["id"][0].as_py(), f"columns: {error}")), stacklevel=2)
        return []


def _commit_marks(database: Database, name: str, values: dict[int, int]) -> None:
    """An episode can be deleted at any moment, and then needs no mark."""
    refusal = None
    while True:
        ids = np.array(list(values), np.int64)
        kept = {id: values[id] for id in ids[database.episodes.latest().lookup(ids) >= 0].tolist()}
        if refusal and len(kept) == len(values):
            return warnings.warn(f"{name!r} of {len(kept)} episodes was not stored: {refusal}", stacklevel=2)
        try:
            annotate(database, name, values := kept, None)
            return None
        except InputError as error:
            refusal = error


def settle(database: Database) -> None:
    """Return once all that the log has acknowledged is committed, or else warn. Call without the commit lock."""
    if database.tag is not None:
        return
    try:
        catch_up(database)
    except RollstoreError as error:
        warnings.warn(f"the newest rollouts that were posted to the server are not seen yet: {error}", stacklevel=4)


def catch_up(database: Database) -> None:
    """Wait for the segments that a live writer has now, and commit those of a dead one."""
    if (home := database.folder.log()) is None:
        return
    with reported(f"commit the log in {home}"):
        for path in _segments(home):
            with patiently(lambda: _held(path), PATIENCE_SECONDS) as is_free:  # noqa: B023
                if not is_free:
                    raise RollstoreError(f"the process that holds {path} has not committed it")
                if path.exists():
                    _recover(database, path)


def waiting(database: Database) -> list[Path]:
    """The segments that are not yet committed."""
    return _segments(home) if (home := database.folder.log()) else []


def _segments(home: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return [home / name for name in sorted(os.listdir(home)) if name.endswith(_SUFFIX)]
    return []


@contextmanager
def _held(path: Path) -> Iterator[bool]:
    try:
        file = path.open("r+b" if os.access(path, os.W_OK) else "rb")  # NFS locks only what is open for writing.
    except FileNotFoundError:
        yield True
        return
    with file:
        is_free = posix.lock(file.fileno(), shared=not file.writable(), wait=False)
        if not is_free:
            with suppress(OSError):  # Without write permission, the wait is only longer.
                path.with_name(_AWAITED).touch()
        yield is_free


def _recover(database: Database, path: Path) -> None:
    if not os.access(path, os.W_OK):
        raise RollstoreError(f"{path} waits for a process with write permission to open the store")
    contents, damage = Contents(pa.schema([]), [], [], []), None
    try:
        for said, body in records(path):
            if not said:
                contents = contents._replace(schema=pa.ipc.read_schema(pa.py_buffer(body.read())))
                continue
            contents.episodes.extend(logged.decoded(said["episodes"], body.read()))
            contents.ids.extend(said["ids"])
            contents.marks.extend(Mark(*each) for each in said["annotations"])
    except DamagedJournal as error:
        damage = error
    wait_for_commits(database)
    if contents.ids:  # The counter may have been lost.
        database.reserve("episode", 0, {"episode": max(contents.ids) + 1})
    commit(database, contents, retry=True)
    if damage:
        path.rename(kept := path.with_suffix(".damaged"))
        warnings.warn(f"{damage}, so only the posts before that are stored. It is now {kept}", stacklevel=2)
    _remove(path)
