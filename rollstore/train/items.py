"""Numbering a dataset's items, in memory that grows with episodes and not with steps."""

import numpy as np

from rollstore.schema.compiled import kernel
from rollstore.schema.layout import starts_of


@kernel
def _locate(
    indices: np.ndarray, starts: np.ndarray, guide: np.ndarray, shift: int, episodes: np.ndarray, steps: np.ndarray
) -> bool:
    total = starts[-1]
    for i in range(len(indices)):
        if not -total <= indices[i] < total:
            return False
        steps[i] = indices[i] + (total if indices[i] < 0 else 0)
        episodes[i] = guide[steps[i] >> shift]
    for i in range(len(indices)):
        low, high = episodes[i], guide[(steps[i] >> shift) + 1]
        while low < high:  # seldom more than a round: a guide entry spans about one episode
            middle = (low + high + 1) >> 1
            low, high = (middle, high) if starts[middle] <= steps[i] else (low, middle - 1)
        episodes[i] = low
        steps[i] -= starts[low]
    return True


@kernel
def make_keys(ids: np.ndarray, episodes: np.ndarray, steps: np.ndarray, keys: np.ndarray) -> None:
    for i in range(len(episodes)):
        keys[i, 0], keys[i, 1] = ids[episodes[i]], steps[i]


class Items:
    """Episode `e` holds `counts[e]` items, at consecutive steps from `first` on."""

    def __init__(self, counts: np.ndarray, first: int = 0) -> None:
        self.starts = starts_of(np.maximum(counts, 0))
        self.first = first
        self.total = int(self.starts[-1])
        # guide[k] is the episode of item k << shift, which spares a search through all episodes.
        self._shift = (self.total // max(len(counts), 1)).bit_length()
        marks = np.arange((self.total >> self._shift) + 2) << self._shift
        self._guide = np.searchsorted(self.starts[1:-1], marks, "right").astype(np.int32)

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode (by position) and step of each item. Negative indices count from the end."""
        episodes, steps = np.empty(len(indices), np.int64), np.empty(len(indices), np.int64)
        if not _locate(indices, self.starts, self._guide, self._shift, episodes, steps):
            wrong = indices[(indices >= self.total) | (indices < -self.total)][0]
            raise IndexError(f"there is no item {wrong} in a dataset of {self.total}")
        return episodes, steps + self.first if self.first else steps
