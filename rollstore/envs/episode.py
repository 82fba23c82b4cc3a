"""An environment's episode, with its info dicts."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, STEP, Field
from rollstore.schema.values import as_reward, to_json
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.sink import Sink


class EnvEpisode(EpisodeBuilder):
    """Each value is copied as it arrives, since environments reuse their buffers."""

    def __init__(self, sink: Sink, attributes: Mapping[str, Any], observation: dict[str, Any], info: Any) -> None:
        """observation: flat. info: None unless infos are kept."""
        super().__init__(sink)
        self.set({}, attributes)
        self.observe(observation)
        self._infos: list[dict[str, Any]] = []
        self._keep(info)

    def env_step(self, values: dict[str, Any], reward: Any, terminated: bool, truncated: bool, info: Any) -> None:
        """values: the flat action, and the observation that followed it."""
        try:
            if type(reward) is not float and isinstance(reward, Mapping):
                values |= {name: as_reward(part) for name, part in names.flatten({"reward": reward}).items()}
            else:
                values["reward"] = as_reward(reward)
            self.step(values)
        except InputError:
            self.finish()  # the environment has moved on, so the next step would not follow the last one kept
            raise
        self._keep(info)
        if terminated or truncated:
            self.finish(terminated=bool(terminated), truncated=bool(truncated))

    def _keep(self, info: Mapping[str, Any] | None) -> None:
        if info is not None:
            self._infos.append({name: _copied(value) for name, value in names.flatten({"info": info}).items()})

    def finish(self, terminated: bool = False, truncated: bool = False) -> None:
        """End the episode whatever happens, since the environment cannot go back."""
        try:
            if self.is_open and self.steps:
                self.end(terminated=terminated, truncated=truncated)
        finally:
            self.discard()

    def end(self, final_observation: Any = None, /, **attributes: Any) -> int:
        self._add_infos()
        return super().end(**attributes)

    def _add_infos(self) -> None:
        """A key that every step has becomes a field. The rest goes to `metadata`, by observation number."""
        catalog, rest = self._catalog, {}
        for name in dict.fromkeys(name for info in self._infos for name in info):
            found = {at: info[name] for at, info in enumerate(self._infos) if name in info}
            axis = catalog.axis(name, OBSERVATION if 0 in found else STEP)
            places = range(axis == STEP, self.steps + 1)
            try:
                if all(at in found for at in places):
                    if name not in catalog.declared:
                        catalog.declare(name, Field(axis=axis))
                    self.set({name: [found[at] for at in places]}, {}, takes_none=False)
            except InputError:
                pass  # it goes to `metadata`
            if left := {at: value for at, value in found.items() if name not in self.whole or at not in places}:
                rest[name] = {at: _as_json(value) for at, value in left.items()}
        if rest:
            given = json.loads(self.whole["metadata"].entries[0]) if "metadata" in self.whole else {}
            self.set({}, {"metadata": (given if isinstance(given, dict) else {"metadata": given}) | rest})


def _copied(value: Any) -> Any:
    return copy.copy(value) if hasattr(value, "dtype") or isinstance(value, list) else value


def _as_json(value: Any) -> Any:
    try:
        to_json(value)
    except InputError:
        return repr(value)
    return value
