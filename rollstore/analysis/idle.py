"""The steps at the start and the end of a demonstration in which the robot does not move."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import existing
from rollstore.schema.clocks import may_be_clock
from rollstore.schema.field import OBSERVATION, RAW, Spec, is_float

LEAST_STEPS, LEAST_SECONDS = 10, 0.5
_FAR_SIGMAS, _NEAR_SIGMAS = 6, 2  # the least that a leeway's distances are, in deviations of the noise
_ARM = 6  # An arm's action has at least this many dimensions.
_RESTLESS = 0.1  # This share of a state may move at the start, as the velocity of a resting object does in a simulator.
_MOST_DIMENSIONS, _MOST_STEPS = 512, 20_000  # of a field that is read, and at each end


class Leeway(NamedTuple):
    """far, near: the share of its range by which a dimension has surely moved, and within which it is at rest.

    slower: an idle robot stays put this many times as long as a moving one takes to get that far.
    """

    far: float
    near: float
    slower: int


_STILL = Leeway(0.02, 0.002, 5)
_SWAYING = Leeway(0.2, 0.1, 3)  # An arm sways with its operator's hand at first. At the end, that may be fine work.


class Signals(NamedTuple):
    """float64 `[steps, dimensions]` for each field of one episode, and bool `[steps]` for where it has a reward."""

    actions: list[np.ndarray]
    states: list[np.ndarray]
    is_rewarded: np.ndarray

    def between(self, start: int, stop: int) -> "Signals":
        actions, states = ([each[start:stop] for each in fields] for fields in (self.actions, self.states))
        return Signals(actions, states, self.is_rewarded[start:stop])


def idle_ends(selection: Selection, check_time: Callable[[], None] = lambda: None) -> np.ndarray:
    """int64 `[n, 3]`: the position of each episode with an idle start or end, and the range of the steps between."""
    numeric = [column for column in selection.columns.values() if _is_signal(column.spec)]
    actions, rewards = ([each for each in numeric if _root(each.spec) == root] for root in ("action", "reward"))
    states = [each for each in numeric if _is_state(each.spec)]
    widths = sum(math.prod(each.spec.shape) * (each.counts > 0) for each in actions if is_float(each.spec.numpy))
    found = []
    for position in np.flatnonzero((selection.lengths > 2 * LEAST_STEPS) & (widths > 1)).tolist():
        check_time()
        selection.check(position)
        length, rate = int(selection.lengths[position]), float(np.nan_to_num(selection.rates[position]))
        count = min(length, 2 * _MOST_STEPS)
        is_rewarded = np.count_nonzero(np.hstack([np.zeros((count, 1)), *_read(rewards, position, length)]), 1) > 0
        signals = Signals(_read(actions, position, length), _read(states, position, length), is_rewarded)
        start, stop = _moving(signals, max(LEAST_STEPS, math.ceil(LEAST_SECONDS * rate)))
        if count < length:  # Nothing is known of the steps between the two parts that were read.
            start, stop = min(start, _MOST_STEPS), max(stop, _MOST_STEPS) + length - count
        if stop - start < length:
            found.append((position, start, stop))
    return np.array(found, np.int64).reshape(-1, 3)


def _root(spec: Spec) -> str:
    return spec.name.partition("/")[0].removesuffix("s")


def _is_signal(spec: Spec) -> bool:
    is_plain = spec.is_timed and spec.codec == RAW and not spec.ragged and not may_be_clock(spec)
    return is_plain and 0 < math.prod(spec.shape) <= _MOST_DIMENSIONS


def _is_state(spec: Spec) -> bool:
    return is_float(spec.numpy) and (spec.axis == OBSERVATION or _root(spec) in ("observation", "state"))


def _read(columns: list[Column], position: int, length: int) -> list[np.ndarray]:
    """The fields that the episode has at every step. Of a very long one, only its two ends."""
    parts = [(0, length)] if length <= 2 * _MOST_STEPS else [(0, _MOST_STEPS), (length - _MOST_STEPS, length)]
    tables = []
    for column in columns:
        if (values := existing(column)).counts[position] == column.counts[position] >= length:
            table = np.concatenate([values.run(position, *part) for part in parts]).astype(np.float64)
            tables.append(table.reshape(len(table), -1))
            values.check()
    return tables


def _moving(signals: Signals, least: int) -> tuple[int, int]:
    """The steps to keep. Cutting changes the ranges and the noise, so this goes on until a trim would leave nothing."""
    start, stop = 0, len(signals.is_rewarded)
    while any(idle := _idle_counts(signals.between(start, stop), least)):
        start, stop = start + idle[0], stop - idle[1]
    return start, stop


def _idle_counts(signals: Signals, least: int) -> tuple[int, int]:
    """How many steps are idle at the start, and at the end."""
    actions = [each[:, np.isfinite(each).all(0)] for each in signals.actions]
    states = [each[:, np.isfinite(each).all(0) & ~_counts_time(each)] for each in signals.states]
    if not (width := sum(each.shape[1] for each in actions)):
        return 0, 0
    values, count = np.hstack([*actions, *states]), len(signals.is_rewarded)
    scales, noise = np.hstack([_scales_and_noise(each) for each in (*actions, *states) if each.size])
    unrewarded = int(signals.is_rewarded[::-1].argmax()) if signals.is_rewarded.any() else count
    for leeway in (_STILL, _SWAYING) if width >= _ARM else (_STILL,):
        far = np.maximum(leeway.far * scales, _FAR_SIGMAS * noise)
        near = np.maximum(leeway.near * scales, _NEAR_SIGMAS * noise)
        if not (np.ptp(values, axis=0) > 2 * far)[:width].any():  # Random actions are all noise.
            break
        head = _still_for(values, far, near, width, _RESTLESS)
        tail = min(_still_for(values[::-1], far, near, width, 0), unrewarded) if leeway is _STILL else 0
        head, tail = (each * (each >= least) for each in (head, tail))
        if (head or tail) and len(between := values[head : count - tail]) >= LEAST_STEPS:
            head, tail = (each * _is_brisk(between, far, each // leeway.slower) for each in (head, tail))
            if head or tail:
                return head, tail
    return 0, 0


def _counts_time(field: np.ndarray) -> np.ndarray:
    """Which dimensions grow by the same amount at every step, as the time in a simulator's state does."""
    with np.errstate(invalid="ignore"):
        growth = np.diff(field, axis=0)
        return np.asarray((growth.min(0) > 0) & (growth.max(0) < 1.01 * growth.min(0)))


def _scales_and_noise(field: np.ndarray) -> np.ndarray:
    """`[2, dimensions]`: the range by which each one's motion is judged, and the deviation of its noise."""
    ranges, jumps = np.ptp(field, axis=0), np.abs(np.diff(field, axis=0))
    # A joint that is not used only trembles, so it goes by the others. Not by the largest, which may be in other units.
    usual = np.sort(ranges)[(len(ranges) - 1) * 3 // 4]
    # Second differences cancel smooth motion. For white noise, their median size is 1.65 deviations.
    noise = np.median(np.abs(np.diff(field, 2, axis=0)), axis=0) / 1.65
    # An encoder that flickers by a tick now and then has no noise by that measure. A gripper's one jump is no tick.
    ticks = jumps.min(0, where=jumps > 0, initial=np.inf)
    return np.stack([np.maximum(ranges, usual), np.maximum(noise, np.where(ticks < ranges.max() / 200, ticks / 2, 0))])


def _still_for(values: np.ndarray, far: np.ndarray, near: np.ndarray, width: int, restless: float) -> int:
    """How many steps come before the last one at rest. width: the first dimensions, which are the action's."""
    rest = np.median(values[: LEAST_STEPS // 2], axis=0)
    # With no state to tell, a constant action may be a velocity. Only an arm's gripper may then differ from 0.
    if width == len(rest) and (np.abs(rest) > far).sum() > (width > 3):
        return 0
    distances = np.abs(values - rest)
    departures = np.where((is_far := distances > far).any(0), is_far.argmax(0), len(values))
    of_state = np.sort(departures[width:])
    first = min([departures[:width].min(), *of_state[int(restless * len(of_state)) :][:1]])
    # The motion began before it showed, so go back to where the dimensions that showed it were last at rest.
    moved = departures == first
    return int(np.flatnonzero((distances[:first, moved] <= near[moved]).all(1)).max(initial=0))


def _is_brisk(values: np.ndarray, far: np.ndarray, lag: int) -> bool:
    """Whether a quarter of these steps get far within `lag` steps. In a slow sweep, the start only seems idle."""
    lag = min(max(lag, 1), len(values) // 2)
    return bool((np.abs(values[lag:] - values[:-lag]) > far).any(1).mean() >= 0.25)
