"""rollstore, through its public API."""

import atexit
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rollstore as rs
from benchmarks import harness, sources

Contender = tuple[Callable[[], Any], Callable[[], None]]
_TRANSITION = ("observation", "action", "reward", "next_observation", "terminated")


def _drawing(data: Any, size: int, memory: str = "", workers: str = "0") -> Callable[[], Any]:
    bound = {"memory": float(memory)} if memory else {}  # The release has no such argument.
    sampler = rs.EpisodeAwareSampler(data, size, shuffle=True, last="drop", **bound)
    if int(workers):
        loader = torch.utils.data.DataLoader(
            data, batch_sampler=sampler, num_workers=int(workers), persistent_workers=True
        )
        return _endless(loader).__next__
    draws = _endless(sampler)
    return lambda: data.batch(next(draws))


def _endless(sampler: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(sampler))


def _checking(step: Callable[[], Any]) -> Contender:
    return step, lambda: sources.check_steps(sources.BATCH, *map(step().get, _TRANSITION))


def _scratch(folder: Path) -> rs.Store:
    atexit.register(shutil.rmtree, path := tempfile.mkdtemp(dir=folder))
    return rs.open(path, create=True)


def uniform(folder: Path, memory: str = "") -> Contender:
    return _checking(_drawing(rs.Transitions(rs.open(folder / "steps").select()), sources.BATCH, memory))


def uniform_replay(folder: Path) -> Contender:
    replay = rs.ReplayBuffer(rs.open(folder / "steps"))
    return _checking(lambda: replay.sample(sources.BATCH))


def uniform_loader(folder: Path) -> Contender:
    data = rs.Transitions(rs.open(folder / "steps").select())
    sampler = rs.EpisodeAwareSampler(data, sources.BATCH, shuffle=True, last="drop")
    return _checking(_endless(torch.utils.data.DataLoader(data, batch_sampler=sampler)).__next__)


def uniform_shuffled(folder: Path) -> Contender:
    data = rs.Transitions(rs.open(folder / "steps").select())
    return _checking(_endless(torch.utils.data.DataLoader(data, sources.BATCH, shuffle=True, drop_last=True)).__next__)


def uniform_workers(folder: Path) -> Contender:
    return _checking(_drawing(rs.Transitions(rs.open(folder / "steps").select()), sources.BATCH, workers="2"))


def _prioritising(folder: Path) -> Callable[[], Any]:
    data = rs.Transitions(rs.open(folder / "steps").select())
    sampler = rs.PrioritizedSampler(data, sources.BATCH, num_samples_per_epoch=sources.BATCH * 4000)
    draws, errors = _endless(sampler), np.random.default_rng(0).random(sources.BATCH, np.float32)

    def step() -> Any:
        batch = data.batch(next(draws))
        sampler.update(batch["key"], errors)
        return batch

    return step


def prioritised(folder: Path) -> Contender:
    return _checking(_prioritising(folder))


def prioritised_wide(folder: Path) -> Contender:
    step = _prioritising(folder)

    def check() -> None:
        batch, episode = step(), sources.wide_episode()
        steps = batch["key"][:, 1].numpy()
        assert len(steps) == sources.BATCH
        assert all(np.array_equal(batch[name], values[steps]) for name, values in episode.items())
        assert np.array_equal(batch["next_observation"], episode["observation"][steps + 1])

    return step, check


def add(folder: Path) -> Contender:
    replay, steps = rs.ReplayBuffer(_scratch(folder)), itertools.cycle(sources.stream())

    def step() -> None:
        for arguments in itertools.islice(steps, 100):
            replay.add(*arguments)

    def check() -> None:
        for _ in range(200):
            step()
        sources.check_steps(sources.BATCH, *map(replay.sample(sources.BATCH).get, _TRANSITION))

    return step, check


def windows(folder: Path, memory: str = "") -> Contender:
    data = rs.Windows(rs.open(folder / "steps").select(), range(sources.WINDOW), pad=False)
    step = _drawing(data, sources.WINDOWS, memory)
    return step, lambda: sources.check_windows(*map(step().get, _TRANSITION[:3]))


def rollouts(folder: Path, memory: str = "") -> Contender:
    data = rs.Episodes(rs.open(folder / "rollouts").select(), fields=sources.TOKEN_FIELDS)
    step = _drawing(data, sources.ROLLOUT_BATCH, memory)
    return step, lambda: sources.check_rollouts(step())


def skewed_rollouts(folder: Path) -> Contender:
    step, _ = rollouts(folder)
    return step, lambda: sources.check_rollouts(step(), is_skewed=True)


def stacks(folder: Path) -> Contender:
    step = _drawing(rs.Transitions(rs.open(folder / "stacks").select(), frame_stack=sources.STACK), sources.ATARI_BATCH)
    return step, lambda: sources.check_stacks(folder, *map(step().get, ("observation", "reward", "next_observation")))


def atari(folder: Path) -> Contender:
    step = _drawing(rs.Transitions(rs.open(folder / "atari").select(), fields=_TRANSITION[:3]), sources.ATARI_BATCH)

    def check() -> None:
        batch, played = step(), np.load(folder / "atari.npz")
        for row, (episode, at) in enumerate(batch["key"].tolist()):
            assert np.array_equal(
                [batch["observation"][row], batch["next_observation"][row]], played[str(episode)][at : at + 2]
            )

    return step, check


def recording(folder: Path) -> Contender:
    from benchmarks.contenders.others import make_atari, play

    store = _scratch(folder)
    env = rs.record(make_atari(), store)

    def step() -> None:
        play(env)
        env.flush()

    def check() -> None:
        step()
        assert np.array_equal(store.episode(0)["observation"], np.load(folder / "atari.npz")["0"])

    return step, check


def robot(folder: Path, store: str, memory: str = "", workers: str = "0") -> Contender:
    offsets = sources.robot_offsets(store != "plain")
    data = rs.Windows(rs.open(folder / f"robot-{store}").select(), offsets, unit="seconds", channels_first=True)
    step = _drawing(data, sources.ROBOT_BATCH, memory, workers)

    def check() -> None:
        if memory:  # Frames that were kept must be those that are decoded directly, and the latter the source's.
            drawn = step()
            assert all(torch.equal(drawn[name], values) for name, values in data.batch(_indices(drawn)).items())
        batch = {name.replace("/", "."): values for name, values in data.batch(np.arange(16) * 37).items()}
        sources.check_robot(folder, batch, {"plain": 0, "video": 0.01, "jpeg": 3}[store])

    return step, check


def _indices(batch: Any) -> np.ndarray:
    episode, step = batch["key"].numpy().T
    return episode * sources.ROBOT_LENGTH + step


def pusht(folder: Path, codec: str, memory: str = "", workers: str = "0") -> Contender:
    steps = range(sources.PUSHT_FRAMES * sources.PUSHT_SKIP)
    offsets = {"pixels": steps[:: sources.PUSHT_SKIP], "state": steps[:: sources.PUSHT_SKIP], "action": steps}
    data = rs.Windows(rs.open(folder / codec).select(), offsets, pad=False, channels_first=True)
    step = _drawing(data, sources.PUSHT_BATCH, memory, workers)

    def check() -> None:
        batch = step()
        if codec == "raw":  # These are plain arrays, which keep their order of axes.
            batch["pixels"] = batch["pixels"].movedim(-1, 2)
        sources.check_pusht(folder, batch, batch["key"], 0)

    return step, check


def started(folder: Path, other: str, name: str, *arguments: str) -> Contender:
    """The contender `name`, once it has loaded its compiled kernels by a step on the data of another folder."""
    globals()[name](folder.with_name(other), *arguments[:2])[0]()  # The third is workers, which must inherit them.
    return globals()[name](folder, *arguments)


def growth(folder: Path, name: str) -> Contender:
    """In these stores an action is its episode's id and its step."""
    step = _drawing(rs.Transitions(rs.open(folder / name).select()), sources.BATCH)

    def check() -> None:
        batch = step()
        assert torch.equal(batch["action"].long(), batch["key"])

    for _ in range(20_000):  # until most pages have been touched
        step()
    return step, check


def warmed(folder: Path, name: str) -> Contender:
    """The contender `name`, once its files are in the page cache and it has touched most of their pages."""
    step, check = globals()[name](folder)
    step()
    harness.load(folder)
    stop = time.perf_counter() + 3
    while time.perf_counter() < stop:
        step()
    return step, check


def sequences(folder: Path, kind: str) -> Contender:
    store, arrays, length = rs.open(folder / kind, create=True), sources.recurrent(), sources.SEQUENCE_EPISODE
    with store.writer() as writer:
        for start in range(0, len(arrays["reward"]), length):
            writer.add({name: values[start : start + length] for name, values in arrays.items()}, terminated=True)
    replay = rs.ReplayBuffer(store, offsets=range(sources.SEQUENCE), pad=False, across_episodes=kind == "across")
    states = torch.rand(sources.SEQUENCES, sources.SEQUENCE, sources.STATE)

    def draw() -> Any:
        batch = replay.sample(sources.SEQUENCES)
        return batch, batch["key"]

    def write(keys: Any, values: Any) -> None:
        replay.write(keys, {"state": values})

    return lambda: write(draw()[1], states), lambda: sources.check_written(draw, write)
