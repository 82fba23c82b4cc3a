"""`Store`: a thin front over the folders below it."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.read.loading import build_snapshot
from rollstore.read.snapshot import Snapshot
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import Field
from rollstore.storage import tags, upkeep
from rollstore.storage.backends.bucket import backend_at
from rollstore.storage.database import Database
from rollstore.storage.rows import Index
from rollstore.storage.verify import Damage, verify
from rollstore.storage.version import Version
from rollstore.write.annotations import annotate
from rollstore.write.priorities import save_priorities
from rollstore.write.sink import FLUSH_SECONDS, Sink
from rollstore.write.writer import Writer


def open(
    path: str | os.PathLike[str],
    *,
    create: bool = False,
    version: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "Store":
    """Open the store in a folder, or at `s3://bucket/prefix`.

    create: make it if the folder is missing or empty.
    version: a tag. The store is then as it was when tagged, and read-only.
    storage_options: for S3, as Lance takes them, in place of the AWS variables.
    """
    return Store(Database(backend_at(path, storage_options), create and version is None), version)


class Store:
    """Made by `rollstore.open`. Every call sees what has been committed by then, by any process."""

    def __init__(self, database: Database, tag: str | None = None) -> None:
        self._database = database
        self._tag = tag
        self._pinned = None if tag is None else tags.versions(database, tag)
        if tag is not None:
            database.pin(tag, tags.versions(database, tag))

    @property
    def path(self) -> str:
        return self._database.folder.uri

    @property
    def facts(self) -> dict[str, Any]:
        """What holds for the whole store, such as `fps` and the environment's spaces."""
        return copy.deepcopy(self._version().episodes.facts)

    def __len__(self) -> int:
        return int(self._version().episodes.dataset.count_rows())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Store({self.path!r}{f', version={self._tag!r}' if self._tag else ''})"

    def writer(
        self,
        fields: Mapping[str, Field] | None = None,
        *,
        facts: Mapping[str, Any] | None = None,
        flush_seconds: float = FLUSH_SECONDS,
    ) -> Writer:
        """A writer, to be closed or used in `with`. An ended episode is committed within `flush_seconds`."""
        return Writer(Sink(self._writable(), fields, facts, flush_seconds))

    def sql(self, query: str, parameters: Sequence[Any] | None = None) -> pa.Table:
        """Run one SELECT over the views `episodes` and `steps`. Each `?` takes one of `parameters`."""
        from rollstore.query.sql import run_sql

        return run_sql(self._version(), query, parameters)

    def select(self, where: str | None = None, parameters: Sequence[Any] | None = None) -> Snapshot:
        """The episodes for which an SQL condition holds, or all."""
        version = self._version()
        return build_snapshot(version, _matching(version, where, parameters), self)

    def episode(self, id: int) -> dict[str, Any]:
        """One episode: its fields as numpy arrays (text as lists), and its attributes."""
        return self._one(id)[0]

    def search(
        self,
        text: str | None = None,
        *,
        like: int | None = None,
        embedding: str | None = None,
        where: str | None = None,
        parameters: Sequence[Any] | None = None,
        limit: int = 10,
    ) -> pa.Table:
        """`id` and `score` of the best matches among the episodes for which `where` holds, best first.

        text: words that must all occur in an episode's text. The result also has an excerpt, `text`.
        like: an episode's id, to find the others whose embedding is nearest to its own.
        embedding: the name of the attribute or annotation to compare, if there are several.
        """
        from rollstore.query import search  # LanceDB takes two seconds to load

        if (text is None) == (like is None) or (embedding is not None and like is None):
            raise InputError("give either words to search for, or --like with an episode's id")
        version, limit = self._version(), whole_number("limit", limit, 1)
        among = _matching(version, where, parameters)
        if like is not None:
            return search.by_example(version, among, row_of(version, like), embedding, limit)
        return search.by_text(version, among, text or "", limit)

    def annotate(self, name: str, values: Mapping[int, Any] | str, *, axis: str | None = None) -> int:
        """Give episodes a value each, or one for each step, all or none. Returns how many episodes were named.

        values: a dict by episode id, in which None removes a value; or a SELECT that returns id and value, or
        episode_id, step and value.
        axis: "episode" for one vector an episode, such as an embedding, or the name of another axis.
        """
        return annotate(self._writable(), name, self.sql(values) if isinstance(values, str) else values, axis)

    def info(self) -> dict[str, Any]:
        """Counts and sizes, and each column's type."""
        from rollstore.analysis.info import describe

        return describe(self._version(), self._database.size())

    def table(self) -> Any:
        """The `episodes` table, as LanceDB opens it."""
        return self._database.lancedb_table()

    def delete(self, where: str, parameters: Sequence[Any] | None = None) -> int:
        """Delete the episodes for which an SQL condition holds, and count them. `compact` frees their space."""
        if where is None:
            raise InputError("delete needs a condition; 'true' deletes every episode")
        return self._writable().episodes.delete(self._chosen(where, parameters))

    def compact(self) -> int:
        """Merge small files, and free the space that no episode, tag, open snapshot or running writer needs.

        Returns by how many bytes the store has shrunk.
        """
        before = self._writable().size()
        upkeep.compact(self._database)
        return before - self._database.size()

    def verify(self, *, repair: bool = False) -> list[Damage]:
        """Read everything and list what is damaged. With `repair`, set that aside and keep the rest."""
        return verify(self._writable() if repair else self._database, self._version(), repair)

    def tag(self, name: str, *, exist_ok: bool = False) -> None:
        """Keep the store as it is now, for `rollstore.open(path, version=name)`. A tag never moves."""
        tags.add(self._writable(), name, exist_ok)

    def untag(self, name: str) -> None:
        tags.remove(self._writable(), name)

    @property
    def tags(self) -> list[str]:
        """Oldest first."""
        return list(tags.read(self._database))

    def _chosen(self, where: str, parameters: Sequence[Any] | None = None) -> np.ndarray:
        """The ids of the episodes to change."""
        from rollstore.query.sql import check_truth

        check_truth(version := self._version(), where, parameters)
        return _matching(version, where, parameters).ids

    def _one(self, id: int) -> Snapshot:
        version = self._version()
        return build_snapshot(version, row_of(version, id), self)

    def _save_priorities(self, name: str, ids: np.ndarray, steps: np.ndarray | None, raw: np.ndarray) -> None:
        save_priorities(self._writable(), name, ids, steps, raw)

    def _version(self) -> Version:
        return self._database.version(self._pinned)

    def _writable(self) -> Database:
        if self._pinned:
            raise InputError(f"the store was opened at the tag {self._tag!r}, which is read-only")
        return self._database


def _matching(version: Version, where: str | None, parameters: Sequence[Any] | None) -> Index:
    if where is None:
        return version.episodes.index
    from rollstore.query.sql import matching  # DuckDB takes half a second to load

    return matching(version, where, parameters)


def row_of(version: Version, id: int) -> Index:
    ids = np.array([min(whole_number("the episode id", id, 0), 2**63 - 1)])
    addresses = version.episodes.lookup(ids)
    if addresses[0] < 0:
        raise InputError(f"there is no episode {id} in {version.episodes.folder.uri}")
    return Index(ids, addresses)
