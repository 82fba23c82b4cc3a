"""Columns whose files are in a bucket. What a batch needs is fetched into the cache, and then read as if local."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cache as once
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from rollstore.read.arrays import ArrayColumn, Reach
from rollstore.read.columns import MappedColumn, Runs, TextColumn
from rollstore.read.demand import Demand, Strides
from rollstore.read.frames import FrameColumn
from rollstore.read.maps import File, Pages, Result
from rollstore.read.remote_pages import Copies, RemotePages, advice_only, blocks_by_file
from rollstore.schema.errors import StorageError
from rollstore.schema.field import TEXT, Spec
from rollstore.schema.layout import OFFSET, PAGE, Layout, Page, spans, starts_of
from rollstore.storage import cache
from rollstore.storage.backends.mirror import Wanted, fetched, lacks

ColumnRuns = tuple[ArrayColumn, np.ndarray, np.ndarray, np.ndarray]
_AHEAD = "ahead"  # A lock. Workers decide to fetch ahead at the same time, and only the first has to do it.


@once
def _marks() -> ModuleType:
    from rollstore.read import marks  # numba takes a second to load

    return marks


class _Local(ArrayColumn):
    """A remote column as kernels read it."""

    pages: Copies
    _whole_at = -1  # the number of evictions at which every episode was seen to be there
    _calls = 0

    def has(self, reach: Reach) -> bool:
        if (evictions := self.pages.evictions[0]) == self._whole_at:
            return True
        self._calls += 1
        # Looking at every episode takes long, so it is done ever more seldom.
        is_due = self._calls >= 16 and self._calls.bit_count() == 1
        if is_due and self._are_marked(self.whole(np.arange(len(self.rows)))):
            self._whole_at = evictions
        return self._are_marked(reach)

    def _are_marked(self, reach: Reach) -> bool:
        return bool(_marks().are_marked(self.rows, self.pages.marks, self.spec.itemsize, *reach[1:]))


class RemoteArrays(ArrayColumn):
    pages: RemotePages
    is_remote = True
    _local: _Local | None = None
    _first_evictions: int | None = None

    def over(self, copies: Copies) -> _Local:
        if (local := self._local) is None or local.pages is not copies:
            local = self._local = _Local(self.spec, copies, self.rows)
        return local

    def fetching(self, reaches: Sequence[Reach], read: Callable[[list[ArrayColumn]], Result]) -> Result:
        evictions, columns, over = [], [], dict[ArrayColumn, _Local]()
        for reach in reaches:
            if isinstance(column := reach.column, RemoteArrays):
                if column not in over:  # A column's reaches must share its maps, which another thread may replace.
                    over[column] = column.over(copies := column.pages.copies)
                    evictions.append((copies.evictions, copies.evictions[0]))
                column = over[column]
                if not column.has(reach):
                    return self._fetch_and_read(reaches, read)
            columns.append(column)
        result = read(columns)
        for now, then in evictions:
            if now[0] != then:
                return self._fetch_and_read(reaches, read)
        return result

    def _fetch_and_read(self, reaches: Sequence[Reach], read: Callable[[list[ArrayColumn]], Result]) -> Result:
        remote = [reach for reach in reaches if reach.column.is_remote]
        runs = [(reach.column, *_clamped(reach)) for reach in remote]
        wanted = _wanted(runs)
        if lacks(wanted):  # Otherwise another process has fetched it, or it was announced.
            wanted = self._widened(remote, runs)
        with fetched(wanted) as (ledger, size):
            over = {
                column: column.over(column.pages.mapped(ledger, wanted)) if isinstance(column, RemoteArrays) else column
                for column in {reach.column for reach in reaches}
            }
            columns = [over[reach.column] for reach in reaches]
            for column, reach in zip(columns, reaches, strict=True):
                if isinstance(column, _Local) and not column.has(reach):
                    raise StorageError(f"the cache {cache.folder()} was removed while {column.spec.label} was read")
            result = read(columns)
        self.pages.note_miss(size // len(remote))
        return result

    def _widened(self, reaches: list[Reach], runs: list[ColumnRuns]) -> Wanted:
        """What to fetch for a batch. A reader that wants nearly everything also gets whole episodes ahead of need."""
        columns = list(dict.fromkeys(reach.column for reach in reaches))
        if (demand := self._demands.get(key := tuple(map(id, columns)))) is None:
            demand = self._demands[key] = Demand(columns[0].counts, _sizes(columns))
        if reaches[0].firsts is reaches[0].lasts:  # These are windows around steps.
            demand.note(reaches[0].episodes, reaches[0].firsts)
        if len(ahead := demand.ahead(len(reaches[0].episodes) * len(columns))):
            _fetch_whole(columns, ahead)
        wide = [(column, episodes, *demand.around(starts, stops)) for column, episodes, starts, stops in runs]
        return _wanted((column, at, starts, np.minimum(stops, column.counts[at])) for column, at, starts, stops in wide)

    @cached_property
    def _demands(self) -> dict[tuple[int, ...], Demand]:
        return {}

    def announce(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        """Blocks that are there need no newer marks, until the cache has begun to evict."""
        copies = self.pages.copies
        if self._first_evictions is None and copies.ledger:
            self._first_evictions = copies.evictions[0]
        is_calm = copies.evictions[0] == self._first_evictions
        is_there = is_calm and self.over(copies).has(Reach(self, episodes, starts, stops - 1))
        with advice_only() if is_there else nullcontext():
            super().announce(episodes, starts, stops)

    def expect_all(self, reads: int) -> None:
        if len(ahead := self._strides.next(reads)):
            _fetch_whole([self], ahead)

    @cached_property
    def _strides(self) -> Strides:
        return Strides(_sizes([self]))

    def picked(self, episodes: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, None]:
        flat = entries.reshape(-1)
        reach = Reach(self, np.repeat(episodes, entries.shape[1]), np.maximum(flat, 0), flat)
        return self.fetching([reach], lambda local: local[0].picked(episodes, entries))

    def spread(self, episodes: np.ndarray, places: np.ndarray, total: int, fill: Any = 0) -> np.ndarray:
        return self.fetching([self.whole(episodes)], lambda local: local[0].spread(episodes, places, total, fill))

    def runs(self, episodes: np.ndarray, firsts: np.ndarray, counts: np.ndarray, width: int, fill: Any) -> np.ndarray:
        reach = Reach(self, episodes, firsts, firsts + counts - 1)
        return self.fetching([reach], lambda local: local[0].runs(episodes, firsts, counts, width, fill))

    def lasting(self) -> ArrayColumn:
        """The entries are copied into a file without a name."""
        counts, pages = np.maximum(self.counts, 0), list[Page]()
        rows, size = self.rows.copy(), self.spec.itemsize
        os.makedirs(cache.folder(), 0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache.folder()) as file:
            for span in spans(counts.astype(np.int64) * size, 64 << 20):
                *places, total = starts_of(counts[span])
                rows[span, PAGE], rows[span, OFFSET] = len(pages), places
                pages.append(Page(cache.folder(), int(total), file.tell(), int(total) * size))
                values = self.spread(np.arange(span.start, span.stop), np.array(places), total)
                file.write(values.reshape(-1).view(np.uint8).data)
            file.write(b"\0")  # An empty file cannot be mapped.
            file.flush()
            return ArrayColumn(self.spec, Pages(pages, {cache.folder(): File(cache.folder(), file.fileno())}), rows)


class RemoteFrames(FrameColumn):
    pages: RemotePages

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        missed, frames = self.pages.missed, super().at(episodes, entries)
        if self.pages.missed > missed:
            self._demand.note(*_one_of_each_run(episodes[entries >= 0], entries[entries >= 0]))
            if len(ahead := self._demand.ahead(len(episodes))):
                ahead = ahead[self.counts[ahead] > 0]
                with cache.locked(_AHEAD):
                    self.announce(ahead, np.zeros_like(ahead), self.counts[ahead])
        return frames

    @cached_property
    def _demand(self) -> Demand:
        """A clip is taken to be a chunk of the mean size."""
        pages, stops = self.pages.pages, self.bases + np.maximum(self.lengths, 0)
        clips = np.searchsorted(self.starts, stops) - np.searchsorted(self.starts, self.bases)
        return Demand(self.counts, clips * (sum(page.size for page in pages) // sum(page.entries for page in pages)))


def _one_of_each_run(episodes: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An item's frames come one after another, and count as one read."""
    is_first = np.diff(episodes, prepend=-1) != 0
    return episodes[is_first], entries[is_first]


def _sizes(columns: list[ArrayColumn]) -> np.ndarray:
    return np.sum([np.maximum(each.counts, 0) * np.int64(each.spec.itemsize) for each in columns], 0)


def _fetch_whole(columns: list[ArrayColumn], episodes: np.ndarray) -> None:
    with cache.locked(_AHEAD), fetched(_wanted((each, *_clamped(each.whole(episodes))) for each in columns)):
        pass


def _clamped(reach: Reach) -> Runs:
    column, episodes, firsts, lasts, before, after = reach
    is_real = (episodes >= 0) & (episodes < len(column.rows)) & (lasts >= firsts)
    is_real[is_real] = column.counts[episodes[is_real]] > 0
    episodes, ends = episodes[is_real], column.counts[episodes[is_real]] - 1
    return episodes, np.clip(firsts[is_real] + before, 0, ends), np.clip(lasts[is_real] + after, 0, ends) + 1


def _wanted(runs: Iterable[ColumnRuns]) -> Wanted:
    return blocks_by_file(
        each
        for column, *entries in runs
        if isinstance(column, RemoteArrays)
        for each in column.pages.wanted(column.ranges(*entries))
    )


def pages_of(layout: Layout) -> Pages:
    return (RemotePages if any(page.remote for page in layout.pages) else Pages)(layout.pages)


def mapped_column(spec: Spec, layout: Layout) -> MappedColumn:
    pages = pages_of(layout)
    kind = TextColumn if spec.codec == TEXT else RemoteArrays if isinstance(pages, RemotePages) else ArrayColumn
    return kind(spec, pages, layout.rows)
