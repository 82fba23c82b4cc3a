"""Playing an environment with a policy, and recording it."""

import importlib
import os
import random
import secrets
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from rollstore.envs.recorder import Recorder
from rollstore.envs.spaces import describe_env
from rollstore.schema.errors import InputError, RollstoreError, require, whole_number
from rollstore.schema.field import Field
from rollstore.write.sink import Sink

Policy = Callable[[Any], Any]


@dataclass(frozen=True)
class EnvRunner:
    """Episode i is reset and played from `seed + i`, so it is the same whichever process plays it."""

    env_id: str
    episodes: int  # Collecting ends at whichever of this and `steps` comes first.
    steps: int
    seed: int
    policy: str | Policy | None
    pixels: bool
    infos: bool
    codec: str | None
    fields: dict[str, Field]

    @staticmethod
    def checked(env_id: str, episodes: int | None, steps: int | None, seed: int | None, **rest: Any) -> "EnvRunner":
        """Whatever is wrong with the request shows here, before a store is made or changed."""
        episodes = 10 if episodes is None and steps is None else episodes
        episodes = sys.maxsize if episodes is None else whole_number("episodes", episodes, 1)
        steps = sys.maxsize if steps is None else whole_number("steps", steps, 1)
        seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)
        runner = EnvRunner(env_id, episodes, steps, seed, **rest)
        runner._load_policy()
        with runner._make_env() as env:
            describe_env(env)
            if runner.pixels and env.render_mode != "rgb_array":
                raise InputError("recording pixels needs an environment made with render_mode='rgb_array'")
        return runner

    def _make_env(self) -> gymnasium.Env:
        _importable_from_here()
        if self.env_id.startswith("ALE/"):
            ale = require("ale_py", "atari")
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        elif self.env_id not in gymnasium.registry:
            with suppress(ImportError):
                importlib.import_module("ale_py")  # it registers names such as PongNoFrameskip-v4
        options: dict[str, Any] = {"render_mode": "rgb_array"} if self.pixels else {}
        try:
            return gymnasium.make(self.env_id, **options)
        except Exception as error:
            raise InputError(
                f"{self.env_id!r} is neither a path nor an environment that can be made: {error}"
            ) from error

    def _load_policy(self) -> Policy | None:
        if not isinstance(self.policy, str):
            return self.policy
        module, _, path = self.policy.partition(":")
        if not module or not path:
            raise InputError(f"a policy is named as module:callable, got {self.policy!r}")
        _importable_from_here()
        try:
            found: Any = importlib.import_module(module)
            for part in path.split("."):
                found = getattr(found, part)
        except Exception as error:
            raise InputError(f"cannot load the policy {self.policy!r}: {error}") from error
        if not callable(found):
            raise InputError(f"the policy {self.policy!r} is not callable")
        return found

    def play(self, sink: Sink, numbers: Iterable[int]) -> Generator[None, None, None]:
        """Yields between the steps of an episode. Closing the generator keeps an unfinished one."""
        policy, env = self._load_policy(), self._make_env()
        sink.facts |= describe_env(env)
        with Recorder(env, sink, {}, self.infos, self.pixels) as recorder:
            for number in numbers:
                yield from self._episode(recorder, policy, self.seed + number)

    def _episode(self, env: gymnasium.Env, policy: Policy | None, seed: int) -> Iterator[None]:
        env.action_space.seed(seed)
        if policy:
            _seed_globals(seed)
        step = 0
        try:
            observation, _ = env.reset(seed=seed)
            while True:
                action = policy(observation) if policy else env.action_space.sample()
                observation, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    return
                step += 1
                yield
        except RollstoreError:
            raise
        except Exception as error:
            place = f"at step {step} of the episode with seed {seed}"
            raise RollstoreError(
                f"{self.env_id} or its policy failed {place}: {type(error).__name__}: {error}"
            ) from error


def _importable_from_here() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _seed_globals(seed: int) -> None:
    """A policy has no other way to get the episode's seed."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
