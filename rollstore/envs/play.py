"""Playing an environment into a store, in this process or in several."""

import importlib
import multiprocessing
import os
import pickle
import random
import secrets
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import gymnasium
import numpy as np

from rollstore.envs.recorder import Recorder
from rollstore.envs.spaces import describe_env
from rollstore.formats.progress import Progress
from rollstore.schema.errors import InputError, RollstoreError, require, whole_number
from rollstore.schema.field import Field
from rollstore.store import Store, database_of
from rollstore.write.sink import Sink

Policy = Callable[[Any], Any]


@dataclass(frozen=True)
class Play:
    """Episode i is reset and played from `seed + i`, so it is the same whichever process plays it."""

    env_id: str
    episodes: int | None
    steps: int | None
    seed: int
    policy: str | Policy | None
    pixels: bool
    infos: bool
    codec: str | None
    fields: dict[str, Field]

    @staticmethod
    def checked(env_id: str, episodes: int | None, steps: int | None, seed: int | None, **rest: Any) -> "Play":
        """Whatever is wrong with the request shows here, before a store is made or changed."""
        for name, value, least in (("episodes", episodes, 1), ("steps", steps, 1), ("seed", seed, 0)):
            if value is not None:
                whole_number(name, value, least)
        seed = secrets.randbits(31) if seed is None else seed
        play = Play(env_id, 10 if episodes is None and steps is None else episodes, steps, seed, **rest)
        play.load_policy()
        with play.make_env() as env:
            describe_env(env)
        return play

    def make_env(self) -> gymnasium.Env:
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

    def load_policy(self) -> Policy | None:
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

    def episode(self, env: gymnasium.Env, policy: Policy | None, number: int, may_step: Callable[[], bool]) -> None:
        """Play episode `number`, whose first step is already granted."""
        seed = self.seed + number
        env.action_space.seed(seed)
        if policy:
            _seed_globals(seed)
        steps = 0
        try:
            observation, _ = env.reset(seed=seed)
            while True:
                observation, _, terminated, truncated, _ = env.step(
                    policy(observation) if policy else env.action_space.sample()
                )
                steps += 1
                if terminated or truncated or not may_step():
                    return
        except RollstoreError:
            raise
        except Exception as error:
            place = f"at step {steps} of the episode with seed {seed}"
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


class _Budget:
    """Episodes and steps begun so far, shared between the processes that play."""

    def __init__(self, play: Play) -> None:
        self._play = play
        context = multiprocessing.get_context("spawn")
        self._lock = context.Lock()
        self.counts = context.RawArray("q", 3)  # episodes begun, steps, whether to stop

    def stop(self) -> None:
        self.counts[2] = 1

    def _take(self, episode: bool) -> int | None:
        counts, play = self.counts, self._play
        while not self._lock.acquire(timeout=0.2):  # its holder may have been killed
            if counts[2]:
                return None
        try:
            if counts[2] or counts[1] == play.steps or (episode and counts[0] == play.episodes):
                return None
            counts[0] += episode
            counts[1] += 1
            return int(counts[0]) - 1
        finally:
            self._lock.release()

    def next_episode(self) -> int | None:
        return self._take(True)

    def may_step(self) -> bool:
        return self._take(False) is not None


def _play_share(store: Store, play: Play, budget: _Budget, after_step: Callable[[], None]) -> None:
    def may_step() -> bool:
        after_step()
        return budget.may_step()

    policy = play.load_policy()
    inner = play.make_env()
    sink = Sink(database_of(store), play.fields, describe_env(inner), image_codec=play.codec)
    with Recorder(inner, sink, {}, play.infos, play.pixels) as env:
        while (number := budget.next_episode()) is not None:
            play.episode(env, policy, number, may_step)


def _worker(store: Store, play: Play, budget: _Budget, failures: Connection) -> None:
    parent = os.getppid()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: budget.stop())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    try:
        _play_share(store, play, budget, lambda: budget.stop() if os.getppid() != parent else None)
    except RollstoreError as error:
        budget.stop()
        failures.send(str(error)[:2000])


def play_into(store: Store, play: Play, workers: int, tally: Progress) -> None:
    budget = _Budget(play)

    def report() -> None:
        tally.episodes, tally.steps = budget.counts[0], budget.counts[1]
        if tally.is_stopped:
            budget.stop()
        tally.report(
            max(tally.episodes - workers, 0) / play.episodes if play.episodes else tally.steps / (play.steps or 1)
        )

    with tally.stopped_by_signals():
        try:
            if workers == 1:
                _play_share(store, play, budget, report)
            else:
                _run_workers(store, play, budget, workers, report)
        finally:
            report()


def _run_workers(store: Store, play: Play, budget: _Budget, workers: int, report: Callable[[], None]) -> None:
    try:
        pickle.dumps(play)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"workers need a policy that they can import, such as 'module:callable': {error}") from None
    context = multiprocessing.get_context("spawn")  # Lance does not survive a fork
    failures, sender = context.Pipe(duplex=False)
    processes = [context.Process(target=_worker, args=(store, play, budget, sender)) for _ in range(workers)]
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # inherited, so Ctrl-C waits until a worker is ready
    try:
        for process in processes:
            process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    while running := [process.sentinel for process in processes if process.is_alive()]:
        wait(running, timeout=0.1)
        if any(process.exitcode for process in processes):
            budget.stop()
        report()
    if failures.poll():
        raise RollstoreError(failures.recv())
    if codes := [process.exitcode for process in processes if process.exitcode]:
        raise RollstoreError(f"a worker died with exit code {codes[0]}; the episodes it had committed are kept")
