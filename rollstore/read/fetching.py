"""Columns whose files are in a bucket. What a batch needs is fetched into the cache, and then read as if local."""

import os
import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np

from rollstore.read.arrays import ArrayColumn
from rollstore.read.columns import MappedColumn, TextColumn
from rollstore.read.maps import File, Pages, Piece
from rollstore.schema.field import TEXT, Spec
from rollstore.schema.layout import Layout, Page
from rollstore.storage import cache
from rollstore.storage.backends.mirror import BLOCK, Remote, blocks_of, fill

_OPEN_FILES = 64
_CHECK_SECONDS = 1.0


class _Copy(File):
    """A remote file's copy in the cache. Blocks are added to it and never taken away, so a map of it stays right."""

    def __init__(self, remote: Remote, descriptor: int) -> None:
        super().__init__(remote.path, descriptor)
        self.inode, self.is_dropped = os.fstat(descriptor).st_ino, False
        self.marks = self.bytes[remote.blocks * BLOCK :]

    def is_cached(self) -> bool:
        """It also counts as a use."""
        try:
            os.utime(self.path)
            return os.stat(self.path).st_ino == self.inode
        except OSError:
            return False


class _Copies:
    """The copies that this process has mapped. It lets go of those that the cache drops, which frees their space."""

    def __init__(self) -> None:
        self.by_path: weakref.WeakValueDictionary[str, _Copy] = weakref.WeakValueDictionary()
        self.holders: weakref.WeakSet[RemotePages | RemoteArrays] = weakref.WeakSet()
        self._due, self._removals = 0.0, 0

    def look_after(self) -> None:
        if time.monotonic() > self._due or self._removals != cache.removals():
            self._due, self._removals = time.monotonic() + _CHECK_SECONDS, cache.removals()
            self._drop([copy for copy in list(self.by_path.values()) if not copy.is_cached()])

    def _drop(self, copies: list[_Copy]) -> None:
        for copy in copies:
            copy.is_dropped = True
            self.by_path.pop(copy.path, None)
        for holder in list(self.holders) if copies else ():
            holder.let_go()

    def of(self, remote: Remote, descriptor: int) -> _Copy:
        copy = self.by_path.get(remote.path)
        if copy is None or copy.inode != os.fstat(descriptor).st_ino:
            self._drop([copy] if copy else [])
            copy = self.by_path[remote.path] = _Copy(remote, descriptor)
        return copy


_copies = _Copies()


def _is_dropped(file: File) -> bool:
    return isinstance(file, _Copy) and file.is_dropped


class RemotePages(Pages):
    def __init__(self, pages: list[Page]) -> None:
        super().__init__(pages)
        _copies.holders.add(self)

    def let_go(self) -> None:
        self.files = {path: file for path, file in list(self.files.items()) if not _is_dropped(file)}

    def fetch(self, pieces: Sequence[Piece]) -> dict[str, File]:
        """Maps, by path, that have these pieces."""
        _copies.look_after()
        files: dict[str, File] = {}
        by_file, lacking = defaultdict(list), []
        for piece in pieces:
            if piece[0].remote:
                by_file[piece[0].path].append(piece)
        for path, some in by_file.items():
            copy, ranges = self.files.get(path), [(position, position + size) for _, position, size in some]
            if isinstance(copy, _Copy) and all(
                0 not in copy.marks[start // BLOCK : -(-stop // BLOCK)].data.tobytes() for start, stop in ranges
            ):
                files[path] = copy
            elif isinstance(remote := some[0][0].remote, Remote):
                lacking.append((path, remote, blocks_of(np.array(ranges))))
        for first in range(0, len(lacking), _OPEN_FILES):
            with ExitStack() as stack:
                wanted = []
                for path, remote, blocks in lacking[first : first + _OPEN_FILES]:
                    wanted.append((remote, descriptor := stack.enter_context(remote.opened()), blocks))
                    files[path] = self.files[path] = _copies.of(remote, descriptor)
                fill(wanted)
        return files

    def announce(self, ranges: np.ndarray) -> None:
        self.fetch([(self.pages[number], position, size) for number, position, size in ranges.tolist()])

    def slices(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        files = self.fetch(pieces)
        return [
            files[page.path].bytes[position : position + size]
            if page.remote
            else self._slice(page.path, position, size)
            for page, position, size in pieces
        ]


class RemoteArrays(ArrayColumn):
    """An episode's entries are fetched together."""

    pages: RemotePages
    is_remote = True

    @cached_property
    def _fetched(self) -> tuple[ArrayColumn, np.ndarray]:
        """A local column, and which episodes it has. Neither loses anything, so threads can go on with an old pair."""
        _copies.holders.add(self)
        return ArrayColumn(self.spec, Pages(self.pages.pages), self.rows), self.counts <= 0

    def let_go(self) -> None:
        if any(map(_is_dropped, self._fetched[0].pages.files.values())):
            self.__dict__.pop("_fetched", None)

    def local(self, episodes: np.ndarray) -> ArrayColumn:
        _copies.look_after()
        column, has = self._fetched
        if has[episodes].all():
            return column
        known, files = column.pages.files, self._fetch(episodes[~has[episodes]])
        if any(_is_dropped(file) or files.get(path, file) is not file for path, file in known.items()):
            known, files, has = {}, self._fetch(episodes), self.counts <= 0
        if not files.keys() <= known.keys():
            column, has = ArrayColumn(self.spec, Pages(self.pages.pages, known | files), self.rows), has.copy()
        has[episodes] = True
        self._fetched = column, has
        return column

    def _fetch(self, episodes: np.ndarray) -> dict[str, File]:
        counts = self.counts
        return self.pages.fetch(
            [piece for at in np.unique(episodes).tolist() for piece in self.pieces(at, 0, int(counts[at]))]
        )

    def spread(self, episodes: np.ndarray, places: np.ndarray, total: int, fill: Any = 0) -> np.ndarray:
        return self.local(episodes).spread(episodes, places, total, fill)


def pages_of(layout: Layout) -> Pages:
    return (RemotePages if any(page.remote for page in layout.pages) else Pages)(layout.pages)


def mapped_column(spec: Spec, layout: Layout) -> MappedColumn:
    pages = pages_of(layout)
    kind = TextColumn if spec.codec == TEXT else RemoteArrays if isinstance(pages, RemotePages) else ArrayColumn
    return kind(spec, pages, layout.rows)
