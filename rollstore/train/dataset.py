"""What every map-style dataset shares: indices in, one gather for each column, a batch of tensors out."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rollstore.read import faults
from rollstore.read.snapshot import Snapshot
from rollstore.schema.errors import InputError
from rollstore.train.collate import Draw, LazyBatch
from rollstore.train.fields import BatchField, Gathered, to_tensor
from rollstore.train.items import Items, make_keys
from rollstore.train.padding import Joining, first_item

Transform = Callable[[dict[str, Any]], Any] | None
Indices = Sequence[int] | np.ndarray | torch.Tensor
_NOT_ONE = "several items are read by data.batch(indices); give a sampler to DataLoader as batch_sampler="


def check_snapshot(snapshot: Snapshot) -> None:
    if not isinstance(snapshot, Snapshot):
        raise InputError(f"expected a snapshot, as from store.select(), got {type(snapshot).__name__}")
    if not len(snapshot):
        raise InputError("the selection is empty: the snapshot has no episodes")


class Dataset(torch.utils.data.Dataset):
    _joining = Joining()

    def __init__(self, snapshot: Snapshot, picks: list[BatchField], items: Items, transform: Transform) -> None:
        self.snapshot = snapshot
        self._picks = picks
        self._items = items
        self._transform = transform

    def _gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._items.total

    def batch(self, indices: Indices) -> Any:
        """The items at `indices`, as a dict of tensors with the batch first."""
        if type(indices) is Draw:
            return self._at(*self._items.locate(indices.array), indices.weights)
        return self._at(*self._items.locate(_as_indices(indices)))

    def _at(self, episodes: np.ndarray, steps: np.ndarray, weights: np.ndarray | None = None) -> Any:
        batch = finished(self._gather(episodes, steps), self._picks, self.snapshot.ids, episodes, steps, weights)
        return self._transform(batch) if self._transform else batch

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, Draw | slice):
            raise TypeError(_NOT_ONE)
        return first_item(self.batch([operator.index(index)]), self._joining)

    def __getitems__(self, indices: Sequence[int]) -> LazyBatch:
        """What `DataLoader` calls. Nothing is read until the collate function asks for the whole batch."""
        return LazyBatch(self, indices)

    def __repr__(self) -> str:
        fields = ", ".join(each.name for each in self._picks)
        return f"{type(self).__name__}({len(self):,} items from {len(self.snapshot):,} episodes: {fields})"


def finished(
    batch: Gathered,
    picks: list[BatchField],
    ids: np.ndarray,
    episodes: np.ndarray,
    steps: np.ndarray,
    weights: np.ndarray | None,
) -> dict[str, Any]:
    """What was gathered, with its keys and weights, as tensors."""
    if faults.happened:
        for each in picks:
            each.column.check()
    batch["key"] = np.empty((len(episodes), 2), np.int64)
    make_keys(ids, episodes, steps, batch["key"])
    if weights is not None:
        batch["weight"] = weights
    for name, values in batch.items():
        batch[name] = to_tensor(values)
    return batch


def _as_indices(indices: Indices) -> np.ndarray:
    array = np.asarray(indices)
    if array.ndim == 2 and len(array) and isinstance(indices[0], Draw):
        raise InputError(_NOT_ONE)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
        raise InputError(f"expected a list of one or more integer indices, got {array.dtype} of shape {array.shape}")
    return np.ascontiguousarray(array, np.int64)
