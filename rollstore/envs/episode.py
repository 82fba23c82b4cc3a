"""An environment's episode."""

from collections.abc import Mapping
from typing import Any

from rollstore.envs.infos import InfoTracks
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION
from rollstore.schema.values import as_reward
from rollstore.write import inlined
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.fields import Tracks
from rollstore.write.sink import Sink
from rollstore.write.tracks import Leaves


class EnvEpisode(EpisodeBuilder):
    """Each value is copied as it arrives, since environments reuse their buffers."""

    def __init__(self, sink: Sink, attributes: Mapping[str, Any], observation: dict[str, Any], info: Any) -> None:
        """observation: flat. info: None unless infos are kept."""
        super().__init__(sink)
        self._infos = None if info is None else InfoTracks(sink.catalog, self._maker)
        self._info = {} if info is None else names.flatten({"info": info})  # the latest
        self._optional: dict[str, None] = {}  # the fields that a step may leave out
        self.set({}, attributes)
        self.observe(observation)

    def admit(self, fields: dict[str, Any]) -> None:
        """Refuse the policy's values for the next step while the environment has not yet moved."""
        super()._put(dict(self.tracks), fields, frozenset())

    def with_optional(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The next step's fields among those that any step may lack. They have missing entries where it does."""
        for name in [name for name in fields if name not in self._optional]:
            is_ahead = self._maker.axis_of(name, self.whole) == OBSERVATION
            if name not in self.tracks and (at := self.steps + is_ahead):
                track = self._track(name, None, at)
                self._ahead |= {name} if is_ahead else set()
                self.tracks = self.tracks | {name: track}
                self._worded = inlined.worded(self.tracks)
            self._optional[name] = None
        return self._optional | fields

    def env_step(self, values: dict[str, Any], reward: Any, terminated: bool, truncated: bool, info: Any) -> None:
        """values: the flat action, and the observation that followed it. A bad info does not cost the step."""
        bad_info = self._take_info(info) if self._infos else None
        try:
            if type(reward) is not float and isinstance(reward, Mapping):
                values |= {name: as_reward(part) for name, part in names.flatten({"reward": reward}).items()}
            else:
                values["reward"] = as_reward(reward)
            self.step(values)
        except InputError:
            self.finish()  # the environment has moved on, so the next step would not follow the last one kept
            raise
        if bad_info:
            raise bad_info
        if terminated or truncated:
            self.finish(terminated=bool(terminated), truncated=bool(truncated))

    def _take_info(self, info: Mapping[str, Any]) -> InputError | None:
        self._info = {}
        try:
            self._info = names.flatten({"info": info})
        except InputError as error:
            return error
        return None

    def finish(self, terminated: bool = False, truncated: bool = False, **attributes: Any) -> None:
        """End the episode whatever happens, since the environment cannot go back.

        One without steps is kept only if it has really ended, as an agent's may before its first turn.
        """
        try:
            if self.is_open and (self.steps or terminated or truncated):
                self.end(terminated=terminated, truncated=truncated, **attributes)
        except InputError:
            self.discard()
            raise
        finally:
            if self.is_open:
                self.abandon()

    def _put(self, tracks: Tracks, values: dict[str, Any], ahead: frozenset[str]) -> None:
        """An info goes in once its step is accepted, and before the journal counts that step."""
        super()._put(tracks, values, ahead)
        if self._infos:
            self._infos.put(self.steps + bool(ahead), self._info)

    def _complete(self, final_observation: Any, attributes: dict[str, Any]) -> None:
        if self._infos:
            self._infos.fit(self.steps)
        super()._complete(final_observation, attributes)

    def _leaves(self, tracks: Tracks, ahead: frozenset[str]) -> Leaves:
        leaves = super()._leaves(tracks, ahead)
        if infos := self._infos:
            infos.list_leaves(self.steps, leaves)
        return leaves

    def _let_go(self) -> None:
        super()._let_go()
        self._infos = None
