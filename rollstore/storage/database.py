"""A store's tables as a whole: creating it, handing out ids, and pinning a version for readers."""

import errno
import json
import os
import re
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rollstore.schema import names
from rollstore.schema.errors import InputError, StorageError
from rollstore.schema.field import BUILTIN, CHECKSUM, EPISODE, ID, Spec
from rollstore.schema.values import to_json
from rollstore.storage.backends.base import HOME, Backend, Lease
from rollstore.storage.failures import reported
from rollstore.storage.origin import Origin
from rollstore.storage.table import Table
from rollstore.storage.version import ANNOTATION, EPISODES, MEDIA, Version

if TYPE_CHECKING:
    import lancedb

FORMAT_VERSION = 1
MARKER = "rollstore.json"
COUNTERS = f"{HOME}/counters.json"

# `group_id` gets its column, and with it its type, from the first episode that has one.
EPISODES_SCHEMA = pa.schema([spec.to_arrow() for spec in (*BUILTIN.values(), CHECKSUM) if spec.name != "group_id"])
MEDIA_SCHEMA = pa.schema(
    [
        ID.to_arrow(),
        Spec("frames", EPISODE, dtype="int64").to_arrow(),
        Spec("data", EPISODE, dtype="uint8").to_arrow().with_type(pa.large_binary()),
        CHECKSUM.to_arrow(),
    ]
)


def lease_content(**content: Any) -> bytes:
    """A reader's lease names `versions`. A writer's names the first `chunk` that it may yet refer to, and perhaps
    a time `since` which others have been writing files for it to commit.
    """
    return json.dumps(content).encode().ljust(128)


def _stamped(counters: Mapping[str, int]) -> bytes:
    """The counters with a random stamp, since a conditional write takes equal content for an unchanged file."""
    return json.dumps({**counters, "stamp": uuid.uuid4().hex}).encode()


class Database:
    def __init__(self, folder: Backend, create: bool = False) -> None:
        self.folder = folder
        self.tag: str | None = None
        self._pinned: dict[str, int] | None = None
        self._tables: dict[str, Table] = {}
        self.episodes, self.media = self.table(EPISODES), self.table(MEDIA)
        with reported(f"open {folder.uri}"):
            marker = folder.read(MARKER) or self._create(create)
        try:
            found = int(json.loads(marker)["format_version"])
        except (ValueError, KeyError, TypeError):
            raise StorageError(f"{folder.path(MARKER)} is damaged: it names no format_version") from None
        if found > FORMAT_VERSION:
            raise StorageError(
                f"{folder.uri} has format {found}, and this rollstore reads up to {FORMAT_VERSION}: upgrade rollstore"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self.folder,), {"tag": self.tag, "_pinned": self._pinned}

    def pin(self, tag: str, versions: dict[str, int]) -> None:
        """From now on, read the store as it was at a tag."""
        self.tag, self._pinned = tag, versions

    def writable(self) -> "Database":
        if self.tag is not None:
            raise InputError(f"the store was opened at the tag {self.tag!r}, which is read-only")
        return self

    def _create(self, allowed: bool) -> bytes:
        folder = self.folder
        present = [name for name in folder.names() if not name.startswith(".") and name != "lost+found"]
        if os.path.isfile(folder.uri) or (present and HOME not in present):
            raise StorageError(f"{folder.uri} is not a rollstore store: it has other content and no {MARKER}")
        if not allowed:
            raise StorageError(f"there is no store at {folder.uri}; `rollstore ingest` or create=True makes one")
        folder.prepare()
        marker = json.dumps({"format_version": FORMAT_VERSION}).encode()
        with folder.lock():
            if existing := folder.read(MARKER):
                return existing
            self.episodes.create(EPISODES_SCHEMA)
            self.media.create(MEDIA_SCHEMA)
            folder.write(MARKER, marker)
            folder.sync([".."])
        return marker

    def table(self, name: str) -> Table:
        return self._tables.get(name) or self._tables.setdefault(name, Table(self.folder, name))

    def annotation(self, name: str) -> Table:
        """LanceDB allows few characters in a table's name, so each other byte is written as `-` and hex."""
        return self.table(ANNOTATION + re.sub(rb"\W", lambda byte: b"-%02x" % byte[0][0], name.encode()).decode())

    def tables(self) -> list[Table]:
        found = [name.removesuffix(".lance") for name in self.folder.names() if name.endswith(".lance")]
        annotations = (self.table(name) for name in found if name.startswith(ANNOTATION))
        # A table without a manifest is still being created, unless files can tear: then it is damaged, and must fail.
        return [self.episodes, self.media, *(each for each in annotations if self.folder.can_tear or each.exists())]

    def version(self, pinned: Mapping[str, int] | None = None) -> Version:
        """The given version of every table. By default those of the tag, or else the latest."""
        pinned = pinned or self._pinned
        with reported(f"open {self.folder.uri}"), ExitStack() as stack:
            is_locked, lease = False, None
            with self._unless_unwritable():
                is_locked = stack.enter_context(self.folder.lock())
            if pinned is None:
                tables = {table.name: table.latest() for table in self.tables()}
            else:
                tables = {name: self.table(name).at(number) for name, number in pinned.items()}
            versions = {name: rows.version for name, rows in tables.items()}
            with self._unless_unwritable():
                lease = self.lease(versions=versions) if is_locked else None
            return Version(tables, Origin(self.folder, self.tag, versions, lease))

    @contextmanager
    def _unless_unwritable(self) -> Iterator[None]:
        """A store that is read-only or on a full disk can still be read, without a lease."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                message = f"the disk of {self.folder.uri} is full, so a compaction can take away what is read now"
                warnings.warn(message, stacklevel=3)
            elif not isinstance(error, PermissionError) and error.errno != errno.EROFS:
                raise

    def size(self) -> int:
        with reported(f"read {self.folder.uri}"):
            return sum(entry.size for entry in self.folder.files().values())

    def lease(self, **content: Any) -> Lease:
        with self.folder.lock():
            return self.folder.lease(lease_content(**content))

    def reserve(self, counter: str, count: int) -> int:
        """The first of `count` numbers that nobody else gets. The counters are "episode" and "writer"."""
        firsts = []

        def advanced(content: bytes | None) -> bytes:
            counters = self._counters(content)
            firsts.append(counters[counter])
            return _stamped(counters | {counter: counters[counter] + count})

        with reported(f"write to {self.folder.uri}"):
            self.folder.change(COUNTERS, advanced)
        return firsts[-1]

    def give_back(self, counter: str, unused: range) -> None:
        """Return the end of a reservation, unless a later one has been made."""
        is_first_try = True

        def returned(content: bytes | None) -> bytes | None:
            # A refused write may have worked, and the counter may since have reached the same number for another.
            nonlocal is_first_try
            counters = self._counters(content)
            is_ours, is_first_try = is_first_try and counters[counter] == unused.stop, False
            return _stamped(counters | {counter: unused.start}) if is_ours else None

        with reported(f"write to {self.folder.uri}"):
            self.folder.change(COUNTERS, returned)

    def reserved(self, counter: str) -> int:
        """How many numbers have been handed out, or 0 if that is not known."""
        with suppress(ValueError):
            return int(json.loads(self.folder.read(COUNTERS) or b"")[counter])
        return 0

    def _counters(self, content: bytes | None) -> dict[str, int]:
        try:
            return dict(json.loads(content or b""))
        except ValueError:  # The store is new or the file is lost, so go on from what the tables hold.
            episode, chunk = (int(table.latest().index.ids.max(initial=-1)) for table in (self.episodes, self.media))
            return {"episode": episode + 1, "writer": (chunk >> 32) + 1}

    def specs(self) -> dict[str, Spec]:
        """The columns that exist now, annotations included."""
        with reported(f"open {self.folder.uri}"):
            tables = (table.latest() for table in self.tables() if table is not self.media)
            return {name: spec for rows in tables for name, spec in rows.specs.items()}

    def check_new(self, specs: Iterable[Spec]) -> None:
        """Refuse columns that clash with existing ones. Hold the commit lock from here until they are added."""
        known = self.specs()
        for spec in specs:
            if spec.name not in known:
                names.check_new(spec.name, [*known, *BUILTIN])
                known[spec.name] = spec
            elif not spec.same_type(known[spec.name]):
                raise InputError(f"{spec.label} is stored as {known[spec.name].describe()}, not {spec.describe()}")

    def register(self, specs: list[Spec]) -> None:
        """Give each spec a column in the episodes table, all or none."""
        with reported(f"write to {self.folder.uri}"), self.folder.lock():
            self.check_new(specs)
            if new := [spec for spec in specs if spec.name not in self.episodes.latest().specs]:
                self.episodes.add_columns(new)

    def add_facts(self, facts: Mapping[str, Any]) -> None:
        """The first value of a fact stays. Facts that disagree with it are listed under "variants"."""
        given = json.loads(to_json(facts))
        with reported(f"write to {self.folder.uri}"), self.folder.lock():
            known = self.episodes.latest().facts
            merged = given | known
            differing = {key: value for key, value in given.items() if merged[key] != value}
            if differing and differing not in known.get("variants", []):
                merged["variants"] = [*known.get("variants", []), differing]
            if merged != known:
                self.episodes.set_metadata({"rollstore.facts": to_json(merged)})

    def lancedb_table(self) -> "lancedb.table.Table":
        import lancedb

        table = lancedb.connect(self.folder.uri, storage_options=self.folder.options).open_table(EPISODES)
        if self._pinned:
            table.checkout(self._pinned[EPISODES])
        return table
