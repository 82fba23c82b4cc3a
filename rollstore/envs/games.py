"""Wrappers that write a PettingZoo environment to a store: an episode for each agent's life, and a group for a game."""

import atexit
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pettingzoo import AECEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from rollstore.envs.agents import ACTION_MASK, AgentSpaces, Life, summed
from rollstore.envs.episode import EnvEpisode
from rollstore.envs.flattening import own
from rollstore.envs.recording import Recording, with_frame
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, TEXT
from rollstore.write.sink import Sink

GAME_STEP, GLOBAL_STATE = "game_step", "global_state"


def game_recorder(
    env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool, global_state: bool
) -> "TurnRecorder | ParallelRecorder":
    if "agent" in attributes:
        raise InputError("the attribute 'agent' says which agent of the game an episode is of; give yours another name")
    kind = TurnRecorder if isinstance(env, AECEnv) else ParallelRecorder
    return kind(env, sink, attributes, infos, pixels, global_state)


class _GameRecording(Recording):
    """What the two wrappers share."""

    _recorded = frozenset({"observation", "action", "reward", "info", "agent", GAME_STEP, GLOBAL_STATE})

    def __init__(
        self, env: Any, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool, global_state: bool
    ) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._start(sink, {"source": getattr(env, "metadata", {}).get("name")} | attributes, infos, pixels)
        self._spaces, self._has_state = AgentSpaces(env, sink.catalog), global_state
        self._lives: dict[Any, Life] = {}
        self._owed: dict[Any, Any] = {}  # each agent's rewards that no step has yet
        self._game: dict[str, Any] | None = None  # the attributes of its episodes
        self._first_id: int | None = None
        self._steps = 0

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        self._sink.check()
        self._end_game()
        self._attached, self._owed, self._steps = {}, {}, 0
        self._spaces.forget()
        result = self.env.reset(seed=seed, options=options)
        # No other writer of the store gets this id, so it can name the game.
        self._first_id = self._sink.next_id() if self._first_id is None else self._first_id
        groups = self._sink.catalog.known.get("group_id")
        group = str(self._first_id) if groups and groups.codec == TEXT else self._first_id
        self._game = {"group_id": group} | self.attributes | ({} if seed is None else {"seed": seed})
        return result

    def _end_game(self) -> None:
        lives, self._lives, self._game = self._lives, {}, None
        _for_each(lives.values(), lambda life: life.episode.finish())

    def _check_running(self) -> None:
        if self._game is None:
            raise InputError("step() was called outside a game, so it cannot be recorded; call reset() first")

    def _overview(self) -> tuple[Any, dict[str, Any]]:
        """The frame and the flat state, as far as they are wanted."""
        try:
            state = names.flatten({GLOBAL_STATE: self.env.state()}) if self._has_state else {}
        except (NotImplementedError, TypeError) as error:  # Some games keep a dict under that name.
            raise InputError(f"global_state needs an environment that has state(): {error}") from error
        for name in state:
            self._sink.catalog.suggest(name, OBSERVATION)
        return self.env.render() if self._pixels else None, state

    def _flat(self, agent: Any, observation: Any) -> dict[str, Any]:
        observations = self._spaces.of(agent)[0]
        return dict.fromkeys(observations.leaves) if observation is None else observations(observation)

    def _arrive(
        self,
        agent: Any,
        seen: dict[str, Any],
        overview: tuple[Any, dict[str, Any]],
        ends: tuple[Any, Any],
        info: Mapping[str, Any],
    ) -> None:
        """An agent observes, which begins its life or completes its last step. ends: terminated and truncated."""
        frame, state = overview
        seen = with_frame(seen | state, frame)
        if info.get("action_mask") is not None and not any(name.startswith(ACTION_MASK) for name in seen):
            self._spaces.expect_masks()
            seen |= names.flatten({ACTION_MASK: info["action_mask"]})
        life = self._lives.get(agent) or self._born(agent, seen, info)
        try:
            reward = self._owed.pop(agent, 0.0) if life.move or any(ends) else None
            life.observe(seen, reward, bool(ends[0]), bool(ends[1]), info)
        finally:
            if not life.episode.is_open:
                del self._lives[agent]

    def _born(self, agent: Any, seen: dict[str, Any], info: Mapping[str, Any]) -> Life:
        attributes = {**(self._game or {}), "agent": str(agent)}
        episode = EnvEpisode(self._sink, attributes, seen, info if self._infos else None)
        if episode.id is None:
            episode.id, self._first_id = self._first_id, None
        self._lives[agent] = Life(episode, self._infos)
        return self._lives[agent]

    def _move(self, agent: Any, action: Any, fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What an agent's next step will hold, checked while the environment has not yet moved."""
        if fields:
            self._lives[agent].episode.admit(fields)
        actions = self._spaces.of(agent)[1]
        acted = dict.fromkeys(actions.leaves) if action is None else actions.copied(action)
        return acted | {GAME_STEP: self._steps}, fields

    def _owe(self, rewards: Mapping[Any, Any], agents: Iterable[Any]) -> None:
        for agent in agents:
            if agent in rewards:
                self._owed[agent] = summed(self._owed.get(agent), rewards[agent])


class ParallelRecorder(_GameRecording, BaseParallelWrapper):
    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = result = self._reset(seed, options)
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
        present = dict.fromkeys([*moves, *self.env.agents, *(agent for agent in observations if agent in before)])
        self._owe(rewards, present)
        observing = [agent for agent in present if agent in moves or agent in observations]
        self._observe_all(observing, observations, terminations, truncations, infos)
        return result

    def _observe_all(
        self,
        agents: list[Any],
        observations: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> None:
        overview, remaining = self._overview(), set(self.env.agents)

        def observe(agent: Any) -> None:
            ends = terminations.get(agent, False), truncations.get(agent, False)
            self._arrive(agent, self._flat(agent, observations.get(agent)), overview, ends, infos.get(agent, {}))
            if agent not in remaining and agent in self._lives:  # It has left without a word.
                self._lives.pop(agent).episode.finish()

        _for_each(agents, observe)


class TurnRecorder(_GameRecording, BaseWrapper):
    """An agent's step lasts from one of its turns to the next, and its reward is all that it gets meanwhile."""

    _shown: dict[str, Any] | None = None  # what the agent whose turn it is has observed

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
        self._owe(self.env.rewards, present | self._lives.keys())
        if gone := [agent for agent in self._lives if agent not in present]:
            self._see_off(gone)
        return None

    def _take_turn(self, agent: Any, overview: tuple[Any, dict[str, Any]]) -> None:
        env = self.env
        seen = self._shown if agent == env.agent_selection else None
        seen = seen or self._flat(agent, env.observe(agent) if agent in env.agents else None)
        ends = env.terminations.get(agent, False), env.truncations.get(agent, False)
        self._arrive(agent, seen, overview, ends, env.infos.get(agent, {}))

    def _see_off(self, agents: list[Any]) -> None:
        """Complete the last steps of agents that will have no further turn."""
        overview = self._overview()

        def see_off(agent: Any) -> None:
            self._take_turn(agent, overview)
            if agent in self._lives:
                self._lives.pop(agent).episode.finish()

        _for_each(agents, see_off)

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
            self._shown = None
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


def _for_each(items: Iterable[Any], act: Callable[[Any], None]) -> None:
    """One agent's bad value does not cost the others their steps."""
    refused = None
    for item in items:
        try:
            act(item)
        except InputError as error:
            refused = refused or error
    if refused:
        raise refused
