"""Pages whose files are in a bucket, read through maps of their copies in the cache."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

import numpy as np

from rollstore.read.demand import warn_of_thrashing
from rollstore.read.maps import File, Pages, Piece, Result
from rollstore.schema.errors import StorageError
from rollstore.schema.layout import Page
from rollstore.storage import cache
from rollstore.storage.backends.mirror import Remote, Wanted, fetched
from rollstore.storage.blocks import BLOCK, blocks_of

_maps: weakref.WeakValueDictionary[tuple[str, int], File] = weakref.WeakValueDictionary()
_may_fetch = ContextVar("may_fetch", default=True)


@contextmanager
def advice_only() -> Iterator[None]:
    """Announce without fetching. A batch fetches better by reading: all columns at once, and with what follows."""
    token = _may_fetch.set(False)
    try:
        yield
    finally:
        _may_fetch.reset(token)


def _map(path: str, descriptor: int) -> File:
    key = path, os.fstat(descriptor).st_ino
    file = _maps[key] = _maps.get(key) or File(path, descriptor)
    return file


def _marks(file: File) -> np.ndarray:
    return file.bytes[len(file.bytes) // (BLOCK + 1) * BLOCK :]


class Copies(Pages):
    """Pages over the copies that are mapped so far.

    A reader notes `evictions[0]`, looks at the marks, and reads. The bytes are right if that number is still the same.
    """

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

    def address(self, page: Page) -> int:
        """Where a page's file is mapped, or 0."""
        return 0 if page.remote and page.path not in self.files else self._slice(page.path, 0, 1).ctypes.data

    def has(self, page: Page, position: int, size: int) -> bool:
        if not page.remote or (file := self.files.get(page.path)) is None:
            return not page.remote
        return 0 not in _marks(file)[position // BLOCK : -(-(position + size) // BLOCK)].tobytes() or not size


class RemotePages(Pages):
    def __init__(self, pages: list[Page]) -> None:
        super().__init__(pages)
        self.copies = Copies(pages, {}, None)
        self.missed = 0  # bytes that were fetched without having been announced

    def mapped(self, ledger: int, remotes: Iterable[Remote]) -> Copies:
        """The copies, with these files as they are in the cache now. Call it while the cache is held."""
        copies, watched = self.copies, _map(os.path.join(cache.folder(), "ledger"), ledger)
        files = dict(copies.files) if copies.ledger is watched else {}
        for remote in self._paths.keys() & remotes:
            with remote.opened() as descriptor:
                files[self._paths[remote]] = _map(remote.path, descriptor)
        if copies.ledger is not watched or files != copies.files:
            copies = self.copies = Copies(self.pages, files, watched)
            self.files = copies.files
        return copies

    @cached_property
    def _paths(self) -> dict[Remote, str]:
        remotes = {page.path: page.remote for page in self.pages}
        return {remote: path for path, remote in remotes.items() if isinstance(remote, Remote)}

    def wanted(self, ranges: np.ndarray) -> Iterator[tuple[Remote, np.ndarray]]:
        """For each remote page among the ranges, its file and `[n, 2]` positions and sizes."""
        ranges = ranges[np.argsort(ranges[:, 0], kind="stable")]
        numbers, firsts = np.unique(ranges[:, 0], return_index=True)
        for number, some in zip(numbers.tolist(), np.split(ranges[:, 1:], firsts[1:]), strict=False):
            if isinstance(remote := self.pages[number].remote, Remote):
                yield remote, some

    def announce(self, ranges: np.ndarray) -> None:
        """It returns once the bytes are in the cache, or as many as half of it holds."""
        from rollstore.read.advice import will_need

        copies, ranges = self.copies, ranges[np.cumsum(ranges[:, 2]) <= cache.limit() // 2]
        if len(ranges) and _may_fetch.get():
            with fetched(wanted := blocks_by_file(self.wanted(ranges))) as (ledger, _):
                copies = self.mapped(ledger, wanted)
        numbers, which = np.unique(ranges[:, 0], return_inverse=True)
        addresses = np.array([copies.address(self.pages[number]) for number in numbers.tolist()], np.int64)[which]
        will_need((addresses + ranges[:, 1])[addresses > 0], ranges[addresses > 0, 2])

    def lend(self, pieces: Sequence[Piece], use: Callable[[list[np.ndarray]], Result]) -> Result:
        copies = self.copies
        evictions = copies.evictions[0]
        if all(copies.has(*piece) for piece in pieces):
            try:
                result = use(copies.slices(pieces))
                if copies.evictions[0] == evictions:
                    return result
            except StorageError:
                if copies.evictions[0] == evictions:  # Otherwise a hole has passed for damage.
                    raise
        remote = ((page.remote, np.array([rest])) for page, *rest in pieces if isinstance(page.remote, Remote))
        with fetched(wanted := blocks_by_file(remote)) as (ledger, size):
            result = use(self.mapped(ledger, wanted).slices(pieces))
        self.note_miss(size)
        return result

    def lend_blobs(self, pages: np.ndarray, offsets: np.ndarray, use: Callable[[np.ndarray], Result]) -> Result:
        pieces = self.extents(zip(pages.tolist(), offsets.tolist(), strict=True))
        return self.lend(pieces, lambda blobs: use(np.array([(each.ctypes.data, len(each)) for each in blobs])))

    def slices(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        """They are copies, since the cache can take back what is mapped."""
        return self.lend(pieces, lambda views: [each.copy() for each in views])

    def note_miss(self, size: int) -> None:
        self.missed += size
        if self.missed > cache.limit() and self.missed > 2 * sum(page.size + BLOCK for page in self.pages):
            warn_of_thrashing()


def blocks_by_file(ranges: Iterable[tuple[Remote, np.ndarray]]) -> Wanted:
    by_file = defaultdict(list)
    for remote, some in ranges:
        by_file[remote].append(some)
    return {remote: blocks_of(*np.concatenate(some).T) for remote, some in by_file.items()}
