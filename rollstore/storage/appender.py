"""One writer's commits: chunks first, then the episodes that refer to them."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata

from rollstore.schema.arrow import build_column
from rollstore.schema.errors import StorageError
from rollstore.schema.field import Spec
from rollstore.storage import leases, upkeep, widening
from rollstore.storage.checksums import with_checksums
from rollstore.storage.database import MEDIA_SCHEMA, Database
from rollstore.storage.failures import reported
from rollstore.storage.table import Table
from rollstore.storage.version import EPISODES, MEDIA

Staged = dict[str, list[FragmentMetadata]]  # by table


class ChunkRow(NamedTuple):
    id: int
    frames: int
    data: bytes


class Appender:
    def __init__(self, database: Database, for_others: bool = False) -> None:
        """for_others: it commits what `Stager`s write, however long they take over it."""
        self._database, self._since = database.bound(), time.time() if for_others else None
        # A chunk's id is its writer's number times 2**32 plus a count, so writers need not agree on them.
        self.first_chunk = self.next_floor = database.new_writer() << 32
        with database.writing():
            self._lease = database.folder.lease(leases.content(chunk=self.first_chunk, since=self._since))

    def append(self, chunks: Sequence[ChunkRow], rows: Sequence[Mapping[str, tuple[Spec, Any]]], retry: bool) -> None:
        """With `retry`, leave out whatever an attempt that seemed to fail did commit."""
        database = self._database
        if retry:
            with database.writing("commit to"):
                chunks = _missing(database.media, chunks, [chunk.id for chunk in chunks])
                rows = _missing(database.episodes, rows, [row["id"][1] for row in rows])
        database.confirm_identity()  # Another store must not get these files.
        staged = {}
        try:
            if chunks:
                table = pa.table(list(zip(*chunks, strict=True)), schema=MEDIA_SCHEMA.remove(3))
                staged[MEDIA] = database.media.stage(with_checksums(table))
            if rows:
                latest = database.episodes.latest()
                table = self._table(widening.rows_as_stored(rows, latest.specs), latest.schema)
                staged[EPISODES] = database.episodes.stage(table, latest)
            self.commit(staged)
        except StorageError:
            with suppress(StorageError, OSError):
                for name, fragments in staged.items():
                    database.table(name).unstage(fragments)
            raise

    def commit(self, staged: Staged) -> None:
        with self._database.writing("commit to"):
            self.protect_from(self.next_floor)
            if staged.get(EPISODES):
                staged = staged | {EPISODES: widening.files_as_stored(self._database.episodes, staged[EPISODES])}
            for name in (MEDIA, EPISODES):
                if staged.get(name):
                    self._database.table(name).commit(staged[name], since=self._since)

    def _table(self, rows: Sequence[Mapping[str, tuple[Spec, Any]]], stored: pa.Schema) -> pa.Table:
        """Only the columns that these episodes have. Lance reads the others as NULL."""
        rows = sorted(rows, key=lambda row: row["id"][1])
        specs = {name: spec for row in rows for name, (spec, _) in row.items()}
        schema = pa.schema([field for field in stored if field.name in specs])
        columns = [
            build_column(specs[name], [row[name][1] if name in row else None for row in rows]) for name in schema.names
        ]
        return with_checksums(pa.Table.from_arrays(columns, schema=schema))

    def protect_from(self, chunk: int) -> None:
        with reported(f"write to {self._database.folder.uri}"), self._database.folder.lock():
            self.next_floor = max(chunk, self.next_floor)
            self._lease.update(leases.content(chunk=self.next_floor, since=self._since))

    def tidy(self) -> None:
        upkeep.tidy(self._database, [self._database.media, self._database.episodes])

    def close(self) -> None:
        self._lease.release()


class Stager(Appender):
    """It stages data files and leaves their commit to another process, whose lease protects them meanwhile."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.first_chunk = self.next_floor = database.reserve("writer", 1) << 32
        self.staged: Staged = {MEDIA: [], EPISODES: []}

    def commit(self, staged: Staged) -> None:
        for name, fragments in staged.items():
            self.staged[name] += fragments

    def tidy(self) -> None:
        """Nothing has been committed."""

    def close(self) -> None:
        """It holds no lease."""


def _missing(table: Table, items: Sequence[Any], ids: list[int]) -> list[Any]:
    table.sync_latest()
    addresses = table.latest().lookup(np.array(ids, np.int64))
    return [item for item, address in zip(items, addresses, strict=True) if address < 0]
