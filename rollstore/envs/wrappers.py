"""Wrappers that write everything a Gymnasium environment does to a store."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from rollstore.envs.episode import EnvEpisode
from rollstore.envs.flattening import Flattener
from rollstore.envs.recording import Recording, with_frame
from rollstore.envs.spaces import describe_spaces
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.values import as_array, as_sequence
from rollstore.write.sink import Sink

Infos = Mapping[str, Any] | list[dict[str, Any]]  # `DictInfoToList` gives a dict for each environment.
_FINAL = ("final_obs", "final_info")


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # Gymnasium 1.1 and 1.2 share the metadata between vector environments, so the attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


class _GymRecording(Recording):
    """What the two wrappers share."""

    def _start(self, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool) -> None:
        super()._start(sink, {"source": self.env.spec and self.env.spec.id} | attributes, infos, pixels)
        self._episodes: dict[int, EnvEpisode] = {}  # the latest of each environment
        self._observations, self._actions = (
            Flattener(name, space, sink.catalog) for name, space in describe_spaces(self.env).items()
        )

    def _seen(self, observation: Any, frame: Any) -> dict[str, Any]:
        return with_frame(self._observations(observation), frame)

    def _begin(self, index: int, seen: dict[str, Any], info: Mapping[str, Any], seed: int | None = None) -> None:
        if index in self._episodes:
            self._episodes.pop(index).finish()
        attributes = self.attributes if seed is None else self.attributes | {"seed": seed}
        self._episodes[index] = EnvEpisode(self._sink, attributes, seen, info if self._infos else None)

    def _is_running(self, index: int) -> bool:
        return index in self._episodes and self._episodes[index].is_open

    def _admitted(self, fields: dict[str, Any]) -> dict[int, dict[str, Any]]:
        """Begin a step, and give the policy's values for it by environment."""
        attached = self._take_attached(fields)
        for index, values in attached.items():
            if self._is_running(index):
                self._episodes[index].admit(values)
        return attached

    def _step(
        self,
        index: int,
        values: dict[str, Any],
        fields: dict[str, Any],
        outcome: Sequence[Any],
        info: Mapping[str, Any],
    ) -> None:
        """fields: the policy's values. outcome: the reward, terminated and truncated."""
        if not self._is_running(index):
            raise InputError("step() was called outside an episode, so it cannot be recorded; call reset() first")
        episode, (reward, terminated, truncated) = self._episodes[index], outcome
        if self._checked:
            values |= episode.with_optional(fields)
        episode.env_step(values, reward, terminated, truncated, info if self._infos else None)


class _Unlisted(gymnasium.Wrapper):
    """A wrapper that leaves the spec as it is, so that `gymnasium.make` makes the environment without it."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class Recorder(_GymRecording, _Unlisted):
    def __init__(self, env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool) -> None:
        gymnasium.Wrapper.__init__(self, env)
        self._start(sink, attributes, infos, pixels)
        self._autoreset: Any = env  # The wrapper beneath that resets in place of a step, or None.
        while self._autoreset is not None and not isinstance(self._autoreset, gymnasium.wrappers.Autoreset):
            self._autoreset = self._autoreset.env if isinstance(self._autoreset, gymnasium.Wrapper) else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._sink.check()
        self._sink.reserve_ids()  # so that the first step does not wait for the disk
        self._attached = {}
        observation, info = self.env.reset(seed=seed, options=options)
        seen = self._seen(observation, self.env.render() if self._pixels else None)
        self._begin(0, seen, info, seed)
        return observation, info

    def step(self, action: Any, **fields: Any) -> Any:
        """fields: the policy's values for this step, such as `log_prob` and `value`."""
        attached = self._admitted(fields)
        if self._autoreset is not None and self._autoreset.autoreset:  # This step resets, and its action is ignored.
            observation, *_, info = result = self.env.step(action)
            self._begin(0, self._seen(observation, self.env.render() if self._pixels else None), info)
            return result
        acted = self._actions.copied(action)
        observation, *outcome, info = result = self.env.step(action)
        seen = self._seen(observation, self.env.render() if self._pixels else None)
        self._step(0, seen | acted, attached.get(0, {}), outcome, info)
        return result


class _OwnFinalObservation(_Unlisted):
    """SAME_STEP resets before it hands on the final observation, which overwrites a buffer that is reused."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return copy.deepcopy(result) if result[2] or result[3] else result


class VectorRecorder(_GymRecording, VectorWrapper):
    def __init__(self, env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool) -> None:
        VectorWrapper.__init__(self, env)
        self._start(sink, attributes, infos, pixels)
        self._mode = autoreset_mode(env)
        self._checks_finals = self._mode == AutoresetMode.SAME_STEP
        if self._checks_finals and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs = [_OwnFinalObservation(each) for each in env.unwrapped.envs]
            self._checks_finals = False

    def _final(self, infos: Infos, index: int, first: dict[str, Any]) -> dict[str, Any]:
        final = self._seen(infos[index]["final_obs"] if isinstance(infos, list) else infos["final_obs"][index], None)
        arrays = [name for name, value in final.items() if isinstance(value, np.ndarray)]
        if self._checks_finals and arrays:
            self._checks_finals = False
            if all(np.array_equal(final[name], first[name]) for name in arrays):
                warnings.warn(
                    "a final observation equals the next episode's first. If the environment reuses its observation "
                    "buffer, SAME_STEP overwrites final observations: return copies, or use another autoreset mode",
                    stacklevel=3,
                )
        return final

    def _all_seen(self, observations: Any) -> list[dict[str, Any]]:
        frames = self.env.render() if self._pixels else [None] * self.num_envs
        return [self._seen(*pair) for pair in zip(iterate(self.observation_space, observations), frames, strict=True)]

    def _final_info(self, infos: Infos, index: int) -> dict[str, Any]:
        if isinstance(infos, list):
            return dict(infos[index].get("final_info", {}))
        return self._info(infos.get("final_info", {}), index)

    def _info(self, infos: Infos, index: int) -> dict[str, Any]:
        """One environment's info. Vector infos are zero-filled, with a mask `_key` beside each key."""
        if isinstance(infos, list):
            return {key: value for key, value in infos[index].items() if key not in _FINAL}
        return {
            key: self._info(values, index) if isinstance(values, Mapping) else values[index]
            for key, values in (infos.items() if self._infos else ())
            if not (str(key).startswith("_") and key[1:] in infos) and key not in _FINAL
            if f"_{key}" not in infos or infos[f"_{key}"][index]
        }

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._sink.check()
        chosen = (options or {}).get("reset_mask")  # the environment pops it
        self._attached = {}
        observations, infos = self.env.reset(seed=seed, options=options)
        seeds = [seed + index for index in range(self.num_envs)] if isinstance(seed, int) else seed
        if not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            seeds = None  # It may draw for all of its environments from one generator, so no seed gives one episode.
        for index, seen in enumerate(self._all_seen(observations)):
            if chosen is None or chosen[index]:
                self._begin(index, seen, self._info(infos, index), None if seeds is None else seeds[index])
        return observations, infos

    def _shared_out(self, fields: dict[str, Any]) -> dict[int, dict[str, Any]]:
        columns = {}
        for name, values in names.flatten(fields).items():
            if values is not None:
                columns[name] = column = as_array(values)[0] if hasattr(values, "detach") else as_sequence(values)
                if not (isinstance(column, list) or np.ndim(column)) or len(column) != self.num_envs:
                    raise InputError(f"field {name!r}: expected a value for each of {self.num_envs} environments")
        return {index: {name: column[index] for name, column in columns.items()} for index in range(self.num_envs)}

    def step(self, actions: Any, **fields: Any) -> Any:
        """fields: the policy's values for this step, such as `log_prob`, each with one for every environment."""
        attached = self._admitted(fields)
        acted = [self._actions(action) for action in iterate(self.action_space, copy.deepcopy(actions))]
        observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
        refused = None
        for index, seen in enumerate(self._all_seen(observations)):
            info, given = self._info(infos, index), attached.get(index, {})
            outcome = rewards[index], terminated[index], truncated[index]
            try:
                if self._mode == AutoresetMode.NEXT_STEP and not self._is_running(index):
                    self._begin(index, seen, info)  # this step was a reset, and the action was ignored
                elif self._mode == AutoresetMode.SAME_STEP and (terminated[index] or truncated[index]):
                    final = self._final(infos, index, seen)
                    self._step(index, final | acted[index], given, outcome, self._final_info(infos, index))
                    self._begin(index, seen, info)
                else:
                    self._step(index, seen | acted[index], given, outcome, info)
            except InputError as error:  # the other environments' steps must still be kept
                refused = error
        if refused:
            raise refused
        return result
