"""`record`: wrappers that write everything a Gymnasium environment does to a store."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from rollstore.envs.episode import EnvEpisode
from rollstore.envs.spaces import describe_env, describe_spaces, dtype_of, leaf_spaces, may_be_picture
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import Field, is_storable
from rollstore.store import Store, database_of
from rollstore.write.sink import Sink

PIXELS = "observation/pixels"
Infos = Mapping[str, Any] | list[dict[str, Any]]  # `DictInfoToList` gives a dict for each environment.
_FINAL = ("final_obs", "final_info")


def record(
    env: Any,
    store: Store,
    *,
    fields: Mapping[str, Field] | None = None,
    infos: bool = False,
    pixels: bool = False,
    **attributes: Any,
) -> Any:
    """Wrap an `Env` or a `VectorEnv` so that its episodes are stored. `close()` keeps the unfinished ones.

    infos: keep the info dicts too.
    pixels: keep what `render()` returns, as `observation/pixels`.
    attributes: given to every episode. The wrapper's dict `attributes` changes them for those that begin later.
    """
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise InputError(f"expected a Gymnasium Env or VectorEnv, got {type(env).__name__}")
    if pixels and env.render_mode != "rgb_array":
        raise InputError("recording pixels needs an environment made with render_mode='rgb_array'")
    if pixels and isinstance(env, VectorEnv) and autoreset_mode(env) == AutoresetMode.SAME_STEP:
        raise InputError(
            "recording pixels needs another autoreset mode: SAME_STEP resets before the last frame is drawn"
        )
    sink = Sink(database_of(store), fields, describe_env(env))
    return (VectorRecorder if isinstance(env, VectorEnv) else Recorder)(env, sink, attributes, infos, pixels)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # Gymnasium 1.1 and 1.2 share the metadata between vector environments, so the attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _seen(observation: Any, frame: Any) -> dict[str, Any]:
    seen = _flat("observation", observation)
    if frame is not None:
        if PIXELS in seen:
            raise InputError(f"the observation already has {PIXELS!r}")
        seen[PIXELS] = frame
    return seen


def _flat(name: str, value: Any) -> dict[str, Any]:
    return {name: value} if isinstance(value, np.ndarray | int | np.generic) else names.flatten({name: value})


def _own(action: Any) -> Any:
    """A copy, since some environments clip an action in place."""
    return action.copy() if isinstance(action, np.ndarray | list) else action


class _Recording:
    """What the two wrappers share."""

    env: Any

    def _start(self, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool) -> None:
        self.attributes = {"source": self.env.spec and self.env.spec.id} | attributes
        self._sink, self._infos, self._pixels = sink, infos, pixels
        self._episodes: dict[int, EnvEpisode] = {}  # the latest of each environment
        sink.catalog.pictures.rendered = PIXELS if pixels else None
        for part, whole in describe_spaces(self.env).items():
            for name, space in leaf_spaces(part, whole).items():
                if (dtype := dtype_of(space)) is not None and is_storable(dtype):
                    sink.catalog.fitting.preferred[name] = dtype
                if not may_be_picture(space):
                    sink.catalog.pictures.symbols.add(name)

    def _begin(self, index: int, seen: dict[str, Any], info: Mapping[str, Any], seed: int | None = None) -> None:
        if index in self._episodes:
            self._episodes.pop(index).finish()
        attributes = self.attributes if seed is None else self.attributes | {"seed": seed}
        self._episodes[index] = EnvEpisode(self._sink, attributes, seen, info if self._infos else None)

    def _is_running(self, index: int) -> bool:
        return index in self._episodes and self._episodes[index].is_open

    def _step(self, index: int, values: dict[str, Any], outcome: Sequence[Any], info: Mapping[str, Any]) -> None:
        """outcome: the reward, terminated and truncated."""
        if not self._is_running(index):
            raise InputError("step() was called outside an episode, so it cannot be recorded; call reset() first")
        reward, terminated, truncated = outcome
        self._episodes[index].env_step(values, reward, terminated, truncated, info if self._infos else None)

    def flush(self) -> None:
        """On return, every step is on disk."""
        self._sink.flush()

    def close(self, **kwargs: Any) -> None:
        try:
            self._sink.close()
        finally:
            self.env.close(**kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> Any:
        self.close()


class _Unlisted(gymnasium.Wrapper):
    """A wrapper that leaves the spec as it is, so that `gymnasium.make` makes the environment without it."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class Recorder(_Recording, _Unlisted):
    def __init__(self, env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool) -> None:
        gymnasium.Wrapper.__init__(self, env)
        self._start(sink, attributes, infos, pixels)
        self._is_tuple = isinstance(env.action_space, gymnasium.spaces.Tuple)
        self._autoreset: Any = env  # The wrapper beneath that resets in place of a step, or None.
        while self._autoreset is not None and not isinstance(self._autoreset, gymnasium.wrappers.Autoreset):
            self._autoreset = self._autoreset.env if isinstance(self._autoreset, gymnasium.Wrapper) else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._sink.check()
        self._sink.reserve_ids()  # so that the first step does not wait for the disk
        observation, info = self.env.reset(seed=seed, options=options)
        seen = _seen(observation, self.env.render() if self._pixels else None)
        self._begin(0, seen, info, seed)
        return observation, info

    def step(self, action: Any) -> Any:
        self._sink.check()
        if self._autoreset is not None and self._autoreset.autoreset:  # This step resets, and its action is ignored.
            observation, *_, info = result = self.env.step(action)
            self._begin(0, _seen(observation, self.env.render() if self._pixels else None), info)
            return result
        given = tuple(action) if self._is_tuple else list(action) if isinstance(action, tuple) else action
        acted = {name: _own(part) for name, part in _flat("action", given).items()}
        observation, *outcome, info = result = self.env.step(action)
        seen = _seen(observation, self.env.render() if self._pixels else None)
        self._step(0, seen | acted, outcome, info)
        return result


class _OwnFinalObservation(_Unlisted):
    """SAME_STEP resets before it hands on the final observation, which overwrites a buffer that is reused."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return copy.deepcopy(result) if result[2] or result[3] else result


class VectorRecorder(_Recording, VectorWrapper):
    def __init__(self, env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool) -> None:
        VectorWrapper.__init__(self, env)
        self._start(sink, attributes, infos, pixels)
        self._mode = autoreset_mode(env)
        self._checks_finals = self._mode == AutoresetMode.SAME_STEP
        if self._checks_finals and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs = [_OwnFinalObservation(each) for each in env.unwrapped.envs]
            self._checks_finals = False

    def _final(self, infos: Infos, index: int, first: dict[str, Any]) -> dict[str, Any]:
        final = _seen(infos[index]["final_obs"] if isinstance(infos, list) else infos["final_obs"][index], None)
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
        return [_seen(*pair) for pair in zip(iterate(self.observation_space, observations), frames, strict=True)]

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
        observations, infos = self.env.reset(seed=seed, options=options)
        seeds = [seed + index for index in range(self.num_envs)] if isinstance(seed, int) else seed
        if not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            seeds = None  # It may draw for all of its environments from one generator, so no seed gives one episode.
        for index, seen in enumerate(self._all_seen(observations)):
            if chosen is None or chosen[index]:
                self._begin(index, seen, self._info(infos, index), None if seeds is None else seeds[index])
        return observations, infos

    def step(self, actions: Any) -> Any:
        self._sink.check()
        acted = [_flat("action", action) for action in iterate(self.action_space, copy.deepcopy(actions))]
        observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
        refused = None
        for index, seen in enumerate(self._all_seen(observations)):
            info = self._info(infos, index)
            outcome = rewards[index], terminated[index], truncated[index]
            try:
                if self._mode == AutoresetMode.NEXT_STEP and not self._is_running(index):
                    self._begin(index, seen, info)  # this step was a reset, and the action was ignored
                elif self._mode == AutoresetMode.SAME_STEP and (terminated[index] or truncated[index]):
                    final = self._final(infos, index, seen)
                    self._step(index, final | acted[index], outcome, self._final_info(infos, index))
                    self._begin(index, seen, info)
                else:
                    self._step(index, seen | acted[index], outcome, info)
            except InputError as error:  # the other environments' steps must still be kept
                refused = error
        if refused:
            raise refused
        return result
