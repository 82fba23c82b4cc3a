"""The memory that Stable-Baselines3's DQN takes on Atari, on the adapter and on its own buffer.

To be quick it plays at random and trains seldom, neither of which changes how much its own buffer holds.
"""

import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
from PIL import Image
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import rollstore as rs
from benchmarks.harness import header, private_mb, row, verdict
from rollstore.adapters.sb3 import ReplayBuffer

_STEPS = 100_000


def _breakout() -> gym.Env:
    """Frames as `AtariWrapper` gives them, which would need OpenCV."""

    def shrink(frame: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).resize((84, 84), Image.Resampling.BOX))[..., None]

    gym.register_envs(ale_py)
    env = gym.make("ALE/Breakout-v5", obs_type="grayscale")
    return gym.wrappers.TransformObservation(env, shrink, gym.spaces.Box(0, 255, (84, 84, 1), np.uint8))


class _Peak(BaseCallback):
    megabytes = 0.0

    def _on_step(self) -> bool:
        if self.n_calls % 500 == 0:
            self.megabytes = max(self.megabytes, private_mb())
        return True


def learn(store: Path | None, steps: int) -> tuple[float, float]:
    """In megabytes: the most that private memory has grown since before the model was made, and the store's files."""
    torch.set_num_threads(1)
    env, peak = VecFrameStack(DummyVecEnv([_breakout]), 4), _Peak()
    options = {"train_freq": 1000, "exploration_final_eps": 1.0, "seed": 0, "device": "cpu"}
    DQN("CnnPolicy", env, buffer_size=100, **options).learn(1000)  # What PyTorch takes once is no buffer's.
    if store:
        options |= {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"store": store, "frame_stack": 4}}
    before = private_mb()
    model = DQN("CnnPolicy", env, buffer_size=steps, **options)
    model.set_logger(Logger(None, []))
    model.learn(steps, peak)
    assert model.replay_buffer.size() == steps
    if store:
        model.replay_buffer.close()
    return peak.megabytes - before, rs.open(store).info()["bytes"] / 1e6 if store else 0


def run(data: Path) -> Iterator[str]:
    data.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory(dir=data) as folder, ProcessPoolExecutor(2, context) as pool:
        (private, files), (theirs, _) = pool.map(learn, (Path(folder, "store"), None), (_STEPS, _STEPS))
    ratio = theirs / (private + files)
    sizes = (f"{size:,.0f} MB" for size in (private, files, theirs))
    yield header("DQN on Breakout", "The adapter's memory", "Its files", "Its own buffer", "Times less", "Target")
    yield row(f"{_STEPS:,} steps", *sizes, f"{ratio:.3g}x", verdict("10x", ratio >= 10))
