"""Choosing where each item's goal lies."""

import math
from typing import Protocol

import numpy as np
import torch

from rollstore.schema.compiled import kernel
from rollstore.schema.errors import whole_number
from rollstore.train import rng
from rollstore.train.goals.options import Goals, checked_goals

STAYS, RANDOM = 0, -1  # in place of the number of steps to a future goal
_STREAM = 0x60A1  # It keeps goals apart from a sampler that has the same seed.


class Steps(Protocol):
    """The steps that a replay buffer can draw."""

    def __len__(self) -> int: ...
    def read(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


@kernel
def _ahead(number: float, room: int, discount: float) -> int:
    """From 1 to `room`. It inverts the geometric distribution, cut off at the episode's end."""
    if discount == 1:
        return 1 + int(number * room)
    if discount == 0:
        return 1
    rate = math.log(discount)
    return min(1 + int(math.log1p(number * math.expm1(rate * room)) / rate), room)


@kernel
def _choose(
    numbers: np.ndarray,
    steps: np.ndarray,
    counts: np.ndarray,
    chances: np.ndarray,
    offsets: np.ndarray,
    entries: np.ndarray,
) -> None:
    """numbers: `[B, 2]`, uniform. chances: `future`, `random` and `discount`."""
    future, random, discount = chances[0], chances[1], chances[2]
    for i in range(len(offsets)):
        kind, room = numbers[i, 0], counts[i] - 1 - steps[i]
        if kind < future and room > 0:
            offsets[i] = _ahead(numbers[i, 1], room, discount)
        else:
            offsets[i] = RANDOM if future <= kind < future + random else STAYS
        entries[i] = steps[i] + max(offsets[i], 0)


class GoalDraws:
    """One stream of goals, which all of a dataset's or a buffer's readers share.

    ring: for a buffer, the steps whose next observations are its random goals.
    """

    def __init__(self, goals: Goals, seed: int, ring: Steps | None = None) -> None:
        self.goals, self.ring = checked_goals(goals), ring
        self._key = rng.key_of(whole_number("seed", seed, 0), _STREAM)
        self._chances = np.array([goals.future, goals.random, 1 if goals.discount is None else goals.discount], float)
        self._batches = 0

    def draw(self, ids: np.ndarray, steps: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """counts: the observations of each item's episode.

        Returns each item's offset to its goal, the goal's entry, and a number in [0, 1) to pick a `RANDOM` one with.
        """
        size = len(steps)
        numbers, offsets, entries = np.empty((size, 2)), np.empty(size, np.int64), np.empty(size, np.int64)
        rng.fill_by_item(*self._next_place(), ids, steps, numbers)
        _choose(numbers, steps, counts, self._chances, offsets, entries)
        return offsets, entries, numbers[:, 1]

    def _next_place(self) -> rng.Place:
        """A sampler's batch has a place of its own, so it gets the same goals in any worker, and after a resume."""
        if place := rng.current_place.get():
            return self._key ^ place[0], place[1]
        self._batches += 1
        # Workers begin each epoch as copies of the same dataset, and only their seeds tell them apart.
        worker = torch.utils.data.get_worker_info()
        return rng.key_of(self._key, worker.seed) if worker else self._key, self._batches
