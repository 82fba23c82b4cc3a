"""Checking every row against its checksum, its other columns and the chunks and shared values that it refers to."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from rollstore.schema.errors import StorageError
from rollstore.schema.layout import spans
from rollstore.storage import structure, tags
from rollstore.storage.agreement import Agreement, Part, Problems, Sound, sound_rows
from rollstore.storage.checksums import holds
from rollstore.storage.database import Database
from rollstore.storage.failures import is_damage, reported
from rollstore.storage.index import Index
from rollstore.storage.rows import BATCH_BYTES, LARGE_ROW_BYTES, Rows, files_of
from rollstore.storage.trims import TRIMS
from rollstore.storage.version import EPISODES, MEDIA, REFERRED, SHARED, Version


@dataclass(frozen=True)
class Damage:
    """One fault that `Store.verify` has found.

    Attributes:
        episodes: The ids that it concerns, if any.
        problem: What is wrong, and in which file.
    """

    episodes: list[int]
    problem: str


@dataclass
class Findings:
    """What is wrong in one table."""

    rows: Rows
    bad: list[int] = field(default_factory=list)  # the addresses of rows
    failing: list[int] = field(default_factory=list)  # those of them whose checksums fail
    lost: dict[int, str] = field(default_factory=dict)  # fragments that cannot be read
    unmapped: set[int] = field(default_factory=set)  # fragments that cannot be mapped
    dropped: set[str] = field(default_factory=set)  # columns that files have and the table has not
    seen: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, np.int64)])


def verify(database: Database) -> list[Damage]:
    with reported(f"verify {database.folder.uri}"):
        damage = [Damage([], problem) for problem in structure.problems(database)]
        try:
            check = RowCheck(database, database.version())
        except StorageError as error:
            if not is_damage(error) or not (damage or database.tag):
                raise
            return damage or [Damage([], f"tag {database.tag!r}: {error}")]
        return damage + check.damage + ([] if damage or database.tag else check.tags())


class RowCheck:
    """Reads every row of a version."""

    def __init__(self, database: Database, version: Version) -> None:
        self._database, self.version = database, version
        self.found = {name: Findings(rows) for name, rows in version.tables.items()}
        self._problems: dict[str, set[int]] = {}
        self._read: dict[str, np.ndarray] = {}  # by data file: the physical rows that have been checked
        self._agreement = agreement = Agreement(version, self._check_referred(MEDIA), self._check_referred(SHARED))
        episodes = self.found[EPISODES]
        for part in self._sound(episodes, ""):
            self._note_rows(episodes, part, agreement.of_episodes(part))
        if episodes.lost:
            # The lost file held the ids too, so the best that can be named is every id that is absent.
            ids = np.concatenate(episodes.seen)
            absent = np.setdiff1d(np.arange(database.reserved("episode") or ids.max(initial=-1) + 1), ids)
            count = sum(episodes.rows.fragments[number].num_rows for number in episodes.lost)
            among = "" if count == len(absent) else f" ({count} of these ids; the others were deleted or never used)"
            self._note("; ".join(episodes.lost.values()) + among, absent.tolist())
        self._check_doubles(episodes, "")
        for name, findings in self.found.items():
            if name not in (EPISODES, *REFERRED):
                label = "the trims: " if name == TRIMS else f"annotation {findings.rows.schema.names[1]!r}: "
                for part in self._sound(findings, label):
                    self._note_rows(findings, part, agreement.of_annotation(findings.rows, part), label)
                self._note_lost(findings, label)
                self._check_doubles(findings, label)
        self.damage = self._damage()

    def tags(self) -> list[Damage]:
        """Check the rows that only tags still have. No repair changes a tag."""
        for tag, pinned in tags.read(self._database).items():
            label = f"tag {tag!r}, which only a backup of the file mends, or removing the tag: "
            try:
                version = self._database.version(pinned)
            except StorageError as error:
                if not is_damage(error):
                    raise
                if tag in tags.read(self._database):
                    self._note(label + str(error).rpartition("`: ")[2], [])
                continue
            for name, rows in version.tables.items():
                found = Findings(rows)
                for _ in self._sound(found, label, is_by_episode=name not in REFERRED):
                    pass
                self._note_lost(found, label)
        return self._damage()

    def _damage(self) -> list[Damage]:
        problems, self._problems = self._problems, {}
        return [Damage(sorted(ids), problem) for problem, ids in problems.items()]

    def _note_lost(self, found: Findings, label: str) -> None:
        for problem in found.lost.values():
            self._note(label + problem, [])

    def _check_doubles(self, found: Findings, label: str) -> None:
        ids, counts = np.unique(np.concatenate(found.seen), return_counts=True)
        for episode in ids[counts > 1].tolist():
            readable = found.rows.index_of(found.rows.fragments.keys() - found.lost.keys())
            found.bad += np.setdiff1d(readable.addresses[readable.ids == episode], found.bad)[1:].tolist()
            self._note(f"{label}the id is stored more than once", [episode])

    def _note(self, problem: str, episodes: list[int]) -> None:
        self._problems.setdefault(problem, set()).update(episodes)

    def _check_referred(self, name: str) -> dict[str, Sound]:
        if (found := self.found.get(name)) is None:
            return {}
        sound = sound_rows(found.rows, self._sound(found, "", False))
        self._note_lost(found, "")
        return sound

    def _sound(self, found: Findings, label: str, is_by_episode: bool = True) -> Iterator[Part]:
        """Every row whose checksum holds, of those that have not been read yet. label: how to begin a problem."""
        rows = found.rows
        for number, fragment in rows.fragments.items():
            file = f"{rows.home}/{files_of(fragment)[0]}"
            try:
                rows.check_sizes(number)
                index = rows.read_index([number])
            except StorageError as error:
                if not is_damage(error):
                    raise
                found.lost[number] = f"{file} cannot be read ({str(error).rpartition(': ')[2]})"
                continue
            before = self._read.get(file, index.ids[:0])
            index = index.take(~np.isin(index.addresses & 0xFFFFFFFF, before))
            self._read[file] = np.concatenate([before, index.addresses & 0xFFFFFFFF])
            is_mapped = _attempt(partial(rows.check_mapping, number)) or not len(index.ids)
            if not is_mapped:
                found.unmapped.add(number)
                self._note(f"{label}the row offsets in {file} are damaged", [])
            good = []
            for part in _intact_rows(rows, number, index, is_mapped):
                good.append(part.rows.addresses)
                found.seen.append(part.rows.ids)
                yield part
            failing = index.take(~np.isin(index.addresses, np.concatenate([index.addresses[:0], *good])))
            if len(failing.ids):
                found.bad += failing.addresses.tolist()
                found.failing += failing.addresses.tolist()
                problem = f"a checksum fails in {file}"
                if (dropped := rows.dropped_columns(number)) and intact_in_file(rows, number, failing.addresses).any():
                    found.dropped.update(dropped)
                    problem += f", since another tool has dropped or renamed the column {dropped[0]!r}"
                self._note(label + problem, failing.ids.tolist() if is_by_episode else [])

    def _note_rows(self, found: Findings, part: Part, problems: Problems, label: str = "") -> None:
        for problem, wrong in problems:
            if wrong.any():
                found.bad += part.rows.addresses[wrong].tolist()
                self._note(label + problem, part.rows.ids[wrong].tolist())
        for problem, wrong in self._agreement.of_clocks(found.rows, part):
            if wrong.any():
                self._note(label + problem, part.rows.ids[wrong].tolist())


def intact_in_file(rows: Rows, number: int, addresses: np.ndarray) -> np.ndarray:
    """Whether some rows of a fragment pass their checksums in its file, which still has any dropped columns."""
    with suppress(StorageError), reported(f"read {rows.uri}"):
        reader = rows.file_reader(files_of(rows.fragments[number])[0])
        schema, batches = reader.metadata().schema, reader.read_all(batch_size=256).to_batches()
        return np.concatenate([holds(pa.table(each.columns, schema=schema)) for each in batches])[
            addresses & 0xFFFFFFFF
        ]
    return np.zeros(len(addresses), bool)


def _attempt(read: Callable[[], object]) -> bool:
    """False if what is read is damaged. Not being able to read at all is an error."""
    try:
        read()
    except (StorageError, pa.ArrowException) as error:
        if not is_damage(error):
            raise
        return False
    return True


def _intact_rows(rows: Rows, number: int, index: Index, is_mapped: bool) -> Iterator[Part]:
    """The rows of a fragment whose checksums hold. One too large to hold is read in pieces, without its arrays."""
    sizes = np.full(len(index.ids), rows.size(number) // rows.fragments[number].physical_rows + 1)
    if is_mapped and len(index.ids) and rows.size(number) > LARGE_ROW_BYTES:
        arrays, in_arrays = rows.arrays, rows.array_bytes(index.addresses)
        sizes = in_arrays + max(sizes[0] - int(in_arrays.mean()), 1)
        for at in np.flatnonzero(in_arrays > LARGE_ROW_BYTES).tolist():
            one, others = index.take(slice(at, at + 1)), [name for name in rows.schema.names if name not in arrays]
            if rows.row_checks(one.addresses).holds(0):
                yield Part(one, rows.take(one.addresses, others))
        index, sizes = index.take(in_arrays <= LARGE_ROW_BYTES), sizes[in_arrays <= LARGE_ROW_BYTES]
    for span in spans(sizes, BATCH_BYTES):
        for part in readable(rows, index.take(span)):
            good = holds(part.table)
            yield part if good.all() else Part(part.rows.take(good), part.table.filter(good))


def readable(rows: Rows, index: Index) -> Iterator[Part]:
    """Whole rows, whatever their checksums. Where Lance cannot read them all together, each half is tried."""
    try:
        table = rows.take(index.addresses, rows.schema.names)
        table.validate(full=True)
    except (StorageError, pa.ArrowException) as error:
        if not is_damage(error):
            raise
        if len(index.ids) > 1:
            yield from readable(rows, index.take(slice(len(index.ids) // 2)))
            yield from readable(rows, index.take(slice(len(index.ids) // 2, None)))
        return
    yield Part(index, table)
