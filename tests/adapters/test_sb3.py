"""The adapter beside Stable-Baselines3's own buffers, which get the same steps from the same real `learn`."""

import copy
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

import rollstore as rs
from rollstore.adapters.sb3 import ReplayBuffer, stacks

VECTOR, GREY = spaces.Box(-9, 9, (3,)), spaces.Box(0, 255, (12, 14, 1), np.uint8)
RGB, TORQUE = spaces.Box(0, 255, (14, 15, 3), np.uint8), spaces.Box(-2, 5, (2,))
MIXED = spaces.Dict({"a.b": VECTOR, "cell": spaces.Discrete(5), "bits": spaces.MultiBinary(3), "eye": RGB})


class Noise(gym.Env):
    """Random observations and rewards. About half of its episodes end by a time-out."""

    def __init__(self, observation_space=VECTOR, action_space=None, seed=0):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space or spaces.Discrete(3)
        self.observation_space.seed(seed)
        self.rng, self.actions = np.random.default_rng(seed), []

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        self.actions.append(action)
        return self.observation_space.sample(), self.rng.normal() * 5, self.rng.random() < 0.1, self.steps == 7, {}


def noise(count=1, *arguments, wrapper=lambda env: env):
    return DummyVecEnv([lambda seed=seed: wrapper(Noise(*arguments, seed=seed)) for seed in range(count)])


@pytest.fixture
def make(tmp_path):
    made = []

    def make(env, kind=DQN, options=None, **more):
        is_dict = isinstance(env.observation_space, spaces.Dict)
        policy = {"net_arch": [8]} | ({"features_extractor_class": Flat} if is_dict else {})
        more = {"buffer_size": 1000, "learning_starts": 20, "train_freq": 8, "batch_size": 4, "seed": 0} | more
        options = {"store": tmp_path / "store"} | (options or {})
        more |= {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": options, "policy_kwargs": policy}
        made.append(model := kind("MultiInputPolicy" if is_dict else "MlpPolicy", env, device="cpu", **more))
        model.set_logger(Logger(None, []))
        return model

    yield make
    for model in made:
        model.replay_buffer.close()


class Flat(FlattenExtractor):
    def forward(self, observations):
        return torch.cat([each.flatten(1) for each in observations.values()], 1)


def shadow(model, kind=None, **options):
    """One of Stable-Baselines3's buffers, which from now on gets every step that the model's gets."""
    kind = kind or (buffers.DictReplayBuffer if model.observation_space.shape is None else buffers.ReplayBuffer)
    theirs = kind(model.buffer_size, model.observation_space, model.action_space, "cpu", model.n_envs, **options)
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda *step: (theirs.add(*copy.deepcopy(step)), add(*step))
    return theirs


def columns(samples):
    found = {}
    for name, values in samples._asdict().items():
        found |= {(name, key): each for key, each in values.items()} if isinstance(values, dict) else {name: values}
    return {name: values for name, values in found.items() if values is not None}


def rows(samples):
    return {
        tuple(each.tobytes() for each in row) for row in zip(*map(np.asarray, columns(samples).values()), strict=True)
    }


def assert_same(ours, theirs, env=None):
    """Enough is drawn that each gives every step, and these are equal to the bit."""
    assert (ours.size(), ours.full) == (theirs.size(), theirs.full)
    got, expected = (each.sample(16 * theirs.size() * theirs.n_envs, env) for each in (ours, theirs))
    assert type(got) is type(expected)
    forms = [
        {name: (v.shape, v.dtype, v.device, v.is_contiguous()) for name, v in columns(each).items()}
        for each in (got, expected)
    ]
    assert forms[0] == forms[1]
    assert rows(got) == rows(expected)


@pytest.mark.parametrize(
    ("kind", "count", "observed", "acted"),
    [
        (DQN, 1, VECTOR, None),
        (DQN, 3, spaces.Discrete(50), None),
        (DQN, 1, spaces.MultiDiscrete([4, 5]), None),
        (DQN, 1, RGB, None),
        (DQN, 1, MIXED, None),
        (SAC, 2, MIXED, TORQUE),
        (SAC, 1, spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (1,), np.float64)),
        (TD3, 2, VECTOR, TORQUE),
    ],
)
def test_batches_are_those_of_its_own_buffer(make, kind, count, observed, acted):
    model = make(noise(count, observed, acted), kind)
    theirs = shadow(model)
    model.learn(48)
    assert model._n_updates
    assert_same(model.replay_buffer, theirs)
    model.learn(24)  # It resets the environment in the middle of an episode.
    model.replay_buffer.close()
    assert_same(model.replay_buffer, theirs)


def test_a_full_buffer_draws_its_newest_steps_and_the_store_has_all(make, tmp_path):
    model = make(noise(), buffer_size=30)
    theirs = shadow(model)
    model.learn(80)
    assert_same(model.replay_buffer, theirs)
    model.replay_buffer.close()
    assert len(rs.Transitions(rs.open(tmp_path / "store").select())) == 80


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("handles", [True, False])
def test_normalisation_time_outs_and_n_steps(make, tmp_path, n_steps, handles):
    env = VecNormalize(noise(2), clip_reward=0.5)
    returns = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    options = returns | {"handle_timeout_termination": handles}
    model = make(env, options=options)
    theirs = shadow(model, buffers.NStepReplayBuffer if returns else None, **options)
    model.learn(96)
    assert_same(model.replay_buffer, theirs, env)
    assert_same(model.replay_buffer, theirs)
    model.replay_buffer.close()
    episodes = rs.open(tmp_path / "store").sql("select terminated, truncated from episodes").to_pylist()
    assert len(episodes) <= theirs.dones.sum() + 2
    assert sum(each["terminated"] for each in episodes) == (theirs.dones * (1 - theirs.timeouts)).sum()
    assert any(each["truncated"] for each in episodes)


def test_a_dict_is_normalised_by_key(make):
    env = VecNormalize(VecTransposeImage(noise(2, MIXED)), norm_obs_keys=["a.b"])
    model = make(env)
    theirs = shadow(model)
    model.learn(48)
    assert_same(model.replay_buffer, theirs, env)


def test_pictures_that_are_not_laid_out_as_their_space_says_are_refused(make):
    """The model transposes outside `VecNormalize`, and takes the observations to store from inside it."""
    with pytest.raises(rs.InputError, match=r"expected shape \(3, 14, 15\) as in its space, got \(14, 15, 3\)"):
        make(VecNormalize(noise(1, RGB), norm_obs=False)).learn(8)


STACKED = {
    "grey": lambda: VecFrameStack(noise(1, GREY), 4),
    "rgb": lambda: VecFrameStack(noise(2, RGB), 4),
    "last": lambda: VecTransposeImage(VecFrameStack(noise(2, GREY), 4), skip=True),
    "dict": lambda: VecFrameStack(noise(2, spaces.Dict({"eye": GREY, "arm": VECTOR})), 4),
    "gymnasium": lambda: noise(2, RGB, wrapper=lambda env: gym.wrappers.FrameStackObservation(env, 4)),
}


@pytest.mark.parametrize(("name", "n_steps"), [("grey", 1), ("rgb", 3), ("last", 1), ("dict", 1), ("gymnasium", 2)])
def test_stacks_are_exact_though_each_frame_is_stored_once(make, tmp_path, monkeypatch, name, n_steps):
    if n_steps == 1:  # Their n-step returns would run on across our cuts and their resets.
        monkeypatch.setattr(stacks, "MAX_LENGTH", 5)
    returns = {"n_steps": n_steps} if n_steps > 1 else {}
    model = make(STACKED[name](), options={"frame_stack": 4} | returns)
    theirs = shadow(model, buffers.NStepReplayBuffer if returns else None, **returns)
    model.learn(48)
    assert_same(model.replay_buffer, theirs)
    if n_steps == 1:
        model.learn(16)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model.learn, 8, reset_num_timesteps=False).result()
        model.replay_buffer.close()
        model.learn(16, reset_num_timesteps=False)
        assert_same(model.replay_buffer, theirs)
    model.replay_buffer.close()
    assert_same(model.replay_buffer, theirs)
    batch = rs.Transitions(rs.open(tmp_path / "store").select()).batch([0])
    frame = batch["observation/eye" if name == "dict" else "observation"][0]
    assert frame.numel() == np.prod((GREY if name in ("grey", "last", "dict") else RGB).shape)


def test_stacks_that_are_not_frame_stacks_are_refused(make):
    with pytest.raises(rs.InputError, match="has none"):
        make(noise(), options={"frame_stack": 2})
    with pytest.raises(rs.InputError, match="no stack of 3 frames"):
        make(STACKED["grey"](), options={"frame_stack": 3})
    with pytest.warns(match="left out"), pytest.raises(rs.InputError, match="number that the environment stacks"):
        make(STACKED["grey"](), options={"frame_stack": 2}).learn(16)


def test_a_break_that_the_newest_frame_hides_begins_an_episode(tmp_path):
    arguments = 99, spaces.Box(0, 255, (2, 8, 8), np.uint8), spaces.Discrete(2), "cpu"
    ours, theirs = ReplayBuffer(*arguments, store=tmp_path, frame_stack=2), buffers.ReplayBuffer(*arguments)
    for shades, is_done in (([0, 1, 2], True), ([0, 3, 4], False), ([5, 4, 6], False), ([0, 6, 7], False)):
        frames = np.ones((1, 3, 8, 8), np.uint8) * np.uint8(shades)[:, None, None]
        for buffer in (ours, theirs):
            buffer.add(frames[:, :2], frames[:, 1:], np.ones(1, int), np.ones(1), np.array([is_done]), [{}])
    assert_same(ours, theirs)
    ours.close()
    assert len(rs.open(tmp_path)) == 4


class Stop(BaseCallback):
    def _on_step(self):
        return self.n_calls < 3


def test_the_false_step_after_a_callback_has_stopped_is_left_out_of_stacks(make):
    model = make(STACKED["grey"](), options={"frame_stack": 4}).learn(16, Stop())
    with pytest.warns(match="left out"):
        model.learn(8, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 2 + 7


def test_optimize_memory_usage_changes_nothing(make):
    model = make(noise(), optimize_memory_usage=True)
    theirs = shadow(model)
    model.learn(24)
    with pytest.warns(match="will be truncated"):
        model.learn(24)
    assert_same(model.replay_buffer, theirs)


def test_the_store_has_the_actions_that_the_environment_got(make, tmp_path):
    env = noise(1, VECTOR, TORQUE)
    make(env, TD3).learn(32).replay_buffer.close()
    data = rs.Transitions(rs.open(tmp_path / "store").select())
    np.testing.assert_array_equal(data.batch(range(32))["action"], env.envs[0].actions)


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_a_recording_is_learnt_from_and_added_to(make, tmp_path, frame_stack):
    """The recorder keeps the environment's own actions, and single frames with their channels last."""
    store = rs.open(tmp_path / "recorded", create=True)
    env = noise(1, RGB, TORQUE, wrapper=lambda env: rs.record(env, store))
    player = make(VecFrameStack(env, frame_stack), TD3)
    theirs = shadow(player)
    player.learn(32)
    env.close()
    model = make(VecFrameStack(noise(1, RGB, TORQUE), frame_stack), TD3, {"store": store, "frame_stack": frame_stack})

    def compare():
        got, expected = (each.sample(1000) for each in (model.replay_buffer, theirs))
        assert rows(got._replace(actions=None)) == rows(expected._replace(actions=None))
        nearest = [each.actions[each.rewards[:, 0].argsort()].unique_consecutive(dim=0) for each in (got, expected)]
        torch.testing.assert_close(*nearest)

    compare()
    model.train(1, 4)
    model.env.envs[0].rng = np.random.default_rng(9)
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda *step: (theirs.add(*step), add(*step))
    model.learn(16)
    compare()


def test_a_store_of_something_else_is_refused(make, tmp_path):
    make(noise()).learn(8).replay_buffer.close()
    with pytest.raises(rs.InputError, match=r"observation.*this model's has shape \(4,\)"):
        make(noise(1, spaces.Box(0, 1, (4,)))).learn(8)
    with rs.open(tmp_path / "store").writer() as writer:
        writer.add({"observation": np.zeros((9, 3), np.float32), "reward": np.zeros(8, np.float32)})
    for options in ({}, {"n_steps": 2}):
        with pytest.raises(rs.InputError, match="'action' is missing at step"):
            make(noise(), options=options).replay_buffer.sample(100)
    with pytest.raises(rs.InputError, match="new store"):
        make(noise()).replay_buffer.reset()


@pytest.mark.parametrize("is_opened", [False, True])
def test_saving_and_loading(make, tmp_path, monkeypatch, is_opened):
    monkeypatch.chdir(tmp_path)
    model = make(noise(2), options={"store": rs.open("store", create=True) if is_opened else "store"})
    theirs = shadow(model)
    model.learn(48)
    del model.replay_buffer.add
    model.save("model")
    model.save_replay_buffer("buffer")
    assert_same(DQN.load("model", noise(2)).replay_buffer, theirs)

    monkeypatch.chdir(tmp_path.parent)
    other = make(noise(2), options={"store": tmp_path / "unused"})
    other.load_replay_buffer(tmp_path / "buffer")
    assert_same(other.replay_buffer, theirs)
    other.learn(160)
    assert other.replay_buffer.size() == 104
    assert len(pickle.dumps(other.replay_buffer)) < 2500  # Its steps take over 4 kB.
    assert not (tmp_path / "unused").exists()


def test_a_buffer_for_one_environment_does_not_drop_the_steps_of_others(make, tmp_path):
    make(noise()).learn(8).save_replay_buffer(tmp_path / "buffer")
    model = make(noise(3))
    model.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(rs.InputError, match="made for n_envs=1, and the step is of 3 environments"):
        model.learn(24)


def test_two_models_may_take_turns_on_a_store(make, tmp_path):
    models = [make(noise()), make(noise())]
    for model in models * 2:
        model.learn(8, reset_num_timesteps=False)
    for model in models:
        model.replay_buffer.close()
    assert sum(episode["length"] for episode in rs.open(tmp_path / "store").select()) == 32


def test_a_model_that_only_predicts_needs_no_store(make, tmp_path):
    model = make(noise()).learn(8)
    model.save(tmp_path / "model")
    model.replay_buffer.close()
    (tmp_path / "store").rename(tmp_path / "moved")
    assert DQN.load(tmp_path / "model").predict(VECTOR.sample())[0] in range(3)
    assert not (tmp_path / "store").exists()


def test_batches_go_to_the_device(make):
    buffer = make(noise(1, MIXED), options={"n_steps": 2}).learn(8).replay_buffer
    buffer.device = torch.device("meta")  # as `load_replay_buffer` sets it
    assert {each.device.type for each in columns(buffer.sample(2)).values()} == {"meta"}


def test_a_seed_decides_the_run(make, tmp_path):
    models = [
        make(noise(), options={"store": tmp_path / str(at)}, seed=seed).learn(64) for at, seed in enumerate((0, 0, 1))
    ]
    first, same, other = (model.policy.parameters_to_vector() for model in models)
    assert (first == same).all() and (first != other).any()


KILLED = """
import os, signal
from stable_baselines3 import DQN
from rollstore.adapters.sb3 import ReplayBuffer

buffer = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"store": "store"}}
model = DQN("MlpPolicy", "CartPole-v1", seed=0, **buffer)
model.learn(200)
model.save("model")
model.save_replay_buffer("buffer")
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_run_goes_on(tmp_path, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, timeout=200).returncode == -signal.SIGKILL
    monkeypatch.chdir(tmp_path)
    model = DQN.load("model", gym.make("CartPole-v1"))
    assert model.replay_buffer.size() == 200
    model.set_logger(Logger(None, []))
    model.learn(40, reset_num_timesteps=False).replay_buffer.close()
    counts = rs.open("store").sql("select sum(length)::int as steps, count_if(interrupted)::int as cut from episodes")
    assert counts.to_pylist() == [{"steps": 240, "cut": 1}]


def test_dqn_learns_cartpole_as_on_its_own_buffer(tmp_path):
    """A random policy lasts about 22 steps."""
    options = {"learning_rate": 2e-3, "batch_size": 64, "learning_starts": 500, "target_update_interval": 100}
    options |= {"train_freq": 100, "gradient_steps": 50, "exploration_fraction": 0.3, "seed": 0, "device": "cpu"}
    ours = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"store": tmp_path / "store"}}
    for buffer in ({}, ours):
        model, returns = DQN("MlpPolicy", "CartPole-v1", **options, **buffer).learn(3000), []
        env = Monitor(gym.make("CartPole-v1"))
        env.reset(seed=0)
        while max(returns, default=0) < 150:
            assert model.num_timesteps < 12_000, (buffer, returns)
            model.learn(500, reset_num_timesteps=False)
            returns.append(evaluate_policy(model, env, 3)[0])
    model.replay_buffer.close()
