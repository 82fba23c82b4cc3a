"""Wrappers that write everything a PettingZoo environment does to a store."""

import atexit
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from pettingzoo import AECEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from rollstore.envs.flattening import own
from rollstore.envs.game import GameRecording, for_each
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.write.sink import Sink


def game_recorder(
    env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool, global_state: bool
) -> "TurnRecorder | ParallelRecorder":
    if "agent" in attributes:
        raise InputError("the attribute 'agent' says which agent of the game an episode is of; give yours another name")
    kind = TurnRecorder if isinstance(env, AECEnv) else ParallelRecorder
    return kind(env, sink, attributes, infos, pixels, global_state)


class ParallelRecorder(GameRecording, BaseParallelWrapper):
    _listed: set[Any]  # the keys of the latest observations
    _met: set[Any]  # the agents that have been in this game

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = result = self._reset(seed, options)
        self._listed, self._met = set(observations), set()
        self._observe_all([agent for agent in self.env.agents if agent in observations], observations, {}, {}, infos)
        return result

    def _shared_out(self, fields: dict[str, Any]) -> dict[Any, dict[str, Any]]:
        shared: dict[Any, dict[str, Any]] = {}
        for name, values in fields.items():
            if not isinstance(values, Mapping | None):
                raise InputError(f"field {name!r}: expected a dict with a value for each agent")
            for agent, value in (values or {}).items():
                if agent not in self._lives and agent not in getattr(self.env, "possible_agents", ()):
                    raise InputError(f"field {name!r}: expected a dict by agent, but {agent!r} is not in the game")
                shared.setdefault(agent, {})[name] = value
        return shared

    def step(self, actions: Mapping[Any, Any], **fields: Any) -> Any:
        """fields: the policy's values for this step, such as `log_prob`, each a dict by agent as the actions are."""
        attached = self._take_attached(fields)
        self._check_running()
        moves = {agent: self._move(agent, actions.get(agent), attached.get(agent, {})) for agent in self._lives}
        before = set(self.env.agents)
        observations, rewards, terminations, truncations, infos = result = self.env.step(actions)
        self._steps += 1
        for agent, move in moves.items():
            self._lives[agent].move = move
        # The dicts may also have keys that are no agents, and agents that have long been dead.
        new = observations.keys() - self._listed
        before |= {agent for agent in new if terminations.get(agent) or truncations.get(agent)}  # They came and went.
        present = dict.fromkeys([*moves, *self.env.agents, *(agent for agent in observations if agent in before)])
        self._listed = set(observations)
        self._met.update(present)
        observing = [agent for agent in present if agent in moves or agent in observations]
        try:
            self._owe(rewards, present)
            self._observe_all(observing, observations, terminations, truncations, infos)
        finally:  # An agent may leave without a word. And once a step is lost, the next would not follow the last.
            remaining = set(self.env.agents)
            self._cut_short(agent for agent, life in self._lives.items() if life.move or agent not in remaining)
        for agent in rewards.keys() - present.keys():
            if agent in self._met and any(map(np.any, names.flatten({"reward": rewards[agent]}).values())):
                warnings.warn(
                    f"agent {agent!r} got a reward after its episode had ended; it is not stored", stacklevel=2
                )
        return result

    def _observe_all(
        self,
        agents: list[Any],
        observations: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> None:
        overview = self._overview()

        def observe(agent: Any) -> None:
            ends = terminations.get(agent, False), truncations.get(agent, False)
            self._arrive(agent, self._flat(agent, observations.get(agent)), overview, ends, infos.get(agent, {}))

        for_each(agents, observe)


class TurnRecorder(GameRecording, BaseWrapper):
    """An agent's step lasts from one of its turns to the next, and its reward is all that it gets meanwhile."""

    _shown: dict[str, Any] | None = None  # what the agent whose turn it is has observed
    _done: frozenset[Any] = frozenset()  # the agents whose end is recorded, but who have not yet been taken out

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._reset(seed, options)
        atexit.unregister(self._leave)
        atexit.register(self._leave)  # after the sink's own, so it runs first

    def observe(self, agent: Any) -> Any:
        """Observing again might give other noise, so what the policy saw is kept."""
        observation = self.env.observe(agent)
        if self._game is not None and agent == self.env.agent_selection:
            self._shown = {name: own(value) for name, value in self._flat(agent, observation).items()}
        return observation

    def step(self, action: Any, **fields: Any) -> None:
        """fields: the policy's values for this move, such as `log_prob` and `value`."""
        attached = self._take_attached(fields)
        self._check_running()
        if not self.env.agents:
            return self.env.step(action)
        agent = self.env.agent_selection
        self._take_turn(agent, self._overview())
        move = self._move(agent, action, attached.get(0, {})) if agent in self._lives else None
        self.env.step(action)
        self._shown = None
        if move:  # Else it was the step that takes a dead agent out.
            self._lives[agent].move = move
            self._steps += 1
        present = set(self.env.agents)
        self._done &= present
        try:
            self._owe(self.env.rewards, present | self._lives.keys())
        except InputError:  # The steps that are under way would lack this reward.
            self._owed = {}
            self._cut_short(self._lives)
            raise
        if gone := [agent for agent in self._lives if agent not in present]:
            self._see_off(gone)
        return None

    def _take_turn(self, agent: Any, overview: tuple[Any, dict[str, Any]]) -> None:
        env = self.env
        ends = env.terminations.get(agent, False), env.truncations.get(agent, False)
        if any(ends) and agent in self._done:
            return
        seen = self._shown if agent == env.agent_selection else None
        seen = seen or self._flat(agent, env.observe(agent) if agent in env.agents else None)
        self._done = self._done | {agent} if any(ends) else self._done - {agent}
        self._arrive(agent, seen, overview, ends, env.infos.get(agent, {}))

    def _see_off(self, agents: list[Any]) -> None:
        """Complete the last steps of agents that will have no further turn."""
        try:
            for_each(agents, partial(self._take_turn, overview=self._overview()))
        finally:
            self._cut_short(agents)

    def _end_game(self) -> None:
        """Many loops stop at the first agent that is done, so the others' ends and rewards are still to be read."""
        try:
            if self._game is not None and self._steps:
                dead = [
                    agent for agent in self.env.agents if self.env.terminations[agent] or self.env.truncations[agent]
                ]
                if agents := list(dict.fromkeys([*self._lives, *dead])):
                    self._see_off(agents)
        finally:
            self._shown, self._done = None, frozenset()
            super()._end_game()

    def _leave(self) -> None:
        atexit.unregister(self._leave)
        if not self._sink.closed and not self._sink.is_forked:
            self._end_game()

    def close(self, **kwargs: Any) -> None:
        try:
            self._leave()
        finally:
            super().close(**kwargs)
