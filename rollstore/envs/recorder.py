"""`record`: wrappers that write everything a Gymnasium environment does to a store."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from rollstore.envs.episode import Take
from rollstore.envs.spaces import describe_env
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import Field
from rollstore.store import Store
from rollstore.write.sink import Sink

PIXELS = "observation/pixels"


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
    if not isinstance(store, Store):
        raise InputError(f"expected a store, as from rollstore.open(), got {type(store).__name__}")
    if pixels and env.render_mode != "rgb_array":
        raise InputError("recording pixels needs an environment made with render_mode='rgb_array'")
    if pixels and isinstance(env, VectorEnv) and autoreset_mode(env) == AutoresetMode.SAME_STEP:
        raise InputError(
            "recording pixels needs another autoreset mode: SAME_STEP resets before the last frame is drawn"
        )
    sink = Sink(store._writable(), fields, describe_env(env))
    return (VectorRecorder if isinstance(env, VectorEnv) else Recorder)(env, sink, attributes, infos, pixels)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # Gymnasium 1.1 and 1.2 share the metadata between vector environments, so the attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _seen(observation: Any, frame: Any) -> dict[str, Any]:
    seen = (
        {"observation": observation} if type(observation) is np.ndarray else names.flatten({"observation": observation})
    )
    if frame is not None:
        if PIXELS in seen:
            raise InputError(f"the observation already has {PIXELS!r}")
        seen[PIXELS] = frame
    return seen


def _acted(action: Any) -> dict[str, Any]:
    return (
        {"action": action} if isinstance(action, int | np.generic | np.ndarray) else names.flatten({"action": action})
    )


class _Recording:
    """What the two wrappers share."""

    env: Any

    def _start(self, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool, count: int) -> None:
        self.attributes = attributes = {"source": self.env.spec and self.env.spec.id} | attributes
        self._sink = sink
        self._pixels = pixels
        self._takes = [Take(sink, attributes, infos) for _ in range(count)]
        sink.before_close = self._end_takes

    def _end_takes(self) -> None:
        for take in self._takes:
            take.end()

    def flush(self) -> None:
        """On return, every episode that has ended is on disk."""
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


class Recorder(_Recording, gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, env)
        self._start(sink, attributes, infos, pixels, 1)
        self._is_tuple = isinstance(env.action_space, gymnasium.spaces.Tuple)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._sink.check()
        observation, info = self.env.reset(seed=seed, options=options)
        seen = _seen(observation, self.env.render() if self._pixels else None)
        self._takes[0].begin(seen, info, **({} if seed is None else {"seed": seed}))
        return observation, info

    def step(self, action: Any) -> Any:
        self._sink.check()
        given = tuple(action) if self._is_tuple else list(action) if isinstance(action, tuple) else action
        acted = _acted(given.copy() if isinstance(given, np.ndarray) else given)  # some environments clip it in place
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        seen = _seen(observation, self.env.render() if self._pixels else None)
        self._takes[0].step(seen | acted, reward, terminated, truncated, info)
        return result


class _OwnFinalObservation(gymnasium.Wrapper):
    """SAME_STEP resets before it hands on the final observation, which overwrites a buffer that is reused."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return copy.deepcopy(result) if result[2] or result[3] else result


class VectorRecorder(_Recording, VectorWrapper):
    def __init__(self, env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool) -> None:
        VectorWrapper.__init__(self, env)
        self._start(sink, attributes, infos, pixels, env.num_envs)
        self._mode = autoreset_mode(env)
        self._infos = infos
        self._checks_finals = self._mode == AutoresetMode.SAME_STEP
        if self._checks_finals and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs = [_OwnFinalObservation(each) for each in env.unwrapped.envs]
            self._checks_finals = False

    def _final(self, infos: Mapping[str, Any], lane: int, first: dict[str, Any]) -> dict[str, Any]:
        final = _seen(infos["final_obs"][lane], None)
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

    def _info(self, infos: Mapping[str, Any], lane: int) -> dict[str, Any]:
        """One environment's info. Vector infos are zero-filled, with a mask `_key` beside each key."""
        return {
            key: self._info(values, lane) if isinstance(values, Mapping) else values[lane]
            for key, values in (infos.items() if self._infos else ())
            if not (key.startswith("_") and key[1:] in infos) and key not in ("final_obs", "final_info")
            if f"_{key}" not in infos or infos[f"_{key}"][lane]
        }

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._sink.check()
        chosen = (options or {}).get("reset_mask")  # the environment pops it
        observations, infos = self.env.reset(seed=seed, options=options)
        seeds = [seed + lane for lane in range(self.num_envs)] if isinstance(seed, int) else seed
        for lane, seen in enumerate(self._all_seen(observations)):
            if chosen is None or chosen[lane]:
                seeded = {} if seeds is None or seeds[lane] is None else {"seed": seeds[lane]}
                self._takes[lane].begin(seen, self._info(infos, lane), **seeded)
        return observations, infos

    def step(self, actions: Any) -> Any:
        self._sink.check()
        acted = [_acted(action) for action in iterate(self.action_space, copy.deepcopy(actions))]
        observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
        refused = None
        for lane, (take, seen) in enumerate(zip(self._takes, self._all_seen(observations), strict=True)):
            info = self._info(infos, lane)
            outcome = rewards[lane], terminated[lane], truncated[lane]
            try:
                if self._mode == AutoresetMode.NEXT_STEP and not take.is_open:
                    take.begin(seen, info)  # this step was a reset, and the action was ignored
                elif self._mode == AutoresetMode.SAME_STEP and (terminated[lane] or truncated[lane]):
                    final = self._final(infos, lane, seen)
                    take.step(final | acted[lane], *outcome, self._info(infos.get("final_info", {}), lane))
                    take.begin(seen, info)
                else:
                    take.step(seen | acted[lane], *outcome, info)
            except InputError as error:  # the other environments' steps must still be kept
                refused = error
        if refused:
            raise refused
        return result
