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
from rollstore.schema.field import ID
from rollstore.storage import widening
from rollstore.storage.checksums import with_checksums
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.records import DamagedJournal, RecordFile, records
from rollstore.write.annotations import annotate
from rollstore.write.recovery import patiently, wait_for_commits

PATIENCE_SECONDS = 15.0  # with a writer whose commits fail, or that is suspended
_SUFFIX = ".log"


class Mark(NamedTuple):
    """One value of an annotation, for some episodes."""

    name: str
    ids: Sequence[int]
    value: int


class Encoded(NamedTuple):
    """Episodes without their ids, as a table and as a record's body. order: where each row's episode was given."""

    table: pa.Table
    body: memoryview
    order: list[int]

    @staticmethod
    def of(table: pa.Table, order: list[int]) -> "Encoded":
        body = pa.BufferOutputStream()
        with pa.ipc.new_stream(body, table.schema) as stream:
            stream.write_table(table)
        return Encoded(table, memoryview(body.getvalue()), order)


class Segment:
    """It also keeps in memory what it has written."""

    def __init__(self, home: Path) -> None:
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
        self.tables: list[pa.Table] = []
        self.ids: list[int] = []
        self.marks: list[Mark] = []

    @property
    def size(self) -> int:
        return self._file.size

    def write(self, episodes: Encoded | None, ids: list[int], marks: Sequence[Mark]) -> None:
        """Add one record, durably. ids: those of the table's rows."""
        self._file.append({"ids": ids, "annotations": marks}, episodes.body if episodes else b"")
        self._file.sync()
        self.tables += [episodes.table] if episodes else []
        self.ids += ids
        self.marks += marks
        self.written = time.monotonic()

    def remove(self) -> None:
        _remove(self._file.path)
        self.abandon()

    def abandon(self) -> None:
        self._lock.close()


def _remove(path: Path) -> None:
    """Durably, since a segment that came back would bring back the episodes that were deleted after it."""
    path.unlink(missing_ok=True)
    posix.sync_path(path.parent)


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """A column that some of them lack is NULL there."""
    return pa.concat_tables(tables, promote_options="default")


def commit(database: Database, tables: Sequence[pa.Table], ids: list[int], marks: Sequence[Mark], retry: bool) -> None:
    """With `retry`, leave out the episodes that an earlier attempt has committed."""
    if tables:
        _commit_episodes(database, joined(tables).append_column(ID.to_arrow(), pa.array(ids, pa.int64())), retry)
    for name in dict.fromkeys(mark.name for mark in marks):
        _commit_marks(database, name, {id: mark.value for mark in marks if mark.name == name for id in mark.ids})


def _commit_episodes(database: Database, rows: pa.Table, retry: bool) -> None:
    table, ids = database.episodes, rows["id"].to_numpy()
    if retry:
        with database.writing("commit to"):
            table.sync_latest()
            is_missing = table.latest().lookup(ids) < 0
        rows, ids = rows.filter(is_missing), ids[is_missing]
    if (np.diff(ids) < 0).any():
        rows = rows.sort_by("id")
    database.confirm_identity()  # Another store must not get these files.
    latest = table.latest()
    rows = with_checksums(rows.combine_chunks())
    schema = pa.schema([field for field in latest.schema if field.name in rows.column_names])
    rows = rows.select(schema.names)
    parts = [rows.cast(schema)] if rows.schema.types == schema.types else _in_types(rows, schema)
    if not sum(map(len, parts)):
        return
    staged = table.stage_parts(schema, [joined(parts)], latest)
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
        yield posix.lock(file.fileno(), shared=not file.writable(), wait=False)


def _recover(database: Database, path: Path) -> None:
    if not os.access(path, os.W_OK):
        raise RollstoreError(f"{path} waits for a process with write permission to open the store")
    tables, ids, marks, damage = [], [], [], None
    try:
        for said, body in records(path):
            tables += [pa.ipc.open_stream(body.read()).read_all()] if body.size else []
            ids += said["ids"]
            marks += [Mark(*each) for each in said["annotations"]]
    except DamagedJournal as error:
        damage = error
    wait_for_commits(database)
    for table in tables:
        table.validate(full=True)
    if tables:  # The counter may have been lost.
        database.reserve("episode", 0, {"episode": max(ids) + 1})
    commit(database, tables, ids, marks, retry=True)
    if damage:
        path.rename(kept := path.with_suffix(".damaged"))
        warnings.warn(f"{damage}, so only the posts before that are stored. It is now {kept}", stacklevel=2)
    _remove(path)
