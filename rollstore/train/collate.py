"""The fast path under a plain `DataLoader`.

A dataset hands the loader items that have not been read. Their type is registered with PyTorch's default collate
function, which therefore passes them all to `collate`, and that reads them as one batch. Whoever looks inside an
item gets the real thing, and the batch is then put together from the items as they are.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Protocol

import numpy as np
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from rollstore.read.decoded import FrameWindow
from rollstore.schema.errors import InputError
from rollstore.train.crossing import send_small_tensors_by_value
from rollstore.train.joining import first_item, join_items
from rollstore.train.padding import Item, Joining
from rollstore.train.rng import Place
from rollstore.train.series import Series


class Draw(list[int]):
    """What a sampler yields: a list of indices that carries their importance weights through workers.

    frames: under `memory=`, where the decoded frames of its blocks are kept.
    place: where it lies in its sampler's order, for a dataset that draws random numbers.
    series: the draws that were worked out with it, and its number among them. It does not go to workers.
    """

    def __init__(
        self,
        array: np.ndarray,
        weights: np.ndarray | None = None,
        frames: FrameWindow | None = None,
        series: tuple[Series, int] | None = None,
        place: Place | None = None,
    ) -> None:
        self._drawn = array.tolist()
        self.extend(self._drawn)
        self.array, self.weights, self.frames, self.series, self.place = array, weights, frames, series, place
        self.sent: list[bool] = []

    @property
    def is_as_drawn(self) -> bool:
        """Whether `array` and `weights` still hold. Like any list, it can be changed in place."""
        return self._drawn == self

    def __reduce__(self) -> tuple[Any, ...]:
        self.sent[:] = [True]  # so its sampler knows that workers draw ahead
        array = self.array if self.is_as_drawn else np.array(self, np.int64)
        return Draw, (array, weights_of(self), self.frames, None, self.place)


def draws_of(indices: np.ndarray, edges: list[int], windows: Iterable[FrameWindow | None]) -> Iterator[Draw]:
    """A draw between each two edges."""
    series = Series(indices, edges)
    for number, frames in zip(range(len(edges) - 1), windows, strict=False):
        yield Draw(indices[edges[number] : edges[number + 1]], None, frames, (series, number))


def weights_of(indices: object) -> np.ndarray | None:
    """The importance weights of a prioritised draw. An item that was added to it afterwards weighs 1."""
    if not isinstance(indices, Draw) or indices.weights is None:
        return None
    if indices.is_as_drawn:
        return indices.weights
    drawn = dict(zip(indices.array.tolist(), indices.weights.tolist(), strict=True))
    return np.array([drawn.get(int(index), 1) for index in indices], np.float32)


class Batches(Protocol):
    def batch(self, indices: Sequence[int]) -> Any: ...


class LazyItem(MutableMapping[str, Any]):
    __slots__ = ("_item", "_joining", "dataset", "index", "weight")

    def __init__(self, dataset: Batches, joining: Joining, index: int, weight: np.ndarray | None = None) -> None:
        self.dataset, self._joining, self.index, self.weight = dataset, joining, index, weight
        self._item: Any = None

    @property
    def is_unread(self) -> bool:
        return self._item is None

    @property
    def item(self) -> Any:
        if self._item is None:
            batch = self.dataset.batch(Draw(np.array([self.index], np.int64), self.weight))
            self._item = first_item(batch, self._joining)
        return self._item

    def __getitem__(self, key: str) -> Any:
        return self.item[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.item[key] = value

    def __delitem__(self, key: str) -> None:
        del self.item[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.item)

    def __len__(self) -> int:
        return len(self.item)

    def __copy__(self) -> Any:
        """PyTorch copies an item, and then puts pinned tensors into the copy."""
        return copy.copy(self.item)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.item,)

    def __repr__(self) -> str:
        return repr(self.item)


def _same(value: Any) -> Any:
    return value


class LazyBatch(Sequence[Any]):
    def __init__(self, dataset: Batches, joining: Joining, indices: Sequence[int]) -> None:
        self.dataset, self._joining, self.indices = dataset, joining, indices
        self.handed_out: dict[int, LazyItem] = {}

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, at: Any) -> Any:
        at = range(len(self))[at]
        if isinstance(at, range):
            return [self[each] for each in at]
        if at not in self.handed_out:
            weights = weights_of(self.indices)
            weight = None if weights is None else weights[at : at + 1]
            self.handed_out[at] = LazyItem(self.dataset, self._joining, self.indices[at], weight)
        return self.handed_out[at]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([each.item for each in self],)


def collate(items: Sequence[Any]) -> Any:
    """Join items of rollstore's datasets into one batch, padded and masked as their dataset says.

    A plain `DataLoader` does this by itself. It is for code that asks for a collate function.

    Args:
        items: One or more items, as a `DataLoader` or `data[index]` gives them.
    """
    if get_worker_info():
        send_small_tensors_by_value()
    if type(items) is LazyBatch and all(each.is_unread for each in items.handed_out.values()):
        return items.dataset.batch(items.indices)
    if not len(items):
        raise InputError("cannot collate an empty batch")
    first = items[0]
    if all(type(each) is LazyItem and each.is_unread and each.dataset is first.dataset for each in items):
        is_weighted = all(each.weight is not None for each in items)
        weights = np.concatenate([each.weight for each in items]) if is_weighted else None
        return first.dataset.batch(Draw(np.array([each.index for each in items], np.int64), weights))
    read = [each.item if type(each) is LazyItem else each for each in items]
    if not isinstance(read[0], Mapping):
        return default_collate(read)
    return join_items(read)


def _registered(items: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return collate(items)


default_collate_fn_map[LazyItem] = default_collate_fn_map[Item] = _registered
