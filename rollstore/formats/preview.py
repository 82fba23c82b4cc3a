"""A dry run. Every record is read, and the first episode with each field is stored in a scratch store."""

from collections.abc import Collection, Sequence
from typing import Any

from rollstore.formats.driver import add_episodes, note_leftovers
from rollstore.formats.interface import Episode
from rollstore.formats.progress import ALREADY_THERE, Progress
from rollstore.formats.rollout import count_of
from rollstore.schema import names
from rollstore.schema.field import EPISODE, OBSERVATION, STEP
from rollstore.write.sink import Sink


class Preview:
    """stored: the keys that the real store has."""

    def __init__(self, stored: Collection[str]) -> None:
        self._keys, self._tried = set(stored), set[str]()
        self._origins: dict[str, list[str]] = {}

    def add(self, sink: Sink, episodes: Sequence[Episode], progress: Progress) -> None:
        for episode in episodes:
            given = {*episode.fields, *episode.attributes, *(each.column for each in episode.candidates)}
            counted = Progress()
            if not given <= self._tried:
                add_episodes(sink, [episode], counted)
                self._tried |= given
                self._origins = episode.origins | self._origins
            else:
                note_leftovers(sink, episode)
                counted.notes.update(episode.notes)
            if (key := episode.attributes.get("source_key")) in self._keys:
                progress.note(ALREADY_THERE)
                continue
            self._keys |= {key} if key else set()
            progress.notes.update(counted.notes)
            progress.episodes += 1
            progress.steps += counted.steps or _steps(sink, episode)

    def fields(self, described: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """described: the scratch store's fields, as `info` gives them."""
        kept = (each for each in described if each["episodes"] and each["name"] != "source_key")
        return [
            {key: each[key] for key in ("name", "axis", "dtype", "shape", "codec", "ragged")}
            | {"columns": self._origins.get(each["name"], [each["name"]] * (each["axis"] != EPISODE))}
            for each in kept
        ]


def _steps(sink: Sink, episode: Episode) -> int:
    known, fields = sink.catalog.known, {names.clean(name): values for name, values in episode.fields.items()}
    for axis in (STEP, OBSERVATION):
        for name, values in fields.items():
            if name in known and known[name].axis == axis and values is not None:
                return count_of(values)
    return 0
