import copy
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.test.example_envs import (
    generated_agents_env_action_mask_info_v0,
    generated_agents_env_cust_agentid_v0,
    generated_agents_env_v0,
    generated_agents_parallel_v0,
)
from pettingzoo.utils import parallel_to_aec

import rollstore as rs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo")
RAGGED = {"observation": rs.Field(ragged=True)}  # PettingZoo's generated agents each have a size of their own.


class Relay(ParallelEnv):
    """Agent a lives for the steps 0 and 1, and b for 1 and 2. Every observation is in the same buffer."""

    metadata, render_mode, possible_agents = {"name": "relay"}, "rgb_array", ("a", "b")

    def __init__(self, **actions):
        self.actions, self.buffer = actions, np.zeros(3, np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2 if agent == "a" else 3,))

    def action_space(self, agent):
        return self.actions.get(agent, spaces.Discrete(2))

    def reset(self, seed=None, options=None):
        self.agents, self.buffer[:] = ["a"], 0
        return {"a": self.buffer[:2]}, {"a": {}}

    def step(self, actions):
        self.buffer += 1
        time = int(self.buffer[0])
        present, self.agents = ["b"] if time == 3 else ["a", "b"], [["a", "b"], ["b"], []][time - 1]
        seen = {agent: self.buffer[: 2 if agent == "a" else 3] for agent in present}
        ended = {agent: (agent, time) == ("a", 2) for agent in present}
        infos = {agent: {"action_mask": np.int8([1, time % 2]), "time": time} for agent in present}
        return seen, dict.fromkeys(present, time), ended, dict.fromkeys(present, time == 3), infos

    def state(self):
        return self.buffer * 10

    def render(self):
        return np.full((8, 8, 3), self.buffer[0], np.uint8)


def play_relay(env):
    env.reset(seed=3)
    while env.agents:
        actions = {agent: env.action_space(agent).sample() for agent in env.agents}
        env.step(actions, value={agent: float(ord(agent)) for agent in env.agents})


def lives(store):
    """What `play_turns` and `play_at_once` note, from the store."""
    found = {}
    for episode in store.select():
        steps = {
            name: np.asarray(episode.get(name, [])).tolist() for name in ("action", "reward", "game_step", "value")
        }
        seen = [
            np.asarray(each).tolist() for each in episode.get("observation/observation", episode.get("observation"))
        ]
        ends = episode["terminated"], episode["truncated"]
        found[episode["seed"], episode["agent"]] = steps | {"seen": seen, "ends": ends, "sum": episode["total_reward"]}
    return found


def new_life():
    return {name: [] for name in ("action", "reward", "game_step", "value", "seen")} | {"sum": 0}


def play_turns(env, seeds):
    """The loop of PettingZoo's manual, with each reward as `last` gives it."""
    noted = defaultdict(new_life)
    for seed in seeds:
        env.reset(seed=seed)
        moves = 0
        for agent in env.agent_iter():
            seen, reward, *ends, info = env.last()
            mask, seen = (seen["action_mask"], seen["observation"]) if isinstance(seen, dict) else (None, seen)
            life = noted[seed, str(agent)]
            life["sum"] += reward
            if life["action"]:
                life["reward"].append(life["sum"] - sum(life["reward"]))
            life["seen"].append(np.asarray(seen).tolist())
            if any(ends):
                life["ends"] = tuple(ends)
                env.step(None)
                continue
            action = env.action_space(agent).sample(info.get("action_mask", mask))
            for name, value in {"action": action, "game_step": moves, "value": moves / 2}.items():
                life[name].append(value)
            env.step(action, value=moves / 2)
            moves += 1
    return noted


def play_at_once(env, seeds):
    noted = defaultdict(new_life)
    for seed in seeds:
        for agent, seen in env.reset(seed=seed)[0].items():
            noted[seed, agent]["seen"].append(np.asarray(seen).tolist())
        step = 0
        while env.agents and step < 40:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            seen, rewards, *ends, _ = env.step(actions, value=dict.fromkeys(actions, step / 2))
            for agent in seen:
                life = noted[seed, agent]
                life["sum"] += rewards[agent]
                life["seen"].append(np.asarray(seen[agent]).tolist())
                life["ends"] = ends[0][agent], ends[1][agent]
                if agent in actions:
                    life["reward"].append(life["sum"] - sum(life["reward"]))
                    for name, value in {"action": actions[agent], "game_step": step, "value": step / 2}.items():
                        life[name].append(value)
            step += 1
    return {key: life for key, life in noted.items() if life["action"] or any(life["ends"])}


@pytest.mark.parametrize(
    ("make", "fields", "play"),
    [
        (tictactoe.env, None, play_turns),
        (lambda: rps.env(max_cycles=4), None, play_turns),
        (lambda: generated_agents_env_v0.raw_env(max_cycles=30), RAGGED, play_turns),
        (lambda: generated_agents_env_action_mask_info_v0.raw_env(max_cycles=4), "masks", play_turns),
        (lambda: generated_agents_env_cust_agentid_v0.raw_env(max_cycles=4), RAGGED, play_turns),
        (lambda: rps.parallel_env(max_cycles=4), None, play_at_once),
        (generated_agents_parallel_v0.parallel_env, RAGGED, play_at_once),
    ],
)
def test_each_life_is_what_its_agent_saw(store, make, fields, play):
    with rs.record(make(), store, fields=fields and RAGGED) as env:
        noted = play(env, [0, 1])
    assert lives(store) == noted
    assert len({(episode["seed"], episode["group_id"]) for episode in store.select()}) == 2
    assert len({episode["group_id"] for episode in store.select()}) == 2
    assert len(rs.Transitions(store.select())) == sum(len(life["action"]) for life in noted.values())
    if fields == "masks":
        acted = store.episode(0)
        assert all(
            mask[action] for mask, action in zip(acted["observation/action_mask"], acted["action"], strict=False)
        )
    assert not store.verify()


def test_the_wrappers_pass_pettingzoos_own_tests(store, tmp_path):
    with rs.record(tictactoe.env(), store, infos=True) as env:
        api_test(env, num_cycles=20)
    other = rs.open(tmp_path / "other", create=True)
    with rs.record(generated_agents_parallel_v0.parallel_env(max_cycles=9), other, fields=RAGGED) as env:
        parallel_api_test(env, num_cycles=20)
    assert len(store) > 2 and len(other) > 9


def test_agents_that_come_and_go(store):
    with rs.record(Relay(), store, global_state=True, pixels=True, infos=True, task="run") as env:
        play_relay(env)
    a, b = store.select()
    assert (a["agent"], a["terminated"], a["reward"].tolist(), a["game_step"].tolist()) == ("a", True, [1, 2], [0, 1])
    assert (b["agent"], b["truncated"], b["reward"].tolist(), b["game_step"].tolist()) == ("b", True, [3, 3], [1, 2])
    assert a["group_id"] == b["group_id"] == a["id"]
    assert (b["source"], b["task"], b["seed"], b["value"].tolist()) == ("relay", "run", 3, [98, 98])
    assert a["observation/action_mask"].tolist() == [[None, None], [1, 1], [1, 0]]
    assert b["observation/pixels"][:, 0, 0, 0].tolist() == [1, 2, 3]
    assert store.facts["agent_spaces"]["b"]["observation_space"]["shape"] == [3]
    batch = rs.Transitions(store.select(), fields=["observation", "global_state"]).at([[a["id"], 1], [b["id"], 0]])
    assert batch["next_observation"].tolist() == [[2, 2, 0], [2, 2, 2]]
    assert batch["observation_mask"].tolist() == [[True, True, False], [True, True, True]]
    assert batch["next_global_state"].tolist() == [[20] * 3] * 2


def test_agents_of_unlike_spaces_have_fields_of_their_own(store):
    with rs.record(Relay(b=spaces.Box(0, 1, (4,))), store) as env:
        play_relay(env)
    a, b = store.select()
    assert (a["action/a"].shape, b["action/b"].shape) == ((2,), (2, 4))


def test_masks_are_as_wide_as_each_agents_choice(store):
    class Wider(Relay):
        def step(self, actions):
            *rest, infos = super().step(actions)
            return *rest, {agent: {"action_mask": np.ones(self.action_space(agent).n, np.int8)} for agent in infos}

    with rs.record(Wider(b=spaces.Discrete(5)), store) as env:
        play_relay(env)
    assert [len(episode["observation/action_mask"][-1]) for episode in store.select()] == [2, 5]


def test_unlisted_agents_of_unlike_shapes_are_told_what_to_declare(store):
    advice = r"fields=\{'observation': Field\(ragged=True\)\}"
    with (
        rs.record(generated_agents_parallel_v0.parallel_env(), store) as env,
        pytest.raises(rs.InputError, match=advice),
    ):
        env.reset(seed=0)


@pytest.mark.parametrize("ending", ["reset", "close"])
def test_a_loop_that_skips_the_dead_steps_loses_no_reward(store, ending):
    with rs.record(tictactoe.env(), store) as env:
        env.reset()
        for action in (0, 3, 1, 4, 2):
            env.step(action)
        getattr(env, ending)()
    found = [(each["agent"], each["reward"].tolist(), each["terminated"]) for each in store.select()]
    assert found == [("player_1", [0, 0, 1], True), ("player_2", [0, -1], True)]


def test_a_program_that_never_closes_keeps_the_last_moves(tmp_path):
    program = """if True:
        import sys, rollstore as rs
        from pettingzoo.classic.tictactoe import tictactoe
        env = rs.record(tictactoe.env(), rs.open(sys.argv[1], create=True))
        env.reset()
        for action in (0, 3, 1, 4, 2):
            env.step(action)
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "store"], check=True, timeout=100)
    assert [episode["total_reward"] for episode in rs.open(tmp_path / "store").select()] == [1, -1]


def test_an_agent_that_never_has_a_turn_has_a_return(store):
    class Forfeit(tictactoe.raw_env):
        def step(self, action):
            if action is None:
                return self._was_dead_step(action)
            self.rewards, self.terminations = {"player_1": -1, "player_2": 1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()

    with rs.record(Forfeit(), store, infos=True) as env:
        noted = play_turns(env, [0])
    assert lives(store) == noted
    assert [(each["length"], each["total_reward"]) for each in store.select()] == [(1, -1), (0, 1)]
    assert [item["reward"] for item in rs.Transitions(store.select())] == [-1]


def test_a_game_that_is_cut_within_a_cycle_counts_each_reward_once(store):
    with rs.record(parallel_to_aec(Relay()), store) as env:
        env.reset()
        env.step(0)
        env.step(0)
    (episode,) = store.select()
    assert (episode["reward"].tolist(), episode["terminated"], episode["truncated"]) == ([1, 0], False, False)


def test_a_refused_move_can_be_made_again(store):
    with rs.record(tictactoe.env(), store) as env:
        env.reset()
        env.step(0, value=1.0)
        env.step(1)
        with pytest.raises(AssertionError):
            env.step(99)
        with pytest.raises(rs.InputError, match="field 'value': expected shape"):
            env.step(2, value=[1, 2])
        env.step(2, value=2.0)
    assert (store.episode(0)["action"].tolist(), store.episode(0)["value"].tolist()) == ([0, 2], [1, 2])


def test_a_dead_step_that_is_made_again_stores_no_second_episode(store):
    with rs.record(tictactoe.raw_env(), store) as env:
        env.reset()
        for action in (0, 3, 1, 4, 2):
            env.step(action)
        with pytest.raises(ValueError, match="only valid action is None"):
            env.step(5)
        env.step(None)
    assert [episode["total_reward"] for episode in store.select()] == [1, -1]


@pytest.mark.parametrize(("part", "value", "lengths"), [(0, "text", [2]), (1, "text", [1])])
def test_a_step_that_cannot_be_stored_leaves_no_gap_in_an_episode(store, part, value, lengths):
    class Faulty(Relay):
        def step(self, actions):
            result = super().step(actions)
            if self.buffer[0] == 2:
                result[part]["b"] = value
            return result

    with rs.record(Faulty(), store) as env:
        env.reset()
        env.step({"a": 0})
        with pytest.raises(rs.InputError, match="text"):
            env.step({"a": 0, "b": 0})
        env.step({"b": 0})
    assert [episode["length"] for episode in store.select("length > 0")] == lengths


def test_an_agent_without_an_action_or_an_observation_has_missing_entries(store):
    class Silent(Relay):
        def step(self, actions):
            seen, rewards, *rest = super().step(actions)
            rewards = {agent: np.array([reward, -reward]) for agent, reward in rewards.items()}
            return {agent: each for agent, each in seen.items() if (agent, each[0]) != ("b", 2)}, rewards, *rest

    with rs.record(Silent(), store) as env:
        env.reset()
        for actions in ({"a": 0}, {"a": 0, "b": 1}, {}):
            env.step(actions)
    episode = store.episode(1)
    assert episode["action"].tolist() == [1, None]
    assert [each is None for each in episode["observation"]] == [False, True, False]
    assert episode["reward"].tolist() == [[3, -3], [3, -3]]


def test_mistakes_are_named(store):
    with pytest.raises(rs.InputError, match="attribute 'agent'"):
        rs.record(Relay(), store, agent="ppo")
    with rs.record(rps.env(), store, global_state=True) as env:
        env.reset()
        with pytest.raises(rs.InputError, match=r"global_state needs an environment that has state\(\)"):
            env.step(0)
    with rs.record(Relay(), store) as env:
        with pytest.raises(rs.InputError, match=r"call reset\(\) first"):
            env.step({})
        env.reset()
        with pytest.raises(rs.InputError, match="a dict with a value for each agent"):
            env.step({"a": 0}, value=1.0)
        with pytest.raises(rs.InputError, match="'c' is not in the game"):
            env.step({"a": 0}, value={"c": 1.0})
        with pytest.raises(rs.InputError, match="cannot be pickled or copied"):
            copy.deepcopy(env)


class Mayfly(Relay):
    """Agent c comes and goes within step 0, and stays in the dicts."""

    possible_agents, later_reward = ("a", "b", "c"), 0

    def step(self, actions):
        result = super().step(actions)
        reward = 5 if self.buffer[0] == 1 else self.later_reward
        for each, value in zip(result, (self.buffer, reward, True, False, {}), strict=True):
            each["c"] = value
        return result


def test_an_agent_that_comes_and_goes_within_a_step_has_a_return(store):
    with rs.record(Mayfly(), store) as env:
        play_relay(env)
        play_relay(env)
    found = [(each["length"], each["total_reward"], each["terminated"]) for each in store.select("agent = 'c'")]
    assert found == [(0, 5, True)] * 2


def test_a_reward_after_an_agents_end_is_warned_of(store):
    with rs.record(Mayfly(), store) as env, pytest.warns(UserWarning, match="'c' got a reward after its episode"):
        env.unwrapped.later_reward = 1
        play_relay(env)
