"""The agents of a game: which fields each one's values go to, and its life as an episode."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.envs.episode import EnvEpisode
from rollstore.envs.flattening import Flattener, declare_ragged
from rollstore.envs.spaces import describe_agent, leaf_spaces
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.values import as_array, as_reward
from rollstore.write.catalog import Catalog

ACTION_MASK = "observation/action_mask"


class AgentSpaces:
    """Agents share a field where they can. It is ragged if only the first dimension differs between them.

    If more differs, each has a field of its own, such as `action/speaker_0`.
    """

    def __init__(self, env: Any, catalog: Catalog) -> None:
        self._env, self._catalog = env, catalog
        self._known: dict[Any, tuple[Flattener, Flattener]] = {}
        self._shapes: dict[str, Any] = {}
        self._apart: set[str] = set()
        self._is_listed = hasattr(env, "possible_agents")
        self._expects_masks = False
        forms = defaultdict(set)
        for agent in getattr(env, "possible_agents", ()):
            for root, space in describe_agent(env, agent).items():
                for name, leaf in leaf_spaces(root, space).items():
                    forms[name].add((tuple(leaf["shape"]) if "shape" in leaf else None, leaf.get("ragged", False)))
        for name in [name for name in forms if len(forms[name]) > 1]:
            rows = {shape if is_ragged else shape[1:] if shape else None for shape, is_ragged in forms[name]}
            if len(rows) == 1 and None not in rows:
                declare_ragged(catalog, name)
            else:
                self._apart.add(name)

    def of(self, agent: Any) -> tuple[Flattener, Flattener]:
        """The flatteners of an agent's observations and actions."""
        if agent not in self._known:
            renames = {name: f"{name}/{names.clean(str(agent))}" for name in self._apart}
            spaces = describe_agent(self._env, agent)
            observations, actions = (Flattener(name, spaces[name], self._catalog, renames) for name in spaces)
            self._check(agent, observations.leaves | actions.leaves)
            self._known[agent] = observations, actions
        return self._known[agent]

    def expect_masks(self) -> None:
        """Infos bring action masks, which no space describes. They are as wide as each agent's choice of actions."""
        if self._is_listed and not self._expects_masks:
            spaces = [self._env.action_space(agent) for agent in self._env.possible_agents]
            declare_ragged(self._catalog, ACTION_MASK, any(space != spaces[0] for space in spaces))
        self._expects_masks = True

    def forget(self) -> None:
        """Agents that are made up as a game goes on are many, and a name may have other spaces in the next game."""
        if not self._is_listed:
            self._known.clear()

    def _check(self, agent: Any, leaves: Mapping[str, Mapping[str, Any]]) -> None:
        for name, leaf in leaves.items():
            shape = leaf.get("shape")
            if shape and not self._catalog.is_ragged(name) and self._shapes.setdefault(name, shape) != shape:
                raise InputError(
                    f"field {name!r} has the shape {tuple(shape)} for agent {agent!r}, but {tuple(self._shapes[name])} "
                    "for another, and the environment has no possible_agents to tell that in advance. "
                    f"Record into a new store with fields={{{name!r}: Field(ragged=True)}}"
                )


class Life:
    """One agent from its first observation to its last. A step is complete once the agent observes again."""

    def __init__(self, episode: EnvEpisode, has_infos: bool) -> None:
        self.episode, self._has_infos = episode, has_infos
        self.move: tuple[dict[str, Any], dict[str, Any]] | None = None  # the flat action, and the policy's values

    def observe(
        self, seen: dict[str, Any], reward: Any, terminated: bool, truncated: bool, info: Mapping[str, Any]
    ) -> None:
        """reward: all that the agent has got since its last complete step."""
        episode, move, self.move = self.episode, self.move, None
        if move:
            acted, fields = move
            masks = {name: seen.get(name) for name in (*seen, *episode.tracks) if name.startswith(ACTION_MASK)}
            values = episode.with_optional(fields | masks) | seen | acted
            episode.env_step(values, reward, terminated, truncated, info if self._has_infos else None)
        elif (terminated or truncated) and not episode.steps:  # It never had a turn, but it has a return.
            total = {} if isinstance(reward, Mapping) else {"total_reward": float(np.sum(reward))}
            episode.finish(terminated, truncated, **total)
        elif terminated or truncated:
            episode.finish(terminated, truncated)


def summed(earlier: Any, reward: Any) -> Any:
    """A copy of a reward, added to those before it if there are any. It may be a vector, or a dict of parts."""
    if isinstance(reward, Mapping):
        earlier = earlier or {}
        return {**earlier, **{key: summed(earlier.get(key), part) for key, part in reward.items()}}
    reward = as_reward(reward)
    reward = reward if isinstance(reward, float) else as_array(reward)[0].copy()
    return reward if earlier is None else earlier + reward
