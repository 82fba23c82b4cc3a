"""The data that all contenders load, from seeds, and the checks that a batch holds it. It needs only numpy."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

EPISODES, LENGTH = 1000, 1000
BATCH, WINDOWS, WINDOW = 256, 64, 32
ROLLOUTS, ROLLOUT_BATCH = 4096, 64
ATARI_BATCH, STACK = 32, 4
TOKEN_FIELDS = ("tokens", "masks", "logprobs", "advantages")
CAMERAS = ("observation.images.top", "observation.images.wrist")
ROBOT_BATCH, ROBOT_EPISODES, ROBOT_LENGTH, FPS = 16, 6, 200, 30
PUSHT_BATCH, PUSHT_FRAMES, PUSHT_SKIP = 64, 4, 5
PUSHT_FIELDS = ("pixels", "state", "action")
BATCHES = {"transitions": BATCH, "windows": WINDOWS, "rollouts": ROLLOUT_BATCH}
LIMIT = 1 << 30  # the memory allowed, where data is to be beyond it
LARGE = 4 * LIMIT  # Such data repeats its source until it has this many bytes.


@cache
def episodes() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Observations, actions and rewards, `[episode, step, ...]`. A step's reward is its number, which identifies it."""
    rng = np.random.default_rng(0)
    rewards = np.arange(EPISODES * LENGTH, dtype=np.float32).reshape(EPISODES, LENGTH)
    return rng.random((EPISODES, LENGTH + 1, 17), np.float32), rng.random((EPISODES, LENGTH, 6), np.float32), rewards


@cache
def wide_episode() -> dict[str, np.ndarray]:
    """Steps of 376 + 17 floats, as Humanoid's are."""
    rng = np.random.default_rng(0)
    observation, action = rng.random((LENGTH + 1, 376), np.float32), rng.random((LENGTH, 17), np.float32)
    return {"observation": observation, "action": action, "reward": np.arange(LENGTH, dtype=np.float32)}


def laps(size: int) -> int:
    """How many times a source of this many bytes is repeated."""
    return -(-LARGE // size)


def transitions() -> dict[str, np.ndarray]:
    observations, actions, rewards = episodes()
    return {
        "obs": observations[:, :-1].reshape(-1, 17),
        "act": actions.reshape(-1, 6),
        "rew": rewards.reshape(-1),
        "next_obs": observations[:, 1:].reshape(-1, 17),
        "done": rewards.reshape(-1) % LENGTH == LENGTH - 1,
    }


def check_steps(
    count: int, observation: Any, action: Any, reward: Any, following: Any = None, done: Any = None
) -> None:
    observations, actions, _ = episodes()
    episode, step = np.divmod(np.asarray(reward).reshape(-1).astype(int), LENGTH)
    assert len(step) == count and len(set(episode)) > count // 64
    assert np.array_equal(np.asarray(observation).reshape(-1, 17), observations[episode, step])
    assert np.array_equal(np.asarray(action).reshape(-1, 6), actions[episode, step])
    assert following is None or np.array_equal(following, observations[episode, step + 1])
    assert done is None or np.array_equal(np.asarray(done).reshape(-1), step == LENGTH - 1)


def check_windows(observation: Any, action: Any, reward: Any) -> None:
    check_steps(WINDOWS * WINDOW, observation, action, reward)
    numbers = np.asarray(reward).reshape(WINDOWS, WINDOW)
    assert (np.diff(numbers) == 1).all() and (numbers[:, 0] // LENGTH == numbers[:, -1] // LENGTH).all()


def stream() -> list[tuple]:
    """The first episodes' steps, as an environment would hand them over."""
    observations, actions, rewards = episodes()
    return [
        (
            observations[at, step],
            actions[at, step],
            float(rewards[at, step]),
            observations[at, step + 1],
            step == LENGTH - 1,
        )
        for at in range(20)
        for step in range(LENGTH)
    ]


@cache
def rollouts(is_skewed: bool = False) -> list[dict[str, np.ndarray]]:
    """Of 128 to 1,024 tokens, or log-normal with a median of 545 and at most 4,096. The first token is its number."""
    rng, made = np.random.default_rng(0), []
    if is_skewed:
        lengths = rng.lognormal(np.log(545), 1, ROLLOUTS).clip(1, 4096).astype(int)
    else:
        lengths = rng.integers(128, 1025, ROLLOUTS)
    for number, length in enumerate(lengths):
        integers, floats = rng.integers(1, 50_000, (2, length)), rng.random((2, length), np.float32)
        integers[0, 0] = number
        made.append(dict(zip(TOKEN_FIELDS, (*integers, *floats), strict=True)))
    return made


def check_rollouts(batch: Any, is_skewed: bool = False) -> None:
    chosen = [rollouts(is_skewed)[number] for number in batch["tokens"][:, 0].tolist()]
    width = max(len(each["tokens"]) for each in chosen)
    assert len(chosen) == ROLLOUT_BATCH
    for name in TOKEN_FIELDS:
        assert np.array_equal(batch[name], [np.pad(each[name], (0, width - len(each[name]))) for each in chosen])


def stacks(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Grey frames of 84x84, and for each step the numbers of its 4 frames and of the next. Its reward is its number."""
    with np.load(folder / "frames.npz") as played:
        episodes = list(played.values())
    starts = np.cumsum([0, *map(len, episodes)])
    seen = [np.maximum(np.arange(len(frames) - 1)[:, None] + np.arange(1 - STACK, 2), 0) for frames in episodes]
    return np.concatenate(episodes), np.concatenate([start + each for start, each in zip(starts, seen, strict=False)])


def check_stacks(folder: Path, observation: Any, reward: Any, following: Any) -> None:
    frames, seen = stacks(folder)
    expected = frames[seen[np.asarray(reward).reshape(ATARI_BATCH).astype(int)]]
    assert np.array_equal(observation, expected[:, :-1]) and np.array_equal(following, expected[:, 1:])


def robot_offsets(cameras: bool) -> dict[str, list[float]]:
    seen = [*CAMERAS, "observation.state"] if cameras else ["observation.state"]
    return {name: [-1 / FPS, 0] for name in seen} | {"action": [step / FPS for step in range(16)]}


def check_robot(folder: Path, batch: Any, slack: float) -> None:
    """batch: items 0, 37, 74 and so on, in LeRobot's names. slack: the mean error allowed in a pixel, of 255."""
    expected = np.load(folder / "robot.npz")
    for name in robot_offsets(slack > 0):
        error = np.abs(np.asarray(batch[name], np.float32) - expected[name]).mean()
        assert error <= slack * (name in CAMERAS), (name, error)


def pusht(folder: Path) -> dict[str, np.ndarray]:
    return {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in (*PUSHT_FIELDS, "ends")}


def pusht_episodes(folder: Path) -> list[dict[str, np.ndarray]]:
    arrays = pusht(folder)
    spans = zip([0, *arrays["ends"][:-1]], arrays["ends"], strict=True)
    return [{name: np.asarray(arrays[name][start:stop]) for name in PUSHT_FIELDS} for start, stop in spans]


def check_pusht(folder: Path, batch: Any, keys: Any, slack: float) -> None:
    """keys: each window's episode and first step. slack: the mean error allowed in a pixel, of 255."""
    arrays, (episode, step) = pusht(folder), np.asarray(keys).T
    steps = (np.r_[0, arrays["ends"]][episode] + step)[:, None] + np.arange(PUSHT_FRAMES * PUSHT_SKIP)
    seen = steps[:, ::PUSHT_SKIP]
    assert len(steps) == PUSHT_BATCH
    assert np.array_equal(np.asarray(batch["action"]).reshape(*steps.shape, 2), arrays["action"][steps])
    assert np.array_equal(batch["state"], arrays["state"][seen])
    error = np.abs(np.asarray(batch["pixels"], np.float32) - np.moveaxis(arrays["pixels"][seen], -1, 2)).mean()
    assert error <= slack, error


SEQUENCES, SEQUENCE, STATE, SEQUENCE_EPISODE = 16, 64, 64, 500


def recurrent() -> dict[str, np.ndarray]:
    """100,000 steps with a recurrent state. A step's reward is its number."""
    rng, count = np.random.default_rng(0), 100_000
    sizes = {"observation": 17, "action": 6, "state": STATE}
    arrays = {name: rng.random((count, size), np.float32) for name, size in sizes.items()}
    return arrays | {"reward": np.arange(count, dtype=np.float32)}


def check_written(draw: Any, write: Any) -> None:
    """draw gives a batch of sequences and its keys. What is written under those must be drawn again."""
    written = set()
    for _ in range(50):
        batch, keys = draw()
        numbers = batch["reward"].reshape(SEQUENCES, SEQUENCE)
        assert (numbers.diff() == 1).all()
        is_written = np.isin(numbers.numpy(), list(written))
        assert np.array_equal((batch["state"].reshape(SEQUENCES, SEQUENCE, STATE)[..., 5] == -1 - numbers), is_written)
        write(keys, (-1 - numbers)[..., None].repeat(1, 1, STATE))
        written.update(numbers.flatten().tolist())
    assert is_written.any()
