"""A field with ragged or missing entries: the column of the values that exist, read through its spans."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollstore.read.columns import Column, ImageOptions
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
        return np.where(self.spans.counts < 0, self.values.counts, self.spans.counts)

    def take(self, episodes: np.ndarray) -> "SparseColumn":
        return SparseColumn(self.spec, self.values.take(episodes), self.spans.take(episodes))

    def viewed(self, images: ImageOptions) -> "SparseColumn":
        return replace(self, values=self.values.viewed(images))

    def check(self) -> None:
        self.values.check()
        self.spans.check()

    def spans_at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """`[N, 2]`: the span of one entry of each episode. Entry -1 is missing."""
        has_spans = self.spans.counts[episodes] >= 0
        spans = self.spans.at(episodes, np.where(has_spans, entries, -1))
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
            raise StorageError(f"{self.spec.label} has entries that lie outside it; run `rollstore verify`")
        return spans

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return self.gather(episodes, self.spans_at(episodes, entries))

    def gather(self, episodes: np.ndarray, spans: np.ndarray) -> np.ndarray:
        firsts, sizes = spans.T
        if not self.spec.has_rows:
            return self.values.at(episodes, np.where(sizes == MISSING, -1, firsts))
        counts = np.maximum(sizes, 0)
        return _split(self.values.at(np.repeat(episodes, counts), np.repeat(firsts, counts) + ramps(counts)), sizes)

    def window(self, episodes: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        wanted = steps[:, None] + offsets
        entries = np.minimum(np.maximum(wanted, 0), np.maximum(self.counts[episodes], 0)[:, None] - 1)
        owners = np.repeat(episodes, len(offsets))
        spans = self.spans_at(owners, entries.reshape(-1))
        values, exists = self.gather(owners, spans), spans[:, SIZE].reshape(wanted.shape) != MISSING
        return values.reshape(*wanted.shape, *values.shape[1:]), exists & (entries == wanted)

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
