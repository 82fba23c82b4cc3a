"""What a reader of a bucket will want next, judged by the batches for which the cache lacked something."""

import warnings
from functools import cache as once

import numpy as np

from rollstore.schema.layout import starts_of
from rollstore.storage import cache

_CELL_BYTES = 1 << 20  # as much as arrives in the time that a request takes anyway
_LEAST_PAIRS = 30  # With as many, a reader of half the cells is taken for a reader of all less than once in 100.
_LEAST_READS = 64


def fits(size: int) -> bool:
    """Whether the cache keeps so many bytes, with room to spare."""
    return size <= cache.limit() * 7 // 8


class Strides:
    """Going through all episodes once. sizes: the bytes of each."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._starts, self._done = starts_of(sizes), 0

    def next(self, reads: int) -> np.ndarray:
        """Episodes of about as many bytes as could arrive in the time of so many small requests."""
        first, size = self._done, max(reads, _LEAST_READS) * _CELL_BYTES
        self._done = min(int(np.searchsorted(self._starts, self._starts[first] + size)), len(self._starts) - 1)
        return np.arange(first, self._done)


class Demand:
    """Episodes are cut into cells, a short one being one. A reader that misses in a cell soon wants the rest of it.

    How often two reads fall into the same cell tells how many cells they are drawn from, long before most are seen.
    """

    def __init__(self, counts: np.ndarray, sizes: np.ndarray) -> None:
        """counts, sizes: each episode's entries, and its bytes in all the columns that are read together."""
        self._counts, self._strides = np.maximum(counts, 0).astype(np.int64), Strides(sizes)
        total, self._size = max(int(self._counts.sum()), 1), max(int(sizes.sum()), 1)
        self._cell = max(min(total * _CELL_BYTES // self._size, total // 256), 1)  # entries
        self._firsts = starts_of(-(-self._counts // self._cell))
        whole, rest = np.divmod(self._counts, self._cell)
        self._chance = float(whole.sum() * float(self._cell) ** 2 + (rest**2.0).sum()) / total**2
        self._seen = np.zeros(self._firsts[-1] + 1, np.int64)
        self._reads = self._pairs = 0

    def note(self, episodes: np.ndarray, entries: np.ndarray) -> None:
        has = self._counts[episodes] > 0
        episodes = episodes[has]
        cells = self._firsts[episodes] + np.clip(entries[has], 0, self._counts[episodes] - 1) // self._cell
        cells, counts = np.unique(cells, return_counts=True)
        self._pairs += int((counts * self._seen[cells] + counts * (counts - 1) // 2).sum())
        self._seen[cells] += counts
        self._reads += len(episodes)

    @property
    def is_everywhere(self) -> bool:
        """Whether the reads are evidently drawn from three quarters of the entries or more."""
        expected = self._reads * (self._reads - 1) / 2 * self._chance
        return expected >= _LEAST_PAIRS and 0.5 * expected <= self._pairs <= 1.35 * expected

    def around(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Runs widened to their cells, unless the cache would lose the rest before it is read."""
        room = cache.limit() // 16 / max(len(starts), 1) * self._counts.sum() / self._size
        cell = 1 if self.is_everywhere and not fits(self._size) else max(min(self._cell, int(room)), 1)
        return starts // cell * cell, -(-stops // cell) * cell

    def ahead(self, reads: int) -> np.ndarray:
        """The episodes to fetch whole along with so many reads."""
        if self.is_everywhere and fits(self._size):
            return self._strides.next(reads)
        if self.is_everywhere and self._size > cache.limit():
            warn_of_thrashing()
        return np.zeros(0, np.int64)


@once
def warn_of_thrashing() -> None:
    warnings.warn(
        f"random reads from a bucket keep fetching what the cache of {cache.limit() / 1e9:g} GB cannot keep; "
        "give EpisodeAwareSampler a memory= well below that, or raise ROLLSTORE_CACHE_GB",
        stacklevel=2,
    )
