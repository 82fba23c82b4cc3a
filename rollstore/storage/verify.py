"""Checking every row against its checksum, its length and the chunks it refers to, and setting aside what fails."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import list_counts, list_values, one_array
from rollstore.schema.errors import StorageError
from rollstore.schema.field import CHECKSUM, OBSERVATION, STEP, Spec
from rollstore.schema.layout import find, spans, starts_of
from rollstore.storage import upkeep
from rollstore.storage.backends.base import HOME
from rollstore.storage.checksums import checksums
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.rows import BATCH_BYTES, Index, Rows, files_of
from rollstore.storage.version import EPISODES, MEDIA, Version


@dataclass(frozen=True)
class Damage:
    """episodes: the ids that it concerns. problem: what is wrong, and in which file."""

    episodes: list[int]
    problem: str


@dataclass
class _Findings:
    """In one table: addresses of bad rows, fragments that cannot be read, and fragments that cannot be mapped."""

    rows: Rows
    bad: list[int] = field(default_factory=list)
    lost: dict[int, str] = field(default_factory=dict)
    unmapped: set[int] = field(default_factory=set)
    seen: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, np.int64)])


class _Part(NamedTuple):
    """Rows of one fragment whose checksums hold."""

    rows: Index
    table: pa.Table


def verify(database: Database, version: Version, repair: bool) -> list[Damage]:
    with reported(f"verify {database.folder.uri}"):
        if not repair:
            return _Check(database, version).damage
        with database.folder.lock("upkeep"):  # The lock keeps rows where they were found.
            check = _Check(database, database.version())
            if check.damage:
                _set_aside(database, check)
            return check.damage


class _Check:
    def __init__(self, database: Database, version: Version) -> None:
        self.found = {name: _Findings(rows) for name, rows in version.tables.items()}
        self._problems: dict[str, set[int]] = {}
        self._chunk_ids, self._chunk_frames = self._check_media(self.found[MEDIA])
        episodes = self.found[EPISODES]
        for part in self._sound(episodes, ""):
            self._check_episodes(episodes, part)
        ids, counts = np.unique(np.concatenate(episodes.seen), return_counts=True)
        for episode in ids[counts > 1].tolist():
            readable = episodes.rows.index_of(episodes.rows.fragments.keys() - episodes.lost.keys())
            episodes.bad += readable.addresses[readable.ids == episode][1:].tolist()
            self._note("the id is stored more than once", [episode])
        if episodes.lost:
            # The lost file held the ids too, so the best that can be named is every id that is absent.
            absent = np.setdiff1d(np.arange(database.reserved("episode") or ids.max(initial=-1) + 1), ids)
            count = sum(episodes.rows.fragments[number].num_rows for number in episodes.lost)
            among = "" if count == len(absent) else f" ({count} of these ids; the others were deleted or never used)"
            self._note("; ".join(episodes.lost.values()) + among, absent.tolist())
        for name, findings in self.found.items():
            if name not in (EPISODES, MEDIA):
                label = f"annotation {findings.rows.schema.names[1]!r}: "
                for _ in self._sound(findings, label):
                    pass
                for problem in findings.lost.values():
                    self._note(label + problem, [])
        self.damage = [Damage(sorted(ids), problem) for problem, ids in self._problems.items()]

    def _note(self, problem: str, episodes: list[int]) -> None:
        self._problems.setdefault(problem, set()).update(episodes)

    def _check_media(self, media: _Findings) -> np.ndarray:
        """int64 `[2, n]`: the sound chunks' ids in order, and how many frames each has."""
        parts = [(part.rows.ids, part.table["frames"].to_numpy()) for part in self._sound(media, None)]
        for problem in media.lost.values():
            self._note(problem, [])
        chunks = np.hstack([np.zeros((2, 0), np.int64), *parts])
        return chunks[:, np.argsort(chunks[0])]

    def _sound(self, found: _Findings, label: str | None) -> Iterator[_Part]:
        """Every row whose checksum holds. label: how to begin a problem, or None if ids are not episodes'."""
        rows = found.rows
        for number, fragment in rows.fragments.items():
            file = f"{rows.home}/{files_of(fragment)[0]}"
            try:
                rows.check_sizes(number)
                index = rows.read_index([number])
            except StorageError as error:
                found.lost[number] = f"{file} cannot be read ({str(error).rpartition(': ')[2]})"
                continue
            widths = np.full(len(index.ids), rows.size(number) // fragment.physical_rows + 1)
            for span in spans(widths, BATCH_BYTES):
                wanted = index.take(span)
                parts = list(_intact(rows, wanted))
                good = np.isin(wanted.addresses, [address for part in parts for address in part.rows.addresses])
                found.seen.append(wanted.ids[good])
                if not good.all():
                    found.bad += wanted.addresses[~good].tolist()
                    episodes = [] if label is None else wanted.ids[~good].tolist()
                    self._note(f"{label or ''}a checksum fails in {file}", episodes)
                yield from parts
            try:
                rows.check_mapping(number)
            except StorageError:
                found.unmapped.add(number)
                self._note(f"{label or ''}the row offsets in {file} are damaged", [])

    def _check_episodes(self, found: _Findings, part: _Part) -> None:
        lengths = part.table["length"].to_numpy()
        for spec in found.rows.specs.values():
            if spec.is_scalar:
                continue
            array, problems = one_array(part.table[spec.name]), {}
            counts = list_counts(array)
            if spec.is_image:
                counts, problems["refers to frames that are damaged or missing"] = self._frames(spec, array, counts)
            if spec.axis in (STEP, OBSERVATION):
                fits = (counts == lengths) | (counts == lengths + (spec.axis == OBSERVATION)) | (counts < 0)
                problems["does not fit the episode's length"] = ~fits
            for problem, wrong in problems.items():
                if wrong.any():
                    found.bad += part.rows.addresses[wrong].tolist()
                    self._note(f"{spec.label} {problem}", part.rows.ids[wrong].tolist())

    def _frames(self, spec: Spec, array: pa.Array, clips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's number of frames, and whether any of them is not in a sound chunk."""
        chunk, first, count = list_values(spec, array).T
        available = np.append(self._chunk_frames, -1)[find(self._chunk_ids, chunk)]
        edges = starts_of(np.maximum(clips, 0))
        wrong = np.diff(starts_of((first < 0) | (first + count > available))[edges]) > 0
        return np.where(clips < 0, -1, np.diff(starts_of(count)[edges])), wrong


def _intact(rows: Rows, index: Index) -> Iterator[_Part]:
    """The rows whose checksums hold. Where Lance cannot read them all together, each half is tried."""
    try:
        table = rows.take(index.addresses, rows.schema.names)
        table.validate(full=True)
    except (StorageError, pa.ArrowException):
        if len(index.ids) > 1:
            yield from _intact(rows, index.take(slice(len(index.ids) // 2)))
            yield from _intact(rows, index.take(slice(len(index.ids) // 2, None)))
        return
    stored = table[CHECKSUM.name]  # It is NULL in rows that another tool wrote.
    good = (stored.fill_null(0).to_numpy() == checksums(table)) | stored.is_null().to_numpy()
    yield _Part(index.take(good), table.filter(good) if not good.all() else table)


def _set_aside(database: Database, check: _Check) -> None:
    """Keep the damaged files and a report in a folder of their own, then take the bad rows out of the tables."""
    folder = database.folder
    aside = f"{HOME}/damaged/{time.strftime('%Y%m%dT%H%M%S')}"
    for name in sorted(check.found, key=lambda name: name != EPISODES):  # Episodes go before their chunks.
        found, table = check.found[name], database.table(name)
        bad = np.unique(np.array(found.bad, np.int64))
        touched = {*(bad >> 32).tolist(), *found.unmapped}
        for number in touched | found.lost.keys():
            for file in files_of(found.rows.fragments[number]):
                folder.copy(f"{table.home}/{file}", f"{aside}/{table.home}/{file}")
        with folder.lock():
            folder.write(f"{aside}/report.json", json.dumps([asdict(each) for each in check.damage]).encode())
            present = table.latest().fragments.keys()
            if touched or found.lost:
                table.commit(drop=found.lost.keys() & present, delete=bad[np.isin(bad >> 32, list(present))])
            if group := sorted(touched & table.latest().fragments.keys()):
                upkeep.rewrite(database, table, table.latest(), group)
