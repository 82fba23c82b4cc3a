"""`Store`: a thin front over the folders below it."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from rollstore.analysis.info import describe
from rollstore.display import conversation
from rollstore.read import memory
from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema import names
from rollstore.schema.documents import with_pictures
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import BUILTIN, Field
from rollstore.schema.spelling import argument
from rollstore.snapshot import Snapshot
from rollstore.storage import repair as repairing
from rollstore.storage import tags, upkeep
from rollstore.storage.backends.bucket import backend_at
from rollstore.storage.database import Database
from rollstore.storage.index import Index
from rollstore.storage.marker import format_of
from rollstore.storage.verify import Damage, verify
from rollstore.storage.version import Version
from rollstore.write import renaming
from rollstore.write.annotations import annotate
from rollstore.write.recovery import recover
from rollstore.write.segments import settle
from rollstore.write.sink import FLUSH_SECONDS, Sink
from rollstore.write.trims import trim
from rollstore.write.writer import Writer


def open(
    path: str | os.PathLike[str],
    *,
    create: bool = False,
    version: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    check: bool = False,
) -> "Store":
    """Open a store, and return it as a `Store`.

    With write permission, this first stores the episodes that writers had open when they died.

    Args:
        path: The store's folder, or `s3://bucket/prefix`.
        create: Make the store if the folder is missing or empty.
        version: The name of a tag. The store is then as it was when tagged, and read-only.
        storage_options: Settings for S3 as Lance takes them, in place of the AWS variables.
        check: Check an episode's checksum when it is first read, and raise `StorageError` if it fails.
    """
    database = Database(backend_at(path, storage_options), create and version is None, bool(check))
    if version is not None:
        database.pin(version, tags.versions(database, version))
    else:
        recover(database)
        settle(database)
    return Store(database)


class Store:
    """A store of episodes, from `open`. Every call sees what any process has committed by then. `len` counts episodes.

    Attributes:
        path: Its folder, or its address in a bucket.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    @property
    def path(self) -> str:
        return self._database.folder.uri

    @property
    def facts(self) -> dict[str, Any]:
        """What holds for the whole store, such as `fps` and the environment's spaces."""
        return copy.deepcopy(self._settled().version().facts)

    def __len__(self) -> int:
        return int(self._settled().version().episodes.dataset.count_rows())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        tag = self._database.tag
        return f"Store({self.path!r}, version={tag!r})" if tag else f"Store({self.path!r})"

    def writer(
        self,
        fields: Mapping[str, Field] | None = None,
        *,
        facts: Mapping[str, Any] | None = None,
        flush_seconds: float = FLUSH_SECONDS,
    ) -> Writer:
        """Make a `Writer`, to be closed or used in `with`.

        Args:
            fields: A `Field` by name, for the fields that are to be stored in a particular way.
            facts: What holds for the whole store, such as `{"fps": 30}`.
            flush_seconds: What the writer is given is safe from a kill within this many seconds.
        """
        return Writer(Sink(self._database.writable(), fields, facts, flush_seconds, hints=True))

    def sql(self, query: str, parameters: Sequence[Any] | None = None) -> pa.Table:
        """Run SQL, and return the rows as an Arrow table.

        Args:
            query: One SELECT in DuckDB's dialect, over `episodes`, `steps`, `entries('axis')`, `messages` and
                `tool_calls`.
            parameters: A value for each `?` in the query.
        """
        from rollstore.query.sql import run_sql

        return run_sql(self._settled().version(), query, parameters)

    def select(
        self, where: str | None = None, parameters: Sequence[Any] | None = None, *, steps: str | None = None
    ) -> Snapshot:
        """Choose episodes, and return them as a `Snapshot`.

        Args:
            where: An SQL condition on an episode, such as "total_reward > 0". The default is every episode.
            parameters: A value for each `?` in `where`, and then for each in `steps`.
            steps: An SQL condition on a step. Only the steps at which it is true are items of a dataset, though these
                still see their neighbours.
        """
        version = self._settled().version()
        with memory.giving_back(sum(each.physical_rows for each in version.episodes.fragments.values())):
            selection = _selected(version, where, parameters, steps)
            if len(selection) >= memory.MANY_EPISODES:
                selection = selection.packed()
                version.episodes.forget_index()
        return Snapshot(selection)

    def episode(self, id: int, *, fields: Iterable[str] | None = None) -> dict[str, Any]:
        """Read one episode, as a dict of its fields and attributes. Numbers come as numpy arrays, and text as lists.

        Args:
            id: The episode's id.
            fields: Read only these, beside the attributes that every episode has.
        """
        return self._one(id, fields).episode(0)

    def transcript(self, id: int) -> list[tuple[str, str]]:
        """List the role and the text of each turn of an episode's messages, prompt and completion.

        Args:
            id: The episode's id.
        """
        return conversation.transcript(self._one(id), 0)

    def render(self, id: int, out: str | os.PathLike[str]) -> None:
        """Write an episode's frames to a file, with all cameras side by side.

        Args:
            id: The episode's id.
            out: The file's path. Its ending chooses a contact sheet (`.png`), a `.gif` or an `.mp4`.
        """
        from rollstore.display import film

        film.write(self._one(id), Path(out))

    def search(
        self,
        text: str | None = None,
        *,
        role: str | None = None,
        like: int | None = None,
        embedding: str | None = None,
        where: str | None = None,
        parameters: Sequence[Any] | None = None,
        limit: int = 10,
    ) -> pa.Table:
        """Find episodes by words or by an example. Returns an Arrow table of `id` and `score`, with the best first.

        Args:
            text: Words and "quoted phrases" that must all occur in an episode's text. The result then also has an
                excerpt, `text`.
            role: Look for the words only in the messages of this role, such as "assistant".
            like: In place of words, an episode's id. It finds the others whose embedding is nearest to its own.
            embedding: The attribute or annotation that `like` compares, if there are several.
            where: An SQL condition that the episodes must meet.
            parameters: A value for each `?` in `where`.
            limit: The most episodes to return.
        """
        from rollstore.query import search

        if (text is None) == (like is None) or (embedding is not None and like is None):
            raise InputError(f"give either words to search for, or {argument('like')} with an episode's id")
        if role is not None and (like is not None or not isinstance(role, str)):
            raise InputError(f"role is a name such as 'assistant', and goes with words to search for; got {role!r}")
        version, limit = self._settled().version(), whole_number("limit", limit, 1)
        among = _matching(version, where, parameters)
        if like is not None:
            return search.by_example(version, among, version.find_one(like), embedding, limit)
        return search.by_text(version, among, text or "", role, limit)

    def annotate(
        self,
        name: str,
        values: Mapping[int, Any] | str,
        *,
        axis: str | None = None,
        steps: tuple[int | None, int | None] | None = None,
    ) -> int:
        """Give episodes a value each, or one for each step, all or none. Returns how many episodes were named.

        An annotation reads like a recorded value, and the recording does not change.

        Args:
            name: The annotation's name. That of a recorded field or attribute covers its values.
            values: A dict by episode id, in which None removes a value; or a SELECT that returns id and value, or
                episode_id, step and value. In a list, None is a missing entry.
            axis: "episode" for one vector an episode, such as an embedding, or the name of another axis.
            steps: `(start, stop)`, to label only that span of each episode, with one value or one for each of its
                steps. The other steps stay as they are, or are missing. A value of None clears the span.
        """
        database = self._settled().writable()
        if not isinstance(values, str):
            return annotate(database, name, values, axis, steps)
        from rollstore.query.sql import run_sql

        seen = database.version()
        return annotate(database, name, run_sql(seen, values, None), axis, steps, seen)

    def trim(self, ranges: Mapping[int, tuple[int | None, int | None] | None] | str) -> int:
        """Keep only a range of each episode's steps, all or none. Returns how many episodes were named.

        No data is copied or removed, so a trim can be undone.

        Args:
            ranges: A dict from episode id to `(start, stop)`, or a SELECT that returns id, start and stop. Steps are
                numbered as they are now, `stop` is the first that goes, and None leaves an end as it is. None in place
                of the pair undoes all of an episode's trims.
        """
        database = self._settled().writable()
        if not isinstance(ranges, str):
            return trim(database, ranges)
        from rollstore.query.sql import run_sql

        version = database.version()
        return trim(database, run_sql(version, ranges), version)

    def info(self) -> dict[str, Any]:
        """Describe the store.

        Returns:
            A dict with its `format_version`, the number of `episodes` and `steps`, how many episodes are `interrupted`
            or `trimmed`, its size in `bytes`, and `fields`. That has a dict for each field and attribute: its `name`,
            `axis`, `dtype`, `shape`, `codec` and `names`; whether it is an `annotation`, `ragged`, a `clock` or
            `shared`; how many `episodes` have it; its `entries`, and how many are `missing`; its `bytes` and their
            `compression` ratio; and the `rate` of its axis, in entries a second.
        """
        found = describe(load(self._settled().version()))
        fields = found.pop("fields")
        size, format_version = self._database.size(), format_of(self._database.folder)
        return {"format_version": format_version, **found, "bytes": size, "fields": fields}

    def table(self) -> Any:
        """Open the `episodes` table with LanceDB. It has the recording, without annotations or trims."""
        return self._settled().lancedb_table()

    def delete(self, where: str, parameters: Sequence[Any] | None = None) -> int:
        """Delete episodes, and count them. Tags keep theirs, and `compact` frees the space.

        Args:
            where: An SQL condition on an episode. "true" deletes them all.
            parameters: A value for each `?` in `where`.
        """
        if where is None:
            raise InputError("delete needs a condition; 'true' deletes every episode")
        from rollstore.query.sql import check_truth

        database, version = self._database.writable(), self._settled().version()
        check_truth(version, where, parameters)
        return database.delete(_matching(version, where, parameters).ids)

    def rename(self, old: str, new: str) -> list[str]:
        """Rename a column without copying it, and return the new names.

        It is refused while a writer, replay buffer or server has the store open.

        Args:
            old: A field, attribute or annotation. All that is nested under it is renamed too.
            new: Its new name.
        """
        return renaming.rename(self._settled().writable(), old, new)

    def drop(self, name: str, *, dry_run: bool = False) -> list[str]:
        """Remove a column from every episode, and return the names that went. `compact` frees the space.

        It is refused while a writer, replay buffer or server has the store open.

        Args:
            name: A field, attribute or annotation. All that is nested under it goes too.
            dry_run: Only return the names that would go.
        """
        return renaming.drop(self._settled().writable(), name, dry_run)

    def compact(self) -> int:
        """Merge small files, and free the space that no episode, tag, open snapshot or running writer needs.

        Returns by how many bytes the store has shrunk.
        """
        before = self._settled().writable().size()
        upkeep.compact(self._database)
        return before - self._database.size()

    def verify(self, *, repair: bool = False, undo: bool = False, accept: bool = False) -> list[Damage]:
        """Read everything, and return a list with a `Damage` for each fault. Give at most one of the arguments.

        Args:
            repair: Then restore what can be restored, and set aside the rest of what is damaged.
            undo: First put back what the last repair set aside.
            accept: First take the edits that another Lance tool has made as right.
        """
        if sum(map(bool, (repair, undo, accept))) > 1:
            raise InputError(f"give only one of {argument('repair')}, {argument('undo')} and {argument('accept')}")
        if not (repair or undo or accept):
            return verify(self._settled())
        change = repairing.repair if repair else repairing.undo if undo else repairing.accept
        return change(self._database.writable())

    def tag(self, name: str, *, exist_ok: bool = False) -> None:
        """Keep the store as it is now, for `rollstore.open(path, version=name)`. A tag never moves.

        Args:
            name: The tag's name.
            exist_ok: If the tag exists, leave it as it is instead of raising an error.
        """
        tags.add(self._settled().writable(), name, exist_ok)

    def untag(self, name: str) -> None:
        """Remove a tag. `compact` then frees what only it has kept.

        Args:
            name: The tag's name.
        """
        tags.remove(self._database.writable(), name)

    @property
    def tags(self) -> list[str]:
        """The names of the tags, oldest first."""
        return list(tags.read(self._database))

    def _settled(self) -> Database:
        """The database, once it has every rollout that a server has acknowledged."""
        settle(self._database)
        return self._database

    def _one(self, id: int, fields: Iterable[str] | None = None) -> Selection:
        version = self._settled().version()
        only = None if fields is None else [*BUILTIN, *with_pictures(names.named(fields, version.specs), version.specs)]
        selection = load(version, version.find_one(id), only)
        selection.check()
        return selection


def database_of(store: Store) -> Database:
    """The inside of a user's store."""
    if not isinstance(store, Store):
        raise InputError(f"expected a store, as from rollstore.open(), got {type(store).__name__}")
    return store._settled()  # noqa: SLF001


def _selected(version: Version, where: str | None, parameters: Sequence[Any] | None, steps: str | None) -> Selection:
    if steps is None:
        return load(version, _matching(version, where, parameters))
    from rollstore.query.expressions import shared_out, with_steps

    of_where, of_steps = shared_out(parameters, where, steps)
    return with_steps(version, load(version, _matching(version, where, of_where)), steps, of_steps)


def _matching(version: Version, where: str | None, parameters: Sequence[Any] | None) -> Index:
    if where is None:
        return version.episodes.index
    from rollstore.query.sql import matching  # DuckDB takes half a second to load

    return matching(version, where, parameters)
