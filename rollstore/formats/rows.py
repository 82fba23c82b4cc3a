"""A source's array that is read only when it is needed, and a block at a time, so that its size does not matter."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollstore.formats.files import reading

BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class Rows:
    """read: gives the entries from a start to a stop. shape: of one entry. what: its name, for messages."""

    read: Callable[[int, int], np.ndarray]
    count: int
    shape: tuple[int, ...]
    dtype: np.dtype
    what: str = "an array"

    @staticmethod
    def of(array: Any, what: str = "an array") -> "Rows":
        """array: anything with a shape and a dtype that can be sliced, such as an HDF5 dataset."""
        return Rows(lambda start, stop: array[start:stop], array.shape[0], array.shape[1:], np.dtype(array.dtype), what)

    def __len__(self) -> int:
        return self.count

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def between(self, start: int, stop: int) -> np.ndarray:
        with reading(self.what):
            return np.asarray(self.read(start, min(stop, self.count)))

    def part(self, start: int, stop: int) -> "Rows":
        """Nothing is read."""

        def read(first: int, end: int) -> np.ndarray:
            return self.read(start + first, start + end)

        return Rows(read, stop - start, self.shape, self.dtype, self.what)

    def then(self, more: np.ndarray) -> "Rows":
        """With these entries after its own."""

        def read(start: int, stop: int) -> np.ndarray:
            own = self.between(min(start, self.count), stop) if start < self.count else more[:0]
            return np.concatenate([own, more[max(start - self.count, 0) : max(stop - self.count, 0)]])

        return replace(self, read=read, count=self.count + len(more), dtype=np.result_type(self.dtype, more.dtype))

    def blocks(self, unit: int = 1) -> Iterator[np.ndarray]:
        """Each but the last has a multiple of `unit` entries."""
        size = max(BLOCK_BYTES // max(self.entry_bytes * unit, 1), 1) * unit
        return (self.between(start, start + size) for start in range(0, self.count, size))

    def if_small(self) -> "Rows | np.ndarray":
        return self.between(0, self.count) if self.count * self.entry_bytes <= BLOCK_BYTES else self
