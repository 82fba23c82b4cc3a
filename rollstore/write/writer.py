"""`Writer`: whole episodes, or one step at a time."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.sink import Sink


class Writer:
    """Adds episodes to a store. It is made by `Store.writer`. Close it, or use it in `with`.

    Threads may share one. A call that raises has changed nothing.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def add(self, fields: Mapping[str, Any], /, **attributes: Any) -> int:
        """Add a whole episode, and return its id. If its `source_key` is already stored, return that episode's id.

        Args:
            fields: An array or a list for each field, with an entry for each step. Observations may have one more, the
                final one. Nested dicts give names such as `observation/state`.
            **attributes: Values of the whole episode: `terminated`, `truncated`, `total_reward`, `group_id`,
                `policy_version`, `source`, `source_key`, `created_at`, `metadata`, or any name of your own.
        """
        self._sink.check()
        episode = EpisodeBuilder(self._sink)
        episode.set(fields, attributes)
        if not episode.whole and not episode.empty:
            raise InputError("the episode has no fields and no attributes")
        return self._sink.submit([episode])[0]

    def begin(self, /, **attributes: Any) -> "OpenEpisode":
        """Begin an episode that is given a step at a time. Any number can be open at once.

        Args:
            **attributes: Values of the whole episode, as for `add`.
        """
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
        """Flush and stop. Open episodes that have steps are kept, neither terminated nor truncated.

        Facts that the store lacks are stored even if there was no episode.
        """
        self._sink.close()
        self._sink.declare_facts()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if any(failure):  # A fact keeps its first value, so a run that failed before any episode must not set it.
            self._sink.close()
        else:
            self.close()


class OpenEpisode:
    """An episode that is being written. It is made by `Writer.begin`.

    Attributes:
        id: The id that it will have in the store.
    """

    def __init__(self, sink: Sink, episode: EpisodeBuilder) -> None:
        self.id = episode.id = sink.next_id()
        self._sink, self._episode = sink, episode

    def step(self, fields: Mapping[str, Any]) -> None:
        """Copy one step: the observation that the action was chosen from, the action, and the reward that followed.

        Args:
            fields: The step's value of each field. None is a missing entry.
        """
        self._check()
        values = self._episode.flat(fields)
        if not values:
            raise InputError(f"step {self._episode.steps} of episode {self.id} has no fields")
        self._episode.step(values)

    def extend(self, fields: Mapping[str, Any]) -> None:
        """Copy entries of fields that have an axis of their own. Other threads may call this while one takes the steps.

        Args:
            fields: Any number of entries for each field, but equally many for all fields of one axis.
        """
        self._check()
        self._episode.extend(names.flatten(fields))

    def end(self, final_observation: Any = None, **attributes: Any) -> int:
        """Finish the episode and return its id, or that of the stored episode that has its `source_key`.

        Args:
            final_observation: What followed the last action. If fields with other names than `observation` lie on the
                observation axis, it is a dict of them all by name.
            **attributes: More values of the whole episode, such as `terminated`.
        """
        self._check()
        return self._episode.end(final_observation, **attributes)

    def discard(self) -> None:
        """Forget the episode, and remove what it has on disk. Its id is not used again."""
        self._episode.discard()

    def _check(self) -> None:
        self._sink.check()
        self._episode.check_open()
