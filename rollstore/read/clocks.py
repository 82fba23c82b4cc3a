"""The time of each entry of an axis, and which entry lies at a given time from a step."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from rollstore.read import kernels, matching
from rollstore.read.arrays import ArrayColumn
from rollstore.read.columns import HERE, Column
from rollstore.read.episode_set import EpisodeSet
from rollstore.read.matching import BY_RATE, ITEM, NO_CLOCK, PACE, PERIOD, SOURCE, START, UNSEEN
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.clocks import OTHER_ZERO, clocks_of, period_of
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, STEP, Spec
from rollstore.schema.rates import unknown_rate

_OTHERWISE = "record each step's time as 'timestamp'"
_OTHER_UNIT = 100  # A clock this many times off the frame rate does not count seconds.


class Rule(NamedTuple):
    """is_before: the latest entry at or before a time, and not the nearest. tolerance: seconds, or by the period."""

    is_before: bool = False
    tolerance: float | None = None


class Clock:
    """An episode's times are read whole, and checked, when it is first asked for. Four numbers are kept of them."""

    def __init__(self, episodes: EpisodeSet, axis: str) -> None:
        self._episodes, self._axis, self.is_timed = episodes, axis, axis in (STEP, OBSERVATION)
        self.columns = [episodes.columns[name] for name in clocks_of(axis, episodes.specs) if name in episodes.columns]
        self.arrays = [_array(column) for column in self.columns]
        self._is_remote = any(array.is_remote for array in self.arrays)
        self._known = np.full((len(episodes.ids), 4), float(UNSEEN))
        # In a pool: each row's id, rate and counts when it was seen.
        self._seen_as = None if isinstance(episodes, Selection) else np.zeros((0, 2 + len(self.columns)))
        self._jobs: tuple[np.ndarray, list[tuple[ArrayColumn, np.ndarray, np.ndarray]]] | None = None
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_jobs": None}  # They hold addresses.

    def lacking(self) -> np.ndarray:
        """Whether each episode has none of the columns."""
        return np.all([np.ones(len(self._episodes.ids), bool), *(column.counts < 0 for column in self.columns)], 0)

    def no_rate(self, episode: int) -> InputError:
        return unknown_rate(self._episodes.ids[episode], self._episodes.default_rates, _OTHERWISE)

    def ready(self, episodes: np.ndarray, arrays: list[ArrayColumn]) -> tuple[tuple[np.ndarray, np.ndarray], object]:
        """What the kernel takes, and the maps that must be kept while it runs. arrays: its own, made local."""
        if self._jobs and self._seen_as is None and not self._is_remote:
            return (self._jobs[0], self._known), self._jobs
        if self._seen_as is not None:
            self._forget_changed(episodes, self._seen_as)
        jobs = self._jobs
        for array, (_, rows, table) in zip(arrays, jobs[1] if jobs else (), strict=False):
            if array.rows is not rows or array.table is not table:
                jobs = None
        if jobs is None:
            made = [
                kernels.window_job(each.rows, each.table, each.spec.itemsize, HERE, False, 0, -1) for each in arrays
            ]
            table = np.array(made, np.int64).reshape(len(made), kernels.MASK + 1)
            jobs = self._jobs = table, [(each, each.rows, each.table) for each in arrays]
        return (jobs[0], self._known), jobs

    def _forget_changed(self, episodes: np.ndarray, seen_as: np.ndarray) -> None:
        source = self._episodes
        if len(seen_as) != len(source.ids):
            self._known = np.full((len(source.ids), 4), float(UNSEEN))
            self._seen_as = seen_as = np.zeros((len(source.ids), seen_as.shape[1]))
        counts = (column.counts[episodes] for column in self.columns)
        now = np.stack([source.ids[episodes], np.fmax(source.rates[episodes], 0), *counts], 1)
        self._known[episodes[(now != seen_as[episodes]).any(1)], SOURCE] = UNSEEN
        seen_as[episodes] = now

    def see(self, episodes: np.ndarray) -> None:
        for episode in self.unseen(episodes).tolist():
            source, *timing = self._examine(episode)
            self._known[episode, 1:] = timing
            self._known[episode, SOURCE] = source  # It goes last, since another thread's kernel may be reading.

    def _examine(self, episode: int) -> tuple[int, float, float, float]:
        rate = float(self._episodes.rates[episode]) if self.is_timed else np.nan
        period = 1 / rate if rate > 0 else 0.0
        source = next((at for at, column in enumerate(self.columns) if column.counts[episode] > 0), None)
        if source is None:
            return (BY_RATE, period, 0, rate) if period else (NO_CLOCK, 0, 0, 0)
        times = self._times(source, episode)
        gaps = times[1:] - times[:-1]
        if not len(gaps := gaps[gaps > 0]):
            return source, period, times[0], 0
        usual = period_of(gaps)
        if self._axis == STEP and period and max(usual / period, period / usual) >= _OTHER_UNIT:
            self.warn_once(
                "unit",
                f"in episode {self._episodes.ids[episode]}, {self.columns[source].spec.label} advances by {usual:g} a "
                f"step, but the frame rate is {rate:g} a second; a clock counts seconds, so annotate it or fps",
            )
        return source, usual, times[0], (len(times) - 1) / (times[-1] - times[0])

    def warn_once(self, kind: str, message: str) -> None:
        """A dataset has one clock of its steps, which remembers for it."""
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=2)

    def extent(self, episode: int) -> tuple[float, float, float]:
        """The first time, the last, and the period of an episode that has been seen."""
        known, clock = self._known[episode].tolist(), self.source(episode)
        count = int((clock.counts if clock else self._episodes.lengths)[episode])
        return known[START], known[START] + ((count - 1) / known[PACE] if known[PACE] else 0), known[PERIOD]

    def unseen(self, episodes: np.ndarray) -> np.ndarray:
        return np.unique(episodes[self._known[episodes, SOURCE] == UNSEEN])

    def warn_if_apart(self, steps: "Clock", episode: int, tolerance: float) -> None:
        if (clock := self.source(episode)) is None or steps.is_missing(episode):
            return
        (first, last, period), (start, stop, step) = self.extent(episode), steps.extent(episode)
        if max(first - stop, start - last) > max(1, period, step, min(tolerance, OTHER_ZERO)):
            steps.warn_once(
                "zero",
                f"in episode {self._episodes.ids[episode]}, {clock.spec.label} runs from {first:.3f} to {last:.3f} and "
                f"the steps from {start:.3f} to {stop:.3f}, so they never meet; clocks must count from the same zero",
            )

    def _times(self, source: int, episode: int) -> np.ndarray:
        column, array = self.columns[source], self.arrays[source]
        entries = np.arange(array.counts[episode])[None]
        times = (
            array.picked(np.array([episode]), entries)[0].astype(np.float64).ravel() if entries.size else np.zeros(0)
        )
        array.check()
        if len(times) != column.counts[episode]:
            problem = "has missing entries"
        elif not (is_finite := np.isfinite(times)).all():
            problem = f"is {times[~is_finite][0]} at entry {is_finite.argmin()}"
        elif (is_back := times[1:] < times[:-1]).any():
            at = is_back.argmax()
            problem = f"runs backwards, from {times[at]} to {times[at + 1]} at entry {at + 1}"
        else:
            return times
        raise self.unfit(episode, column.spec, problem)

    def unfit(self, episode: int, spec: Spec, problem: str) -> InputError:
        id = self._episodes.ids[episode]
        return InputError(
            f"{spec.label} is the clock of the {self._axis} axis, but in episode {id} it {problem}; "
            f"annotate it with the right times, or leave the episode out by selecting 'id != {id}'"
        )

    def source(self, episode: int) -> Column | None:
        source = int(self._known[episode, SOURCE])
        return self.columns[source] if source >= 0 else None

    def is_missing(self, episode: int) -> bool:
        return bool(self._known[episode, SOURCE] == NO_CLOCK)


def _array(column: Column) -> ArrayColumn:
    values = column.values if isinstance(column, SparseColumn) else column
    assert isinstance(values, ArrayColumn)
    return values


class Matcher:
    """From steps to the entries of one axis."""

    def __init__(self, steps: Clock, axis: Clock, rule: Rule) -> None:
        self._steps, self._axis = steps, axis
        self._remote = next((array for array in steps.arrays + axis.arrays if array.is_remote), None)
        self._rule = rule.is_before, -1.0 if rule.tolerance is None else rule.tolerance, int(axis.is_timed)

    def match(
        self, episodes: np.ndarray, steps: np.ndarray, counts: np.ndarray, seconds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`[B, K]` entries, of which -1 is a blank, and a mask of those within the tolerance.

        counts: int32, by episode, the entries of the field to be read.
        """
        shape = len(episodes), len(seconds)
        entries, mask, items = np.empty(shape, np.int64), np.empty(shape, np.bool_), np.empty(shape[0], ITEM)
        arguments = *self._rule, episodes, steps, counts, seconds, items, entries, mask
        if self._run(episodes, arguments) >= 0:
            self._see(episodes[counts[episodes] > 0])
            if (item := self._run(episodes, arguments)) >= 0:
                raise self._refusal(int(episodes[item]), int(counts[episodes[item]]))
        return entries, mask

    def _run(self, episodes: np.ndarray, arguments: tuple[Any, ...]) -> int:
        def run(arrays: list[ArrayColumn]) -> int:
            of_steps, _held = self._steps.ready(episodes, arrays[: len(self._steps.arrays)])
            of_axis, _also_held = self._axis.ready(episodes, arrays[len(self._steps.arrays) :])
            return int(matching.match(*of_steps, *of_axis, *arguments))

        arrays = self._steps.arrays + self._axis.arrays
        return self._remote.fetching([each.whole(episodes) for each in arrays], run) if self._remote else run(arrays)

    def _see(self, episodes: np.ndarray) -> None:
        new = [] if self._axis is self._steps else self._axis.unseen(episodes).tolist()
        self._steps.see(episodes)
        self._axis.see(episodes)
        for episode in new:
            self._axis.warn_if_apart(self._steps, episode, self._rule[1])

    def _refusal(self, episode: int, count: int) -> InputError:
        clock = self._axis.source(episode)
        if clock is None or self._steps.is_missing(episode):
            return self._steps.no_rate(episode)
        return self._axis.unfit(episode, clock.spec, f"has {clock.counts[episode]} entries for a field of {count}")
