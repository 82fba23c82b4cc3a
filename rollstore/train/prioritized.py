"""`PrioritizedSampler`: prioritised experience replay over a snapshot."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rollstore.schema import names
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError, number, whole_number
from rollstore.schema.layout import ramps
from rollstore.train.collate import Draw
from rollstore.train.dataset import Dataset
from rollstore.train.episodes import Episodes
from rollstore.train.fields import check_keys
from rollstore.train.priorities import Priorities, as_update, stored_priorities
from rollstore.train.rng import key_of
from rollstore.train.sampler import Sampler

_DRAWS_KEPT = 256  # more than any loader draws ahead


@kernel
def _items_of(keys: np.ndarray, ids: np.ndarray, starts: np.ndarray, first: int, out: np.ndarray) -> int:
    """Each key's item, and -1 for another snapshot's episode. Returns the place of a key with no such step, or -1."""
    for i in range(len(keys)):
        # Ids ascend by at least 1, which bounds the search, and ends it at once where they have no gaps.
        low, high = max(len(ids) - 1 - (ids[-1] - keys[i, 0]), 0), min(keys[i, 0] - ids[0], len(ids) - 1)
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if ids[middle] < keys[i, 0] else (low, middle)
        out[i] = -1
        if low == high and ids[low] == keys[i, 0]:
            if not 0 <= keys[i, 1] - first < starts[low + 1] - starts[low]:
                return i
            out[i] = starts[low] + keys[i, 1] - first
    return -1


class PrioritizedSampler(Sampler):
    """Draws with replacement, in proportion to `(abs(priority) + eps) ** alpha`. Batches gain `weight`.

    It starts from the snapshot's annotation `name`. Items without a value there start at the largest, or at 1.
    beta: an attribute; set it to anneal.
    num_samples_per_epoch: over all ranks. The default is the number of items.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        name: str = "priority",
        num_samples_per_epoch: int | None = None,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._size, self._name, self.beta = whole_number("batch_size", batch_size, 1), names.clean(name), beta
        super().__init__(data, seed, rank, world_size, batch_size=self._size)
        check_keys(data._picks, ["weight"])
        samples = len(data) if num_samples_per_epoch is None else num_samples_per_epoch
        self._samples = -(-whole_number("num_samples_per_epoch", samples, 1) // self._world)
        self._priorities = Priorities(len(data), alpha, eps)
        self._settings |= {"alpha": float(alpha), "eps": float(eps), "num_samples_per_epoch": int(samples)}
        self._priorities.admit(np.arange(len(data)), self._stored())
        self._default = self._priorities.default
        self._recent: deque[Draw] = deque(maxlen=_DRAWS_KEPT)
        # Batches that workers had drawn when the loaded state was saved, by epoch and number.
        self._ahead: dict[tuple[int, int], Draw] = {}

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = number("beta", value)

    def _stored(self) -> np.ndarray:
        data = self._data
        column = data.snapshot._columns.get(self._name)
        if column is None:
            return np.full(len(data), np.nan)
        if not (isinstance(data, Episodes) and column.spec.is_timed):
            return stored_priorities(column, *data._items.locate(np.arange(len(data))))
        episodes = np.repeat(np.arange(len(data)), data.snapshot.lengths)
        raw = stored_priorities(column, episodes, ramps(data.snapshot.lengths))
        episodes, raw = episodes[~np.isnan(raw)], raw[~np.isnan(raw)]
        with np.errstate(invalid="ignore"):
            return np.bincount(episodes, raw, len(data)) / np.bincount(episodes, minlength=len(data))

    def __len__(self) -> int:
        return -(-self._samples // self._size)

    def _batches(self, start: int) -> Iterator[Draw]:
        key, ahead, self._ahead = key_of(self._seed, self._epoch, self._rank), self._ahead, {}
        for batch in range(start, len(self)):
            first = batch * self._size
            draw = ahead.get((self._epoch, batch)) or Draw(
                *self._priorities.draw(key, first, min(self._size, self._samples - first), self._beta)
            )
            self._recent.append(draw)
            yield draw

    def update(self, keys: Any, priorities: Any) -> None:
        """Give the items of `batch["key"]` new priorities, all or none. Keys of other episodes are passed over."""
        keys, values = as_update(keys, priorities)
        items, slots = self._data._items, np.empty(len(keys), np.int64)
        if (at := _items_of(keys, self._data.snapshot.ids, items.starts, items.first, slots)) >= 0:
            raise InputError(f"the dataset has no item at step {keys[at, 1]} of episode {keys[at, 0]}")
        self._priorities.update(slots, values)

    def save(self) -> None:
        """Store the priorities that were updated since the last save, as the annotation `name`."""
        data, priorities = self._data, self._priorities
        slots = np.flatnonzero(priorities.unsaved)
        episodes, steps = data._items.locate(slots)
        data.snapshot._origin._save_priorities(
            self._name,
            data.snapshot.ids[episodes],
            None if isinstance(data, Episodes) else steps,
            priorities.raw[slots],
        )
        priorities.unsaved[slots] = False

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """As for any sampler, with this rank's priorities as tensors."""
        state = super().state_dict(consumed)
        pending = self._position - state["position"]
        ahead = list(self._recent)[len(self._recent) - pending :] if pending <= len(self._recent) else []
        return state | {
            "rank": self._rank,
            "beta": self._beta,
            "default": self._default,
            "priorities": torch.tensor(self._priorities.raw),
            "unsaved": torch.tensor(self._priorities.unsaved),
            "ahead": [(torch.tensor(draw.array), torch.tensor(draw.weights)) for draw in ahead],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._beta, self._default, priorities = state["beta"], state["default"], self._priorities
        raw = state["priorities"].cpu().numpy()
        priorities.largest = self._default
        for slots in np.flatnonzero(np.isnan(raw)), np.flatnonzero(~np.isnan(raw)):
            priorities.admit(slots, raw[slots])
        priorities.unsaved[:] = state["unsaved"].cpu().numpy()
        self._ahead = {
            (self._epoch, self._start + at): Draw(items.cpu().numpy(), weights.cpu().numpy())
            for at, (items, weights) in enumerate(state["ahead"] if state["rank"] == self._rank else [])
        }
