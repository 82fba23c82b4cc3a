"""The pictures that have come out of an episode's documents."""

from rollstore.codecs import inline
from rollstore.schema.documents import PICTURES
from rollstore.schema.errors import InputError
from rollstore.schema.field import TEXT
from rollstore.write.catalog import Values
from rollstore.write.documents import pictures_in
from rollstore.write.entries import Run
from rollstore.write.fields import Axis, Extension, TrackMaker, Tracks
from rollstore.write.sparse import SparseTrack
from rollstore.write.tracks import ListTrack


class Inlined:
    """They are a whole field until the episode has a journal, and from then on an axis that is extended."""

    def __init__(self, maker: TrackMaker) -> None:
        self._maker = maker
        self._seen: set[str] = set()

    def extensions(self, axes: dict[str, Axis], pictures: list[bytes]) -> dict[str, Extension]:
        """What adds those that the episode does not have yet."""
        new = {digest: file for file in pictures if (digest := inline.digest(file)) not in self._seen}
        if not new:
            return {}
        self._seen |= new.keys()
        axis = axes.get(PICTURES.axis) or Axis({PICTURES.name: self._maker.plain(PICTURES)}, 0)
        return {PICTURES.axis: Extension(axis, {PICTURES.name: Run(Values(PICTURES, list(new.values())))})}


def in_columns(columns: dict[str, Values]) -> list[bytes]:
    return [file for spec, entries in columns.values() if spec.codec == TEXT for file in pictures_in(entries)]


def worded(tracks: Tracks) -> Tracks:
    """Those that may hold documents: text, and those that have had only missing entries."""
    return {
        name: track
        for name, track in tracks.items()
        if track.spec.codec == TEXT or (isinstance(track, SparseTrack) and track.values is None)
    }


def in_tracks(tracks: Tracks) -> list[bytes]:
    """Those in the entries that each track was given last."""
    found: list[bytes] = []
    for track in tracks.values():
        if isinstance(values := track.values if isinstance(track, SparseTrack) else track, ListTrack):
            found += values.pictures
            values.pictures = []
    return found


def with_pictures(whole: dict[str, Values], pictures: list[bytes]) -> dict[str, Values]:
    earlier = whole[PICTURES.name].entries if PICTURES.name in whole else []
    if not isinstance(earlier, list):
        raise InputError(f"the name {PICTURES.name!r} is reserved for the pictures inside lists and dicts")
    return whole | {PICTURES.name: Values(PICTURES, list(dict.fromkeys(earlier + pictures)))}
