"""The episode builder. The writer, the recorder, the importers, the server and the replay buffer all use it."""

import datetime
import sys
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, OBSERVATION, SPANS, STEP, Spec
from rollstore.schema.values import to_json
from rollstore.write.catalog import Values, default_axis
from rollstore.write.pipeline import Clips
from rollstore.write.sink import Sink
from rollstore.write.sparse import to_columns
from rollstore.write.tracks import Track, new_track


class EpisodeBuilder:
    """Fields come whole (`set`) or a step at a time (`observe`, `step`). A call that raises has changed nothing.

    If the sink is closed before `end`, an episode that has steps is kept, neither terminated nor truncated.
    """

    stays_in_memory = False  # if so, frames wait for the end to be encoded, and `tracks` can be read after it

    def __init__(self, sink: Sink) -> None:
        self._sink, self._catalog = sink, sink.catalog
        self.id: int | None = None  # unless it is set, it is taken at the first step, or else at the end
        self.is_open = True
        self.steps = self.length = 0  # the steps given one by one, and the length that the episode ended with
        self.whole: dict[str, Values] = {}
        self.empty: dict[str, str] = {}  # the axis of each field that was given as an empty list
        self.tracks: dict[str, Track] = {}
        self._ahead: frozenset[str] = frozenset()  # the tracks that already hold the next step's observation
        self._job = sys.maxsize  # the number of the pipeline's job that commits the episode

    @property
    def source_key(self) -> str | None:
        return self.whole["source_key"].entries[0] if "source_key" in self.whole else None

    def count(self, name: str) -> int:
        """How many entries a track has."""
        return self.steps + (name in self._ahead)

    def set(self, fields: Mapping[str, Any], attributes: Mapping[str, Any], takes_none: bool = True) -> None:
        """Add whole fields and attributes. None stands for absent, and so does an empty list as an attribute.

        takes_none: whether None in a field's list is a missing entry, or else an error.
        """
        attributes = dict(attributes)
        if (metadata := attributes.get("metadata")) is not None:
            try:
                attributes["metadata"] = to_json(metadata)
            except InputError as error:
                raise InputError(f"metadata {error}") from None
        fields, attributes = names.flatten(fields), names.flatten(attributes)
        for name in fields:
            _check_field_name(name)
            if name in attributes:
                raise InputError(f"the name {name!r} clashes: it is given as a field and as an attribute")
        converted, empty = dict[str, Values](), {}
        for name, value in (fields | attributes).items():
            if name in names.RESERVED:
                names.check_new(name, ())
            if name in self.tracks:
                raise InputError(f"the name {name!r} clashes: it is a field of this episode's steps")
            if type(value) is list and not value:
                axis = self._catalog.axis(name, EPISODE if name in attributes else default_axis(name))
                if axis == EPISODE:
                    continue
                empty[name] = axis
            if value is not None:
                converted |= self._whole(name, value, name in attributes, takes_none)
        if "policy_version" in converted and "policy_version" in self.whole:
            versions = (converted["policy_version"], self.whole["policy_version"])
            converted["policy_version"] = min(versions, key=lambda values: values.entries[0])
        self.whole, self.empty = self.whole | converted, self.empty | empty

    def _whole(self, name: str, value: Any, is_attribute: bool, takes_none: bool) -> dict[str, Values]:
        axis = self._catalog.axis(name, EPISODE if is_attribute else default_axis(name))
        try:
            if name == "created_at":
                return {name: Values(BUILTIN[name], [_timestamp(value)])}
            is_one = axis == EPISODE and type(value) is not Clips
            columns = to_columns(self._catalog, name, [value] if is_one else value, axis, takes_none)
        except InputError as error:
            place = "" if self.id is None else f" in episode {self.id}"
            raise InputError(f"{Spec(name, axis).label}: {error}{place}") from None
        values = columns.get(name)
        if values and isinstance(values.entries, np.ndarray) and (is_attribute or not values.spec.is_image):
            columns[name] = Values(
                values.spec, values.entries.copy()
            )  # A field's frames are copied as they are shipped.
        return columns

    def step(self, values: dict[str, Any]) -> None:
        """One more entry for every track. `values` is flat."""
        if self.steps and values.keys() != self.tracks.keys():
            self._refuse_names(values, set(self.tracks))
        tracks = self._put(values, self._ahead)
        if not self.steps:
            self.id = self._sink.next_id() if self.id is None else self.id
            self._sink.unfinished[self] = None
        self.tracks = tracks
        self.steps += 1

    def observe(self, values: dict[str, Any]) -> None:
        """The observation that follows the steps so far: the first one, or the final one."""
        expected = {name for name, track in self.tracks.items() if track.spec.axis == OBSERVATION}
        if self.steps and values.keys() != expected:
            self._refuse_names(values, expected)
        self.tracks = self._put(values, frozenset())
        self._ahead = frozenset(values)

    def continues_with(self, observation: dict[str, Any]) -> bool:
        """Whether a flat observation is the one that the last step led to."""
        for name, value in observation.items():
            if name not in self.tracks or not self.tracks[name].holds(self.steps, value):
                return False
        return True

    def end(self, final_observation: Any = None, /, **attributes: Any) -> int:
        """Hand the episode over, and return its id: that of the stored one, if its `source_key` is known."""
        before = self.whole, self.tracks, self._ahead
        try:
            self.set({}, attributes)
            if final_observation is not None:
                self.observe(self._final_values(final_observation))
            return self._sink.submit([self])[0]
        except Exception:
            self.whole, self.tracks, self._ahead = before
            raise

    def accepted(self, id: int, job: int) -> None:
        """The sink has taken the episode."""
        self.id, self._job = id, job
        self.discard()

    def discard(self) -> None:
        self.is_open = False
        self._sink.unfinished.pop(self, None)
        if not self.stays_in_memory:
            self.whole, self.tracks = {}, {}

    @property
    def is_durable(self) -> bool:
        return self._job <= self._sink.pipeline.committed

    def wait_until_durable(self) -> None:
        self._sink.pipeline.flush(self._job)

    def _final_values(self, observation: Any) -> dict[str, Any]:
        """The observation itself, or a dict of all fields on the observation axis."""
        nested = names.flatten({"observation": observation})
        if isinstance(observation, Mapping) and not nested.keys() <= self.tracks.keys():
            by_name = names.flatten(observation)
            return by_name if by_name.keys() <= self.tracks.keys() else nested
        return nested

    def _refuse_names(self, values: dict[str, Any], expected: Set[str]) -> None:
        name = min(values.keys() ^ expected)
        problem = "is missing" if name in expected else "was not in the earlier steps, but is"
        raise InputError(f"field {name!r} {problem} at step {self.steps} of episode {self.id}")

    def _put(self, values: dict[str, Any], ahead: frozenset[str]) -> dict[str, Track]:
        steps = self.steps
        tracks = self.tracks if steps else dict(self.tracks)
        name = ""
        try:
            for name, value in values.items():
                if name not in tracks:
                    tracks[name] = self._track(name, value)
                tracks[name].put(steps + (name in ahead), value)
        except InputError as error:
            episode = "a new episode" if self.id is None else f"episode {self.id}"
            raise InputError(f"field {name!r}: {error} at step {steps} of {episode}") from None
        return tracks

    def _track(self, name: str, value: Any) -> Track:
        _check_field_name(name)
        axis = self._catalog.axis(name, default_axis(name))
        if axis == EPISODE or name in self.whole:
            raise InputError("the name clashes with a value for the whole episode, so it cannot be given")
        spec = self._catalog.known.get(name)
        if spec is None:
            values = self._catalog.convert(name, [value], axis)
            if values is None:
                raise InputError("an empty list has no type")
            spec = values.spec
        return new_track(spec, self._catalog, None if self.stays_in_memory else self._sink.pipeline)

    def columns(self) -> tuple[int, dict[str, Values]]:
        """The episode's length and all of its values."""
        columns = {name: values for name, values in self.whole.items() if name not in self.empty}
        for name, track in self.tracks.items():
            entries = track.entries(self.count(name))
            if isinstance(entries, np.ndarray) and not track.spec.is_image:
                entries = entries.copy()  # so that the track's larger buffer is not kept until the commit
            columns[name] = Values(track.spec, entries)
        self.length = _length(columns, self.steps if self.tracks else None)
        if self.empty:
            self._add_empty(columns)
        return self.length, columns

    def _add_empty(self, columns: dict[str, Values]) -> None:
        """An empty list means the same whether or not its column exists yet: absent, if its axis has entries."""
        filled = {spec.axis for spec, entries in columns.values() if len(entries)}
        if self.length == 1 and STEP in self.empty.values() and STEP not in filled and not self.tracks:
            self.length = 0  # The one observation is the final one.
        if self.length:
            filled |= {STEP, OBSERVATION}
        columns |= {name: self.whole[name] for name in self.whole if self.empty.get(name) not in (None, *filled)}


def _check_field_name(name: str) -> None:
    if name in BUILTIN:
        raise InputError(f"the name {name!r} is reserved: it holds one value an episode, given as a keyword argument")


def _timestamp(value: Any) -> np.datetime64:
    if not isinstance(value, datetime.datetime):
        raise InputError(f"expected a datetime, got {type(value).__name__}")
    return np.datetime64(value.astimezone(datetime.UTC).replace(tzinfo=None), "us")


def _length(columns: dict[str, Values], steps: int | None) -> int:
    """The number of steps, once the fields on each axis are seen to agree."""
    axes: dict[str, tuple[str, int]] = {}
    # The action or the reward says how long the episode is, so that an error blames the other field.
    for name in (*(name for name in ("action", "reward") if name in columns), *columns):
        spec, entries = columns.get(SPANS + name, columns[name])
        if spec.axis != EPISODE and not name.startswith(SPANS):
            other, count = axes.setdefault(spec.axis, (name, len(entries)))
            if len(entries) != count:
                raise _misfit(name, len(entries), f"{other!r}, also on the {spec.axis} axis, has {count}")
    if steps is None:
        steps = axes.get(STEP, axes.get(OBSERVATION, ("", 0)))[1]
    for axis, fitting in ((STEP, (steps,)), (OBSERVATION, (steps + 1, steps))):
        if axis in axes and axes[axis][1] not in fitting:
            raise _misfit(*axes[axis], f"an episode of {steps} steps needs {' or '.join(map(str, fitting))}")
    return steps


def _misfit(name: str, count: int, but: str) -> InputError:
    return InputError(
        f"field {name!r} has {count} entries, but {but}. If it has a length of its own, "
        f"declare its axis: store.writer(fields={{{name!r}: Field(axis=...)}})"
    )
