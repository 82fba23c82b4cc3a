"""Which entries of the other axes a trim keeps, by their clocks."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollstore.read.loading import load
from rollstore.schema.arrow import is_present, list_counts, list_values
from rollstore.schema.clocks import OTHER_ZERO, clocks_of
from rollstore.schema.field import STEP, Spec
from rollstore.schema.layout import COUNT, ramps, spans, starts_of
from rollstore.schema.rates import FPS, unknown_rate
from rollstore.storage.index import Index
from rollstore.storage.trims import RATE, range_of
from rollstore.storage.version import Version

_AT_ONCE = 1 << 21  # times
_LEAST_SLACK = 1e-10  # seconds, as in matching


class _Span(NamedTuple):
    """For each episode, the times of its first kept step and of the step after the last. NaN if they are not known."""

    times: np.ndarray  # `[n, 2]`
    rounding: np.ndarray  # how far each may be from what was meant, as a share of it
    has_clock: np.ndarray


def cut_by_time(whole: Version, index: Index, steps: np.ndarray) -> dict[Spec, pa.Array]:
    """The columns of the trims that keep `[n, 2]` ranges of steps. whole: the version without trims."""
    clocks = [spec for spec in whole.specs.values() if spec.is_clock and not spec.is_timed]
    if not clocks:
        return {}
    selection = load(whole, index, [FPS.name])
    lengths, rates = selection.lengths, selection.rates
    span, columns = _span_of(whole, index, steps, rates), dict[Spec, pa.Array]()
    is_shifted = ~span.has_clock & (steps[:, 0] > 0)
    for spec in clocks:
        counts = whole.layout(index, spec.name).rows[:, COUNT].astype(np.int64)
        if (is_lost := is_shifted & np.isnan(rates) & (counts > 0)).any():
            otherwise = (
                f"each step's time as 'timestamp', so that the {spec.axis} axis stays in step when it is trimmed"
            )
            raise unknown_rate(index.ids[is_lost][0], whole.default_rates, otherwise)
        kept = np.full((len(counts), 2), -1)
        for batch in spans(np.maximum(counts, 0) + 8, _AT_ONCE):
            kept[batch] = _entries(whole, index.take(batch), spec, _Span(*(each[batch] for each in span)))
        is_whole = (kept < 0) | np.stack([steps[:, 0] == 0, steps[:, 1] == lengths], 1)
        columns |= {each: pa.array(kept[:, at], mask=is_whole[:, at]) for at, each in enumerate(range_of(spec.axis))}
    return columns | {RATE: pa.array(rates, mask=~is_shifted | np.isnan(rates))}


def _span_of(whole: Version, index: Index, steps: np.ndarray, rates: np.ndarray) -> _Span:
    span = _Span(steps / rates[:, None], np.full(len(rates), 2.0**-52), np.zeros(len(rates), bool))
    for name in clocks_of(STEP, whole.specs):
        spec, counts = whole.specs[name], whole.layout(index, name).rows[:, COUNT].astype(np.int64)
        timed = np.flatnonzero((counts > 0) & ~span.has_clock)
        span.has_clock[timed], span.rounding[timed] = True, _rounding(spec)
        for batch in spans(counts[timed], _AT_ONCE):
            episodes = timed[batch]
            times, entries, has_gaps = _times(whole, index.take(episodes), spec)
            # Only the kept steps' times have to be sound, since the trim may be there to remove the others.
            ends = np.minimum(steps[episodes], entries[:, None] - 1) + starts_of(entries)[:-1, None]
            sizes = ends[:, 1] - ends[:, 0] + 1
            is_sound = ~has_gaps & _are_sound(times[np.repeat(ends[:, 0], sizes) + ramps(sizes)], sizes)
            span.times[episodes] = np.where(is_sound[:, None], times[ends], np.nan)
    return span


def _entries(whole: Version, index: Index, spec: Spec, span: _Span) -> np.ndarray:
    """`[n, 2]`: from the latest entry by the start of the span, to the last within it. -1 if it is not known."""
    times, counts, has_gaps = _times(whole, index, spec)
    edges = starts_of(counts)
    slack = np.maximum(np.abs(span.times) * (span.rounding + _rounding(spec))[:, None], _LEAST_SLACK)

    def up_to(limits: np.ndarray) -> np.ndarray:
        return np.diff(starts_of(times <= np.repeat(limits, counts))[edges])

    first, last = span.times.T
    slack[:, 0] = np.minimum(slack[:, 0], _gaps(times, counts) / 4)  # As in matching, it never reaches a later entry.
    kept = np.stack([np.maximum(up_to(first + slack[:, 0]) - 1, 0), up_to(last + slack[:, 1])], 1)
    is_near = (up_to(last + OTHER_ZERO) > 0) & (up_to(first - OTHER_ZERO) < counts)
    return np.where((is_near & ~has_gaps & _are_sound(times, counts))[:, None], kept, -1)


def _gaps(times: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The mean time between each episode's entries."""
    edges, padded = starts_of(counts), np.append(times, 0)
    with np.errstate(invalid="ignore"):
        return np.where(counts > 1, (padded[edges[1:] - 1] - padded[edges[:-1]]) / np.maximum(counts - 1, 1), np.inf)


def _times(whole: Version, index: Index, spec: Spec) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A clock's times end to end, each episode's number of them, and whether it has missing ones."""
    array, gaps = whole.read(index, [spec.name])[spec.name], whole.read_spans(index, spec.name)
    counts = np.maximum(list_counts(array), 0)
    has_gaps = np.zeros(len(counts), bool) if gaps is None else is_present(gaps) & (list_counts(gaps) != counts)
    return list_values(spec, array).reshape(-1).astype(np.float64), counts, has_gaps


def _are_sound(times: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Whether each episode's times are finite and never decrease."""
    is_wrong = ~np.isfinite(times)
    is_wrong[1:] |= (times[1:] < times[:-1]) & (ramps(counts)[1:] > 0)
    return np.diff(starts_of(is_wrong)[starts_of(counts)]) == 0


def _rounding(spec: Spec) -> float:
    return 2.0**-24 if spec.dtype == "float32" else 2.0**-52
