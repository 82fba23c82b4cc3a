"""The kernel that finds the entry of an axis at a given time."""

import numpy as np

from rollstore.read.kernels import Times, announce_times, open_times, stored_time, times_around
from rollstore.schema.compiled import kernel

# What is known of an episode's clock: which column it is, its usual gap, its first time, and its entries a second.
SOURCE, PERIOD, START, PACE = range(4)
BY_RATE, NO_CLOCK, UNSEEN = -1, -2, -3  # in place of a column
ORDINARY_GAP = 1.5  # periods. A longer gap is taken for a dropped entry, and a shorter one for jitter.
_LEAST_SLACK = 1e-10  # seconds, for clocks that were made by adding up a period


@kernel
def _time(times: Times, period: float, entry: int) -> float:
    """An entry that the clock does not reach, such as a final observation, comes a period after the one before."""
    count = times[0]
    if entry < count:
        return stored_time(times, entry)
    return stored_time(times, count - 1) + (entry - count + 1) * period if count else entry * period


@kernel
def _rounding(times: Times) -> float:
    """How far a time may be from what was meant, as a share of it."""
    return 2.0**-24 if times[1] == 4 else 2.0**-52


@kernel
def _clamped(entry: float, count: int) -> int:
    return count - 1 if entry >= count - 1 else int(entry + 0.5) if entry > 0 else 0


@kernel
def _search(times: Times, period: float, count: int, guess: int, moment: float) -> int:
    """The last entry at or before `moment`, or -1. Strides from the guess double until they pass it."""
    low, high, stride = guess, guess + 1, 1
    while low >= 0 and _time(times, period, low) > moment:
        low, high, stride = max(low - stride, -1), low, 2 * stride
    while high < count and _time(times, period, high) <= moment:
        low, high, stride = high, min(high + stride, count), 2 * stride
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if _time(times, period, middle) <= moment else (low, middle)
    return low


@kernel
def _around(times: Times, period: float, count: int, entry: int) -> tuple[float, float]:
    earlier = _time(times, period, entry) if entry >= 0 else -np.inf
    return earlier, _time(times, period, entry + 1) if entry + 1 < count else np.inf


@kernel
def match(
    step_jobs: np.ndarray,
    of_steps: np.ndarray,
    jobs: np.ndarray,
    of_axis: np.ndarray,
    is_before: bool,
    tolerance: float,
    spare: int,
    episodes: np.ndarray,
    steps: np.ndarray,
    counts: np.ndarray,
    offsets: np.ndarray,
    scratch: np.ndarray,
    entries: np.ndarray,
    mask: np.ndarray,
) -> int:
    """entries[i, k] = the entry, of its episode's `counts`, at `offsets[k]` seconds from `steps[i]`; -1 is a blank.

    The steps and the axis each come as a job for each of their clocks, and what is known of each episode.
    tolerance: or -1. spare: by how much an episode's count may differ from its clock's. scratch: `[B, 2]`.
    Returns an item whose clocks are unseen or will not do, or -1.
    """
    reach = 0.0
    for offset in offsets:
        reach = max(reach, abs(offset))
    # Each pass asks for the memory that the next one reads, so that the misses overlap.
    for i in range(len(episodes)):
        episode = episodes[i]
        if counts[episode] > 0:
            source, stepped = of_axis[episode, SOURCE], of_steps[episode, SOURCE]
            if source == UNSEEN or stepped == UNSEEN or (stepped == NO_CLOCK and (spare or source != NO_CLOCK)):
                return i
            if source >= 0 and abs(open_times(jobs, int(source), episode)[0] - counts[episode]) > spare:
                return i
            announce_times(open_times(step_jobs, int(stepped), episode), steps[i], steps[i])
    for i in range(len(episodes)):
        episode = episodes[i]
        if counts[episode] > 0 and of_axis[episode, SOURCE] != NO_CLOCK:
            times = open_times(step_jobs, int(of_steps[episode, SOURCE]), episode)
            now = scratch[i, 0] = _time(times, of_steps[episode, PERIOD], steps[i])
            pace = of_axis[episode, PACE]
            guess = scratch[i, 1] = (now - of_axis[episode, START]) * pace
            first, last = guess + offsets[0] * pace - 1, guess + offsets[-1] * pace + 1
            times = open_times(jobs, int(of_axis[episode, SOURCE]), episode)
            announce_times(times, _clamped(first, counts[episode]), _clamped(last, counts[episode]))
    for i in range(len(episodes)):
        episode, count = episodes[i], np.int64(counts[episodes[i]])
        if count <= 0 or of_axis[episode, SOURCE] == NO_CLOCK:
            for k in range(len(offsets)):
                entries[i, k], mask[i, k] = -1, False
            continue
        step_times = open_times(step_jobs, int(of_steps[episode, SOURCE]), episode)
        times = open_times(jobs, int(of_axis[episode, SOURCE]), episode)
        is_own = spare > 0 and times == step_times
        now, here, pace = scratch[i, 0], steps[i] if is_own else scratch[i, 1], of_axis[episode, PACE]
        period = of_axis[episode, PERIOD] or of_steps[episode, PERIOD]
        rounding, most_slack = _rounding(times) + _rounding(step_times), period / 4 if period else np.inf
        slack = min(max(rounding * (abs(now) + reach), _LEAST_SLACK), most_slack)
        for k in range(len(offsets)):
            target = now + offsets[k]
            guess = _clamped(here + offsets[k] * pace, count)
            entry, earlier, later = times_around(times, guess, target + slack)
            if not (earlier <= target + slack) & (target + slack < later) & (entry + 1 < count):
                entry = _search(times, period, count, guess, target + slack)
                earlier, later = _around(times, period, count, entry)
                here = entry + 0.5 - offsets[k] * pace
            if is_before:
                distance = target - earlier
                is_near = (distance < period - 2 * slack) | (distance <= slack)
            else:
                distance = min(target - earlier, later - target)
                is_near = distance <= period / 2 + slack
                entry += later - target < target - earlier - 2 * slack
            if tolerance < 0:
                is_near |= later - earlier <= ORDINARY_GAP * period
            else:
                is_near = (distance <= tolerance + slack) & (entry >= 0)
            if entry < 0 and later <= now + slack:  # The first entry pads the window only once it has happened.
                entry = 0
            if is_own and offsets[k] == 0:  # Another step may have the same time.
                entry, is_near = min(steps[i], count - 1), steps[i] < count
            entries[i, k], mask[i, k] = entry, is_near
    return -1
