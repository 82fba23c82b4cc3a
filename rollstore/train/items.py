"""Numbering a dataset's items, in memory that grows with episodes and not with steps."""

from typing import Any

import numpy as np

from rollstore.read.columns import Runs
from rollstore.read.steps import StepRuns
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError
from rollstore.schema.layout import starts_of
from rollstore.train.sumtree import as_numbers


def as_keys(given: Any) -> np.ndarray:
    keys = as_numbers("keys", given, np.int64)
    if keys.ndim != 2 or keys.shape[1] != 2:
        raise InputError(f"keys must be batch['key'], of shape (B, 2), got shape {keys.shape}")
    return keys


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
        low = episodes[i]
        for _ in range(2):  # A guide entry spans one or two episodes. These steps take no branch to mispredict.
            low += starts[low + 1] <= steps[i]
        high = guide[(steps[i] >> shift) + 1] if starts[low + 1] <= steps[i] else low
        while low < high:
            middle = (low + high + 1) >> 1
            low, high = (middle, high) if starts[middle] <= steps[i] else (low, middle - 1)
        episodes[i] = low
        steps[i] -= starts[low]
    return True


@kernel
def make_keys(ids: np.ndarray, episodes: np.ndarray, steps: np.ndarray, keys: np.ndarray) -> None:
    for i in range(len(episodes)):
        keys[i, 0], keys[i, 1] = ids[episodes[i]], steps[i]


@kernel
def _find(keys: np.ndarray, ids: np.ndarray, starts: np.ndarray, firsts: np.ndarray, out: np.ndarray) -> int:
    """Each key's item, and -1 for another snapshot's episode. Returns the place of a key with no such step, or -1."""
    for i in range(len(keys)):
        # Ids ascend by at least 1, which bounds the search, and ends it at once where they have no gaps.
        low, high = max(len(ids) - 1 - (ids[-1] - keys[i, 0]), 0), min(keys[i, 0] - ids[0], len(ids) - 1)
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if ids[middle] < keys[i, 0] else (low, middle)
        out[i] = -1
        if low == high and ids[low] == keys[i, 0]:
            first = firsts[low if len(firsts) > 1 else 0]
            if not 0 <= keys[i, 1] - first < starts[low + 1] - starts[low]:
                return i
            out[i] = starts[low] + keys[i, 1] - first
    return -1


class Items:
    """Episode `e` holds `counts[e]` items, at consecutive steps from `first` on, which is one step or one for each."""

    def __init__(self, counts: np.ndarray, first: int | np.ndarray = 0) -> None:
        self.starts = starts_of(np.maximum(counts, 0))
        self.first = np.array(first, np.int64, ndmin=1)
        self._is_shifted = bool(self.first.any())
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
        if self._is_shifted:
            steps += self.first[episodes] if len(self.first) > 1 else self.first
        return episodes, steps

    def find(self, ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The item of each key, and -1 where its episode is not among `ids`."""
        if not len(ids):
            return np.full(len(keys), -1, np.int64)
        items = np.empty(len(keys), np.int64)
        if (at := _find(keys, ids, self.starts, self.first, items)) >= 0:
            raise InputError(f"the dataset has no item at step {keys[at, 1]} of episode {keys[at, 0]}")
        return items

    def before(self, episodes: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        """How many items of each episode lie before a step. Outside them, it may go below 0 or beyond their count."""
        return np.asarray(steps - (self.first[episodes] if len(self.first) > 1 else self.first.repeat(len(episodes))))

    def steps_of(self, firsts: np.ndarray, counts: np.ndarray) -> Runs:
        """The runs of steps at which these runs of items lie, each of which is within one episode."""
        episodes, steps = self.locate(firsts)
        return episodes, steps, steps + counts

    @property
    def whole(self) -> "Items":
        """The items that there would be without `steps=`."""
        return self

    def among(self, steps: StepRuns | None) -> "Items":
        return self if steps is None else SelectedItems(self, steps)


class SelectedItems(Items):
    """Those of `whole` that lie at some steps. An episode's items are still numbered consecutively."""

    def __init__(self, whole: Items, steps: StepRuns) -> None:
        steps.check_any()
        firsts = np.broadcast_to(whole.first, whole.counts.shape)
        self._whole, self._runs = whole, steps.within(firsts, firsts + whole.counts)
        if not self._runs.total:
            raise InputError(
                f"none of the {steps.total:,} steps that steps= selects is an item: each lies too near an end of its "
                "episode for a whole window, or is a last step whose outcome is unknown"
            )
        self._by_run = Items(self._runs.stops - self._runs.starts, self._runs.starts)
        super().__init__(self._runs.counts(len(firsts)))

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        runs, steps = self._by_run.locate(indices)
        return self._runs.episodes[runs], steps

    def find(self, ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
        items = self._whole.find(ids, keys)
        is_known = items >= 0
        episodes, steps = self._whole.locate(items[is_known])
        if not (is_selected := self._runs.hold(episodes, steps)).all():
            id, step = keys[is_known][is_selected.argmin()]
            raise InputError(f"the dataset has no item at step {step} of episode {id}, which steps= does not select")
        items[is_known] = self._runs.before(episodes, steps)
        return items

    def before(self, episodes: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        return np.asarray(self._runs.before(episodes, steps) - self.starts[episodes])

    def steps_of(self, firsts: np.ndarray, counts: np.ndarray) -> Runs:
        return self._runs.numbered(firsts, firsts + counts)

    @property
    def whole(self) -> Items:
        return self._whole
