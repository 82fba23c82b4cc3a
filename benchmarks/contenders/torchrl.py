"""TorchRL, in an environment of its own. Run as a script, it writes a large memory-mapped storage."""

import itertools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import (
    HERReplayBuffer,
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SliceSampler,
    TensorStorage,
)

from benchmarks import sources
from benchmarks.contenders import goals

Contender = tuple[Callable[[], Any], Callable[[], None]]
_KEYS = ("obs", "act", "rew", "next_obs", "done")
_scratch = tempfile.TemporaryDirectory()
torch.set_num_threads(1)  # faster than its thread pool at these sizes


def _filled(size: int, arrays: dict, **options: Any) -> ReplayBuffer:
    """The plain buffer, which is faster than `TensorDictReplayBuffer`."""
    buffer = ReplayBuffer(storage=LazyMemmapStorage(1_000_000, scratch_dir=_scratch.name), batch_size=size, **options)
    if arrays:
        buffer.extend(TensorDict({name: torch.tensor(values) for name, values in arrays.items()}, [1_000_000]))
    return buffer


def _checking(step: Callable[[], Any]) -> Contender:
    return step, lambda: sources.check_steps(sources.BATCH, *map(step().get, _KEYS))


def uniform(folder: Path) -> Contender:
    return _checking(_filled(sources.BATCH, sources.transitions()).sample)


def prioritised(folder: Path) -> Contender:
    buffer = _filled(sources.BATCH, sources.transitions(), sampler=PrioritizedSampler(1_000_000, 0.6, 0.4))
    errors = torch.rand(sources.BATCH)

    def step() -> Any:
        batch, info = buffer.sample(return_info=True)
        buffer.update_priority(info["index"], errors)
        return batch

    return _checking(step)


def add(folder: Path) -> Contender:
    buffer, steps = _filled(sources.BATCH, {}), itertools.cycle(sources.stream())

    def step() -> None:
        for values in itertools.islice(steps, 100):
            buffer.add(TensorDict(dict(zip(_KEYS, values, strict=True)), []))

    def check() -> None:
        for _ in range(200):
            step()
        sources.check_steps(sources.BATCH, *map(buffer.sample().get, _KEYS))

    return step, check


def windows(folder: Path) -> Contender:
    arrays = {name: values for name, values in sources.transitions().items() if name in _KEYS[:3]}
    arrays["episode"] = arrays["rew"].astype(int) // sources.LENGTH
    sampler = SliceSampler(slice_len=sources.WINDOW, traj_key="episode", cache_values=True, truncated_key=None)
    buffer = _filled(sources.WINDOWS * sources.WINDOW, arrays, sampler=sampler)
    return buffer.sample, lambda: sources.check_windows(*map(buffer.sample().get, _KEYS[:3]))


def hindsight(folder: Path, steps: str) -> Contender:
    """In RAM. Its goals come from the steps' own observations, so that is what the reward is about."""
    seen, actions = goals.episodes(int(steps))
    now, then = (
        {name: torch.tensor(values[:, at : at + goals.LENGTH]).flatten(0, 1) for name, values in seen.items()}
        for at in (0, 1)
    )
    count = len(actions) * goals.LENGTH
    then |= {"reward": -torch.ones(count, 1), "done": (torch.arange(1, count + 1) % goals.LENGTH == 0)[:, None]}

    def reward(batch: TensorDict) -> torch.Tensor:
        return -((batch["achieved_goal"] - batch["desired_goal"]).norm(dim=-1, keepdim=True) > 0.05).float()

    buffer = HERReplayBuffer(reward, her_ratio=goals.FUTURE, storage=LazyTensorStorage(count), batch_size=goals.BATCH)
    buffer.extend(TensorDict(now | {"action": torch.tensor(actions).flatten(0, 1), "next": then}, [count]))
    names = ("achieved_goal", "desired_goal", ("next", "desired_goal"), ("next", "reward"))
    return buffer.sample, lambda: goals.check(*map(buffer.sample().get, names))


def sequences(folder: Path) -> Contender:
    """Only the state is written, straight into the storage's tensor, which is its fastest way."""
    arrays = {name: torch.tensor(values) for name, values in sources.recurrent().items()}
    arrays["episode"] = arrays["reward"].long() // sources.SEQUENCE_EPISODE
    stored = TensorDict(arrays, [len(arrays["reward"])])
    sampler = SliceSampler(slice_len=sources.SEQUENCE, traj_key="episode", cache_values=True, truncated_key=None)
    size = sources.SEQUENCES * sources.SEQUENCE
    buffer = ReplayBuffer(storage=TensorStorage(stored), batch_size=size, sampler=sampler)
    states = torch.rand(sources.SEQUENCES, sources.SEQUENCE, sources.STATE)

    def draw() -> Any:
        batch, info = buffer.sample(return_info=True)
        return batch, info["index"]

    def write(index: Any, values: Any) -> None:
        arrays["state"][index] = values.view(size, -1)

    return lambda: write(draw()[1], states), lambda: sources.check_written(draw, write)


def large(folder: Path, work: str) -> Contender:
    """A buffer over the files that `write` left."""
    stored, size = TensorDict.load_memmap(folder), sources.BATCHES[work]
    if work == "transitions":
        return _checking(ReplayBuffer(storage=TensorStorage(stored), batch_size=size).sample)
    if work == "windows":
        sampler = SliceSampler(slice_len=sources.WINDOW, end_key="done", cache_values=True, truncated_key=None)
        storage = TensorStorage(stored.exclude("next_obs"))
        buffer = ReplayBuffer(storage=storage, batch_size=size * sources.WINDOW, sampler=sampler)
        return buffer.sample, lambda: sources.check_windows(*map(buffer.sample().get, _KEYS[:3]))
    buffer = ReplayBuffer(storage=TensorStorage(stored), batch_size=size)

    def step() -> Any:
        batch = buffer.sample()
        width = int(batch["length"].max())
        return {name: batch[name][:, :width] for name in sources.TOKEN_FIELDS}

    return step, lambda: sources.check_rollouts(step())


def _padded() -> dict[str, np.ndarray]:
    """Its storages hold items of one shape."""
    lengths = np.array([len(each["tokens"]) for each in sources.rollouts()])
    return {"length": lengths} | {
        name: np.stack([np.pad(each[name], (0, lengths.max() - len(each[name]))) for each in sources.rollouts()])
        for name in sources.TOKEN_FIELDS
    }


def write(folder: Path, work: str) -> None:
    arrays = _padded() if work == "rollouts" else sources.transitions()
    lap = TensorDict({name: torch.tensor(values) for name, values in arrays.items()}).auto_batch_size_(1)
    laps = sources.laps(lap.bytes())
    buffer = ReplayBuffer(storage=LazyMemmapStorage(len(lap) * laps, scratch_dir=folder, auto_cleanup=False))
    for _ in range(laps):
        buffer.extend(lap)


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2])
