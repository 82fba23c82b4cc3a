"""Reading what was achieved: one entry for each item's goal, and one for each step that its reward sums."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from rollstore.read.arrays import Window, WindowGather
from rollstore.read.columns import HERE, Column
from rollstore.train.fields import Gathered
from rollstore.train.goals.held import HeldColumn, Windows, counts_at
from rollstore.train.goals.leaves import Leaf

# What a gather calls a leaf's arrays, before its path. A path is empty or begins with a slash.
_GOAL, _HAS_GOAL, _OUTCOME, _HAS_OUTCOME = "goal", "has_goal", "outcome", "has_outcome"


class Achieved(NamedTuple):
    """By the leaves' paths: values, and masks for those that may be missing.

    goals: `[B, ...]`. outcomes: `[B, n_step, ...]`.
    held: by name in the batch, the columns whose frames have been decoded already.
    """

    goals: Gathered
    has_goal: Gathered
    outcomes: Gathered
    has_outcome: Gathered
    held: dict[str, Column]


class AchievedReader:
    """stack: the offsets of an observation's frames. outcomes: those of the observations that functions need."""

    def __init__(self, leaves: Sequence[Leaf], stack: np.ndarray, outcomes: np.ndarray, may_lack: bool) -> None:
        self._leaves, self._stack, self._outcomes = leaves, stack, outcomes
        self._others = [leaf for leaf in leaves if not leaf.achieved.is_array]
        goals, steps = list[Window](), list[Window]()
        self._places: list[tuple[int, str, str]] = []  # for each gathered array: its place in `Achieved`, path and name
        for path, field, *_ in (leaf for leaf in leaves if leaf.achieved.is_array):
            goals.append(field._replace(name=_GOAL + path, mask=_HAS_GOAL + path).window(None, may_lack, is_later=True))
            if len(outcomes):
                steps.append(field._replace(name=_OUTCOME + path, mask=_HAS_OUTCOME + path).window(outcomes, may_lack))
            kinds = list(enumerate((_GOAL, _HAS_GOAL, _OUTCOME, _HAS_OUTCOME)))[: 4 if len(outcomes) else 2]
            self._places += [(place, path, kind + path) for place, kind in kinds[:: 1 if may_lack else 2]]
        self._goals, self._steps, self._both = WindowGather(goals), WindowGather(steps), WindowGather(goals + steps)

    def counts(self, episodes: np.ndarray) -> np.ndarray:
        """How many observations each of these episodes has."""
        return reduce(np.maximum, [counts_at(leaf.achieved.column, episodes) for leaf in self._leaves])

    def read(
        self, episodes: np.ndarray, steps: np.ndarray, later: np.ndarray, owners: np.ndarray, entries: np.ndarray
    ) -> Achieved:
        """owners, entries: the episode and the observation of each item's goal."""
        found, out = Achieved({}, {}, {}, {}, {}), Gathered()
        if owners is episodes:
            self._both.gather(out, episodes, steps, entries)
        else:
            self._goals.gather(out, owners, entries, entries)
            self._steps.gather(out, episodes, steps, steps)
        parts = found[:4]
        for place, path, name in self._places:
            parts[place][path] = out[name]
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
