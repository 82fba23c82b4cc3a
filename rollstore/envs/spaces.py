"""Gymnasium spaces and specs as plain data. Nothing read back from it is ever executed."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollstore.schema.errors import InputError
from rollstore.schema.names import clean


def describe_space(space: spaces.Space) -> dict[str, Any]:
    """A space as JSON data, with the keys that Minari uses. Bounds that are all equal are given once."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "subspaces": {str(key): describe_space(part) for key, part in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "subspaces": [describe_space(part) for part in space]}
    if isinstance(space, spaces.Box):
        low, high = (
            b.flat[0].item() if b.size and (b == b.flat[0]).all() else b.tolist() for b in (space.low, space.high)
        )
        return {"type": "Box", "dtype": str(space.dtype), "shape": list(space.shape), "low": low, "high": high}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "dtype": str(space.dtype), "start": int(space.start), "n": int(space.n)}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "dtype": str(space.dtype),
            "nvec": space.nvec.tolist(),
            "start": space.start.tolist(),
        }
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n if isinstance(space.n, int) else list(space.shape)}
    if isinstance(space, spaces.Text):
        return {
            "type": "Text",
            "max_length": space.max_length,
            "min_length": space.min_length,
            "charset": space.characters,
        }
    raise InputError(
        f"cannot record the space {type(space).__name__}: "
        "Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict and Tuple can be"
    )


def describe_env(env: gymnasium.Env | gymnasium.vector.VectorEnv) -> dict[str, Any]:
    """The facts that a recording adds to its store."""
    prefix = "single_" if isinstance(env, gymnasium.vector.VectorEnv) else ""
    facts: dict[str, Any] = {
        name: describe_space(getattr(env, prefix + name)) for name in ("observation_space", "action_space")
    }
    interval = getattr(env.unwrapped, "dt", None)
    if fps := 1 / interval if isinstance(interval, float) and interval > 0 else env.metadata.get("render_fps"):
        facts["fps"] = round(float(fps), 6)
    if spec := env.spec:
        wrappers = [wrapper.name for wrapper in spec.additional_wrappers]
        described = {
            "id": spec.id,
            "max_episode_steps": spec.max_episode_steps,
            "kwargs": spec.kwargs,
            "wrappers": wrappers,
        }
        facts["env_spec"] = json.loads(json.dumps(described, default=lambda value: type(value).__name__, skipkeys=True))
    return facts


def _with_bounds(space: Mapping[str, Any], change: Callable[[Any, Mapping[str, Any]], Any]) -> dict[str, Any]:
    parts = space.get("subspaces")
    if isinstance(parts, Mapping):
        return {**space, "subspaces": {key: _with_bounds(part, change) for key, part in parts.items()}}
    if parts is not None:
        return {**space, "subspaces": [_with_bounds(part, change) for part in parts]}
    return {**space, **{key: change(space[key], space) for key in ("low", "high") if key in space}}


def compacted(space: Mapping[str, Any]) -> dict[str, Any]:
    """A space as Minari describes it, in the form of `describe_space`."""
    return _with_bounds(space, lambda bound, _: values.item() if len(values := np.unique(bound)) == 1 else bound)


def in_full(space: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse: Minari wants a bound for each element."""
    return _with_bounds(space, lambda bound, box: np.broadcast_to(bound, box["shape"]).tolist())


def leaf_spaces(name: str, space: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The spaces that hold values, by their fields' names. All but text have the `shape` of one entry."""
    parts = space.get("subspaces")
    if parts is None:
        shapes = {"Discrete": [], "MultiDiscrete": list(np.shape(space.get("nvec", 0)))}
        shapes["MultiBinary"] = np.ravel(space.get("n", 0)).tolist()
        return {name: {**space, "shape": shapes[space["type"]]} if space["type"] in shapes else space}
    pairs = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
    return {leaf: each for key, part in pairs for leaf, each in leaf_spaces(f"{name}/{clean(str(key))}", part).items()}
