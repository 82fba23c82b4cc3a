"""Small environments with known answers."""

import contextlib
import copy
import os
import signal
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counting(gym.Env):
    """Episodes observe 0, 1, 2 and then 10, 11, 12, always in the same buffer."""

    observation_space = spaces.Box(0, 1000, (1,), np.int64)
    action_space = spaces.Discrete(100)

    def __init__(self):
        self.buffer, self.episode = np.zeros(1, np.int64), -1

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.buffer[0] = 10 * self.episode
        return self.buffer, {"seen": int(self.buffer[0])}

    def step(self, action):
        self.buffer += 1
        done = bool(self.buffer[0] % 10 == 2)
        info = {"seen": int(self.buffer[0]), "cost": 0.5} | ({"verdict": "good"} if done else {})
        return self.buffer, int(self.buffer[0]), done, False, info


class Ticking(gym.Env):
    observation_space = spaces.Box(0, 2**62, (1,), np.int64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.array([0]), {"count": 0}

    def step(self, action):
        self.count += 1
        info = {"count": self.count} | ({"rare": "three"} if self.count == 3 else {})
        return np.array([self.count]), 1.0, False, False, info


gym.register("Ticking-v0", Ticking)


class EverySpace(gym.Env):
    def __init__(self):
        parts = (spaces.Discrete(3), spaces.MultiBinary(4), spaces.MultiDiscrete([2, 5]))
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), mission=spaces.Text(9), parts=spaces.Tuple(parts)
        )
        self.action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), say=spaces.Text(4))
        self.log = []

    def reset(self, *, seed=None, options=None):
        self.log.append((self.observation_space.sample(), None))
        return self.log[-1][0], {}

    def step(self, action):
        self.log.append((self.observation_space.sample(), action))
        return self.log[-1][0], 0.0, False, len(self.log) == 4, {}


class Grids(gym.Env):
    """Episodes of one step, which observe noise in the shapes of pictures."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Dict(
        small=spaces.Box(0, 255, (7, 7, 3), np.uint8),
        tiles=spaces.Box(0, 10, (40, 40), np.uint8),
        camera=spaces.Box(0, 255, (40, 40, 3), np.uint8),
    )
    action_space = spaces.Discrete(2)
    observation_space.seed(0)
    grids = observation_space.sample()

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return copy.deepcopy(self.grids), {}

    def step(self, action):
        return copy.deepcopy(self.grids), 0.0, True, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def lean(observation):
    """A CartPole policy that draws on a global generator."""
    return int(observation[2] + np.random.normal(0, 0.05) > 0)


def broken(observation):
    raise ValueError("no idea")


def fresh_buffers():
    return gym.wrappers.TransformObservation(Counting(), np.copy, None)


def lean_and_die_once(observation):
    """`lean`, in a process that is killed at its 60th step, unless one has been before."""
    lean_and_die_once.steps = getattr(lean_and_die_once, "steps", 0) + 1
    if lean_and_die_once.steps == 60 and "KILLED_MARK" in os.environ:
        with contextlib.suppress(FileExistsError), open(os.environ["KILLED_MARK"], "x"):
            os.kill(os.getpid(), signal.SIGKILL)
    return lean(observation)


class Scripted(gym.Env):
    """Episodes have three steps, but those with a seed in `endless` never end. Events go to the file $EVENTS."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, endless=(), last_seed=None, warning=None, info=None, players=0):
        self.endless, self.last_seed, self.warning, self.info = endless, last_seed, warning, info or {}
        self.players = players  # No episode begins before this many have been reset.
        self.log("make")

    def log(self, event):
        with open(os.environ.get("EVENTS", os.devnull), "a") as file:
            print(event, file=file)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.steps = seed, 0
        if seed == self.last_seed:
            os.kill(os.getpid(), signal.SIGKILL)
        self.log("reset")
        while self.players and Path(os.environ["EVENTS"]).read_text().count("reset") < self.players:
            time.sleep(0.01)
        return 0, {}

    def step(self, action):
        self.steps += 1
        self.log("step")
        if self.warning:
            warnings.warn(self.warning, stacklevel=1)
        if self.seed in self.endless:
            time.sleep(0.01)
        return 0, 1.0, self.steps == 3 and self.seed not in self.endless, False, self.info


gym.register("Endless-v0", Scripted, kwargs={"endless": range(100), "players": 2})
gym.register("FirstIsEndless-v0", Scripted, kwargs={"endless": [0]})
gym.register("DiesInThird-v0", Scripted, kwargs={"endless": [0], "last_seed": 2})
gym.register("Warns-v0", Scripted, kwargs={"warning": "careful"})
gym.register("ClashingInfo-v0", Scripted, kwargs={"info": {"a": {"b": 1}, "a/b": 2}})
