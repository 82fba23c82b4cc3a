"""The episode builder. The writer, the recorder, the importers, the server and the replay buffer all use it."""

import sys
import threading
import warnings
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from rollstore.schema import names
from rollstore.schema.documents import PICTURES
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION
from rollstore.schema.sparse import is_missing
from rollstore.write import inlined, observations
from rollstore.write.catalog import Values
from rollstore.write.fields import Axis, Extension, TrackMaker, Tracks, matched, mismatch
from rollstore.write.journal import NO_PROGRESS, Progress
from rollstore.write.lengths import length_of, with_empty
from rollstore.write.notes import merge_notes
from rollstore.write.sink import Sink
from rollstore.write.sparse import SparseTrack
from rollstore.write.tracks import Leaves, Track
from rollstore.write.whole import overlaid, whole_values


class EpisodeBuilder:
    """Fields come whole (`set`), a step at a time (`observe`, `step`), or in runs on axes of their own (`extend`).

    A call that raises has changed nothing. From its first step or run on, the episode has a journal, and if the sink is
    closed before `end` it is kept, neither terminated nor truncated.
    """

    stays_in_memory = False  # if so, frames wait for the end to be encoded, and `leaves` can be read after it

    def __init__(self, sink: Sink) -> None:
        self._sink, self._catalog = sink, sink.catalog
        self._maker = TrackMaker(sink.catalog, None if self.stays_in_memory else sink.spiller)
        self.id: int | None = None  # unless it is set, it is taken at the first step, or else at the end
        self.is_open = True
        self.steps = self.length = 0  # the steps given one by one, and the length that the episode ended with
        self.whole: dict[str, Values] = {}
        self.empty: dict[str, str] = {}  # the axis of each field that was given as an empty list
        self.tracks: Tracks = {}
        self._axes: dict[str, Axis] = {}  # those that are extended
        self._inlined = inlined.Inlined(self._maker)
        self._worded: Tracks = {}  # the tracks that may hold documents
        self._ahead: frozenset[str] = frozenset()  # the tracks that already hold the next step's observation
        self._before_end: tuple[dict[str, Values], Tracks, frozenset[str]] | None = None  # while `end` may yet fail
        self._ended = NO_PROGRESS
        self._extending = threading.RLock()  # Sensors may each have a thread.
        self._job = sys.maxsize  # the number of the pipeline's job that commits the episode

    @property
    def source_key(self) -> str | None:
        return self.whole["source_key"].entries[0] if "source_key" in self.whole else None

    def leaves(self) -> Leaves:
        """The track of each column that grows, and how many entries it has."""
        return self._leaves(self.tracks, self._ahead)

    def _leaves(self, tracks: Tracks, ahead: frozenset[str]) -> Leaves:
        leaves: Leaves = {}
        for name, track in list(tracks.items()):
            track.list_leaves(self.steps + (name in ahead), leaves)
        for axis in self._axes.values():
            for track in axis.tracks.values():
                track.list_leaves(axis.length, leaves)
        return leaves

    def progress(self) -> Progress:
        """For the journal's thread. It tries again if a step has come between, so that steps need no lock."""
        while self.is_open:
            steps, axes, before_end = self.steps, self._axes, self._before_end
            whole, tracks, ahead = before_end or (self.whole, self.tracks, self._ahead)
            found = Progress(steps, self._leaves(tracks, ahead), whole)
            if steps == self.steps and axes is self._axes and before_end is self._before_end:
                return found
        return NO_PROGRESS

    def set(self, fields: Mapping[str, Any], attributes: Mapping[str, Any], takes_none: bool = True) -> None:
        """Add whole fields and attributes. None stands for absent, and so does an empty list as an attribute.

        takes_none: whether None in a field's list is a missing entry, or else an error.
        """
        taken = [*self.tracks, *(name for axis in self._axes.values() for name in axis.tracks)]
        converted, empty = whole_values(self._catalog, fields, attributes, takes_none, taken, self.id)
        pictures, whole = inlined.in_columns(converted), overlaid(self.whole, converted)
        if self in self._sink.unfinished:
            self._keep(pictures)
        elif pictures:
            whole = inlined.with_pictures(whole, pictures)
        self.whole, self.empty = whole, self.empty | empty

    def flat(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A step's values by their columns. A dict stays whole in a field that is known to hold documents."""
        worded = [name for name, track in self._worded.items() if track.spec.is_document]
        return names.flatten(fields, (*worded, *self._catalog.document_fields))

    def _keep(self, pictures: list[bytes]) -> None:
        """Call before the documents that they came out of count, so that a journal never has those without them."""
        if pictures:
            with self._extending:
                self._apply(self._inlined.extensions(self._axes, pictures))

    def step(self, values: dict[str, Any], more: dict[str, Any] | None = None) -> None:
        """One more entry for every track. `values` is flat. more: entries for `extend`, all or none with the step."""
        if more:
            with self._extending:
                extensions = self._extensions(more)
                self.step(values)
                return self._apply(extensions)
        tracks, ahead = self.tracks, self._ahead
        if not self.steps or values.keys() != tracks.keys():
            tracks, values = self._matched(values, tracks.keys())
            if dicts := tuple(f"{name}/" for name in ahead - tracks.keys()):
                ahead |= {name for name in values if name.startswith(dicts)}
        self._put(tracks, values, ahead)
        if not self.steps:
            self._start()
        if tracks is not self.tracks:
            self._worded = inlined.worded(tracks)
        if self._worded:
            self._keep(inlined.in_tracks({name: tracks[name] for name in self._worded}))
        self._ahead, self.tracks = ahead, tracks
        self.steps += 1
        return None

    def observe(self, values: dict[str, Any]) -> None:
        """The observation that follows the steps so far: the first one, or the final one."""
        observed = {name for name, track in self.tracks.items() if track.spec.axis == OBSERVATION}
        tracks, values = self._matched(values, observed)
        self._put(tracks, values, frozenset())
        if pictures := inlined.in_tracks(tracks):
            self._start()
            self._keep(pictures)
        self.tracks, self._ahead = tracks, frozenset(values)

    def extend(self, values: dict[str, Any]) -> None:
        """Any number of entries on axes of their own. `values` is flat."""
        with self._extending:
            self.check_open()
            if extensions := self._extensions(values):
                self._start()
                self._apply(extensions)

    def _extensions(self, values: dict[str, Any]) -> dict[str, Extension]:
        return self._maker.extensions(self._axes, values, self.tracks, self.whole, self._place)

    def _apply(self, extensions: dict[str, Extension]) -> None:
        axes = {axis: extension.apply() for axis, extension in extensions.items()}
        self._keep([file for axis in axes.values() for file in inlined.in_tracks(axis.tracks)])
        self._axes = self._axes | axes

    def _start(self) -> None:
        if self not in self._sink.unfinished:
            self.id = self._sink.next_id() if self.id is None else self.id
            with self._extending:
                self.check_open()
                if given := self.whole.get(PICTURES.name):
                    self.whole = {name: values for name, values in self.whole.items() if values is not given}
                    self._keep(given.entries)
                self._sink.unfinished[self] = None
                self._sink.spiller.watch(self.id, self.progress)

    def check_open(self) -> None:
        if not self.is_open:
            raise InputError(f"episode {self.id} has already ended")

    @property
    def _place(self) -> str:
        return "a new episode" if self.id is None else f"episode {self.id}"

    def continues_with(self, observation: dict[str, Any]) -> bool:
        """Whether a flat observation is the one that the last step led to."""
        return observations.is_held(self.tracks, self._ahead, self.steps, observation)

    def end(self, final_observation: Any = None, /, **attributes: Any) -> int:
        """Hand the episode over, and return its id: that of the stored one, if its `source_key` is known."""
        with self._sink.lock, self._extending:  # in the order in which `close` takes them
            self.check_open()
            before = self._before_end = self.whole, self.tracks, self._ahead
            try:
                self._complete(final_observation, attributes)
                return self._sink.submit([self])[0]
            except Exception:
                self.whole, self.tracks, self._ahead = before
                self._before_end = None
                raise

    def _complete(self, final_observation: Any, attributes: dict[str, Any]) -> None:
        if attributes:
            self.set({}, attributes)
        if final_observation is not None:
            self.observe(observations.by_column(self.tracks, final_observation))

    def accepted(self, id: int, job: int) -> None:
        """The sink has taken the episode, or has found it stored under another id."""
        if self in self._sink.unfinished and self.id is not None:
            if id == self.id:
                self._sink.spiller.end(self.id, self._ended)
            else:
                self._sink.spiller.discard(self.id)
                warnings.warn(
                    f"episode {self.id} is not stored, since episode {id} has its source_key {self.source_key!r}",
                    stacklevel=5,
                )
        self.id, self._job = id, job
        self._let_go()

    def discard(self) -> None:
        """Forget the episode, and remove its journal."""
        if self._sink.is_forked:
            return
        with self._extending:
            if self in self._sink.unfinished and self.id is not None:
                self._sink.spiller.discard(self.id)
            self._let_go()

    def abandon(self) -> None:
        """Give up an episode that cannot be stored now. What its journal has is left to be recovered."""
        with self._extending:
            if self in self._sink.unfinished and self.id is not None:
                self._sink.spiller.abandon(self.id)
            self._let_go()

    def _let_go(self) -> None:
        self.is_open = False
        self._sink.unfinished.pop(self, None)
        self._before_end, self._ended = None, NO_PROGRESS
        if not self.stays_in_memory:
            self.whole, self.tracks, self._axes, self._worded = {}, {}, {}, {}

    @property
    def is_durable(self) -> bool:
        return self._job <= self._sink.pipeline.committed

    def wait_until_durable(self) -> None:
        self._sink.pipeline.flush(self._job)

    def _matched(self, values: dict[str, Any], expected: Set[str]) -> tuple[Tracks, dict[str, Any]]:
        """A copy of the tracks that a step may change, and its values under their names."""
        if not self.steps and values.keys() >= expected:
            return dict(self.tracks), values
        tracks, values = matched(self.tracks, values, expected)
        if self.steps and (problem := mismatch(tracks, values, expected, "steps")):
            advice = ". A missing entry is given as None" if problem.endswith("missing") else ""
            raise InputError(f"{problem} at step {self.steps} of {self._place}{advice}")
        return tracks, values

    def _put(self, tracks: Tracks, values: dict[str, Any], ahead: frozenset[str]) -> None:
        steps, name = self.steps, ""
        try:
            for name, value in values.items():
                at = steps + (name in ahead)
                if name not in tracks:
                    tracks[name] = self._track(name, value, at)
                try:
                    tracks[name].put(at, value)
                except InputError:
                    if not is_missing(value):
                        raise
                    (track := self._maker.with_gaps(tracks[name], at)).put(at, value)
                    tracks[name] = track
        except InputError as error:
            raise InputError(f"field {name!r}: {error} at step {steps} of {self._place}") from None

    def _track(self, name: str, value: Any, at: int) -> Track | SparseTrack:
        if (axis := self._maker.axis_of(name, self.whole)) in self._axes:
            raise InputError(f"its axis {axis!r} is extended, so a step cannot give it")
        return self._maker.track(name, axis, value, at)

    def columns(self) -> tuple[int, dict[str, Values]]:
        """The episode's length and all of its values."""
        columns = {name: values for name, values in self.whole.items() if name not in self.empty}
        self._ended = Progress(self.steps, self.leaves(), self.whole, is_ended=True)
        for name, (track, count) in self._ended.leaves.items():
            entries = track.entries(count)
            if isinstance(entries, np.ndarray) and not track.spec.is_image:
                entries = entries.copy()  # so that the track's larger buffer is not kept until the commit
            columns[name] = Values(track.spec, entries)
        merge_notes(columns)
        self.length = length_of(columns, self.steps if self.tracks or self.steps else None)
        if self.empty:
            self.length, kept = with_empty(columns, self.empty, self.length, bool(self.tracks))
            columns |= {name: values for name, values in self.whole.items() if name in kept}
        return self.length, columns
