"""The fields of a batch whose entries are found by their time, and not by a step's number."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from rollstore.read.clocks import Clock, Matcher, Rule
from rollstore.read.columns import Column, Runs
from rollstore.read.episode_set import EpisodeSet
from rollstore.read.selection import Selection
from rollstore.schema.field import STEP
from rollstore.schema.layout import ramps, spans
from rollstore.train.fields import BatchField, Gathered
from rollstore.train.needs import Need, within

_CLOCK_MARGIN = 256  # entries
_NOW = np.zeros(1)
_AT_ONCE = 1 << 18  # entries that are matched at a time when every window is looked at


class _Group(NamedTuple):
    """Fields that share their matches. offsets: seconds as floats, steps as integers, or None for the step itself."""

    matcher: Matcher
    offsets: np.ndarray | None
    fields: list[BatchField]
    counts: np.ndarray | None  # of their entries in each episode, unless those can change


class ByTime:
    def __init__(
        self, episodes: EpisodeSet, fields: Sequence[BatchField], offsets: Mapping[str, np.ndarray], rule: Rule
    ) -> None:
        self._episodes, clock = episodes, cache(partial(Clock, episodes))
        self._unmasked: set[str] = set()
        self._groups: list[_Group] = []
        for field in fields:
            own = offsets.get(field.name)
            if group := next((each for each in self._groups if self._is_alike(each, field, own)), None):
                group.fields.append(field)
                continue
            counts = _counts(field.column) if isinstance(episodes, Selection) else None
            self._groups.append(_Group(Matcher(clock(STEP), clock(field.axis), rule), own, [field], counts))
            if isinstance(episodes, Selection):
                is_timeless = clock(STEP).lacking() & np.isnan(episodes.rates) & (episodes.lengths > 0)
                if (is_timeless := is_timeless & (field.column.counts > 0)).any():
                    raise clock(STEP).no_rate(int(is_timeless.argmax()))
        self.clocks = [column for axis in {STEP, *(field.axis for field in fields)} for column in clock(axis).columns]

    def masks(self) -> list[str]:
        return [field.mask for group in self._groups for field in group.fields if field.name not in self._unmasked]

    def has(self, field: BatchField) -> bool:
        return any(field.name == each.name for group in self._groups for each in group.fields)

    def reach(self, field: BatchField, episode: int) -> int:
        """How many entries lie between the first and the last that an item of this episode reads."""
        group = next(group for group in self._groups if any(field.name == each.name for each in group.fields))
        episodes, last = np.full(3, episode), self._episodes.lengths[episode] - 1
        self._episodes.check(episodes)
        entries, _ = self._match(group, episodes, np.array([0, last // 2, last], np.int64))
        return int(np.ptp(np.maximum(entries, 0), 1).max())

    def needs(self, steps: Runs) -> list[Need]:
        """The clocks have to be read for it, around where an even pace would put the steps."""
        (episodes, firsts, stops), needs = steps, list[Need]()
        lengths = np.maximum(self._episodes.lengths[episodes], 1)
        for clock in self.clocks:
            start, stop = (step * (clock.counts[episodes] / lengths) for step in (firsts, stops))
            near = np.stack([start - _CLOCK_MARGIN, stop + _CLOCK_MARGIN], 1).astype(np.int64)
            clock.announce(*within(clock, episodes, near[:, :1], near[:, 1:]))
        for group in self._groups:
            starts, lasts = self._match(group, episodes, firsts)[0], self._match(group, episodes, stops - 1)[0]
            for field in group.fields:
                needs.append(Need(field.column, within(field.column, episodes, starts, lasts + 1), starts.shape[1]))
        return needs

    def _is_alike(self, group: _Group, field: BatchField, offsets: np.ndarray | None) -> bool:
        """The counts of a replay buffer's fields can part at any time."""
        first = group.fields[0]
        if not isinstance(self._episodes, Selection) or first.axis != field.axis:
            return False
        if offsets is None or group.offsets is None:
            is_same = offsets is group.offsets
        else:
            is_same = offsets.dtype == group.offsets.dtype and np.array_equal(offsets, group.offsets)
        return is_same and np.array_equal(first.column.counts, field.column.counts)

    def gather(self, out: Gathered, episodes: np.ndarray, steps: np.ndarray) -> None:
        for group in self._groups:
            entries, is_near = self._match(group, episodes, steps)
            for field in group.fields:
                values, exists = field.column.picked(episodes, entries)
                mask = is_near if field is group.fields[-1] else is_near.copy()
                if exists is not None:
                    mask &= exists
                if group.offsets is None:
                    values, mask = values[:, 0], mask[:, 0]
                out[field.name] = values
                if field.name not in self._unmasked:
                    out[field.mask] = mask

    def _match(self, group: _Group, episodes: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matcher, offsets, fields, counts = group
        counts = _counts(fields[0].column) if counts is None else counts
        if offsets is None or offsets.dtype.kind == "f":
            return matcher.match(episodes, steps, counts, _NOW if offsets is None else offsets)
        wanted, width = steps[:, None] + offsets, len(offsets)
        clamped = np.clip(wanted, 0, self._episodes.lengths[episodes, None] - 1)
        entries, mask = matcher.match(np.repeat(episodes, width), clamped.ravel(), counts, _NOW)
        return entries.reshape(wanted.shape), mask.reshape(wanted.shape) & (clamped == wanted)

    def are_whole(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Whether every entry of these steps' windows in seconds lies within the tolerance."""
        whole = np.ones(len(steps), bool)
        for matcher, seconds, fields, _ in self._groups:
            if seconds is not None and seconds.dtype.kind == "f":
                counts = self._spanned(fields[0].column)
                whole &= matcher.match(episodes, steps, counts, seconds)[1].all(1) | (counts[episodes] < 0)
        return whole

    def _spanned(self, column: Column) -> np.ndarray:
        """A column's counts. A field of the steps that an episode lacks spans its steps."""
        otherwise = self._episodes.lengths if column.spec.is_timed else -1
        return np.where(column.counts < 0, otherwise, column.counts).astype(np.int32)

    def keep_whole_windows(self) -> tuple[np.ndarray, np.ndarray]:
        """By episode, the first step whose windows in seconds are whole, and the one after the last.

        A field of the steps loses its mask if no gap lies between.
        """
        lengths = self._episodes.lengths
        firsts, stops = np.zeros(len(lengths), np.int64), lengths.copy()
        for matcher, seconds, fields, _ in self._groups:
            if seconds is None or seconds.dtype.kind != "f":
                continue
            column = fields[0].column
            counts = self._spanned(column)
            first, stop, whole = self._whole_windows(matcher, seconds, counts)
            is_bound = counts >= 0
            firsts, stops = np.maximum(firsts, first * is_bound), np.where(is_bound, np.minimum(stops, stop), stops)
            if column.spec.is_timed and (whole >= stop - first).all():
                self._unmasked.update(field.name for field in fields if not field.masked)
        return firsts, stops

    def _whole_windows(
        self, matcher: Matcher, seconds: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By episode: the first step that has one, the step after the last, and how many there are."""
        lengths = self._episodes.lengths
        first, stop, whole = lengths.copy(), np.zeros_like(lengths), np.zeros_like(lengths)
        most = max(_AT_ONCE // len(seconds), 1)
        for span in spans(lengths, most):
            chosen = np.arange(span.start, span.stop)
            self._episodes.check(chosen)
            owners, all_steps = np.repeat(chosen, lengths[span]), ramps(lengths[span])
            for start in range(0, len(owners), most):
                episodes, steps = owners[start : start + most], all_steps[start : start + most]
                is_whole = matcher.match(episodes, steps, counts, seconds)[1].all(1)
                np.minimum.at(first, episodes[is_whole], steps[is_whole])
                np.maximum.at(stop, episodes[is_whole], steps[is_whole] + 1)
                np.add.at(whole, episodes[is_whole], 1)
        return first, stop, whole


def _counts(column: Column) -> np.ndarray:
    return column.counts.astype(np.int32)
