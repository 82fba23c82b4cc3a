"""A field with ragged or missing entries: the column of the values that exist, read through its spans."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rollstore.read.arrays import ArrayColumn
from rollstore.read.columns import Column, ImageOptions, Runs, laid_out
from rollstore.schema.errors import StorageError
from rollstore.schema.field import Spec
from rollstore.schema.layout import ramps, starts_of
from rollstore.schema.sparse import FIRST, MISSING, SIZE, lengths_in


@dataclass(eq=False)
class SparseColumn(Column):
    """A missing entry is a blank. Ragged entries come as an array of objects. An episode without spans is plain."""

    spec: Spec
    values: Column
    spans: Column

    @property
    def counts(self) -> np.ndarray:
        return self._fixed_counts if self.spans.is_fixed else self.counts_of(slice(None))

    @cached_property
    def _fixed_counts(self) -> np.ndarray:
        return self.counts_of(slice(None))

    def counts_of(self, episodes: np.ndarray | slice) -> np.ndarray:
        spanned = self.spans.counts[episodes]
        return np.where(spanned < 0, self.values.counts[episodes], spanned)

    def take(self, episodes: np.ndarray) -> Column:
        values, spans = self.values.take(episodes), self.spans.take(episodes)
        return SparseColumn(self.spec, values, spans) if self.spec.ragged or (spans.counts >= 0).any() else values

    def viewed(self, images: ImageOptions) -> "SparseColumn":
        return replace(self, values=self.values.viewed(images))

    def check(self) -> None:
        self.values.check()
        self.spans.check()

    def announce(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        self.values.announce(*self.announced_values(episodes, starts, stops))

    def expect_all(self, reads: int) -> None:
        self.spans.expect_all(reads)
        self.values.expect_all(reads)

    def announced_values(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Runs:
        """The runs of values that these runs of entries have. It announces their spans, and waits for them."""
        has_spans = self.spans.counts[episodes] >= 0
        self.spans.announce(episodes[has_spans], starts[has_spans], stops[has_spans])
        last = self.spans_at(episodes, stops - 1)
        firsts, stops = self.spans_at(episodes, starts)[:, FIRST], last[:, FIRST] + lengths_in(self.spec, last[:, SIZE])
        return episodes[stops > firsts], firsts[stops > firsts], stops[stops > firsts]

    def longest(self) -> np.ndarray:
        """The size of each episode's largest entry."""
        counts = np.maximum(self.spans.counts, 0)
        episodes, starts, longest = np.flatnonzero(counts), starts_of(counts), np.zeros(len(counts), np.int64)
        sizes = self.spans.spread(episodes, starts[episodes], int(starts[-1]))[:, SIZE]
        self.spans.check()
        longest[episodes] = np.maximum.reduceat(sizes, starts[episodes])
        return np.maximum(longest, 0)

    def spans_at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """`[N, 2]`: the span of one entry of each episode. Entry -1 is missing."""
        has_spans = self.spans.counts[episodes] >= 0
        spans = _at(self.spans, episodes, np.where(has_spans, entries, -1))
        spans[~has_spans, FIRST], spans[~has_spans, SIZE] = entries[~has_spans], 1
        spans[entries < 0] = 0, MISSING
        return self._checked(spans, self.values.counts[episodes])

    def spans_between(self, episode: int, start: int, stop: int) -> np.ndarray:
        """The spans of consecutive entries. It needs no compiled kernel."""
        if self.spans.counts[episode] < 0:
            return np.stack([np.arange(start, stop), np.ones(stop - start, np.int64)], 1)
        return self._checked(self.spans.run(episode, start, stop), self.values.counts[episode])

    def _checked(self, spans: np.ndarray, counts: Any) -> np.ndarray:
        firsts, sizes = spans.T
        room = np.maximum(counts, 0) - lengths_in(self.spec, sizes)
        if ((firsts < 0) | (firsts > room) | (sizes < MISSING)).any():
            raise self.misplaced()
        return spans

    def misplaced(self) -> StorageError:
        return StorageError(f"{self.spec.label} has entries that lie outside it; run `rollstore verify`")

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return self.gather(episodes, self.spans_at(episodes, entries))

    def gather(self, episodes: np.ndarray, spans: np.ndarray) -> np.ndarray:
        firsts, sizes = spans.T
        if not self.spec.has_rows:
            return _at(self.values, episodes, np.where(sizes == MISSING, -1, firsts))
        counts = np.maximum(sizes, 0)
        return _split(self.values.at(np.repeat(episodes, counts), np.repeat(firsts, counts) + ramps(counts)), sizes)

    def window(self, episodes: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        wanted = steps[:, None] + offsets
        entries = np.minimum(np.maximum(wanted, 0), np.maximum(self.counts_of(episodes), 0)[:, None] - 1)
        values, exists = self.picked(episodes, entries)
        return values, exists & (entries == wanted)

    def spread(self, episodes: np.ndarray, places: np.ndarray, total: int, fill: Any = 0) -> np.ndarray:
        return self.spread_masked(episodes, places, total, fill)[0]

    def spread_masked(
        self, episodes: np.ndarray, places: np.ndarray, total: int, fill: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `spread`, with `fill` for missing entries too, and a mask of the entries that exist."""
        owners, entries = laid_out(episodes, self.counts_of(episodes), places, total)
        spans = self.spans_at(owners, entries)
        values, exists = self.gather(owners, spans), spans[:, SIZE] != MISSING
        self.fill_in(values, exists, fill)
        return values, exists

    def fill_in(self, values: np.ndarray, exists: np.ndarray, fill: Any) -> None:
        if fill and values.dtype != object:
            values[~exists] = fill

    def picked(self, episodes: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners = np.repeat(episodes, entries.shape[1])
        spans = self.spans_at(owners, entries.reshape(-1))
        values, exists = self.gather(owners, spans), spans[:, SIZE] != MISSING
        return values.reshape(*entries.shape, *values.shape[1:]), exists.reshape(entries.shape)

    def run(self, episode: int, start: int, stop: int) -> np.ndarray:
        """Where an entry of numbers is missing, the result is a masked array."""
        firsts, sizes = self.spans_between(episode, start, stop).T
        lengths = lengths_in(self.spec, sizes)
        if not np.array_equal(firsts - firsts[:1], starts_of(lengths)[:-1]):
            raise StorageError(f"{self.spec.label} has entries that overlap; run `rollstore verify`")
        first = int(firsts[0]) if len(firsts) else 0
        values, exists = self.values.run(episode, first, first + int(lengths.sum())), sizes != MISSING
        if self.spec.has_rows:
            return _split(values, sizes)
        if exists.all():
            return values
        shape = (len(sizes), *values.shape[1:])
        entries = (
            np.full(shape, None) if values.dtype == object else np.ma.array(np.zeros(shape, values.dtype), mask=True)
        )
        entries[exists] = values
        return entries


def _at(column: Column, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """`column.at`. Arrays are copied as runs of one entry, which spares planning a gather for each batch."""
    if not isinstance(column, ArrayColumn):
        return column.at(episodes, entries)
    episodes, counts = np.ascontiguousarray(episodes, np.int64), (entries >= 0).astype(np.int64)
    return column.runs(episodes, entries * counts, counts, 1, 0)[:, 0]


def _split(rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Ragged entries from their rows. One of text is a list."""
    entries, starts = np.full(len(sizes), None), starts_of(np.maximum(sizes, 0)).tolist()
    for at in np.flatnonzero(sizes != MISSING).tolist():
        entry = rows[starts[at] : starts[at + 1]]
        entries[at] = entry.tolist() if rows.dtype == object else entry
    return entries


def existing(column: Column) -> Column:
    """The values that exist, end to end: the entries that are not missing, or the rows of ragged ones."""
    return column.values if isinstance(column, SparseColumn) else column
