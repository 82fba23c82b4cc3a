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
def _choose(
    numbers: np.ndarray, room: np.ndarray, future: float, random: float, discount: float, offsets: np.ndarray
) -> None:
    """numbers: `[B, 2]`, uniform. room: how many later observations each item has."""
    for i in range(len(offsets)):
        kind, place = numbers[i, 0], numbers[i, 1]
        if kind >= future or room[i] < 1:
            offsets[i] = RANDOM if future <= kind < future + random else STAYS
        elif discount == 1:
            offsets[i] = 1 + int(place * room[i])
        elif discount == 0:
            offsets[i] = 1
        else:  # This inverts the geometric distribution, cut off at the episode's end.
            rate = math.log(discount)
            offsets[i] = min(1 + int(math.log1p(place * math.expm1(rate * room[i])) / rate), room[i])


class GoalDraws:
    """One stream of goals, which all of a dataset's or a buffer's readers share.

    ring: for a buffer, the steps whose next observations are its random goals.
    """

    def __init__(self, goals: Goals, seed: int, ring: Steps | None = None) -> None:
        self.goals, self.ring = checked_goals(goals), ring
        self._key = rng.key_of(whole_number("seed", seed, 0), _STREAM)
        self._chances = float(goals.future), float(goals.random), float(1 if goals.discount is None else goals.discount)
        self._batches = 0

    def draw(self, ids: np.ndarray, steps: np.ndarray, room: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each item's offset to its goal, and a number in [0, 1) that picks its goal if that is `RANDOM`."""
        numbers, offsets = np.empty((len(steps), 2)), np.empty(len(steps), np.int64)
        rng.fill_by_item(*self._next_place(), ids, steps, numbers)
        _choose(numbers, room, *self._chances, offsets)
        return offsets, numbers[:, 1]

    def _next_place(self) -> rng.Place:
        """A sampler's batch has a place of its own, so it gets the same goals in any worker, and after a resume."""
        if place := rng.current_place.get():
            return self._key ^ place[0], place[1]
        self._batches += 1
        # Workers begin each epoch as copies of the same dataset, and only their seeds tell them apart.
        worker = torch.utils.data.get_worker_info()
        return rng.key_of(self._key, worker.seed) if worker else self._key, self._batches
