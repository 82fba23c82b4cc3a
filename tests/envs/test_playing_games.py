"""`ingest` with PettingZoo environments, with factories, and with a policy's values."""

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import rollstore as rs
from rollstore.envs.player import Player

TICTACTOE, RPS = "pettingzoo:classic/tictactoe-v3", "pettingzoo:classic/rps-v2"
GENERATED = "pettingzoo.test.example_envs.generated_agents_"


def games(store):
    """Each game's episodes by agent, by seed."""
    found = {}
    for episode in store.select():
        found.setdefault(int(episode["seed"]), {})[episode["agent"]] = episode
    return found


def moves(game):
    steps = [
        (at, action) for each in game.values() for at, action in zip(each["game_step"], each["action"], strict=True)
    ]
    return [int(action) for _, action in sorted(steps)]


def assert_counts_what_is_stored(summary, store):
    assert (summary.episodes, summary.steps) == (len(store), store.select().lengths.sum())


@pytest.mark.parametrize("workers", [1, 2])
def test_random_games_are_legal_and_replay_to_their_returns(store, tmp_path, workers):
    assert_counts_what_is_stored(rs.ingest(store, TICTACTOE, episodes=6, seed=2, workers=workers), store)
    found, env = games(store), pettingzoo.make("aec", "classic/tictactoe-v3")
    assert sorted(found) == list(range(2, 8)) and len({each["group_id"] for each in store.select()}) == 6
    for seed, game in found.items():
        env.reset(seed=seed)
        for action in moves(game):
            assert env.last()[0]["action_mask"][action]
            env.step(action)
        assert all(env.terminations.values()) and all(each["terminated"] for each in game.values())
        assert {agent: each["total_reward"] for agent, each in game.items()} == env.rewards
    rs.ingest(tmp_path / "one", TICTACTOE, episodes=1, seed=5)
    assert moves(games(rs.open(tmp_path / "one"))[5]) == moves(found[5])


def test_steps_counts_moves_or_parallel_steps(store, tmp_path):
    summary = rs.ingest(store, TICTACTOE, steps=20, seed=0)
    assert summary.steps == 20
    assert_counts_what_is_stored(summary, store)
    parallel = rs.open(tmp_path / "parallel", create=True)
    summary = rs.ingest(parallel, RPS, steps=25, seed=0, env_kwargs={"max_cycles": 10}, attributes={"run": 1})
    assert (summary.episodes, summary.steps) == (6, 50)
    assert sorted(parallel.select("run = 1").lengths) == [5, 5, 10, 10, 10, 10]
    first, second = games(parallel)[0].values()
    assert first["source"] == RPS and first["action"].tolist() != second["action"].tolist()


class Counting:
    def reset(self):
        self.count = 0

    def __call__(self, observation, agent):
        self.count += 1
        return int(agent[-1]), {"value": float(self.count)}


@pytest.mark.parametrize("source", [RPS, "pettingzoo.classic.rps.rps:env"])
def test_a_policy_gets_the_agent_and_gives_values(store, source):
    rs.ingest(store, source, episodes=2, seed=0, policy=Counting(), env_kwargs={"max_cycles": 3})
    assert len(store) == 4
    for game in games(store).values():
        found = {agent: (each["action"].tolist(), each["value"].tolist()) for agent, each in game.items()}
        assert found == {"player_0": ([0, 0, 0], [1, 3, 5]), "player_1": ([1, 1, 1], [2, 4, 6])}
        assert game["player_1"]["total_reward"] == 3


@pytest.mark.filterwarnings("ignore:The old environment creation API")
@pytest.mark.parametrize("source", ["parallel_v0:parallel_env", "env_action_mask_info_v0:env"])
def test_agents_may_come_and_go(store, source):
    fields = dict.fromkeys(["observation", "observation/action_mask"][: 1 + ("mask" in source)], rs.Field(ragged=True))
    summary = rs.ingest(store, GENERATED + source, steps=150, seed=0, fields=fields)
    assert_counts_what_is_stored(summary, store)
    assert any(each["game_step"][0] > 0 for each in store.select("length > 0"))
    for episode in store.select("length > 0") if "mask" in source else ():
        masks = episode.get("observation/action_mask", ())  # An agent has none before its first move.
        assert all(mask is None or mask[action] for mask, action in zip(masks, episode["action"], strict=False))


def test_a_dry_run_and_mistakes_make_no_store(tmp_path):
    summary = rs.ingest(tmp_path / "new", TICTACTOE, dry_run=True)
    assert (summary.layouts, summary.episodes) == (["PettingZoo environment"], 2)
    assert {"agent", "observation/action_mask"} <= {each["name"] for each in summary.fields}
    with pytest.raises(rs.InputError, match="Available version: v3"):
        rs.ingest(tmp_path / "new", "pettingzoo:classic/tictactoe-v1")
    with pytest.raises(rs.InputError, match="fills in 'agent'"):
        rs.ingest(tmp_path / "new", TICTACTOE, attributes={"agent": "mine"})
    with pytest.raises(rs.InputError, match="gave dict"):
        rs.ingest(tmp_path / "new", "builtins:dict")
    assert not list(tmp_path.iterdir())


def test_a_class_makes_an_environment_unless_an_id_has_its_name(store, tmp_path):
    rs.ingest(store, "tests.environments:Counting", episodes=1, policy=lambda seen: (3, {"log_prob": -seen[0] / 2}))
    episode = store.episode(0)
    assert (episode["source"], episode["log_prob"].tolist()) == ("tests.environments:Counting", [0, -0.5])
    assert episode["action"].tolist() == [3, 3]
    with pytest.warns(UserWarning, match="latest versioned"):
        rs.ingest(tmp_path / "other", "tests.environments:Ticking", steps=1)
    assert rs.open(tmp_path / "other").episode(0)["source"] == "Ticking-v0"


def test_an_action_that_is_a_pair_with_a_dict_is_not_taken_for_values():
    inner = spaces.Dict(force=spaces.Discrete(3))
    pairs = [spaces.Tuple([spaces.Discrete(2), inner]), spaces.OneOf([inner, inner]), spaces.Sequence(inner)]
    for space, action in zip(pairs, [(1, {"force": 2})] * 2 + [({"force": 1}, {"force": 2})], strict=True):
        assert Player(lambda seen: seen).act(space, action) == (action, {})
        assert Player(lambda seen: (seen, {"value": 1})).act(space, action) == (action, {"value": 1})


def test_minigrid_is_played_by_its_module_and_id(store):
    rs.ingest(store, "minigrid:MiniGrid-Empty-5x5-v0", steps=8, seed=0)
    episode, env = store.episode(0), gym.make("MiniGrid-Empty-5x5-v0")
    seen = [env.reset(seed=0)[0], *(env.step(action)[0] for action in episode["action"])]
    assert np.array_equal(episode["observation/image"], [each["image"] for each in seen])
    assert list(episode["observation/mission"]) == [each["mission"] for each in seen]
