"""The places where a clock skips, and the steps that this affects."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import existing
from rollstore.schema.clocks import clocks_of, may_be_clock, period_of
from rollstore.schema.field import STEP

_PERIODS, _JITTERS = 1.75, 3  # A gap in a steady clock is longer than this many periods, plus this many jitters.
_STEADY = 0.25  # the most jitter of a steady clock, in periods
_UNSTEADY_GAP = 10  # In any other clock, a gap is this many times as long as nine intervals in ten.
_LEAST_STEADY, _LEAST_UNSTEADY = 9, 100  # intervals, to judge by


class Gaps(NamedTuple):
    """For each gap: its episode's position, the range of steps that it affects, its clock's name and its length."""

    episodes: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    clocks: np.ndarray
    seconds: np.ndarray

    def take(self, which: np.ndarray) -> "Gaps":
        return Gaps(*(each[which] for each in self))


def gaps(selection: Selection, check_time: Callable[[], None] = lambda: None) -> Gaps:
    none = np.zeros(0, np.int64)
    found = [Gaps(none, none, none, none.astype(object), none.astype(float))]
    for clock in (column for column in selection.columns.values() if may_be_clock(column.spec)):
        for position in np.flatnonzero((clock.counts > _LEAST_STEADY) & (selection.lengths > 0)).tolist():
            check_time()
            selection.check(position)
            entries, times = _times(clock, position)
            if not len(at := _skips(np.diff(times))):
                continue
            if clock.spec.is_timed:
                starts, stops = entries[at], entries[at + 1]
            else:
                starts, stops = _steps_during(selection, position, times[at], times[at + 1])
            names = np.full(len(at), clock.spec.name, object)
            own = Gaps(np.full(len(at), position), starts, stops, names, times[at + 1] - times[at])
            found.append(own.take(starts < stops))
    return Gaps(*map(np.concatenate, zip(*found, strict=True)))


def _times(clock: Column, position: int) -> tuple[np.ndarray, np.ndarray]:
    """The entries that have a time, and those times."""
    stored = clock.run(position, 0, int(clock.counts[position]))
    existing(clock).check()
    times = np.ma.filled(stored.astype(np.float64), np.nan).ravel()
    entries = np.flatnonzero(np.isfinite(times))
    return entries, times[entries]


def _skips(intervals: np.ndarray) -> np.ndarray:
    """Which of these are gaps."""
    return np.flatnonzero(intervals > longest_wait(intervals))


def longest_wait(intervals: np.ndarray) -> float:
    """The longest of a clock's intervals that would be no gap. It is infinite if they give no reason to see any."""
    limit = np.inf
    if len(intervals) >= _LEAST_STEADY and intervals.max() > max(_PERIODS * intervals.min(), 0):
        period = period_of(intervals[intervals > 0])  # For entries that come in bursts, it is that of the bursts.
        jitter = float(np.quantile(np.abs(intervals - period), 0.75))
        if jitter <= _STEADY * period:
            limit = _PERIODS * period + _JITTERS * jitter
        elif len(intervals) >= _LEAST_UNSTEADY:
            limit = _UNSTEADY_GAP * max(float(np.quantile(intervals, 0.9)), period)
    return limit


def _steps_during(selection: Selection, position: int, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`[2, n]`: the steps from the one in which each gap begins up to its end. Steps without times are all in it."""
    length, rate = int(selection.lengths[position]), selection.rates[position]
    clocks = (selection.column(name) for name in clocks_of(STEP, selection.specs))
    clock = next((each for each in clocks if each.counts[position] > 0), None)
    steps, times = _times(clock, position) if clock else (np.arange(length), np.arange(length) / rate)
    if not len(times) or np.isnan(times[0]):
        return np.tile([[0], [length]], len(begins))
    firsts = np.where(begins > times[-1], len(times), np.maximum(times.searchsorted(begins, "right") - 1, 0))
    return np.minimum(np.append(steps, length)[np.stack([firsts, times.searchsorted(ends)])], length)
