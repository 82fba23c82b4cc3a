"""A store's tables as a whole: creating it, handing out ids, and pinning a version for readers."""

import errno
import hashlib
import json
import os
import re
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rollstore.schema import names
from rollstore.schema.clocks import check_one_each
from rollstore.schema.errors import InputError, StorageError
from rollstore.schema.field import BUILTIN, CHECKSUM, DICTS, EPISODE, ID, SPANS, Spec
from rollstore.schema.spelling import either
from rollstore.storage import copies, journals, leases, marker
from rollstore.storage.backends.base import HOME, Backend, Lease
from rollstore.storage.failures import reported
from rollstore.storage.marker import MARKER
from rollstore.storage.origin import Origin
from rollstore.storage.renamed import under_present_names
from rollstore.storage.rows import Rows
from rollstore.storage.shared import SHARED_SCHEMA, overlaid_specs, shared_names
from rollstore.storage.table import Table
from rollstore.storage.version import ANNOTATION, EPISODES, MEDIA, REFERRED, SHARED, Version

if TYPE_CHECKING:
    import lancedb

COUNTERS = f"{HOME}/counters.json"
_WRITERS_EPOCH = 1_700_000_000  # A writer's number has 31 bits, which hold the seconds of 68 years from here.
_LONGEST_FILE_NAME = 255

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


def _stamped(counters: Mapping[str, int]) -> bytes:
    """The counters with a random stamp, since a conditional write takes equal content for an unchanged file."""
    return json.dumps({**counters, "stamp": uuid.uuid4().hex}).encode()


class Database:
    """It follows whichever store lies at its place, unless it is `bound` to one."""

    def __init__(self, folder: Backend, create: bool = False, check: bool = False) -> None:
        self.folder, self._is_checked = folder, check
        self.tag: str | None = None
        self._pinned: dict[str, int] | None = None
        self._identity: str | None = None
        self._tables: dict[str, Table] = {}
        self.episodes, self.media = self.table(EPISODES), self.table(MEDIA)
        self.shared = self.table(SHARED)  # It is made when the first field is shared.
        with reported(f"open {folder.uri}"):
            found = marker.parse(folder, folder.read(MARKER) or self._create(create))
        self.identity_at_opening = self._last_found = str(found.get("id", ""))

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"tag": self.tag, "_pinned": self._pinned, "_identity": self._identity}
        return Database, (self.folder, False, self._is_checked), state

    def bound(self, identity: str | None = None) -> "Database":
        """For whoever holds ids or files of the store, by default of the one that is there now."""
        bound = object.__new__(Database)
        vars(bound).update(vars(self), _identity=self.confirm_identity() if identity is None else identity)
        return bound

    def confirm_identity(self) -> str:
        with reported(f"open {self.folder.uri}"):
            found = marker.confirm(self.folder, self._identity)
        if found != self._last_found:  # Another store has tables of the same names, and versions of the same numbers.
            for table in list(self._tables.values()):
                table.forget()
            self._last_found = found
        return found

    @contextmanager
    def writing(self, doing: str = "write to") -> Iterator[None]:
        """Hold the commit lock, of the store that this is bound to."""
        with reported(f"{doing} {self.folder.uri}"), self.folder.lock():
            self.confirm_identity()
            yield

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
            importing = either("rollstore.ingest(store, source)", "`rollstore ingest STORE SOURCE`")
            raise StorageError(
                f"{folder.uri} is not a rollstore store: it has other content and no {MARKER}. If it is a dataset in "
                f"another format, import it as the source of {importing}"
            )
        if not allowed and self.episodes.exists():
            raise StorageError(f"{folder.path(MARKER)} is missing; opening with create=True writes it again")
        if not allowed:
            maker = either("create=True", "`rollstore ingest`")
            raise StorageError(f"there is no store at {folder.uri}; {maker} makes one")
        folder.prepare()
        with folder.lock():
            if existing := folder.read(MARKER):
                return existing
            self.episodes.create(EPISODES_SCHEMA)
            self.media.create(MEDIA_SCHEMA)
            folder.write(MARKER, content := marker.new(self.needed_format()))  # The marker alone may be lost.
            folder.sync([".."])
        return content

    def needed_format(self) -> int:
        by_columns = max(spec.format_version for spec in self.specs().values())
        return max(by_columns, self.episodes.latest().renames.format_version)

    def table(self, name: str) -> Table:
        return self._tables.get(name) or self._tables.setdefault(name, Table(self.folder, name))

    def annotation(self, name: str) -> Table:
        """LanceDB allows few characters in a table's name, so each other byte is written as `-` and hex.

        name: as it is stored, which after a rename is not as it is shown.
        A name that is too long for a folder ends in a digest instead, unless a bucket already has it in full.
        """
        full = ANNOTATION + re.sub(rb"\W", lambda byte: b"-%02x" % byte[0][0], name.encode()).decode()
        if len(f"{full}.lance") <= _LONGEST_FILE_NAME or f"{full}.lance" in self.folder.names():
            return self.table(full)
        return self.table(f"{full[:100]}--{hashlib.sha256(name.encode()).hexdigest()[:32]}")

    def tables(self) -> list[Table]:
        found = {name.removesuffix(".lance") for name in self.folder.names() if name.endswith(".lance")}
        # A table without a manifest is still being created, unless files can tear: then it is damaged, and must fail.
        found = {name for name in found if self.folder.can_tear or self.table(name).exists()}
        lost = set(self.folder.names(copies.COPIES)) - found
        names = [SHARED, *sorted(name for name in found | lost if name.startswith(ANNOTATION))]
        names = [name for name in names if name in found or (name in lost and self.table(name).acknowledged())]
        return [self.episodes, self.media, *map(self.table, names)]

    def latest(self) -> dict[str, Rows]:
        """The latest version of each table, of which none has lost a commit."""
        tables = self.tables()
        rows = dict(zip((table.name for table in tables), map(Table.latest, tables), strict=True))
        if SHARED not in rows and shared_names(rows[EPISODES]):  # It was made after the tables were listed, or is lost.
            rows[SHARED] = self.shared.latest()
        self.folder.each(Table.check_whole, tables)
        return under_present_names(rows)

    def version(self, pinned: Mapping[str, int] | None = None) -> Version:
        """The given version of every table. By default those of the tag, or else the latest. It never waits.

        Its lease comes first and names nothing, which stops clean-up until the versions are chosen.
        """
        pinned, lease, identity = pinned or self._pinned, None, self.confirm_identity()
        with reported(f"open {self.folder.uri}"):
            with self._unless_unwritable():
                lease = self.folder.lease(leases.content())
            try:
                tables = self._at(pinned) if pinned else self._now()
                versions = {name: rows.version for name, rows in tables.items()}
                if lease:
                    lease.update(leases.content(versions))
            except BaseException:
                if lease:
                    lease.release()  # A traceback that is kept would keep it, and with it every version.
                raise
        return Version(tables, Origin(self.folder, identity, self.tag, versions, lease), self._is_checked)

    def _at(self, versions: Mapping[str, int]) -> dict[str, Rows]:
        tables = {name: self.table(name).at(number) for name, number in versions.items()}
        return under_present_names(tables)

    def keep_names(self) -> Lease | None:
        """While the lease lives, no column can be renamed or dropped."""
        with reported(f"open {self.folder.uri}"), self._unless_unwritable():
            return None if self.tag else self.folder.lease(leases.content({}))
        return None

    def _now(self) -> dict[str, Rows]:
        """Tables are read one after another, episodes first, while others commit.

        Chunks and shared values are committed before their episodes. But they and annotations are removed after
        them, so the episodes and their columns must all still be there at the end.
        """
        while True:
            tables = self.latest()
            first, last = tables[EPISODES], self.episodes.latest()
            if first.renames != last.renames:
                continue
            changed = [number for number, key in first.keys.items() if last.keys.get(number) != key]
            if not changed or (last.lookup(first.index_of(changed).ids) >= 0).all():
                return tables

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

    def delete(self, ids: np.ndarray) -> int:
        """Delete episodes, and count them."""
        with reported(f"delete from {self.folder.uri}"):
            journals.remove_stored(self.folder.journals(self.confirm_identity()), set(ids.tolist()))
        return self.episodes.delete(ids)

    def size(self) -> int:
        with reported(f"read {self.folder.uri}"):
            return sum(entry.size for entry in self.folder.files().values())

    def new_writer(self) -> int:
        """A number for a writer. It also makes good a counter file that has fallen behind the tables."""
        with reported(f"write to {self.folder.uri}"):
            identity, tables = self.confirm_identity(), self.latest()
            for name, rows in tables.items():
                self.table(name).adopt(rows)
            if not identity:  # The store is from before identities and second copies.
                with self.writing():
                    copies.make(self.folder, copies.TAGS)
                    marker.adopt(self.folder)
            try:
                least = self._least_counters()
            except StorageError:  # A data file is lost. That need not stop recording, if the counters are there.
                if not self.reserved("writer"):
                    raise
                least = {"writer": int(time.time()) - _WRITERS_EPOCH}
        return self.reserve("writer", 1, least)

    def reserve(self, counter: str, count: int, least: Mapping[str, int] | None = None) -> int:
        """The first of `count` numbers that nobody else gets. The counters are "episode" and "writer"."""
        firsts = []

        def advanced(content: bytes | None) -> bytes:
            self.confirm_identity()
            counters = {name: max(value, (least or {}).get(name, 0)) for name, value in self._counters(content).items()}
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
            self.confirm_identity()
            counters = self._counters(content)
            is_ours, is_first_try = is_first_try and counters[counter] == unused.stop, False
            return _stamped(counters | {counter: unused.start}) if is_ours else None

        with reported(f"write to {self.folder.uri}"):
            self.folder.change(COUNTERS, returned)

    def reserved(self, counter: str) -> int:
        """How many numbers have been handed out, or 0 if that is not known."""
        with suppress(ValueError, KeyError, TypeError):
            return int(json.loads(self.folder.read(COUNTERS) or b"")[counter])
        return 0

    def _counters(self, content: bytes | None) -> dict[str, int]:
        with suppress(ValueError, KeyError, TypeError):
            counters = json.loads(content or b"")
            return {name: int(counters[name]) for name in ("episode", "writer")}
        return self._least_counters()  # The store is new, or the file is lost.

    def _least_counters(self) -> dict[str, int]:
        """What the tables show to be used. Annotations count too, since they outlive their episodes."""
        tables = self.latest()
        # Episodes may refer to chunks that are lost. The clock keeps those chunks' numbers from being used again.
        last = max(tables.pop(name).last_id() for name in REFERRED if name in tables)
        writer = max((last >> 32) + 1, int(time.time()) - _WRITERS_EPOCH)
        return {"episode": max(rows.last_id() for rows in tables.values()) + 1, "writer": writer}

    def specs(self) -> dict[str, Spec]:
        """The columns that exist now, annotations included."""
        with reported(f"open {self.folder.uri}"):
            tables = {table.name: table.latest() for table in self.tables() if table is not self.media}
            tables = under_present_names(tables)
            episodes, shared = tables.pop(EPISODES), tables.pop(SHARED, None)
            annotated = {name: spec for rows in tables.values() for name, spec in rows.specs.items()}
            return overlaid_specs(episodes, shared, annotated)

    def check_new(self, specs: Iterable[Spec]) -> None:
        """Refuse columns that clash with existing ones. Hold the commit lock from here until they are added."""
        known = self.specs()
        for spec in specs:
            if spec.name not in known:
                if not spec.name.startswith(DICTS):  # A dict gives way to whatever else has its name.
                    names.check_new(spec.name.removeprefix(SPANS), [*known, *BUILTIN])
                known[spec.name] = spec
            elif not spec.same_type(known[spec.name]):
                raise InputError(f"{spec.label} is stored as {known[spec.name].describe()}, not {spec.describe()}")
        check_one_each(known.values())

    def register(self, specs: list[Spec]) -> None:
        """Give each spec a column in the episodes table, all or none."""
        with self.writing():
            self.check_new(specs)
            if new := [spec for spec in specs if spec.name not in self.episodes.latest().specs]:
                marker.require(self.folder, max(spec.format_version for spec in new))
                self.episodes.add_columns(new)

    def share(self, columns: Iterable[str]) -> None:
        """From now on, writers store equal values of these columns once. The references come last, and say so."""
        with self.writing():
            rows = self.episodes.latest()
            recorded = rows.specs
            if specs := [recorded[name] for name in columns if recorded[name].references.name not in recorded]:
                marker.require(self.folder, specs[0].references.format_version)
                self.shared.create(SHARED_SCHEMA)
                stored = map(rows.renames.stored_spec, specs)
                if new := [spec for spec in stored if spec.name not in self.shared.latest().specs]:
                    self.shared.add_columns(new)
                self.episodes.add_columns([spec.references for spec in specs])

    def lancedb_table(self) -> "lancedb.table.Table":
        import lancedb

        table = lancedb.connect(self.folder.uri, storage_options=self.folder.options).open_table(EPISODES)
        if self._pinned:
            table.checkout(self._pinned[EPISODES])
        return table
