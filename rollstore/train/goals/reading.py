"""Reading what was achieved: one entry for each item's goal, and one for each step that its reward sums."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollstore.read.arrays import WindowGather
from rollstore.read.columns import HERE, Column
from rollstore.train.fields import Gathered
from rollstore.train.goals.held import HeldColumn, Windows, counts_at
from rollstore.train.goals.leaves import Leaf

_EXISTS = "?"  # before a leaf's path, for its mask. A path is empty or begins with a slash.


class Achieved(NamedTuple):
    """By the leaves' paths: values, and masks of those that exist. goals: `[B, ...]`. outcomes: `[B, n_step, ...]`."""

    goals: Gathered
    has_goal: Gathered
    outcomes: Gathered
    has_outcome: Gathered
    held: dict[str, Column]  # by name in the batch: the columns whose frames have been decoded already


class AchievedReader:
    """stack: the offsets of an observation's frames. outcomes: those of the observations that functions need."""

    def __init__(self, leaves: Sequence[Leaf], stack: np.ndarray, outcomes: np.ndarray) -> None:
        self._leaves, self._stack, self._outcomes = leaves, stack, outcomes
        self._others = [leaf for leaf in leaves if not leaf.achieved.is_array]
        arrays = [leaf.achieved._replace(name=leaf.path, mask=_EXISTS + leaf.path) for leaf in leaves]
        arrays = [field for field in arrays if field.is_array]
        self._goals = WindowGather([field.window(None, True) for field in arrays])
        self._steps = WindowGather([field.window(outcomes, True) for field in arrays if len(outcomes)])

    def counts(self, episodes: np.ndarray) -> np.ndarray:
        """How many observations each of these episodes has."""
        first, *others = (counts_at(leaf.achieved.column, episodes) for leaf in self._leaves)
        return np.maximum.reduce([first, *others]) if others else first

    def read(
        self, episodes: np.ndarray, steps: np.ndarray, later: np.ndarray, owners: np.ndarray, entries: np.ndarray
    ) -> Achieved:
        """owners, entries: the episode and the observation of each item's goal."""
        found = Achieved({}, {}, {}, {}, {})
        self._goals.gather(found.goals, owners, entries, entries)
        self._steps.gather(found.outcomes, episodes, steps, steps)
        for gathered, masks in ((found.goals, found.has_goal), (found.outcomes, found.has_outcome)):
            for name in [name for name in gathered if name.startswith(_EXISTS)]:
                masks[name.removeprefix(_EXISTS)] = gathered.pop(name)
        for path, field, is_read, _, _ in self._others:
            windows: list[Windows] = [(owners, entries, HERE), (episodes, steps, self._outcomes)]
            windows += [(episodes, steps, self._stack), (episodes, later, self._stack)] if is_read else []
            column = HeldColumn(field.column, windows)
            values, exists = column.window(owners, entries, HERE)
            found.goals[path], found.has_goal[path] = values[:, 0], exists[:, 0]
            found.outcomes[path], found.has_outcome[path] = column.window(episodes, steps, self._outcomes)
            if is_read:
                found.held[field.name] = column
        return found
