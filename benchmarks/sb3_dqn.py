"""Stable-Baselines3's DQN from start to end, on the adapter and on its own buffer."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from benchmarks.harness import Timing, header, row, verdict
from rollstore.adapters.sb3 import ReplayBuffer

_TURNS, _STEPS = 5, 10_000
_SETTINGS = {
    "its defaults": {},
    "batches of 256, 3-step returns": {"batch_size": 256, "n_steps": 3},
}


def learn(store: Path | None, seed: int, steps: int, n_steps: int = 1, **options: int) -> float:
    """The seconds from making the model to closing its buffer."""
    adapter = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"store": store, "n_steps": n_steps}}
    buffer = adapter if store else {"n_steps": n_steps}
    began = time.perf_counter()
    model = DQN("MlpPolicy", make_vec_env("CartPole-v1"), seed=seed, device="cpu", **options, **buffer)
    model.set_logger(Logger(None, []))
    model.learn(steps)
    assert model.replay_buffer.size() == steps
    if store:
        model.replay_buffer.close()
    return time.perf_counter() - began


def run(data: Path) -> Iterator[str]:
    data.mkdir(parents=True, exist_ok=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield header(f"DQN on CartPole, {_STEPS:,} steps", "On the adapter", "On its own buffer", "Speed-up", "Target")
    for label, options in _SETTINGS.items():
        with tempfile.TemporaryDirectory(dir=data) as folder:
            turns = [
                [learn(store, seed, steps, **options) for store in (Path(folder, str(seed)), None)]
                for seed, steps in enumerate([1000] + [_STEPS] * _TURNS)
            ]
        ours, theirs = (Timing(list(each)) for each in zip(*turns[1:], strict=True))  # The first warms up.
        ratio = theirs.over(ours)
        yield row(label, ours, theirs, f"{ratio:.3g}x", verdict("1x", ratio >= 1))
    torch.set_num_threads(threads)
