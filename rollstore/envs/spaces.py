"""Gymnasium spaces and specs as plain data. Nothing read back from it is ever executed."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rollstore.schema.names import clean

ATARI_FRAMES_A_SECOND = 60
# The wrappers that take several steps for one, and the attribute that says how many. One is Stable-Baselines3's.
_REPEATING = {
    "AtariPreprocessing": "frame_skip",
    "MaxAndSkipObservation": "_skip",
    "MaxAndSkipEnv": "_skip",
    "RepeatAction": "num_repeats",
}
_INTEGER = {"type": "Box", "dtype": "int64", "shape": [], "low": 0, "high": np.inf}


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
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "stack": space.stack, "feature_space": describe_space(space.feature_space)}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else describe_space(space.edge_space)
        return {"type": "Graph", "node_space": describe_space(space.node_space), "edge_space": edges}
    if isinstance(space, spaces.OneOf):
        return {"type": "OneOf", "subspaces": [describe_space(part) for part in space.spaces]}
    return {"type": "Custom", "class": type(space).__name__}


def describe_spaces(env: gymnasium.Env | VectorEnv) -> dict[str, dict[str, Any]]:
    """The spaces of one environment's observation and action."""
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    return {name: describe_space(getattr(env, f"{prefix}{name}_space")) for name in ("observation", "action")}


def describe_agent(env: Any, agent: Any) -> dict[str, dict[str, Any]]:
    """The spaces of the observation and action of one agent of a PettingZoo environment."""
    return {name: describe_space(getattr(env, f"{name}_space")(agent)) for name in ("observation", "action")}


def _describe_game(env: Any) -> dict[str, Any]:
    by_agent = {
        str(agent): {f"{name}_space": space for name, space in describe_agent(env, agent).items()}
        for agent in getattr(env, "possible_agents", ())
    }
    first = next(iter(by_agent.values()), {})
    return dict(first) if all(own == first for own in by_agent.values()) else {"agent_spaces": by_agent}


def describe_env(env: Any) -> dict[str, Any]:
    """The facts that a recording adds to its store."""
    if not isinstance(env, gymnasium.Env | VectorEnv):
        return _describe_game(env)
    facts: dict[str, Any] = {f"{name}_space": space for name, space in describe_spaces(env).items()}
    if fps := _steps_a_second(env):
        facts["fps"] = round(fps, 6)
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


def _steps_a_second(env: gymnasium.Env | VectorEnv) -> float | None:
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return _steps_a_second(inner.envs[0])
    if isinstance(inner, AsyncVectorEnv):
        return _steps_a_second_in_workers(inner)
    if isinstance(inner, VectorEnv) and hasattr(inner, "ale"):  # It keeps its frameskip nowhere but in its spec.
        return ATARI_FRAMES_A_SECOND / env.spec.kwargs.get("frameskip", 4) if env.spec else None
    rate = _own_rate(lambda name: getattr(inner, name, None), env.metadata)
    layer: Any = env
    while rate and layer is not inner:
        for kind in type(layer).__mro__:
            if kind.__name__ in _REPEATING:
                rate /= getattr(layer, _REPEATING[kind.__name__])
                break
        layer = layer.env
    return rate


def _steps_a_second_in_workers(env: AsyncVectorEnv) -> float | None:
    def attribute(name: str) -> Any:
        return env.get_attr(name)[0] if all(env.call("has_wrapper_attr", name)) else None

    rate, layers = _own_rate(attribute, env.metadata), env.call("__str__")[0].split("<")
    for name in {_REPEATING[layer] for layer in layers if layer in _REPEATING}:
        rate = rate and rate / attribute(name)
    return rate


def _own_rate(attribute: Callable[[str], Any], metadata: Mapping[str, Any]) -> float | None:
    """Steps a second without wrappers. Atari's `render_fps` is only the speed at which its window is drawn."""
    if attribute("_game") and (frameskip := attribute("_frameskip")):
        # A pair is the range from which each step's number of frames is drawn.
        return ATARI_FRAMES_A_SECOND / float(np.mean(range(*frameskip)) if isinstance(frameskip, tuple) else frameskip)
    if isinstance(interval := attribute("dt"), float) and interval > 0:
        return 1 / interval
    return float(metadata.get("render_fps") or 0) or None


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


def parts_of(space: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]] | None:
    """The spaces directly inside a Dict, Tuple, OneOf or Graph, by key. A graph is three stacked sequences."""
    if "node_space" in space:
        rows = {"nodes": space["node_space"], "edges": space["edge_space"], "edge_links": _INTEGER | {"shape": [2]}}
        return {key: {"type": "Sequence", "stack": True, "feature_space": row} for key, row in rows.items() if row}
    parts = space.get("subspaces")
    if parts is None or isinstance(parts, Mapping):
        return parts
    numbered = {str(number): part for number, part in enumerate(parts)}
    return {"index": _INTEGER} | numbered if space["type"] == "OneOf" else numbered


def leaf_spaces(name: str, space: Mapping[str, Any], is_ragged: bool = False) -> dict[str, Mapping[str, Any]]:
    """The spaces that hold values, by their fields' names. All but text and custom ones have the `shape` of one entry.

    Those inside a sequence are marked `ragged`, and have the shape of one row.
    """
    if feature := space.get("feature_space"):
        if not is_ragged:
            return leaf_spaces(name, feature, True)
        return leaf_spaces(f"{name}/lengths", _INTEGER, True) | leaf_spaces(f"{name}/values", feature, True)
    if (parts := parts_of(space)) is not None:
        nested = (leaf_spaces(f"{name}/{clean(str(key))}", part, is_ragged) for key, part in parts.items())
        return {leaf: each for leaves in nested for leaf, each in leaves.items()}
    shapes = {"Discrete": [], "MultiDiscrete": list(np.shape(space.get("nvec", 0)))}
    shapes["MultiBinary"] = np.ravel(space.get("n", 0)).tolist()
    leaf = {**space, "shape": shapes[space["type"]]} if space["type"] in shapes else space
    return {name: {**leaf, "ragged": True} if is_ragged else leaf}


def is_fixed(space: Mapping[str, Any]) -> bool:
    """Whether all values of a space have the same parts, so that no Sequence, Graph or OneOf is in it."""
    return space["type"] not in ("Sequence", "Graph", "OneOf") and all(map(is_fixed, (parts_of(space) or {}).values()))


def dtype_of(space: Mapping[str, Any]) -> np.dtype | None:
    """The dtype of a space that holds values, unless they are text or only they can tell."""
    return None if space["type"] in ("Text", "Custom") else np.dtype(space.get("dtype", "int8"))


def may_be_picture(space: Mapping[str, Any]) -> bool:
    """Pixels are declared as a Box that goes up to 255. A lower bound counts symbols."""
    if space["type"] == "Custom":
        return True
    return space["type"] == "Box" and bool(np.all(np.asarray(space["high"]) >= 255))
