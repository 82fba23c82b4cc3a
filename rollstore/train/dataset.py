"""What every map-style dataset shares: indices in, one gather for each column, a batch of tensors out."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError
from rollstore.snapshot import Snapshot, selection_of
from rollstore.train.collate import Draw, LazyBatch, weights_of
from rollstore.train.items import Items, as_keys
from rollstore.train.joining import first_item
from rollstore.train.padding import Joining
from rollstore.train.reader import Reader
from rollstore.train.rng import current_place

Transform = Callable[[dict[str, Any]], Any] | None
Indices = Sequence[int] | np.ndarray | torch.Tensor
_NOT_ONE = "several items are read by data.batch(indices); give a sampler to DataLoader as batch_sampler="


class DatasetCore(NamedTuple):
    """The inside of a dataset: its episodes, the numbering of its items, and how to read them."""

    selection: Selection
    items: Items
    reader: Reader


class Batched(torch.utils.data.Dataset):
    """A dataset or a mixture. A subclass gives `_joining`, `__len__`, `_read` and `_find`."""

    _joining: Joining

    def __len__(self) -> int:
        raise NotImplementedError

    def _read(self, indices: np.ndarray, weights: np.ndarray | None) -> Any:
        raise NotImplementedError

    def _read_drawn(self, draw: Draw) -> Any:
        return self._read(draw.array, draw.weights)

    def _find(self, keys: np.ndarray) -> np.ndarray:
        """The index of each key, and -1 for an unknown episode."""
        raise NotImplementedError

    def batch(self, indices: Indices) -> Any:
        """Read some items as one batch: a dict of tensors, with the batch first.

        Args:
            indices: The items' numbers, as a list, an array or a tensor, or a draw of a sampler.
        """
        if type(indices) is not Draw or not indices.is_as_drawn:
            return self._read(_as_indices(indices), weights_of(indices))
        token = current_place.set(indices.place)
        try:
            if indices.frames is None:
                return self._read_drawn(indices)
            with indices.frames.in_use():
                return self._read_drawn(indices)
        finally:
            current_place.reset(token)

    def at(self, keys: Any) -> Any:
        """Read the batch that has the given keys.

        Args:
            keys: `[B, 2]`, each an episode's id and a step, as in `batch["key"]`.
        """
        if not len(keys := as_keys(keys)):
            raise InputError("expected one or more keys, got none")
        if ((indices := self._find(keys)) < 0).any():
            raise InputError(f"the dataset has no episode {keys[indices.argmin(), 0]}")
        return self.batch(indices)

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, Draw | slice):
            raise TypeError(_NOT_ONE)
        return first_item(self.batch([operator.index(index)]), self._joining)

    def __getitems__(self, indices: Sequence[int]) -> LazyBatch:
        """What `DataLoader` calls. Nothing is read until the collate function asks for the whole batch."""
        return LazyBatch(self, self._joining, indices)


class Dataset(Batched):
    def __init__(self, snapshot: Snapshot, reader: Reader, transform: Transform) -> None:
        selection = selection_of(snapshot, may_be_empty=True)
        self.snapshot, self._transform, self._joining = snapshot, transform, reader.joining
        items = reader.items(selection) if len(selection) else Items(selection.lengths)
        self._core = DatasetCore(selection, items, reader)

    def __len__(self) -> int:
        return self._core.items.total

    def _read(self, indices: np.ndarray, weights: np.ndarray | None) -> Any:
        _, items, reader = self._core
        batch = reader.batch(*items.locate(indices), weights)
        return self._transform(batch) if self._transform else batch

    def _read_drawn(self, draw: Draw) -> Any:
        _, items, reader = self._core
        if not (draw.series and reader.row_bytes):
            return self._read(draw.array, draw.weights)
        series, number = draw.series
        batch = series.batch(number, items, reader)
        return self._transform(batch) if self._transform else batch

    def _find(self, keys: np.ndarray) -> np.ndarray:
        return self._core.items.find(self._core.selection.ids, keys)

    def __repr__(self) -> str:
        fields = ", ".join(field.name for field in self._core.reader.fields)
        return f"{type(self).__name__}({len(self):,} items from {len(self.snapshot):,} episodes: {fields})"


def core_of(data: Batched) -> DatasetCore:
    if not isinstance(data, Dataset):
        raise InputError(f"expected Transitions, Windows, Episodes or Tokens, got {type(data).__name__}")
    return data._core  # noqa: SLF001


def transform_of(data: Dataset) -> Transform:
    return data._transform  # noqa: SLF001


def _as_indices(indices: Indices) -> np.ndarray:
    array = np.asarray(indices)
    if array.ndim == 2 and len(array) and isinstance(indices[0], Draw):
        raise InputError(_NOT_ONE)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
        given = f"{array.dtype} of shape {array.shape}" if array.size else "none; is the dataset empty?"
        raise InputError(f"expected a list of one or more integer indices, got {given}")
    return np.ascontiguousarray(array, np.int64)
