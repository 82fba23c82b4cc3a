"""`record`: the wrapper that suits an environment."""

import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from rollstore.envs.spaces import describe_env
from rollstore.envs.wrappers import Recorder, VectorRecorder, autoreset_mode
from rollstore.schema.errors import InputError
from rollstore.schema.field import Field
from rollstore.store import Store, database_of
from rollstore.write.sink import Sink


def record(
    env: Any,
    store: Store,
    *,
    fields: Mapping[str, Field] | None = None,
    infos: bool = False,
    pixels: bool = False,
    global_state: Any = None,
    **attributes: Any,
) -> Any:
    """Wrap an environment so that its episodes are stored, and return the wrapper.

    The wrapper's `step` also takes the policy's values, as in `env.step(action, log_prob=log_prob)`.

    Args:
        env: A Gymnasium environment or vector environment, or a parallel or turn-based one of PettingZoo.
        store: The store to add to, from `open`.
        fields: A `Field` by name, for the fields that are to be stored in a particular way.
        infos: Keep the info dicts too.
        pixels: Keep what `render()` returns, as `observation/pixels`. It needs `render_mode="rgb_array"`.
        global_state: If true, keep what a PettingZoo environment's `state()` returns, beside each observation. For a
            Gymnasium environment it is an attribute like any other.
        **attributes: Values for every episode, such as `policy_version`.
    """
    check_recordable(env, pixels)
    if global_state is not None and not is_game(env):
        attributes["global_state"], global_state = global_state, None
    sink = Sink(database_of(store), fields, describe_env(env))
    try:
        return recorder_for(env, sink, attributes, infos, pixels, bool(global_state))
    except BaseException:
        sink.stop()
        raise


def is_game(env: Any) -> bool:
    """Whether it is a PettingZoo environment. Whoever has made one has imported that package."""
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.AECEnv | zoo.ParallelEnv)


def check_recordable(env: Any, pixels: bool) -> None:
    if not isinstance(env, gymnasium.Env | VectorEnv) and not is_game(env):
        raise InputError(
            f"expected a Gymnasium Env or VectorEnv, or a PettingZoo AECEnv or ParallelEnv, got {type(env).__name__}"
        )
    if pixels and getattr(env, "render_mode", None) != "rgb_array":
        raise InputError("recording pixels needs an environment made with render_mode='rgb_array'")
    if pixels and isinstance(env, VectorEnv) and autoreset_mode(env) == AutoresetMode.SAME_STEP:
        raise InputError(
            "recording pixels needs another autoreset mode: SAME_STEP resets before the last frame is drawn"
        )


def recorder_for(
    env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool, global_state: bool = False
) -> Any:
    if not is_game(env):
        return (VectorRecorder if isinstance(env, VectorEnv) else Recorder)(env, sink, attributes, infos, pixels)
    from rollstore.envs.zoo import game_recorder  # It needs PettingZoo.

    return game_recorder(env, sink, attributes, infos, pixels, global_state)
