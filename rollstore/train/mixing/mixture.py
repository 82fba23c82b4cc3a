"""`Mixture`: a dataset of datasets."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstore.schema.errors import InputError
from rollstore.train.dataset import Batched, Dataset, DatasetCore, core_of
from rollstore.train.items import Items
from rollstore.train.mixing.alignment import warn_of_rates
from rollstore.train.mixing.blending import Blend, Part, Wanted
from rollstore.train.mixing.shares import ID_STRIDE, Share, shares_for
from rollstore.train.mixing.tokens import TokenBlend


class Inside(NamedTuple):
    cores: list[DatasetCore]
    shares: list[Share]
    has_weights: bool


class Mixture(Batched):
    """Several datasets as one. What one of them lacks, or has less of, is padded and masked.

    `batch["dataset"]` is the number of an item's dataset. The id in its key is that number times `10 ** 12`, plus its
    episode's id.

    Args:
        datasets: Datasets of one kind, from any stores.
        weights: Each dataset's share of the items, in any scale. The mixture is just long enough to hold every item,
            and repeats the datasets that are too short for their share. Without weights, each item is in it once.

    Attributes:
        datasets: The datasets, in the order of their numbers.
    """

    def __init__(self, datasets: Iterable[Dataset], weights: Iterable[float] | None = None) -> None:
        self.datasets = _checked(datasets)
        cores = [core_of(data) for data in self.datasets]
        self._inside = Inside(cores, shares_for([core.items for core in cores], weights), weights is not None)
        self._places = Items(np.array([share.size for share in self._inside.shares]))
        self._parts = [Part(number, data) for number, data in enumerate(self.datasets)]
        self._blends: dict[bool, Blend | TokenBlend] = {}  # by whether batches have weights, which transforms see too
        try:
            self._joining = self._blend(False).joining
        except KeyError as error:
            if error.args != ("weight",):
                raise
            self._joining = self._blend(True).joining
        warn_of_rates(cores)

    def __len__(self) -> int:
        return self._places.total

    def _blend(self, is_weighted: bool) -> Blend | TokenBlend:
        if is_weighted not in self._blends:
            kind = TokenBlend if self._parts[0].reader.joining.tokens else Blend
            self._blends[is_weighted] = kind(self._parts, is_weighted)
        return self._blends[is_weighted]

    def _read(self, indices: np.ndarray, weights: np.ndarray | None) -> Any:
        (numbers, places), wanted = self._places.locate(indices), []
        for number in np.bincount(numbers).nonzero()[0].tolist():
            rows = (numbers == number).nonzero()[0]
            items = self._inside.shares[number].items_at(places[rows])
            wanted.append(Wanted(number, items, None if weights is None else weights[rows], rows))
        return self._blend(weights is not None).batch(wanted, numbers)

    def _find(self, keys: np.ndarray) -> np.ndarray:
        return find_in_parts(self._inside.cores, keys, [share.start for share in self._inside.shares])

    def __repr__(self) -> str:
        shares = zip(self._inside.shares, self.datasets, strict=True)
        parts = ", ".join(f"{share.size / len(self):.1%} from {data!r}" for share, data in shares)
        return f"Mixture({len(self):,} items: {parts})"


def _checked(datasets: Iterable[Dataset]) -> tuple[Dataset, ...]:
    if isinstance(datasets, Mapping | torch.utils.data.Dataset) or not isinstance(datasets, Iterable):
        raise InputError(f"a mixture takes a list of datasets, got {type(datasets).__name__}")
    if not (listed := tuple(datasets)):
        raise InputError("a mixture needs at least one dataset")
    for number, data in enumerate(listed):
        if not isinstance(data, Dataset):
            advice = "; list its .datasets in its place" if isinstance(data, Mixture) else ""
            advice = "; Windows gives clips too" if isinstance(data, torch.utils.data.IterableDataset) else advice
            raise InputError(
                f"a mixture takes Transitions, Windows, Episodes or Tokens, but dataset {number} is a "
                f"{type(data).__name__}{advice}"
            )
        if not len(data):
            raise InputError(f"the selection of dataset {number} is empty, so it cannot have a share; leave it out")
        if type(data).batch is not Batched.batch:
            raise InputError(
                f"dataset {number} is a {type(data).__name__} with a batch method of its own, "
                "which a mixture would not call; give that code as transform="
            )
        if _kind(data) != _kind(listed[0]):
            raise InputError(
                f"a mixture's datasets must be of one kind, but dataset 0 is {_kind(listed[0])} "
                f"and dataset {number} is {_kind(data)}"
            )
    return listed


def _kind(data: Dataset) -> str:
    name = next(each.__name__ for each in type(data).__mro__ if each.__module__.startswith("rollstore."))
    return f"packed {name}" if core_of(data).reader.joining.cuts else name


def inside_of(mixture: Mixture) -> Inside:
    return mixture._inside  # noqa: SLF001


def find_in_parts(cores: list[DatasetCore], keys: np.ndarray, starts: list[int]) -> np.ndarray:
    """Each key's item, if each part's are numbered from its start on, and -1 for an episode of no part."""
    found, parts = np.full(len(keys), -1), keys[:, 0] // ID_STRIDE
    for part, (selection, items, _) in enumerate(cores):
        rows = (parts == part).nonzero()[0]
        try:
            own = items.find(selection.ids, keys[rows] - (part * ID_STRIDE, 0))
        except InputError as error:
            raise InputError(f"in dataset {part} of the mixture: {error}") from None
        found[rows] = np.where(own < 0, -1, own + starts[part])
    return found
