"""An episode's info dicts. A key that every step has is a field. The rest goes to `metadata`, by observation number."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, OBSERVATION, STEP
from rollstore.schema.sparse import is_missing
from rollstore.write.blocks import Spilled
from rollstore.write.catalog import Catalog
from rollstore.write.fields import TrackMaker, Tracks
from rollstore.write.notes import NOTES, note
from rollstore.write.sparse import SparseTrack
from rollstore.write.tracks import Leaves, Track


class InfoTracks:
    def __init__(self, catalog: Catalog, maker: TrackMaker) -> None:
        self._catalog, self._maker = catalog, maker
        self._tracks: Tracks = {}
        self._at_reset: set[str] = set()
        self._notes, self._note_count = maker.plain(NOTES), 0

    def list_leaves(self, steps: int, leaves: Leaves) -> None:
        for track in list(self._tracks.values()):
            track.list_leaves(steps + (track.spec.axis != STEP), leaves)
        if self._note_count:
            self._notes.list_leaves(self._note_count, leaves)

    def put(self, at: int, values: Mapping[str, Any]) -> None:
        """values: a flat info. at: the number of the observation that it came with."""
        self._at_reset = self._at_reset if at else set(values)
        for name in [name for name in self._tracks if name not in values]:
            self._give_up(name, at)
        for name, value in values.items():
            try:
                self._put(name, at, value)
            except InputError:
                if name in self._tracks:
                    self._give_up(name, at)
                self._note(name, at, value)

    def _put(self, name: str, at: int, value: Any) -> None:
        track = self._tracks.get(name)
        axis = track.spec.axis if track else self._catalog.axis(name, OBSERVATION if name in self._at_reset else STEP)
        place = at - (axis == STEP)
        if is_missing(value) or axis == EPISODE or (place and not track):
            raise InputError("not every step has a value")
        if not track:
            names.check_new(name, self._tracks)
            track = self._maker.track(name, axis, value)
        track.put(place, value)
        self._tracks[name] = track

    def _give_up(self, name: str, at: int) -> None:
        """The field has no entry for this observation."""
        track = self._tracks[name]
        first = int(track.spec.axis == STEP)
        if isinstance(track, SparseTrack) or len(track.blocks) > 1:
            self._tracks[name] = track = self._maker.with_gaps(track, at - first)  # It is too large for `metadata`.
            track.put(at - first, None)
            return
        for place, value in enumerate(_values(track, at - first), first):
            self._note(name, place, value)
        del self._tracks[name]

    def _note(self, name: str, at: int, value: Any) -> None:
        self._notes.put(self._note_count, note(name, at, value))
        self._note_count += 1

    def fit(self, steps: int) -> None:
        """Give up the fields for which another episode has meanwhile made a column that cannot hold them."""
        for name, track in list(self._tracks.items()):
            known = self._catalog.known.get(name, track.spec)
            if isinstance(track, Track) and not known.same_type(track.spec):
                with suppress(InputError):
                    if known.axis == track.spec.axis and known.codec == track.spec.codec:
                        self._catalog.convert(name, list(_values(track, steps + (known.axis != STEP))), known.axis)
                        continue
                self._give_up(name, steps + 1)


def _values(track: Track, count: int) -> Iterator[Any]:
    return (value for part in Spilled(track.spec, track.blocks, count).parts() for value in part)
