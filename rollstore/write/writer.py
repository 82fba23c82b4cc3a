"""`Writer`: whole episodes, or one step at a time."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.sink import Sink


class Writer:
    """Made by `Store.writer`. Threads may share one. A call that raises has changed nothing.

    Keyword arguments are attributes: `terminated`, `truncated`, `total_reward`, `group_id`, `policy_version`,
    `source`, `source_key`, `created_at`, `metadata`, or any name of your own.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def add(self, fields: Mapping[str, Any], /, **attributes: Any) -> int:
        """Add an episode and return its id. If its `source_key` is already stored, return that episode's id."""
        self._sink.check()
        episode = EpisodeBuilder(self._sink)
        episode.set(fields, attributes)
        if not episode.whole and not episode.empty:
            raise InputError("the episode has no fields and no attributes")
        return self._sink.submit([episode])[0]

    def begin(self, /, **attributes: Any) -> "OpenEpisode":
        """Begin an episode. Any number can be open at once."""
        self._sink.check()
        episode = EpisodeBuilder(self._sink)
        episode.set({}, attributes)
        if (key := episode.source_key) and (stored := self._sink.existing(key)) is not None:
            warnings.warn(f"episode {stored} has the source_key {key!r}, so this one will not be stored", stacklevel=2)
        return OpenEpisode(self._sink, episode)

    def flush(self) -> None:
        """On return, every episode that has ended is stored, and all that open ones have survives a crash."""
        self._sink.flush()

    def close(self) -> None:
        """Flush and stop. Open episodes that have steps are kept, neither terminated nor truncated."""
        self._sink.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class OpenEpisode:
    """Made by `Writer.begin`."""

    def __init__(self, sink: Sink, episode: EpisodeBuilder) -> None:
        self.id = episode.id = sink.next_id()
        self._sink, self._episode = sink, episode

    def step(self, fields: Mapping[str, Any]) -> None:
        """Copy one step: the observation that the action was chosen from, the action, the reward that followed.

        None is a missing entry.
        """
        self._check()
        values = self._episode.flat(fields)
        if not values:
            raise InputError(f"step {self._episode.steps} of episode {self.id} has no fields")
        self._episode.step(values)

    def extend(self, fields: Mapping[str, Any]) -> None:
        """Copy any number of entries of fields that have an axis of their own: as many of each field on that axis.

        Other threads may call this while one takes the steps.
        """
        self._check()
        self._episode.extend(names.flatten(fields))

    def end(self, final_observation: Any = None, **attributes: Any) -> int:
        """Finish the episode and return its id, or that of the stored episode that has its `source_key`.

        If fields with other names lie on the observation axis, `final_observation` is a dict of them all by name.
        """
        self._check()
        return self._episode.end(final_observation, **attributes)

    def discard(self) -> None:
        """Forget the episode, and remove what it has on disk. Its id is not used again."""
        self._episode.discard()

    def _check(self) -> None:
        self._sink.check()
        self._episode.check_open()
