"""Read-only memory maps, one for each file in a process, holding no descriptors."""

import struct
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from rollstore import posix
from rollstore.read import faults, memory
from rollstore.schema.errors import StorageError
from rollstore.schema.layout import Page, runs_in_pages


class File:
    mapped = 0  # bytes, in all

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        self.path, self.faulted = path, False
        try:
            with pa.memory_map(path if descriptor is None else f"/dev/fd/{descriptor}") as file:
                self.bytes = np.frombuffer(file.read_buffer(), np.uint8)
        except OSError as error:
            raise StorageError(f"cannot map {path}: {error}") from None
        faults.watch(self)
        File.mapped += len(self.bytes)
        weakref.finalize(self, File.forget, len(self.bytes))
        posix.use_huge_pages(self.bytes, not is_scarce())
        if is_scarce() and File.mapped - len(self.bytes) <= memory.allowed() // 2:
            for other in list(_files.values()):
                if not isinstance(other, _Held):
                    posix.use_huge_pages(other.bytes, False)

    @staticmethod
    def forget(size: int) -> None:
        File.mapped -= size


class _Held(File):
    """Bytes in memory, which are read like a map."""

    def __init__(self, path: str, content: bytes) -> None:
        self.path, self.faulted, self.bytes = path, False, np.frombuffer(content, np.uint8)


_files: weakref.WeakValueDictionary[str, File] = weakref.WeakValueDictionary()


def is_scarce() -> bool:
    """Whether the mapped files may well not stay in memory."""
    return File.mapped > memory.allowed() // 2


Result = TypeVar("Result")
Piece = tuple[Page, int, int]  # a position in the page's file, and a size


class Pages:
    """A column's pages, mapped on first use. It pickles as paths and offsets."""

    def __init__(self, pages: list[Page], files: dict[str, File] | None = None) -> None:
        self.pages = pages
        self.files = files or {}  # those that are mapped, by path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.pages,)

    def _slice(self, path: str, position: int, size: int) -> np.ndarray:
        if path not in self.files:
            self.files[path] = _files[path] = _files.get(path) or self._open(path)
        content = self.files[path].bytes
        if position + size > len(content):
            raise StorageError(f"{path} is cut short; run `rollstore verify`")
        return content[position : position + size]

    def _open(self, path: str) -> File:
        return _Held(path, self._held[path]) if path in self._held else File(path)

    @cached_property
    def _held(self) -> dict[str, bytes]:
        return {page.path: page.held for page in self.pages if page.held}

    def slices(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        return [self._slice(page.path, position, size) for page, position, size in pieces]

    def lend(self, pieces: Sequence[Piece], use: Callable[[list[np.ndarray]], Result]) -> Result:
        """What `use` makes of the slices, which are never copied. It must not keep them, and may be called again."""
        return use(self.slices(pieces))

    def lend_blobs(self, pages: np.ndarray, offsets: np.ndarray, use: Callable[[np.ndarray], Result]) -> Result:
        """As `lend`, for chunks. `use` gets int64 `[n, 2]`: the address and size of each, which may be 0 for damage."""
        from rollstore.read.blobs import ADDRESS, find_blobs  # numba takes a second to load

        table, extents = self._blob_table, np.empty((len(pages), 2), np.int64)
        for number in set(pages[table[pages, ADDRESS] == 0].tolist()):
            page = self.pages[number]
            content, ends = self.slices([(page, page.position, page.size), (page, page.ends, 8 * page.entries)])
            table[number] = content.ctypes.data, page.size, ends.ctypes.data, page.entries, page.modulus
        find_blobs(table, pages, offsets, extents)
        return use(extents)

    @cached_property
    def _blob_table(self) -> np.ndarray:
        """A page's row is filled in on first use, so that a lost file stops only those who need it."""
        return np.zeros((len(self.pages), 5), np.int64)

    @cached_property
    def buffers(self) -> list[np.ndarray]:
        """Each page's bytes, and none for a remote one of which nothing has been fetched."""
        nothing = np.zeros(0, np.uint8)
        return [
            nothing if page.remote and page.path not in self.files else self._slice(page.path, page.position, page.size)
            for page in self.pages
        ]

    def map(self) -> None:
        for page in self.pages:
            if not page.remote:
                self._slice(page.path, page.position, page.size)

    def announce(self, ranges: np.ndarray) -> None:
        """These bytes will be read soon. ranges: int64 `[n, 3]`: a page's number, a position in its file, a size."""
        from rollstore.read import advice  # numba takes a second to load

        numbers, positions, sizes = ranges.T
        advice.will_need(self._addresses[numbers] + positions, sizes)

    @cached_property
    def _addresses(self) -> np.ndarray:
        """Where each page's file is mapped."""
        return np.array([self._slice(page.path, 0, 1).ctypes.data for page in self.pages], np.int64)

    @cached_property
    def places(self) -> np.ndarray:
        """int64 `[pages, 2]`: each page's position in its file, and its number of entries."""
        return np.array([(page.position, page.entries) for page in self.pages], np.int64).reshape(-1, 2)

    def announce_blobs(self, places: np.ndarray, counts: np.ndarray | int = 1) -> None:
        """`counts` texts or chunks from each of `[n, 2]` places on will be read soon. It waits for their offsets."""
        numbers, firsts, counts = runs_in_pages(self.places[:, 1], places[:, 0], places[:, 1], counts)
        pages, before = [self.pages[number] for number in numbers.tolist()], np.maximum(firsts - 1, 0)
        ends = np.array([page.ends for page in pages], np.int64) + 8 * before
        self.announce(np.column_stack([numbers, ends, 8 * (firsts + counts - before)]))
        outer = np.column_stack([numbers, firsts, numbers, firsts + counts - 1]).reshape(-1, 2)
        found = np.array([piece[1:] for piece in self.extents(outer.tolist())], np.int64).reshape(-1, 4)
        self.announce(np.column_stack([numbers, found[:, 0], found[:, 2] + found[:, 3] - found[:, 0]]))

    def check(self) -> None:
        """Call after reading, if `faults.happened`."""
        for file in list(self.files.values()):
            if file.faulted:
                raise StorageError(f"{file.path} was cut short or became unreadable in use; run `rollstore verify`")

    def extents(self, places: Iterable[Sequence[int]]) -> list[Piece]:
        """Where texts or chunks lie. A place is a page, and a number of entries after its beginning."""
        ends = []
        for number, offset in places:
            while offset >= self.pages[number].entries:
                number, offset = number + 1, offset - self.pages[number].entries
            ends.append((self.pages[number], self.pages[number].ends + 8 * max(offset - 1, 0), 16 if offset else 8))
        pieces = []
        for (page, _, size), pair in zip(ends, self.slices(ends), strict=True):
            start, stop = struct.unpack("<qq", pair.data) if size == 16 else (0, *struct.unpack("<q", pair.data))
            start, stop = start % page.modulus, stop % page.modulus
            if not start <= stop <= page.size:
                raise StorageError(f"{page.path} is damaged; run `rollstore verify`")
            pieces.append((page, page.position + start, stop - start))
        return pieces

    def blobs(self, places: Iterable[Sequence[int]]) -> list[memoryview]:
        return [each.data for each in self.slices(self.extents(places))]
