"""The recorder goes by what an environment declares, and works with Gymnasium's own wrappers."""

import pickle
import sys
from functools import partial
from types import ModuleType

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rollstore as rs
from rollstore.envs.spaces import describe_env
from tests.environments import Counting, Grids
from tests.support import assert_same

gym.register_envs(ale_py)


@pytest.mark.parametrize("order", [(0, 1, 1), (1, 0, 1)])
def test_actions_are_rounded_to_their_space_with_one_warning(store, order):
    given = [(np.float32([0.5]), np.float64([0.1]))[which] for which in order]
    with pytest.warns(UserWarning, match="rounded") as caught, rs.record(gym.make("Pendulum-v1"), store) as env:
        env.reset(seed=0)
        for action in given:
            env.step(action)
    assert len(caught) == 1
    assert_same(store.episode(0)["action"], np.float32(given))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_column", [False, True])
def test_a_float64_space_keeps_both_kinds_of_action(store, has_column):
    if has_column:
        with store.writer() as writer:
            writer.add({"action": np.float32([[0.25]])})
    inner = Counting()
    inner.action_space = spaces.Box(-1, 1, (1,), np.float64)
    with rs.record(inner, store) as env:
        for action in (np.float32([0.5]), np.float64([0.1])):
            env.reset()
            env.step(action)
    assert_same([each["action"] for each in store.select()][-2:], [np.float64([[0.5]]), np.float64([[0.1]])])


def play(env, episodes=1):
    with env:
        for _ in range(episodes):
            env.reset()
            env.step(0)
            env.step(0)


def test_vector_rewards_and_infos_widen(store):
    rewards = iter([[0, 1], [1, 1], [0.5, 1], [2, 2]])

    class Scored(gym.Wrapper):
        def step(self, action):
            observation, _, terminated, truncated, _ = self.env.step(action)
            return observation, (reward := next(rewards)), terminated, truncated, {"cost": reward[0]}

    play(rs.record(Scored(Counting()), store, infos=True), 2)
    assert [each["reward"].tolist() for each in store.select()] == [[[0, 1], [1, 1]], [[0.5, 1], [2, 2]]]
    assert [each["info/cost"].tolist() for each in store.select()] == [[0, 1], [0.5, 2]]


def test_a_dict_reward_has_a_field_for_each_part(store):
    play(rs.record(wrappers.TransformReward(Counting(), lambda reward: {"speed": reward, "cost": -0.5}), store))
    assert [store.episode(0)[f"reward/{part}"].tolist() for part in ("speed", "cost")] == [[1, 2], [-0.5, -0.5]]


def test_metadata_is_kept_beside_infos_and_as_it_was_when_the_episode_began(store):
    play(rs.record(Counting(), store, infos=True, metadata="note"))
    with rs.record(Counting(), store, metadata={"phase": 1}) as env:
        for _ in range(2):
            env.reset()
            env.step(0)
            env.attributes["metadata"]["phase"] += 1
    noted = {"metadata": "note", "info/verdict": {"2": "good"}}
    assert [each["metadata"] for each in store.select()] == [noted, {"phase": 1}, {"phase": 2}]


@pytest.mark.parametrize(
    ("options", "lossy", "guessed"),
    [
        ({"pixels": True}, {"pixels"}, {"small", "camera"}),
        ({}, {"camera"}, {"small"}),
        ({"fields": {"observation/small": rs.Field(codec="jpeg")}}, {"camera", "small"}, set()),
    ],
)
def test_a_lossy_codec_leaves_grids_of_symbols_exact(store, recwarn, monkeypatch, options, lossy, guessed):
    monkeypatch.setitem(gym.registry, "Grids-v0", gym.envs.registration.EnvSpec("Grids-v0", Grids))
    rs.ingest(store, "Grids-v0", episodes=1, codec="jpeg", **options)
    codecs = {field["name"].removeprefix("observation/"): field["codec"] for field in store.info()["fields"]}
    assert {name for name, codec in codecs.items() if codec == "jpeg"} == lossy
    messages = [str(each.message) for each in recwarn if "Field(codec='jpeg')" in str(each.message)]
    assert {message.split("'")[1].removeprefix("observation/") for message in messages} == guessed
    for name in Grids.grids.keys() - lossy:
        assert_same(store.episode(0)[f"observation/{name}"][0], Grids.grids[name])


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_a_stored_seed_gives_its_episode_again(store, mode):
    with rs.record(gym.make_vec("CartPole-v1", 3, mode), store) as env:
        env.reset(seed=5)
        env.step(np.zeros(3, int))
    assert [each.get("seed") for each in store.select()] == ([5, 6, 7] if mode == "sync" else [None] * 3)
    for episode in store.select("seed is not null") if mode == "sync" else ():
        assert_same(gym.make("CartPole-v1").reset(seed=episode["seed"])[0], episode["observation"][0])


def skipping(name="ALE/Pong-v5", **options):
    return wrappers.MaxAndSkipObservation(gym.make(name, **options), 5)


@pytest.mark.parametrize(
    ("make", "rate"),
    [
        (lambda: gym.make("ALE/Pong-v5"), 15),
        (lambda: gym.make("ALE/Pong-v5", frameskip=(2, 5)), 20),
        (lambda: wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1), frame_skip=3), 20),
        (lambda: SyncVectorEnv([skipping]), 3),
        (lambda: AsyncVectorEnv([partial(skipping, "ale_py:ALE/Pong-v5")], context="forkserver"), 3),
        (lambda: gym.make_vec("ALE/Pong-v5", 1, frameskip=2), 30),
        (lambda: skipping("Pendulum-v1"), 4),
        (lambda: gym.make_vec("Pendulum-v1", 2), 20),
    ],
)
def test_steps_a_second(make, rate, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", ModuleType("cv2"))  # AtariPreprocessing needs it only once it plays.
    env = make()
    assert describe_env(env)["fps"] == rate
    env.close()


def observed(store):
    return sorted(episode["observation"][:, 0].tolist() for episode in store.select())


def test_an_env_that_resets_itself(store):
    with rs.record(gym.Wrapper(wrappers.Autoreset(Counting())), store, infos=True) as env:
        env.reset(seed=1)
        for action in range(5):
            env.step(action)
    assert observed(store) == [[0, 1, 2], [10, 11, 12]]
    assert [(each["action"].tolist(), each.get("seed")) for each in store.select()] == [([0, 1], 1), ([3, 4], None)]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_infos_that_come_as_a_list(store, mode):
    inner = wrappers.vector.DictInfoToList(SyncVectorEnv([Counting] * 2, autoreset_mode=mode))
    with rs.record(inner, store, infos=True) as env:
        env.reset()
        for _ in range(5 if mode == AutoresetMode.NEXT_STEP else 4):
            env.step(np.zeros(2, int))
    assert observed(store) == [[0, 1, 2]] * 2 + [[10, 11, 12]] * 2
    for episode in store.select():
        assert episode["info/seen"].tolist() == episode["observation"][:, 0].tolist()
        assert episode["metadata"] == {"info/verdict": {"2": "good"}}


def test_the_spec_makes_the_environment_without_the_recorder(store):
    with wrappers.ClipReward(rs.record(gym.make("CartPole-v1"), store), 0, 0.5) as env:
        again = gym.make(env.spec)
        again.reset(seed=0)
        assert again.step(0)[1] == 0.5
        with pytest.raises(rs.InputError, match="cannot be pickled"):
            pickle.dumps(env.env)
    assert len(store) == 0
