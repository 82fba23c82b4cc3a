"""One episode of a Gymnasium environment, or one game of PettingZoo's. Each loop yields between its steps."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollstore.envs.player import Player
from rollstore.envs.recorder import is_game


def play_once(env: Any, player: Player, seed: int) -> Iterator[None]:
    if not is_game(env):
        return _episode(env, player, seed)
    return (_in_turns if isinstance(env, sys.modules["pettingzoo"].AECEnv) else _in_parallel)(env, player, seed)


def _episode(env: Any, player: Player, seed: int) -> Iterator[None]:
    space = env.action_space
    space.seed(seed)
    player.seed(seed)
    observation, _ = env.reset(seed=seed)
    player.reset()
    while True:
        action, values = (env.action_space.sample(), {}) if player.policy is None else player.act(space, observation)
        observation, _, terminated, truncated, _ = env.step(action, **values)
        if terminated or truncated:
            return
        yield


class _Agents:
    """Chooses for the agents of one game."""

    def __init__(self, env: Any, player: Player, seed: int) -> None:
        self._env, self._player, self._seed = env, player, seed
        self._spaces: dict[Any, spaces.Space] = {}

    def act(self, agent: Any, observation: Any, info: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        if agent not in self._spaces:  # Agents may join at any time, and with equal seeds they would all act alike.
            self._spaces[agent] = self._env.action_space(agent)
            self._spaces[agent].seed(int(np.random.SeedSequence([self._seed, len(self._spaces)]).generate_state(1)[0]))
        space = self._spaces[agent]
        if self._player.policy is not None:
            return self._player.act(space, observation, agent)
        has_mask = isinstance(observation, Mapping) and "action_mask" in observation
        mask = (observation if has_mask else info).get("action_mask")
        if mask is not None and isinstance(space, spaces.Discrete):
            mask = np.asarray(mask, np.int8)
        return space.sample() if mask is None else space.sample(mask), {}


def _in_turns(env: Any, player: Player, seed: int) -> Iterator[None]:
    """A step is a move. The call that takes out an agent that is done is none."""
    player.seed(seed)
    env.reset(seed=seed)
    player.reset()
    agents, has_moved = _Agents(env, player, seed), False
    for agent in env.agent_iter():
        observation, _, terminated, truncated, info = env.last()
        if terminated or truncated:
            env.step(None)
            continue
        if has_moved:
            yield
        action, values = agents.act(agent, observation, info)
        env.step(action, **values)
        has_moved = True


def _in_parallel(env: Any, player: Player, seed: int) -> Iterator[None]:
    player.seed(seed)
    observations, infos = env.reset(seed=seed)
    player.reset()
    agents = _Agents(env, player, seed)
    while env.agents:
        actions, by_name = {}, dict[str, dict[Any, Any]]()
        for agent in env.agents:
            actions[agent], values = agents.act(agent, observations[agent], infos.get(agent, {}))
            for name, value in values.items():
                by_name.setdefault(name, {})[agent] = value
        observations, *_, infos = env.step(actions, **by_name)
        if env.agents:
            yield
