"""The kernel that finds the entry of an axis at a given time."""

import numpy as np

from rollstore.read.addresses import float32_at, float64_at, int32_at, int64_at, prefetch
from rollstore.read.kernels import ITEMSIZE, PAGE_COUNT, PAGES, ROW_COUNT, ROWS
from rollstore.schema.compiled import kernel

# What is known of an episode's clock: which column it is, its usual gap, its first time, and its entries a second.
SOURCE, PERIOD, START, PACE = range(4)
BY_RATE, NO_CLOCK, UNSEEN = -1, -2, -3  # in place of a column
ORDINARY_GAP = 1.5  # periods. A longer gap is taken for a dropped entry, and a shorter one for jitter.
_LEAST_SLACK = 1e-10  # seconds, for clocks that were made by adding up a period
_AHEAD = 8  # items whose memory is on its way while one is matched

# What the stages of `match` hand on about an item. An address is 0 unless the times there can be read directly.
ITEM = np.dtype(
    [(name, np.int64) for name in ("step_address", "step_itemsize", "address", "itemsize", "limit", "is_own")]
    + [(name, np.float64) for name in ("now", "here")]
)

# An episode's times: their count, the size of one, their address if one page has them all, and else where they lie.
Times = tuple[int, int, int, int, int, int, int]


@kernel
def _open(jobs: np.ndarray, job: int, episode: int) -> Times:
    """jobs: from `window_job`, for columns of float32 or float64. There are no times if there is no such job."""
    if not 0 <= job < len(jobs) or not 0 <= episode < jobs[job, ROW_COUNT]:
        return 0, 0, 0, 0, 0, 0, 0
    row, pages, page_count = jobs[job, ROWS] + 12 * episode, jobs[job, PAGES], jobs[job, PAGE_COUNT]
    page, offset, count, itemsize = int32_at(row), int32_at(row + 4), int32_at(row + 8), jobs[job, ITEMSIZE]
    fits = 0 <= page < page_count and 0 <= offset <= int64_at(pages + 16 * page + 8) - count
    address = int64_at(pages + 16 * page) + offset * itemsize if fits else 0
    return max(count, 0), itemsize, address, pages, page_count, page, offset


@kernel
def _load(address: int, itemsize: int, entry: int) -> float:
    return float64_at(address + 8 * entry) if itemsize == 8 else float32_at(address + 4 * entry)


@kernel
def _stored_time(times: Times, entry: int) -> float:
    """NaN for an entry that the pages do not have."""
    count, itemsize, address, pages, page_count, page, offset = times
    if not 0 <= entry < count:
        return np.nan
    if not address:
        entry += offset
        while 0 <= page < page_count and entry >= int64_at(pages + 16 * page + 8):
            entry, page = entry - int64_at(pages + 16 * page + 8), page + 1
        if not 0 <= page < page_count or entry < 0:
            return np.nan
        address = int64_at(pages + 16 * page)
    return _load(address, itemsize, entry)


@kernel
def _time(times: Times, period: float, entry: int) -> float:
    """An entry that the clock does not reach, such as a final observation, comes a period after the one before."""
    count = times[0]
    if entry < count:
        return _stored_time(times, entry)
    return _stored_time(times, count - 1) + (entry - count + 1) * period if count else entry * period


@kernel
def _rounding(itemsize: int) -> float:
    """How far a time may be from what was meant, as a share of it."""
    return 2.0**-24 if itemsize == 4 else 2.0**-52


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
def _choose(
    is_before: bool, tolerance: float, period: float, slack: float, target: float, earlier: float, later: float
) -> tuple[bool, bool]:
    """Of the entries around `target`, whether the later one stands for it, and whether the chosen one is near."""
    behind, ahead = target - earlier, later - target
    if is_before:
        is_later, distance, is_near = False, behind, (behind < period - 2 * slack) | (behind <= slack)
    else:
        is_later, distance = ahead < behind - 2 * slack, ahead if ahead < behind else behind
        is_near = distance <= period / 2 + slack
    if tolerance < 0:
        return is_later, is_near | (later - earlier <= ORDINARY_GAP * period)
    return is_later, distance <= tolerance + slack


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
    items: np.ndarray,
    entries: np.ndarray,
    mask: np.ndarray,
) -> int:
    """entries[i, k] = the entry, of its episode's `counts`, at `offsets[k]` seconds from `steps[i]`; -1 is a blank.

    The steps and the axis each come as a job for each of their clocks, and what is known of each episode.
    tolerance: or -1. spare: by how much an episode's count may differ from its clock's. items: room, of `ITEM`.
    Returns an item whose clocks are unseen or will not do, or -1.
    """
    batch, width, reach = len(episodes), len(offsets), 0.0
    for offset in offsets:
        reach = max(reach, abs(offset))
    # An item goes through three stages. Each asks for the memory that the next reads, which comes during other work.
    for turn in range(batch + 2 * _AHEAD):
        i = turn
        if i < batch and counts[episodes[i]] > 0:
            item, episode = items[i], episodes[i]
            source, stepped = of_axis[episode, SOURCE], of_steps[episode, SOURCE]
            if source == UNSEEN or stepped == UNSEEN or (stepped == NO_CLOCK and (spare or source != NO_CLOCK)):
                return i
            step_times, times = _open(step_jobs, int(stepped), episode), _open(jobs, int(source), episode)
            if source >= 0 and abs(times[0] - counts[episode]) > spare:
                return i
            item.step_address = step_times[2] if 0 <= steps[i] < step_times[0] else 0
            item.step_itemsize, item.itemsize, item.address = step_times[1], times[1], times[2]
            item.limit = min(times[0], counts[episode]) if item.address else 0
            item.is_own = spare > 0 and times == step_times
            prefetch(item.step_address + steps[i] * item.step_itemsize)

        i = turn - _AHEAD
        if 0 <= i < batch and counts[episodes[i]] > 0:
            item, episode = items[i], episodes[i]
            if item.step_address:
                item.now = _load(item.step_address, item.step_itemsize, steps[i])
            else:
                step_times = _open(step_jobs, int(of_steps[episode, SOURCE]), episode)
                item.now = _time(step_times, of_steps[episode, PERIOD], steps[i])
            pace = of_axis[episode, PACE]
            item.here = steps[i] if item.is_own else (item.now - of_axis[episode, START]) * pace
            if item.address:
                first = _clamped(item.here + offsets[0] * pace - 1, item.limit) * item.itemsize
                last = _clamped(item.here + offsets[width - 1] * pace + 1, item.limit) * item.itemsize
                prefetch(item.address + last)
                for line in range(first, min(last, first + 1024), 64):
                    prefetch(item.address + line)

        i = turn - 2 * _AHEAD
        if i < 0:
            continue
        item, episode, count = items[i], episodes[i], np.int64(counts[episodes[i]])
        if count <= 0 or of_axis[episode, SOURCE] == NO_CLOCK:
            for k in range(width):
                entries[i, k], mask[i, k] = -1, False
            continue
        now, here, address, itemsize, end = item.now, item.here, item.address, item.itemsize, item.limit - 1.0
        pace, period = of_axis[episode, PACE], of_axis[episode, PERIOD] or of_steps[episode, PERIOD]
        rounding, most_slack = _rounding(itemsize) + _rounding(item.step_itemsize), period / 4 if period else np.inf
        slack = min(max(rounding * (abs(now) + reach), _LEAST_SLACK), most_slack)
        found, near, done = entries[i], mask[i], 0
        while done < width:
            # While the pace predicts the entries, the loop has no call, so that its numbers stay in registers.
            for k in range(np.uint64(done), np.uint64(width)):
                target, guess = now + offsets[k], here + offsets[k] * pace + 0.5
                if not 1 <= guess < end:
                    break
                entry = int(guess) - (_load(address, itemsize, int(guess)) > target + slack)
                earlier, later = _load(address, itemsize, entry), _load(address, itemsize, entry + 1)
                if not earlier <= target + slack < later:
                    break
                is_later, near[k] = _choose(is_before, tolerance, period, slack, target, earlier, later)
                found[k] = entry + is_later
                done += 1
            if done == width:
                break
            times, target = _open(jobs, int(of_axis[episode, SOURCE]), episode), now + offsets[done]
            entry = _search(times, period, count, _clamped(here + offsets[done] * pace, count), target + slack)
            earlier, later = _around(times, period, count, entry)
            here = entry + 0.5 - offsets[done] * pace
            is_later, is_near = _choose(is_before, tolerance, period, slack, target, earlier, later)
            entry += is_later
            near[done] = is_near and (tolerance < 0 or entry >= 0)
            # The first entry pads the window only once it has happened.
            found[done] = 0 if entry < 0 and later <= now + slack else entry
            done += 1
        for k in range(width if item.is_own else 0):
            if offsets[k] == 0:  # Another step may have the same time.
                found[k], near[k] = min(steps[i], count - 1), steps[i] < count
    return -1
