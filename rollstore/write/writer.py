"""`Writer`: whole episodes, or one step at a time."""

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
        self._open: dict[int, OpenEpisode] = {}
        sink.before_close = self._end_open_episodes

    def add(self, fields: Mapping[str, Any], /, **attributes: Any) -> int:
        """Add an episode and return its id. If its `source_key` is already stored, return that episode's id."""
        self._sink.check()
        draft = self._sink.draft()
        draft.set(fields, attributes)
        if not draft.whole:
            raise InputError("the episode has no fields and no attributes")
        return self._sink.submit([draft])[0]

    def begin(self, /, **attributes: Any) -> "OpenEpisode":
        """Begin an episode. Any number can be open at once."""
        self._sink.check()
        draft = self._sink.draft()
        draft.set({}, attributes)
        draft.id = self._sink.next_id()
        episode = self._open[draft.id] = OpenEpisode(self, draft, draft.id)
        return episode

    def flush(self) -> None:
        """On return, every episode that has ended is on disk."""
        self._sink.flush()

    def close(self) -> None:
        """Flush and stop. Open episodes that have steps are kept, neither terminated nor truncated."""
        self._sink.close()

    def _end_open_episodes(self) -> None:
        refused = None
        for episode in list(self._open.values()):
            try:
                if episode._draft.steps:
                    self._sink.submit([episode._draft])
            except InputError as error:
                refused = InputError(f"the unfinished episode {episode.id} was not stored: {error}")
            episode.discard()
        if refused:
            raise refused

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class OpenEpisode:
    """Made by `Writer.begin`."""

    def __init__(self, writer: Writer, draft: EpisodeBuilder, episode_id: int) -> None:
        self.id = episode_id
        self._writer = writer
        self._draft = draft

    def step(self, fields: Mapping[str, Any]) -> None:
        """Copy one step: the observation that the action was chosen from, the action, the reward that followed."""
        self._check()
        values = names.flatten(fields)
        if not values:
            raise InputError(f"step {self._draft.steps} of episode {self.id} has no fields")
        self._draft.step(values)

    def end(self, final_observation: Any = None, **attributes: Any) -> int:
        """Finish the episode and return its id.

        If fields with other names lie on the observation axis, `final_observation` is a dict of them all by name.
        """
        self._check()
        draft = self._draft
        before = draft.whole, draft.tracks, draft.ahead
        try:
            draft.set({}, attributes)
            if final_observation is not None:
                draft.observe(self._final_values(final_observation))
            (episode_id,) = self._writer._sink.submit([draft])
        except Exception:
            draft.whole, draft.tracks, draft.ahead = before
            raise
        self.discard()
        return episode_id

    def _final_values(self, observation: Any) -> dict[str, Any]:
        nested = names.flatten({"observation": observation})
        if isinstance(observation, Mapping) and not nested.keys() <= self._draft.tracks.keys():
            by_name = names.flatten(observation)
            return by_name if by_name.keys() <= self._draft.tracks.keys() else nested
        return nested

    def discard(self) -> None:
        """Forget the episode. Its id is not used again."""
        if self._writer._open.pop(self.id, None):
            self._draft.tracks, self._draft.whole = {}, {}

    def _check(self) -> None:
        self._writer._sink.check()
        if self.id not in self._writer._open:
            raise InputError(f"episode {self.id} has already ended")
