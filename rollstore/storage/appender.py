"""One writer's commits: chunks and shared values first, then the episodes that refer to them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata

from rollstore.schema.arrow import build_column
from rollstore.schema.errors import StorageError
from rollstore.schema.field import CHECKSUM, Row, Spec
from rollstore.schema.layout import spans
from rollstore.storage import leases, upkeep, widening
from rollstore.storage.checksums import with_checksums
from rollstore.storage.database import MEDIA_SCHEMA, Database
from rollstore.storage.failures import reported
from rollstore.storage.records import Body
from rollstore.storage.rows import Rows
from rollstore.storage.shared import shared_names
from rollstore.storage.table import Table
from rollstore.storage.version import EPISODES, MEDIA, REFERRED, SHARED

_PART_BYTES = 4 << 20
Staged = dict[str, list[FragmentMetadata]]  # by table


class ChunkRow(NamedTuple):
    id: int
    frames: int
    data: bytes | Body

    def lies_in(self, journal: Path) -> bool:
        return isinstance(self.data, Body) and self.data.path == journal


class Appender:
    commits_itself = True

    def __init__(self, database: Database, for_others: bool = False) -> None:
        """for_others: it commits what `Stager`s write, however long they take over it."""
        self._database, self._since = database.bound(), time.time() if for_others else None
        # A chunk's id is its writer's number times 2**32 plus a count, so writers need not agree on them.
        self.first_chunk = self.next_floor = database.new_writer() << 32
        with database.writing():
            self._lease = database.folder.lease(leases.content(chunk=self.first_chunk, since=self._since))
            self._renames = database.episodes.latest().renames  # The lease keeps them as they are.

    def append(self, chunks: Sequence[ChunkRow], rows: Sequence[Row], retry: bool, values: Sequence[Row] = ()) -> None:
        """With `retry`, leave out whatever an attempt that seemed to fail did commit. values: the shared ones."""
        database = self._database
        if retry:
            with database.writing("commit to"):
                chunks = _missing(database.media, chunks, [chunk.id for chunk in chunks])
                rows = _missing(database.episodes, rows, [row["id"][1] for row in rows])
                values = values and _missing(database.shared, values, [row["id"][1] for row in values])
        database.confirm_identity()  # Another store must not get these files.
        staged = {}
        try:
            if chunks:
                staged[MEDIA] = database.media.stage_parts(MEDIA_SCHEMA, _media(chunks))
            if values:
                staged[SHARED] = self._stage(database.shared, list(map(self._as_shared, values)))
            if rows:
                staged[EPISODES] = self._stage(database.episodes, rows)
            self.commit(staged)
        except StorageError:
            with suppress(StorageError, OSError):
                for name, fragments in staged.items():
                    database.table(name).unstage(fragments)
            raise

    def _as_shared(self, row: Row) -> Row:
        return {self._renames.stored(name): value for name, value in row.items()}

    def _stage(self, table: Table, rows: Sequence[Row]) -> list[FragmentMetadata]:
        latest = table.latest()
        if table is self._database.episodes and latest.renames != self._renames:
            raise StorageError(f"cannot commit to {table.uri}: this writer lost its lease, and columns were renamed")
        return _stage(table, latest, rows)

    def commit(self, staged: Staged) -> None:
        with self._database.writing("commit to"):
            self.protect_from(self.next_floor)
            for name in (SHARED, EPISODES):
                if staged.get(name):
                    staged = staged | {name: widening.files_as_stored(self._database.table(name), staged[name])}
            for name in (*REFERRED, EPISODES):
                if staged.get(name):
                    self._database.table(name).commit(staged[name], since=self._since)

    def protect_from(self, chunk: int) -> None:
        with reported(f"write to {self._database.folder.uri}"), self._database.folder.lock():
            self.next_floor = max(chunk, self.next_floor)
            self._lease.update(leases.content(chunk=self.next_floor, since=self._since))

    def tidy(self) -> None:
        database = self._database
        shared = [database.shared] if shared_names(database.episodes.latest()) else []
        upkeep.tidy(database, [database.media, *shared, database.episodes])

    def close(self) -> None:
        self._lease.release()


class Stager(Appender):
    """It stages data files and leaves their commit to another process, whose lease protects them meanwhile."""

    commits_itself = False

    def __init__(self, database: Database) -> None:
        self._database, self._renames = database, database.episodes.latest().renames
        self.first_chunk = self.next_floor = database.reserve("writer", 1) << 32
        self.staged: Staged = {MEDIA: [], SHARED: [], EPISODES: []}

    def commit(self, staged: Staged) -> None:
        for name, fragments in staged.items():
            self.staged[name] += fragments

    def tidy(self) -> None:
        """Nothing has been committed."""

    def close(self) -> None:
        """It holds no lease."""


def _media(chunks: Sequence[ChunkRow]) -> Iterator[pa.Table]:
    """A few MB at a time, since those of a long episode are read from its journal."""
    sizes = [chunk.data.size if isinstance(chunk.data, Body) else len(chunk.data) for chunk in chunks]
    for span in spans(np.array(sizes), _PART_BYTES):
        ids, frames, data = zip(*chunks[span], strict=True)
        contents = [each.read() if isinstance(each, Body) else each for each in data]
        yield with_checksums(pa.table([ids, frames, contents], schema=MEDIA_SCHEMA.remove(3)))


def _stage(table: Table, latest: Rows, rows: Sequence[Row]) -> list[FragmentMetadata]:
    rows = sorted(widening.rows_as_stored(rows, latest.specs), key=lambda row: row["id"][1])
    given = {name for row in rows for name in row}  # Lance reads the other columns as NULL.
    schema = pa.schema([field for field in latest.schema if field.name in given])
    parts = (_table(group, schema, latest.specs) for group in _groups(rows))
    return table.stage_parts(schema.append(CHECKSUM.to_arrow()), parts, latest)


def _groups(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """A large row goes alone, since joining it with others would copy it."""
    start = 0
    for at, row in enumerate(rows):
        if any(_is_large(value) for _, value in row.values()):
            yield from filter(len, (rows[start:at], rows[at : at + 1]))
            start = at + 1
    yield from filter(len, [rows[start:]])


def _is_large(value: Any) -> bool:
    return value.nbytes > _PART_BYTES if type(value) is np.ndarray else isinstance(value, pa.Array)


def _table(rows: Sequence[Row], schema: pa.Schema, specs: Mapping[str, Spec]) -> pa.Table:
    values = {name: [row[name][1] if name in row else None for row in rows] for name in schema.names}
    return with_checksums(
        pa.Table.from_arrays([build_column(specs[name], values[name]) for name in values], schema=schema)
    )


def _missing(table: Table, items: Sequence[Any], ids: list[int]) -> list[Any]:
    table.sync_latest()
    addresses = table.latest().lookup(np.array(ids, np.int64))
    return [item for item, address in zip(items, addresses, strict=True) if address < 0]
