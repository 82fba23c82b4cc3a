"""The fields of an unfinished episode that grow: by steps, or by runs of entries on axes of their own."""

from collections import defaultdict
from collections.abc import Collection, Container
from typing import Any, NamedTuple

import numpy as np

from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, OBSERVATION, STEP, Spec
from rollstore.schema.messages import STEP_MESSAGES
from rollstore.schema.sparse import is_missing
from rollstore.write.catalog import Catalog, default_axis
from rollstore.write.entries import Run, to_run
from rollstore.write.sparse import SparseTrack, field_track
from rollstore.write.tracks import Spill, Track, new_track

Tracks = dict[str, Track | SparseTrack]


class Axis(NamedTuple):
    """The fields of an axis that is extended, and how many entries they have."""

    tracks: Tracks
    length: int


class Extension(NamedTuple):
    """Entries that have been checked, so that adding them cannot fail."""

    axis: Axis
    runs: dict[str, Run]

    def apply(self) -> Axis:
        for name, run in self.runs.items():
            track = self.axis.tracks[name]
            if isinstance(track, SparseTrack):
                track.append(self.axis.length, run)
            elif run.values:
                track.append(self.axis.length, run.values.entries)
        return Axis(self.axis.tracks, self.axis.length + next(iter(self.runs.values())).length)


class TrackMaker:
    def __init__(self, catalog: Catalog, spill: Spill | None) -> None:
        self._catalog, self._spill = catalog, spill

    def axis_of(self, name: str, taken: Container[str]) -> str:
        """taken: the names of the episode's other values."""
        check_field_name(name)
        axis = self._catalog.axis(name, default_axis(name))
        if axis == EPISODE or name in taken:
            raise InputError(
                "the name clashes with a value for the whole episode, so it cannot be given" + advice(name)
            )
        return axis

    def plain(self, spec: Spec) -> Track:
        return new_track(spec, self._catalog, self._spill)

    def track(self, name: str, axis: str, value: Any, at: int = 0) -> Track | SparseTrack:
        """For a field whose entry `at` is the first that is given."""
        if (spec := self._catalog.known.get(name)) and not (spec.ragged or at or is_missing(value)):
            return self.plain(spec)
        return field_track(self._catalog, self._spill, name, axis, to_run(self._catalog, name, [value], axis), at)

    def with_gaps(self, track: Track | SparseTrack, count: int) -> SparseTrack:
        """The same field, from its first missing entry on."""
        if isinstance(track, SparseTrack):
            return track
        return SparseTrack(track.spec, self._catalog, self._spill, track, count)

    def extensions(
        self, axes: dict[str, Axis], values: dict[str, Any], stepped: Tracks, taken: Container[str], place: str
    ) -> dict[str, Extension]:
        """Check entries for each of some axes. stepped: the fields that the steps have."""
        given: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, entries in values.items():
            try:
                given[self._own_axis(name, stepped, taken)][name] = entries
                if np.isscalar(entries):
                    raise InputError(f"expected a sequence of entries, got one value; give it as [{entries!r}]")
            except InputError as error:
                raise InputError(f"field {name!r}: {error}, in {place}") from None
        found = {axis: self._extension(axis, axes.get(axis, Axis({}, 0)), given[axis], place) for axis in given}
        return {axis: extension for axis, extension in found.items() if extension}

    def _own_axis(self, name: str, stepped: Tracks, taken: Container[str]) -> str:
        if "/" in name and name not in self._catalog.known:  # A new field joins the stored ones of its dict.
            parent = f"{name.rpartition('/')[0]}/"
            axes = {spec.axis for other, spec in self._catalog.known.items() if other.startswith(parent)}
            if len(axes) == 1 and not axes & {STEP, OBSERVATION, EPISODE}:
                self._catalog.suggest(name, axes.pop())
        axis = self.axis_of(name, taken)
        if axis in (STEP, OBSERVATION):
            raise InputError(
                f"it is on the {axis} axis, which step() fills. To give it an axis of its own, "
                f"declare fields={{{name.partition('/')[0]!r}: Field(axis=...)}}"
            )
        if other := next((other for other, track in list(stepped.items()) if track.spec.axis == axis), None):
            raise InputError(f"its axis {axis!r} cannot be extended, since the steps give {other!r} on it")
        return axis

    def _extension(self, name: str, axis: Axis, values: dict[str, Any], place: str) -> Extension | None:
        at = f"at entry {axis.length} of the {name} axis in {place}"
        tracks, values = matched(dict(axis.tracks), values, axis.tracks.keys())
        if axis.length and (problem := mismatch(tracks, values, axis.tracks, "entries")):
            raise InputError(f"{problem} {at}")
        if all(type(entries) is list and not entries for entries in values.values()):
            return None
        runs: dict[str, Run] = {}
        field = ""
        try:
            for field in sorted(values, key=lambda each: values[each] is None):
                track = tracks.get(field)
                spec = None if track is None or _has_been_none(track) else track.spec
                first = next(iter(runs), None)
                entries = [None] * (runs[first].length if first else 0) if values[field] is None else values[field]
                runs[field] = to_run(self._catalog, field, entries, name, spec)
                if first and runs[field].length != runs[first].length:
                    raise InputError(f"got {runs[field].length} entries, but {runs[first].length} of {first!r}")
            if not runs[field].length:
                return None
            for field, run in runs.items():
                tracks[field] = self._admitting(tracks.get(field), field, name, run, axis.length)
        except InputError as error:
            raise InputError(f"field {field!r}: {error}, {at}") from None
        return Extension(Axis(tracks, axis.length), runs)

    def _admitting(
        self, track: Track | SparseTrack | None, name: str, axis: str, run: Run, at: int
    ) -> Track | SparseTrack:
        track = track or field_track(self._catalog, self._spill, name, axis, run, at)
        if run.sizes is not None or isinstance(track, SparseTrack):
            track = self.with_gaps(track, at)
            track.admit(at, run)
        elif run.values:
            track.admit(at, run.values)
        return track


def advice(name: str) -> str:
    """What to do about a name that is wanted both for an attribute and for the steps."""
    return f". Beside the attribute {name!r}, the steps' messages are called {STEP_MESSAGES!r}" * (name == "messages")


def check_field_name(name: str) -> None:
    if name in BUILTIN:
        raise InputError(f"the name {name!r} is reserved: it holds one value an episode, given as a keyword argument")


def matched(tracks: Tracks, values: dict[str, Any], expected: Collection[str]) -> tuple[Tracks, dict[str, Any]]:
    """None for a dict stands for None for each of its fields, also before it is known to be a dict."""
    for name in [name for name, value in values.items() if name not in expected and is_missing(value)]:
        if parts := [part for part in expected if part.startswith(f"{name}/")]:
            values = {other: value for other, value in values.items() if other != name} | dict.fromkeys(parts)
    dicts = {name for name in expected if name not in values and _has_been_none(tracks[name])}
    dicts = {name for name in dicts if any(part.startswith(f"{name}/") for part in values)}
    return {name: track for name, track in tracks.items() if name not in dicts}, values


def mismatch(tracks: Tracks, values: dict[str, Any], expected: Collection[str], earlier: str) -> str | None:
    """What is wrong with the names of `values`, once they are `matched`."""
    dicts = tuple(f"{name}/" for name in expected if name not in tracks)
    if lacking := [name for name in expected if name in tracks and name not in values]:
        return f"field {min(lacking)!r} is missing"
    new = [name for name in values if name not in expected and not name.startswith(dicts)]
    return f"field {min(new)!r} was not in the earlier {earlier}, but is" if new else None


def _has_been_none(track: Track | SparseTrack) -> bool:
    return isinstance(track, SparseTrack) and track.values is None
