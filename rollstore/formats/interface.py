"""What a format is. Its reader yields plain data, and leaves skipping, doubles and storing to the driver."""

import os
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollstore.formats.files import reading
from rollstore.formats.mapping import FieldMap
from rollstore.formats.progress import Progress
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.documents import with_pictures
from rollstore.schema.errors import InputError, ranges
from rollstore.schema.field import BUILTIN, EPISODE, STEP, Spec
from rollstore.schema.sparse import MISSING, SIZE
from rollstore.store import Store, database_of, open

_BOOKKEEPING = ("id", "length", "created_at", "source_key", "source")


class Shard(NamedTuple):
    """One of the parts into which an import is split for workers."""

    number: int
    total: int


WHOLE = Shard(0, 1)


class Candidate(NamedTuple):
    """A value that gets a column only if the name is free and the store can hold it."""

    column: str
    value: Any
    replaces: str | None = None  # the extra that is then not needed
    axis: str = EPISODE


@dataclass
class Episode:
    """An episode as a reader gives it. If the store cannot hold a field or an attribute, the record is bad."""

    fields: dict[str, Any]  # arrays, lists, or `Encoded` frames
    attributes: dict[str, Any]  # the episode is skipped if its `source_key` is already stored
    extras: dict[str, Any] = field(default_factory=dict)  # all else that the source has, under its own names
    candidates: list[Candidate] = field(default_factory=list)
    axes: dict[str, str] = field(default_factory=dict)  # for new fields, unless the user has declared them
    shared: Collection[str] = ()  # new fields and attributes that are `shared`, unless the user has declared them
    dimension_names: dict[str, Sequence[str] | None] = field(default_factory=dict)
    specs: list[Spec] = field(default_factory=list)  # as a `Source`'s, where only loading tells them
    notes: list[str] = field(default_factory=list)  # for the summary, if the episode is stored
    origins: dict[str, list[str]] = field(default_factory=dict)  # each field's columns, once the user's map is applied
    source_names: dict[str, str] = field(default_factory=dict)  # of the fields and extras that the reader has renamed

    def fit(self, known: Mapping[str, Spec]) -> None:
        """Called just before storing, for an episode that takes another form where the store has certain columns."""

    def metadata(self, leftovers: dict[str, Any]) -> dict[str, Any] | None:
        """The attribute `metadata`, given the extras that got no column."""
        self.notes += [f"episode kept {name!r} in metadata" for name in leftovers]
        return leftovers or None


class Record(NamedTuple):
    """A part of a source that is stored or skipped as a whole. It is loaded before the next one is asked for."""

    place: str  # for messages, such as a file and a line
    load: Callable[[], list[Episode]]  # raises `InputError` if the record is bad
    done: float  # the fraction of the source that is read after it
    source_key: str | None = None  # if it is known without loading, a stored episode is not loaded


Records = Generator[Record, None, None]


@dataclass
class Source:
    """An opened source. An error from `records` itself ends the import, even with `skip_bad`."""

    records: Records
    facts: dict[str, Any] = field(default_factory=dict)
    specs: Sequence[Spec] = ()  # columns whose types are known, and so are not inferred from their values
    finish: Callable[[], None] = lambda: None  # called once the records of all shards are committed
    layout: str = ""  # what was recognised, if there is more to say than the format's name
    file: str = ""  # its name, if it is one of a folder's files; the registry fills it in


@dataclass
class NewStore:
    """A store that is made only when it is needed, so that an import which fails before then leaves nothing."""

    path: str | os.PathLike[str]
    made: Store | None = None


@dataclass(frozen=True)
class Request:
    """What an import asks of a reader."""

    destination: Store | NewStore
    progress: Progress
    only: Collection[int] | None = None  # the source's numbers of the episodes to take
    skip_bad: bool = False
    shard: Shard = WHOLE
    rewards: dict[str, float] | None = None  # the weight of each column that counts towards `total_reward`
    field_map: FieldMap = field(default_factory=FieldMap)
    attributes: dict[str, Any] = field(default_factory=dict)  # for every episode
    source_name: str | None = None  # the attribute `source`, if the path does not tell it
    fetch: Callable[[Iterable[Path]], None] = lambda _: (
        None
    )  # downloads files, or patterns with `*`, if they are remote

    @property
    def existing(self) -> Store | None:
        """The store to import into, unless it is yet to be made."""
        return self.destination.made if isinstance(self.destination, NewStore) else self.destination

    @property
    def target(self) -> Store:
        """The store to import into. Asking for it makes it."""
        if isinstance(new := self.destination, Store):
            return new
        new.made = new.made or open(new.path, create=True)
        return new.made

    def known_specs(self) -> dict[str, Spec]:
        """The columns that the store has now."""
        return database_of(self.existing).specs() if self.existing else dict(BUILTIN)

    def is_mine(self, number: int) -> bool:
        return number % self.shard.total == self.shard.number

    def asked_for(self, numbers: Iterable[int], source: object) -> list[int]:
        """Those of a source's episode numbers that any shard takes, ascending."""
        found = sorted(numbers)
        if self.only is not None and (unknown := sorted(set(self.only).difference(found))):
            raise InputError(f"{source} has no episode {ranges(unknown)}; it has {ranges(found) or 'none'}")
        return [number for number in found if self.only is None or number in self.only]

    def chosen(self, numbers: Iterable[int], source: object) -> list[int]:
        """Those that this shard takes."""
        return list(filter(self.is_mine, self.asked_for(numbers, source)))

    def records(self, numbers: Iterable[int], source: object, load: Callable[[int], Episode]) -> Records:
        """A record for each of a source's numbered episodes that this shard takes."""
        chosen = self.chosen(numbers, source)
        for done, number in enumerate(chosen, 1):
            yield Record(f"{source}, episode {number}", partial(_one, load, number), done / len(chosen))

    def bad(self, place: object, error: InputError) -> Records:
        """A bad record, in the first shard, for a part of a source that could not be opened."""

        def fail() -> list[Episode]:
            raise error

        if self.is_mine(0):
            yield Record(str(place), fail, 0)


def _one(load: Callable[[int], Episode], number: int) -> list[Episode]:
    with reading("the episode"):
        return [load(number)]


@dataclass(frozen=True)
class Export:
    """What an export asks of a writer. `out` is a scratch path, which is renamed to `target` if the writer returns."""

    selection: Selection
    out: Path
    progress: Progress
    fps: float | None
    target: Path  # as the user gave it, so it may be relative

    @property
    def specs(self) -> dict[str, Spec]:
        """The columns that some selected episode has."""
        return {name: column.spec for name, column in self.selection.columns.items()}

    def unevenness(self, name: str, has_final: bool = True) -> str | None:
        """Why a field is not one array in every episode, if it is not. has_final: a final observation counts."""
        column = self.selection.columns.get(name)
        if not isinstance(column, SparseColumn):
            return None
        if column.spec.ragged:
            return f"{column.spec.label} is ragged"
        gapped = np.flatnonzero(column.counts > column.values.counts.clip(0)).tolist()
        if not has_final:
            lengths = self.selection.lengths.tolist()
            gapped = [at for at in gapped if MISSING in column.spans_between(at, 0, lengths[at])[:, SIZE]]
        episodes = f"episode{'s' * (len(gapped) > 1)} {ranges(self.selection.ids[gapped].tolist())}"
        return f"{column.spec.label} has missing entries in {episodes}" if gapped else None

    def filling(self, name: str) -> str:
        """How to complete a label that only some steps have. It is empty for any other field."""
        spec = self.specs[name]
        if name not in self.selection.annotated or spec.axis != STEP or spec.ragged:
            return ""
        quoted = '"' + name.replace('"', '""') + '"'
        query = f"select episode_id, step, coalesce({quoted}, VALUE) from steps"
        return f"give the other steps a VALUE, by annotating it with: {query}"

    def positions(self, order: Iterable[int] | None = None) -> Iterator[int]:
        """The episodes to write. Each is counted when the next is asked for."""
        selected = self.selection.steps
        counts = selected.counts(len(self.selection)) if selected else self.selection.lengths
        for position in range(len(self.selection)) if order is None else order:
            yield position
            self.progress.episodes += 1
            self.progress.steps += int(counts[position])
            self.progress.report(self.progress.episodes / len(self.selection))

    def note_documents(self, written: Collection[str]) -> None:
        """For a format that has no lists and dicts."""
        for name, column in self.selection.columns.items():
            if name in written and column.spec.is_document:
                self.progress.note(f"episode has {name!r}, which was written as JSON text", (column.counts >= 0).sum())

    def leave_out(self, written: Collection[str]) -> None:
        """Note each column that holds something and is not written. Documents take their pictures along."""
        written = with_pictures(written, self.specs)
        for name, column in self.selection.columns.items():
            if name not in written and name not in _BOOKKEEPING:
                held = self.selection.scalars(name) if name in ("terminated", "truncated") else column.counts >= 0
                self.progress.note(f"episode has {name!r}, which this format cannot hold", held.sum())


class Format(NamedTuple):
    """`detect` may raise `InputError` to say what is wrong with a path that no later format could read."""

    name: str
    detect: Callable[[Path], bool] | None = None
    read: Callable[[Path, Request], Source] | None = None
    write: Callable[[Export], None] | None = None
    is_numbered: bool = False  # whether its episodes have numbers, for `only`
    has_reward_columns: bool = False  # whether it takes `rewards`
    roles: tuple[str, ...] = ()  # those of `mapping.ROLES` that it takes
    suffixes: tuple[str, ...] = ()  # of the files that are imported one by one from a folder
