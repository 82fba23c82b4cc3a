"""Episodes in the shape of FetchPush's, and the buffers in rollstore's environment that relabel them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Contender = tuple[Callable[[], Any], Callable[[], None]]
BATCH, LENGTH, SIZES, FUTURE = 256, 50, (100_000, 1_000_000), 0.8
WIDTHS = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}


def compute_reward(achieved: np.ndarray, goal: np.ndarray, info: Any) -> np.ndarray:
    return -(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)


def episodes(steps: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Observations and actions, `[episodes, time, width]`. An achieved goal is its episode's number, its step and 1."""
    rng, count = np.random.default_rng(0), steps // LENGTH
    seen = {name: np.zeros((count, LENGTH + 1, width), np.float32) for name, width in WIDTHS.items()}
    rng.random(out=seen["observation"], dtype=np.float32)
    seen["achieved_goal"][:] = np.stack(np.broadcast_arrays(np.arange(count)[:, None], np.arange(LENGTH + 1), 1), -1)
    return seen, rng.random((count, LENGTH, 4), np.float32)


def check(outcome: Any, goal: Any, next_goal: Any, reward: Any) -> None:
    """outcome: the achieved goal that the reward is about."""
    outcome, goal, next_goal, reward = map(np.asarray, (outcome, goal, next_goal, reward))
    is_new = goal[:, 2] == 1
    assert len(goal) == BATCH and abs(is_new.mean() - FUTURE) < 0.1 and np.array_equal(goal, next_goal)
    assert (goal[is_new, 0] == outcome[is_new, 0]).all() and (goal[is_new, 1] >= outcome[is_new, 1]).all()
    assert np.array_equal(reward.ravel(), compute_reward(outcome, goal, None))


def ours(folder: Path, steps: str) -> Contender:
    import rollstore as rs  # TorchRL's environment, which reads this module too, does not have it.

    store, (seen, actions) = rs.open(folder / "goals", create=True), episodes(int(steps))
    with store.writer() as writer:
        for at, action in enumerate(actions):
            observation = {name: values[at] for name, values in seen.items()}
            writer.add({"observation": observation, "action": action, "reward": np.full(LENGTH, -1, np.float32)})
    goals = rs.Goals("observation/achieved_goal", "observation/desired_goal", compute_reward, FUTURE)
    replay = rs.ReplayBuffer(store, int(steps), goals=goals)
    names = ("next_observation/achieved_goal", "observation/desired_goal", "next_observation/desired_goal", "reward")
    return lambda: replay.sample(BATCH), lambda: check(*map(replay.sample(BATCH).get, names))


class _Judge:
    """All that the buffer asks of its vector environment, without a real one's overhead."""

    def env_method(self, name: str, *arguments: Any, indices: list[int]) -> list[np.ndarray]:
        return [compute_reward(*arguments)]


def sb3(folder: Path, steps: str) -> Contender:
    """Each episode is an environment of its own, which fills the buffer quickly."""
    from gymnasium.spaces import Box, Dict
    from stable_baselines3 import HerReplayBuffer

    seen, actions = episodes(int(steps))
    space, count = Dict({name: Box(-np.inf, np.inf, (width,)) for name, width in WIDTHS.items()}), len(actions)
    buffer = HerReplayBuffer((LENGTH + 1) * count, space, Box(-1, 1, (4,)), _Judge(), "cpu", count)
    for step in range(LENGTH):
        now, then = ({name: values[:, at] for name, values in seen.items()} for at in (step, step + 1))
        buffer.add(now, then, actions[:, step], np.full(count, -1), np.full(count, step == LENGTH - 1), [{}] * count)

    def checked() -> None:
        now, _, then, _, rewards, *_ = buffer.sample(BATCH)
        check(then["achieved_goal"], now["desired_goal"], then["desired_goal"], rewards)

    return lambda: buffer.sample(BATCH), checked
