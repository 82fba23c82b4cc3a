"""Storing each frame of a stack once, and putting the stacks together again exactly.

A stack is the episode's last few frames, with zeros before the first as `VecFrameStack` has them. Where it is not,
since it was padded otherwise or the stored episode began in the middle of a game, the step keeps its earlier frames.
"""

import warnings
from typing import Any

import numpy as np

from rollstore.adapters.sb3.layout import Part
from rollstore.schema.errors import InputError

MAX_LENGTH = 10_000


class Stacks:
    """Follows each environment's episode. It cuts long ones itself, since it must know where episodes begin."""

    def __init__(self, parts: list[Part], n_envs: int) -> None:
        self._parts, self._stacked = parts, [part for part in parts if part.frames > 1]
        self._expected: list[list[bytes] | None] = [None] * n_envs  # the next observation, or None after an end
        self._steps = np.zeros(n_envs, np.int64)
        self._to_keep = np.zeros(n_envs, np.int64)  # how many more steps keep their earlier frames
        self._is_new, self._has_refused = True, False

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

    def step(self, observation: Any, following: Any, dones: np.ndarray) -> tuple[dict[str, list[Any]], np.ndarray]:
        """The earlier frames that each environment's step keeps, if any, and whether its episode is cut here."""
        earlier = {part.earlier: part.split(part.of(observation))[:, :-1] for part in self._stacked}
        for env, expected in enumerate(self._expected):
            if expected != self._bytes(observation, env):
                # The first steps keep theirs in any case, so that the store has the field that is read.
                is_plain = not (self._is_new or expected or any(frames[env].any() for frames in earlier.values()))
                self._steps[env], self._to_keep[env] = 0, 0 if is_plain else self._stacked[0].frames - 1
        kept = {
            name: [each if count > 0 else None for each, count in zip(frames, self._to_keep, strict=True)]
            for name, frames in earlier.items()
        }
        self._steps += 1
        self._to_keep -= 1
        is_cut = (self._steps == MAX_LENGTH) & ~dones
        self._expected = [None if ends else self._bytes(following, env) for env, ends in enumerate(dones | is_cut)]
        self._is_new = False
        return kept, is_cut

    def _bytes(self, observation: Any, env: int) -> list[bytes]:
        return [part.of(observation)[env].tobytes() for part in self._parts]


def restore_earlier(part: Part, frames: np.ndarray, batch: dict[str, np.ndarray]) -> None:
    """Mend the padding of `frames`, `[B, T, ...]`, which begin with the oldest frame of each step's stack."""
    count, steps = part.frames - 1, batch["key"][:, 1]
    frames[:, :count][np.arange(count) < count - steps[:, None]] = 0
    if part.earlier in batch:
        is_kept = batch.get(f"{part.earlier}_mask", slice(None))
        frames[is_kept, :count] = batch[part.earlier][is_kept]
