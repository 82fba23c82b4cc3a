"""Storing what readers yield. Bad records, doubles, interruption and the choice of columns are handled here alone."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from rollstore import posix
from rollstore.formats.frames import Encoded, to_clips
from rollstore.formats.interface import WHOLE, Candidate, Episode, Record, Request, Shard, Source
from rollstore.formats.large import in_blocks
from rollstore.formats.mapping import RequestError
from rollstore.formats.progress import ALREADY_THERE, BAD_RECORD, Progress
from rollstore.formats.rollout import apply_map
from rollstore.formats.rows import Rows
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, TEXT, Field, Spec
from rollstore.schema.sparse import Sparse
from rollstore.schema.spelling import argument
from rollstore.store import Store, database_of
from rollstore.write import clocks
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.catalog import default_axis
from rollstore.write.sink import Sink

Reader = Callable[[Request], Source]
Adder = Callable[[Sink, Sequence[Episode], Progress], object]
_WARNINGS = 20


def run_import(
    readers: Sequence[Reader],
    request: Request,
    make_sink: Callable[[Store], Sink] = lambda store: Sink(database_of(store)),
    add: Adder | None = None,
) -> None:
    """Store every record. If `request.progress` is stopped, it ends between two records.

    A new store is made once a record has been read, or at the end if the source has none.
    """
    sources, (number, total) = [], request.shard
    with posix.returning_memory(), closing(inlet := _Inlet(request, make_sink)):
        for at, read in enumerate(readers):
            # Shards take turns at coming first, since each file may hold only one episode.
            sources.append(source := read(replace(request, shard=Shard((number + at) % total, total))))
            inlet.expect(source)
            request.progress.layouts += {source.layout}.difference(request.progress.layouts, [""])
            name = request.source_name and f"{request.source_name}/{source.file}".rstrip("/")
            named = replace(request, source_name=name)
            with closing(source.records):
                for record in source.records:
                    if request.progress.is_stopped:
                        return
                    _add_record(inlet, record, named, add or add_episodes)
                    request.progress.report((at + record.done) / len(readers))
        if request.progress.has_skipped_all and not request.existing:
            return
        catalog = inlet.opened().catalog
    if request.shard == WHOLE:
        for name in catalog.unused() if request.progress.episodes else ():
            request.progress.note(f"no field has the name {name!r} in the store, so its codec or Field was not used")
        for source in sources:
            source.finish()


class _Inlet:
    """An import's sink. Opening it makes a new store, so for such a store that waits until the sink is needed."""

    def __init__(self, request: Request, make_sink: Callable[[Store], Sink]) -> None:
        self._request, self._make_sink = request, make_sink
        self._waiting: list[Source] = []
        self.sink = make_sink(request.existing) if request.existing else None

    def expect(self, source: Source) -> None:
        """The records that follow are this source's."""
        self._waiting.append(source)
        if self.sink:
            self.opened()

    def opened(self) -> Sink:
        sink = self.sink = self.sink or self._make_sink(self._request.target)
        while self._waiting:
            source = self._waiting.pop(0)
            sink.facts = source.facts
            for spec in source.specs:
                sink.catalog.expect(spec)
                if spec.is_clock:
                    _adopt_clock(sink, spec, self._request)
        return sink

    def close(self) -> None:
        if self.sink:
            self.sink.close()


def _adopt_clock(sink: Sink, spec: Spec, request: Request) -> None:
    """Another store's clock stays one where the target has the same field as a plain one."""
    known, note = sink.catalog.known.get(spec.name), request.progress.note
    if known is None or known.is_clock or known.axis != spec.axis:
        return
    try:
        clocks.adopt(database_of(request.target), sink.catalog.known, {spec.name: Field(clock=True)})
    except InputError:
        note(f"{spec.label} is a clock in the source, but the store's type for it or its own clock rules that out")
    else:
        sink.catalog.refresh()
        note(f"{spec.label} is a clock in the source, so it is now one for all episodes of the store")


def _add_record(inlet: _Inlet, record: Record, request: Request, add: Adder) -> None:
    episodes = None
    if inlet.sink:
        inlet.sink.check()
    with _blamed(record, request):
        if not (inlet.sink and _is_stored(inlet.sink, record.source_key, request.progress)):
            episodes = [_as_requested(episode, request) for episode in record.load()]
    if episodes is not None:
        sink = inlet.opened()  # If this fails, the record is not to blame.
        with _blamed(record, request):
            add(sink, episodes, request.progress)


@contextmanager
def _blamed(record: Record, request: Request) -> Iterator[None]:
    """An `InputError` gets the record's place, or with `skip_bad` is only counted."""
    progress = request.progress
    try:
        yield
    except RequestError as error:
        raise InputError(f"{record.place}: {error}") from None
    except InputError as error:
        if not request.skip_bad:
            advice = f"{argument('skip_bad', True)} goes on without such records"
            raise InputError(f"{record.place}: {error} ({advice})") from None
        progress.note(BAD_RECORD)
        if progress.notes[BAD_RECORD] <= _WARNINGS:
            warnings.warn(f"skipped {record.place}: {error}", stacklevel=5)


def _as_requested(episode: Episode, request: Request) -> Episode:
    """With the user's attributes, and the user's map unless the reader has applied it."""
    if (request.field_map or episode.source_names) and not episode.origins:
        apply_map(episode, request.field_map)
    if request.source_name:
        episode.attributes["source"] = request.source_name
    for name, value in request.attributes.items():
        if episode.attributes.get(name) not in (None, value):
            episode.notes.append(f"episode's own {name!r} was replaced")
        episode.attributes[name] = value
    return episode


def add_episodes(sink: Sink, episodes: Sequence[Episode], progress: Progress) -> dict[int, EpisodeBuilder]:
    """Submit those that are not yet stored, all or none. Returns their builders by id, in the same order."""
    fresh = [each for each in episodes if not _is_stored(sink, each.attributes.get("source_key"), progress)]
    builders = [_build(sink, episode, progress) for episode in fresh]
    ids = sink.submit(builders)
    progress.notes.update(note for episode in fresh for note in episode.notes)
    progress.episodes += len(builders)
    progress.steps += sum(builder.length for builder in builders)
    return dict(zip(ids, builders, strict=True))


def _is_stored(sink: Sink, source_key: str | None, progress: Progress) -> bool:
    found = source_key is not None and sink.find(source_key) is not None
    progress.note(ALREADY_THERE, found)
    return found


def _build(sink: Sink, episode: Episode, progress: Progress) -> EpisodeBuilder:
    episode.fit(sink.catalog.known)
    for spec in episode.specs:
        sink.catalog.expect(spec)
    for name in episode.shared:
        sink.catalog.suggest_sharing(name)
    for name in episode.axes.keys() | episode.dimension_names.keys():
        sink.catalog.suggest(name, episode.axes.get(name, default_axis(name)), episode.dimension_names.get(name))
    attributes, groups = dict(episode.attributes), sink.catalog.known.get("group_id")
    if groups and groups.codec == TEXT and isinstance(attributes.get("group_id"), int):
        attributes["group_id"] = str(attributes["group_id"])
    builder = EpisodeBuilder(sink)
    fields = {name: _entries(sink, name, value, progress) for name, value in episode.fields.items()}
    builder.set(fields, attributes, takes_none=False)  # In a file, null among the values is taken for a fault.
    replaced = {each.replaces for each in episode.candidates if _try_column(sink, builder, each, progress)}
    leftovers = {name: value for name, value in episode.extras.items() if name not in replaced}
    if (metadata := episode.metadata(leftovers)) is not None:
        builder.set({}, {"metadata": metadata})
    return builder


def note_leftovers(sink: Sink, episode: Episode) -> None:
    """Give an episode the notes about `metadata` that storing it would, without the cost of converting its fields."""
    known, timed = sink.catalog.known, [each for each in episode.candidates if each.axis != EPISODE]
    placed = {each.replaces for each in timed if each.column in known and known[each.column].axis != EPISODE}
    light = copy.copy(episode)  # It shares the list of notes.
    light.fields, light.attributes = {}, dict(episode.attributes)
    light.extras = {name: value for name, value in episode.extras.items() if name not in placed}
    light.candidates = [each for each in episode.candidates if each.axis == EPISODE]
    _build(sink, light, Progress())


def _entries(sink: Sink, name: str, value: Any, progress: Progress) -> Any:
    if isinstance(value, Sparse):
        return Sparse(_entries(sink, name, value.values, progress), value.spans)
    if isinstance(value, Rows):
        return in_blocks(sink, name, value)
    return to_clips(sink, name, value, progress) if isinstance(value, Encoded) else value


def _try_column(sink: Sink, builder: EpisodeBuilder, candidate: Candidate, progress: Progress) -> bool:
    """Give the candidate its column if it fits, and otherwise change nothing."""
    name, value, _, axis = candidate
    before = builder.whole
    if name.lower() in map(str.lower, before) or name in ("metadata", "source_key", "group_id"):
        return False
    try:
        if axis != EPISODE:
            sink.catalog.suggest(name, axis)
            builder.set({name: _entries(sink, name, value, progress)}, {}, takes_none=False)
            builder.columns()  # This raises if the field's length does not fit its axis.
        elif isinstance(value, bool | int | float | str | np.generic) and sink.catalog.axis(name, axis) == axis:
            builder.set({}, {name: value})
        else:
            return False
    except InputError:
        if isinstance(value, Encoded):  # Metadata cannot hold frames.
            raise
        builder.whole = before
        return False
    return True
