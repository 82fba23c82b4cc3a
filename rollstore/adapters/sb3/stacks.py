"""Storing each frame of a stack once, and putting the stacks together again exactly.

A stack is the episode's last few frames, with zeros before the first as `VecFrameStack` has them. Where it is not,
since it was padded otherwise or the stored episode began in the middle of a game, the step keeps its earlier frames.
"""

import warnings
from typing import Any

import numpy as np

from rollstore.adapters.sb3.layout import Part
from rollstore.replay.buffer import ReplayBuffer
from rollstore.schema.errors import InputError

MAX_LENGTH = 10_000


class Stream:
    """One environment's steps. It finds breaks and cuts by itself, since it must know where episodes begin."""

    def __init__(self, replay: ReplayBuffer, parts: list[Part], env: int) -> None:
        self._replay, self._parts, self._env = replay, parts, env
        self._stacked = [part for part in parts if part.frames > 1]
        self._actor: Any = None  # Its episode goes on even if `learn` is next called from another thread.
        self._expected: list[bytes] | None = None  # the next observation, or None after an end
        self._steps, self._keeps_earlier = 0, False

    def add(self, seen: Any, following: Any, step: dict[str, Any]) -> None:
        """seen, following: every environment's stacks. step: the arguments of `add`, with the newest frames."""
        if self._expected != self._bytes(seen):
            self._begin(seen)
        if self._keeps_earlier:
            is_early = self._steps < self._stacked[0].frames - 1
            step |= {part.earlier: self._earlier(part, seen) if is_early else None for part in self._stacked}
        step["truncated"] |= self._steps + 1 == MAX_LENGTH and not step["terminated"]
        self._actor.add(**step)
        self._steps += 1
        self._expected = None if step["terminated"] or step["truncated"] else self._bytes(following)

    def _begin(self, seen: Any) -> None:
        # The first episode keeps them in any case, so that the store has the field that is read.
        is_first = self._actor is None
        self._steps, self._keeps_earlier = 0, is_first or any(self._earlier(part, seen).any() for part in self._stacked)
        if is_first or self._expected:  # The newest frame alone may not show a break, so a new actor takes over.
            self._actor = None
            self._actor = self._replay.actor()

    def _earlier(self, part: Part, seen: Any) -> np.ndarray:
        return part.split(part.of(seen))[self._env, :-1]

    def _bytes(self, observation: Any) -> list[bytes]:
        return [part.of(observation)[self._env].tobytes() for part in self._parts]


class Stacks:
    def __init__(self, replay: ReplayBuffer, parts: list[Part], n_envs: int) -> None:
        self.streams = [Stream(replay, parts, env) for env in range(n_envs)]
        self._stacked, self._has_refused = [part for part in parts if part.frames > 1], False

    def admits(self, observation: Any, following: Any) -> bool:
        """Whether each stack has moved on by one frame."""
        for part in self._stacked:
            if not np.array_equal(part.split(part.of(observation))[:, 1:], part.split(part.of(following))[:, :-1]):
                problem = f"{part.name!r} has not moved on by one of {part.frames} frames"
                if self._has_refused:
                    raise InputError(f"{problem}; frame_stack must be the number that the environment stacks")
                # After a callback has stopped `learn`, Stable-Baselines3 pairs an old observation with a new one.
                warnings.warn(f"a step is left out, since {problem}", stacklevel=3)
                self._has_refused = True
                return False
        self._has_refused = False
        return True


def restore_earlier(part: Part, frames: np.ndarray, batch: dict[str, np.ndarray]) -> None:
    """Mend the padding of `frames`, `[B, T, ...]`, which begin with the oldest frame of each step's stack."""
    count, steps = part.frames - 1, batch["key"][:, 1]
    frames[:, :count][np.arange(count) < count - steps[:, None]] = 0
    if part.earlier in batch:
        is_kept = batch.get(f"{part.earlier}_mask", slice(None))
        frames[is_kept, :count] = batch[part.earlier][is_kept]
