"""A game as episodes: one for each agent's life, and all in one group."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rollstore.envs.agents import ACTION_MASK, AgentSpaces, Life, summed
from rollstore.envs.episode import EnvEpisode
from rollstore.envs.recording import Recording, with_frame
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, TEXT
from rollstore.write.sink import Sink

GAME_STEP, GLOBAL_STATE = "game_step", "global_state"


class GameRecording(Recording):
    """What the wrappers of parallel and of turn-based games share."""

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
        self._game = None
        self._cut_short(self._lives)

    def _cut_short(self, agents: Iterable[Any]) -> None:
        """Keep the complete steps of those that are still alive, as neither terminated nor truncated."""
        lives = [self._lives.pop(agent) for agent in list(agents) if agent in self._lives]
        for_each(lives, lambda life: life.episode.finish())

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


def for_each(items: Iterable[Any], act: Callable[[Any], None]) -> None:
    """One agent's bad value does not cost the others their steps."""
    refused = None
    for item in items:
        try:
            act(item)
        except InputError as error:
            refused = refused or error
    if refused:
        raise refused
