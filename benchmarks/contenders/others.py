"""The peers that share rollstore's environment."""

import atexit
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import sources

Contender = tuple[Callable[[], Any], Callable[[], None]]
_KEYS = ("obs", "act", "rew", "next_obs", "done")
_SHAPES = {"obs": {"shape": 17}, "act": {"shape": 6}, "rew": {}, "next_obs": {"shape": 17}, "done": {}}


def _checking(step: Callable[[], Any]) -> Contender:
    return step, lambda: sources.check_steps(sources.BATCH, *map(step().get, _KEYS))


def numpy(folder: Path) -> Contender:
    arrays, rng = sources.transitions(), np.random.default_rng(0)

    def step() -> Any:
        chosen = rng.integers(len(arrays["rew"]), size=sources.BATCH)
        return {name: array.take(chosen, 0) for name, array in arrays.items()}

    return _checking(step)


def tensors(folder: Path, reads: str) -> Contender:
    """Tensors in RAM, through 2 workers. reads: "items", as a plain dataset does, or "batches", by one index each."""
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    data = TensorDataset(*map(torch.tensor, sources.transitions().values()))
    rng, workers = np.random.default_rng(0), {"num_workers": 2, "persistent_workers": True}
    draws = (rng.integers(len(data), size=sources.BATCH) for _ in itertools.count())
    if reads == "items":
        loader = DataLoader(data, batch_sampler=map(np.ndarray.tolist, draws), **workers)
    else:
        loader = DataLoader(data, sampler=draws, batch_size=None, **workers)
    step = iter(loader).__next__
    return step, lambda: sources.check_steps(sources.BATCH, *step())


def cpprb(folder: Path) -> Contender:
    from cpprb import ReplayBuffer

    buffer = ReplayBuffer(1_000_000, _SHAPES)
    buffer.add(**sources.transitions())
    return _checking(lambda: buffer.sample(sources.BATCH))


def cpprb_prioritised(folder: Path) -> Contender:
    from cpprb import PrioritizedReplayBuffer

    buffer, errors = (
        PrioritizedReplayBuffer(1_000_000, _SHAPES),
        np.random.default_rng(0).random(sources.BATCH, np.float32),
    )
    buffer.add(**sources.transitions())

    def step() -> Any:
        batch = buffer.sample(sources.BATCH)
        buffer.update_priorities(batch["indexes"], errors)
        return batch

    return _checking(step)


def cpprb_add(folder: Path) -> Contender:
    from cpprb import ReplayBuffer

    buffer, steps = ReplayBuffer(1_000_000, _SHAPES), itertools.cycle(sources.stream())

    def step() -> None:
        for observation, action, reward, following, done in itertools.islice(steps, 100):
            buffer.add(obs=observation, act=action, rew=reward, next_obs=following, done=done)

    def check() -> None:
        for _ in range(200):
            step()
        sources.check_steps(sources.BATCH, *map(buffer.sample(sources.BATCH).get, _KEYS))

    return step, check


def sb3(folder: Path) -> Contender:
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer = ReplayBuffer(1_000_000, Box(0, 1, (17,)), Box(0, 1, (6,)), "cpu", handle_timeout_termination=False)
    targets = buffer.observations, buffer.actions, buffer.rewards, buffer.next_observations, buffer.dones
    for target, values in zip(targets, sources.transitions().values(), strict=True):
        target[:, 0] = values
    buffer.full = True

    def check() -> None:
        batch = buffer.sample(sources.BATCH)
        sources.check_steps(
            sources.BATCH, batch.observations, batch.actions, batch.rewards, batch.next_observations, batch.dones
        )

    return lambda: buffer.sample(sources.BATCH), check


def sb3_stacks(folder: Path) -> Contender:
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.buffers import ReplayBuffer

    frames, seen = sources.stacks(folder)
    space = Box(0, 255, (sources.STACK, 84, 84), np.uint8)
    buffer = ReplayBuffer(len(seen), space, Discrete(9), "cpu", handle_timeout_termination=False)
    buffer.observations[:, 0], buffer.next_observations[:, 0] = frames[seen[:, :-1]], frames[seen[:, 1:]]
    buffer.rewards[:, 0], buffer.full = np.arange(len(seen)), True

    def check() -> None:
        batch = buffer.sample(sources.ATARI_BATCH)
        sources.check_stacks(folder, batch.observations, batch.rewards, batch.next_observations)

    return lambda: buffer.sample(sources.ATARI_BATCH), check


def _padding(read: Callable[[list[int]], dict[str, list]], is_skewed: bool = False) -> Contender:
    from torch.nn.utils.rnn import pad_sequence

    rng = np.random.default_rng(0)

    def step() -> Any:
        rows = read(rng.integers(sources.ROLLOUTS, size=sources.ROLLOUT_BATCH).tolist())
        return {name: pad_sequence(rows[name], batch_first=True) for name in sources.TOKEN_FIELDS}

    return step, lambda: sources.check_rollouts(step(), is_skewed)


def pad_sequence(folder: Path, lengths: str = "even") -> Contender:
    import torch

    is_skewed = lengths == "skewed"
    held = {name: [torch.tensor(each[name]) for each in sources.rollouts(is_skewed)] for name in sources.TOKEN_FIELDS}
    return _padding(lambda chosen: {name: [rows[at] for at in chosen] for name, rows in held.items()}, is_skewed)


def datasets(folder: Path, format: str) -> Contender:
    import datasets
    import torch

    if not (folder / "huggingface").exists():
        datasets.Dataset.from_list(sources.rollouts()).save_to_disk(folder / "huggingface")
    data = datasets.load_from_disk(folder / "huggingface").with_format(format)
    if format == "torch":
        return _padding(lambda chosen: data[chosen])

    def read(chosen: list[int]) -> dict[str, list]:
        table = data[chosen].combine_chunks()
        columns = {name: table[name].chunk(0) for name in table.column_names}
        return {
            name: torch.tensor(column.flatten().to_numpy()).split(column.value_lengths().to_pylist())
            for name, column in columns.items()
        }

    return _padding(read)


def make_atari() -> Any:
    import ale_py
    import gymnasium

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gymnasium.make("ALE/MsPacman-v5")


def play(env: Any, seed: int = 0) -> list[np.ndarray]:
    """One episode of a random policy."""
    frames, done, rng = [env.reset(seed=seed)[0]], False, np.random.default_rng(seed)
    while not done:
        frame, _, done, _, _ = env.step(rng.integers(9))
        frames.append(frame)
    return frames


def bare_atari(folder: Path) -> Contender:
    env = make_atari()
    return lambda: play(env), lambda: np.testing.assert_array_equal(play(env), np.load(folder / "atari.npz")["0"])


def minari_recording(folder: Path) -> Contender:
    import minari

    atexit.register(shutil.rmtree, path := tempfile.mkdtemp(dir=folder))
    os.environ["MINARI_DATASETS_PATH"] = path
    env = minari.DataCollector(make_atari())
    return lambda: play(env), lambda: np.testing.assert_array_equal(play(env), np.load(folder / "atari.npz")["0"])


def minari_file(folder: Path) -> Contender:
    """Minari's reader gives only whole episodes, so its file is read directly, with every dataset opened beforehand."""
    import io

    import h5py
    from PIL import Image

    file, rng = h5py.File(folder / "minari/atari-v0/data/main_data.hdf5"), np.random.default_rng(0)
    episodes = [
        [file[f"episode_{at}/{name}"] for name in ("observations", "actions", "rewards")] for at in range(len(file))
    ]
    keys = [(at, step) for at, episode in enumerate(episodes) for step in range(len(episode[1]))]

    def step() -> Any:
        chosen, rest = [keys[at] for at in rng.integers(len(keys), size=sources.ATARI_BATCH)], []
        frames = np.empty((len(chosen), 2, 210, 160, 3), np.uint8)
        for row, (episode, at) in enumerate(chosen):
            observations, actions, rewards = episodes[episode]
            for column, content in enumerate(observations[at : at + 2]):
                frames[row, column] = Image.open(io.BytesIO(content))
            rest.append((actions[at], rewards[at]))
        return chosen, frames, np.array(rest)

    def check() -> None:
        (chosen, frames, _), played = step(), np.load(folder / "atari.npz")
        expected = np.array([played[str(episode)][at : at + 2] for episode, at in chosen], int)
        assert np.abs(frames - expected).mean() < 20  # JPEG

    return step, check
