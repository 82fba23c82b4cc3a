"""Columns whose files are in a bucket. What a batch needs is fetched into the cache, and then read as if local."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from rollstore.read.arrays import ArrayColumn, Reach
from rollstore.read.columns import MappedColumn, Runs, TextColumn
from rollstore.read.demand import Demand, warn_of_thrashing
from rollstore.read.maps import File, Pages, Piece
from rollstore.schema.errors import StorageError
from rollstore.schema.field import TEXT, Spec
from rollstore.schema.layout import OFFSET, PAGE, Layout, Page, spans, starts_of
from rollstore.storage import cache
from rollstore.storage.backends.mirror import Remote, Wanted, fetched, lacks
from rollstore.storage.blocks import BLOCK, blocks_of

Result = TypeVar("Result")
ColumnRuns = tuple[ArrayColumn, np.ndarray, np.ndarray, np.ndarray]

_maps: weakref.WeakValueDictionary[tuple[str, int], File] = weakref.WeakValueDictionary()


def _map(path: str, descriptor: int) -> File:
    key = path, os.fstat(descriptor).st_ino
    file = _maps[key] = _maps.get(key) or File(path, descriptor)
    return file


def _marks(file: File) -> np.ndarray:
    return file.bytes[len(file.bytes) // (BLOCK + 1) * BLOCK :]


class _Copies(Pages):
    """Pages over the copies that are mapped so far. What is read from them is right if it was marked beforehand, and
    `evictions[0]` is the same afterwards as it was before that."""

    def __init__(self, pages: list[Page], files: dict[str, File], ledger: File | None) -> None:
        super().__init__(pages, files)
        self.ledger = ledger
        self.evictions: Sequence[int] = ledger.bytes.data.cast("q") if ledger else [0]

    @cached_property
    def marks(self) -> np.ndarray:
        """The table that `are_marked` takes."""
        from rollstore.read.marks import LOCAL, UNMAPPED

        known = {path: _marks(file).ctypes.data for path, file in list(self.files.items())}
        addresses = [known.get(page.path, UNMAPPED) if page.remote else LOCAL for page in self.pages]
        return np.column_stack([self.places, np.array(addresses, np.int64)])

    def has(self, page: Page, position: int, size: int) -> bool:
        if not page.remote or (file := self.files.get(page.path)) is None:
            return not page.remote
        return 0 not in _marks(file)[position // BLOCK : -(-(position + size) // BLOCK)].tobytes() or not size


class RemotePages(Pages):
    def __init__(self, pages: list[Page]) -> None:
        super().__init__(pages)
        self.copies = _Copies(pages, {}, None)
        self._missed = 0  # bytes that were fetched without having been announced

    def mapped(self, ledger: int, remotes: Iterable[Remote]) -> _Copies:
        """The copies, with these files as they are in the cache now. Call it while the cache is held."""
        copies, watched = self.copies, _map(os.path.join(cache.folder(), "ledger"), ledger)
        files = dict(copies.files) if copies.ledger is watched else {}
        for remote in self._paths.keys() & remotes:
            with remote.opened() as descriptor:
                files[self._paths[remote]] = _map(remote.path, descriptor)
        if copies.ledger is not watched or files != copies.files:
            copies = self.copies = _Copies(self.pages, files, watched)
            self.files = copies.files
        return copies

    @cached_property
    def _paths(self) -> dict[Remote, str]:
        remotes = {page.path: page.remote for page in self.pages}
        return {remote: path for path, remote in remotes.items() if isinstance(remote, Remote)}

    def wanted(self, ranges: np.ndarray) -> Iterator[tuple[Remote, np.ndarray]]:
        """`[n, 2]` positions and sizes, by file."""
        ranges = ranges[np.argsort(ranges[:, 0], kind="stable")]
        numbers, firsts = np.unique(ranges[:, 0], return_index=True)
        for number, some in zip(numbers.tolist(), np.split(ranges[:, 1:], firsts[1:]), strict=False):
            if isinstance(remote := self.pages[number].remote, Remote):
                yield remote, some

    def announce(self, ranges: np.ndarray) -> None:
        """It returns once the bytes are in the cache, or as many as half of it holds."""
        from rollstore.read.advice import will_need

        if len(ranges := ranges[np.cumsum(ranges[:, 2]) <= cache.limit() // 2]):
            with fetched(wanted := _blocks(self.wanted(ranges))) as (ledger, _):
                copies = self.mapped(ledger, wanted)
            numbers, which = np.unique(ranges[:, 0], return_inverse=True)
            files = copies.slices([(self.pages[number], 0, 1) for number in numbers.tolist()])
            will_need(np.array([each.ctypes.data for each in files], np.int64)[which] + ranges[:, 1], ranges[:, 2])

    def slices(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """They are copies, since the cache can take back what is mapped."""
        copies = self.copies
        evictions = copies.evictions[0]
        if all(copies.has(*piece) for piece in pieces):
            contents = [each.copy() for each in copies.slices(pieces)]
            if copies.evictions[0] == evictions:
                return contents
        remote = ((page.remote, np.array([rest])) for page, *rest in pieces if isinstance(page.remote, Remote))
        with fetched(wanted := _blocks(remote)) as (ledger, size):
            contents = [each.copy() for each in self.mapped(ledger, wanted).slices(pieces)]
        self.note_miss(size)
        return contents

    def note_miss(self, size: int) -> None:
        self._missed += size
        if self._missed > cache.limit() and self._missed > 2 * sum(page.size + BLOCK for page in self.pages):
            warn_of_thrashing()


def _blocks(ranges: Iterable[tuple[Remote, np.ndarray]]) -> Wanted:
    by_file = defaultdict(list)
    for remote, some in ranges:
        by_file[remote].append(some)
    return {remote: blocks_of(*np.concatenate(some).T) for remote, some in by_file.items()}


class _Local(ArrayColumn):
    """A remote column as kernels read it."""

    pages: _Copies

    def has(self, reach: Reach) -> bool:
        return self._are_marked(self.rows, self.pages.marks, self.spec.itemsize, *reach[1:])

    @cached_property
    def _are_marked(self) -> Callable[..., bool]:
        from rollstore.read.marks import are_marked  # numba takes a second to load

        return are_marked


class RemoteArrays(ArrayColumn):
    pages: RemotePages
    is_remote = True
    _local: _Local | None = None

    def over(self, copies: _Copies) -> _Local:
        if (local := self._local) is None or local.pages is not copies:
            local = self._local = _Local(self.spec, copies, self.rows)
        return local

    def fetching(self, reaches: Sequence[Reach], read: Callable[[list[ArrayColumn]], Result]) -> Result:
        evictions, columns = [], []
        for reach in reaches:
            if isinstance(column := reach.column, RemoteArrays):
                column = column.over(copies := column.pages.copies)
                evictions.append((copies.evictions, copies.evictions[0]))
                if not column.has(reach):
                    return self._fetch_and_read(reaches, read)
            columns.append(column)
        result = read(columns)
        return result if all(now[0] == then for now, then in evictions) else self._fetch_and_read(reaches, read)

    def _fetch_and_read(self, reaches: Sequence[Reach], read: Callable[[list[ArrayColumn]], Result]) -> Result:
        remote = [reach for reach in reaches if reach.column.is_remote]
        runs = [(reach.column, *_clamped(reach)) for reach in remote]
        wanted = _wanted(runs)
        if lacks(wanted):  # Otherwise another process has fetched it, or it was announced.
            wanted = self._widened(remote, runs)
        with fetched(wanted) as (ledger, size):
            columns = [
                column.over(column.pages.mapped(ledger, wanted)) if isinstance(column, RemoteArrays) else column
                for column, *_ in reaches
            ]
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
            sizes = np.sum([np.maximum(each.counts, 0) * np.int64(each.spec.itemsize) for each in columns], 0)
            demand = self._demands[key] = Demand(columns[0].counts, sizes)
        if reaches[0].firsts is reaches[0].lasts:
            demand.note(reaches[0].episodes, reaches[0].firsts)
        if len(ahead := demand.ahead(len(reaches[0].episodes) * len(columns))):
            with cache.locked("ahead"), fetched(_wanted((each, *_clamped(each.whole(ahead))) for each in columns)):
                pass  # Workers come to the same conclusion at once, and only the first has to fetch.
        wide = [(column, episodes, *demand.around(starts, stops)) for column, episodes, starts, stops in runs]
        return _wanted((column, at, starts, np.minimum(stops, column.counts[at])) for column, at, starts, stops in wide)

    @cached_property
    def _demands(self) -> dict[tuple[int, ...], Demand]:
        return {}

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


def _clamped(reach: Reach) -> Runs:
    column, episodes, firsts, lasts, before, after = reach
    is_real = (episodes >= 0) & (episodes < len(column.rows)) & (lasts >= firsts)
    is_real[is_real] = column.counts[episodes[is_real]] > 0
    episodes, ends = episodes[is_real], column.counts[episodes[is_real]] - 1
    return episodes, np.clip(firsts[is_real] + before, 0, ends), np.clip(lasts[is_real] + after, 0, ends) + 1


def _wanted(runs: Iterable[ColumnRuns]) -> Wanted:
    return _blocks(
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
