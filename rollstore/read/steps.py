"""The steps that `select(steps=)` chose, in memory that grows with their runs and not with their number."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rollstore.read.columns import Column, Runs
from rollstore.read.sparse import SparseColumn
from rollstore.schema.errors import InputError
from rollstore.schema.layout import cut_at, ramps, starts_of

_ROOM = 1 << 32  # More steps than any episode has, so that an episode and a step make one sortable number.


@dataclass(frozen=True, eq=False)
class StepRuns:
    """Runs of consecutive steps, in order. None is empty, and no two touch.

    episodes, starts, stops: int64, for each run. Episodes are named by their position in the selection.
    """

    episodes: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @staticmethod
    def joined(episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "StepRuns":
        """From runs in any order, which may touch but do not overlap."""
        order = np.argsort(episodes * _ROOM + starts, kind="stable")
        episodes, starts, stops = episodes[order], starts[order], stops[order]
        is_first, is_last = np.ones((2, len(order)), bool)
        is_first[1:] = is_last[:-1] = (episodes[1:] != episodes[:-1]) | (starts[1:] != stops[:-1])
        return StepRuns(episodes[is_first], starts[is_first], stops[is_last])

    @cached_property
    def edges(self) -> np.ndarray:
        """How many steps come before each run, and then their total."""
        return starts_of(self.stops - self.starts)

    @property
    def total(self) -> int:
        return int(self.edges[-1])

    @cached_property
    def _ends(self) -> np.ndarray:
        return self.episodes * _ROOM + self.stops

    def counts(self, episodes: int) -> np.ndarray:
        """How many steps each of this many episodes has."""
        return np.diff(self.edges[self.episodes.searchsorted(np.arange(episodes + 1))])

    def before(self, episodes: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        """How many steps come before each of these, counting those of all earlier episodes."""
        if not self.total:
            return np.zeros(len(episodes), np.int64)
        places = episodes.astype(np.int64) * _ROOM + np.clip(np.asarray(steps, np.int64), 0, _ROOM - 1)
        runs = np.minimum(self._ends.searchsorted(places), len(self._ends) - 1)  # The first that does not end before.
        return np.clip(self.edges[runs + 1] - (self._ends[runs] - places), self.edges[runs], self.edges[runs + 1])

    def touch(self, episodes: np.ndarray, starts: np.ndarray | int, stops: np.ndarray) -> np.ndarray:
        """Whether each of these ranges has one of the steps."""
        return self.before(episodes, stops) > self.before(episodes, starts)

    def hold(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.touch(episodes, steps, steps + 1)

    def numbered(self, firsts: np.ndarray, stops: np.ndarray) -> Runs:
        """The steps whose numbers, as `before` counts them, lie in these ranges."""
        runs, offsets, counts = cut_at(self.edges, firsts, stops)
        return self.episodes[runs], self.starts[runs] + offsets, self.starts[runs] + offsets + counts

    def within(self, firsts: np.ndarray, stops: np.ndarray) -> "StepRuns":
        """Those in a range of each episode."""
        starts, stops = np.maximum(self.starts, firsts[self.episodes]), np.minimum(self.stops, stops[self.episodes])
        return StepRuns(*(each[starts < stops] for each in (self.episodes, starts, stops)))

    def take(self, positions: np.ndarray) -> "StepRuns":
        firsts = self.episodes.searchsorted(positions)
        counts = self.episodes.searchsorted(positions, "right") - firsts
        runs = firsts.repeat(counts) + ramps(counts)
        return StepRuns(np.arange(len(positions)).repeat(counts), self.starts[runs], self.stops[runs])

    def of_values(self, column: Column) -> Runs:
        """Where a field's values at these steps lie among those that exist."""
        within = self.within(np.zeros_like(column.counts), column.counts)
        runs = within.episodes, within.starts, within.stops
        return column.announced_values(*runs) if isinstance(column, SparseColumn) and within.total else runs

    def check_any(self) -> None:
        if not self.total:
            raise InputError(
                "steps= holds at no step of the snapshot. NULL is not selected, so for a label that only some steps "
                "have, write 'idle is not true' in place of 'not idle'"
            )
