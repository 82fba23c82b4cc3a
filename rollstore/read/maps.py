"""Read-only memory maps, one for each file in a process, holding no descriptors."""

import struct
import weakref
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.read import faults, memory
from rollstore.schema.errors import StorageError
from rollstore.schema.layout import Page


class _File:
    mapped = 0  # bytes, in all

    def __init__(self, path: str) -> None:
        self.path, self.faulted = path, False
        try:
            with pa.memory_map(path) as file:
                self.bytes = np.frombuffer(file.read_buffer(), np.uint8)
        except OSError as error:
            raise StorageError(f"cannot map {path}: {error}") from None
        faults.watch(self)
        _File.mapped += len(self.bytes)
        weakref.finalize(self, _File.forget, len(self.bytes))
        is_scarce = _File.mapped > memory.allowed() // 2
        memory.advise(self.bytes, is_scarce)
        if is_scarce and _File.mapped - len(self.bytes) <= memory.allowed() // 2:
            for other in list(_files.values()):
                memory.advise(other.bytes, True)

    @staticmethod
    def forget(size: int) -> None:
        _File.mapped -= size


_files: weakref.WeakValueDictionary[str, _File] = weakref.WeakValueDictionary()


class Pages:
    """A column's pages, mapped on first use. It pickles as paths and offsets."""

    def __init__(self, pages: list[Page]) -> None:
        self.pages = pages
        self._mapped: dict[str, _File] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Pages, (self.pages,)

    def _slice(self, path: str, position: int, size: int) -> np.ndarray:
        if path not in self._mapped:
            self._mapped[path] = _files[path] = _files.get(path) or _File(path)
        content = self._mapped[path].bytes
        if position + size > len(content):
            raise StorageError(f"{path} is cut short; run `rollstore verify`")
        return content[position : position + size]

    def content(self, number: int) -> np.ndarray:
        page = self.pages[number]
        return self._slice(page.path, page.position, page.size)

    @cached_property
    def buffers(self) -> list[np.ndarray]:
        return [self.content(number) for number in range(len(self.pages))]

    def check(self) -> None:
        """Call after reading, if `faults.happened`."""
        for file in self._mapped.values():
            if file.faulted:
                raise StorageError(f"{file.path} was cut short or became unreadable in use; run `rollstore verify`")

    def map(self) -> None:
        for number in range(len(self.pages)):
            self.content(number)

    def blob(self, number: int, offset: int) -> memoryview:
        """The text or chunk that lies `offset` entries after the beginning of a page."""
        while offset >= self.pages[number].entries:
            number, offset = number + 1, offset - self.pages[number].entries
        page = self.pages[number]
        pair = self._slice(page.path, page.ends + 8 * max(offset - 1, 0), 16 if offset else 8)
        ends = struct.unpack("<qq" if offset else "<q", pair.data)
        start, stop = ends[0] % page.modulus if offset else 0, ends[-1] % page.modulus
        if not start <= stop <= page.size:
            raise StorageError(f"{page.path} is damaged; run `rollstore verify`")
        return self._slice(page.path, page.position + start, stop - start).data
