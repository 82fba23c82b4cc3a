"""`Mixture`: a dataset of datasets."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstore.schema.errors import InputError
from rollstore.train.dataset import Batched, Dataset, DatasetCore, core_of
from rollstore.train.joining import join
from rollstore.train.shares import ID_STRIDE, Share, shares_for


class Inside(NamedTuple):
    cores: list[DatasetCore]
    shares: list[Share]


class Mixture(Batched):
    def __init__(self, datasets: Iterable[Dataset], weights: Iterable[float] | None = None) -> None:
        self.datasets = tuple(datasets)
        cores = [core_of(data) for data in self.datasets]
        self._inside = Inside(cores, shares_for([core.items for core in cores], weights))
        self._stops = np.cumsum([share.size for share in self._inside.shares])
        self._joining = cores[0].reader.joining

    def __len__(self) -> int:
        return int(self._stops[-1])

    def _read(self, indices: np.ndarray, weights: np.ndarray | None) -> Any:
        parts, batches = np.searchsorted(self._stops, indices, "right"), []
        for part in np.unique(parts):
            batches.append(self.datasets[part].batch(self._inside.shares[part].items_at(indices[parts == part])))
            batches[-1]["key"][:, 0] += part * ID_STRIDE
        order = torch.from_numpy(np.argsort(np.argsort(parts, kind="stable")))
        joined = join(batches, [len(batch["key"]) for batch in batches])
        rows = {
            name: [each[at] for at in order] if type(each) is list else each[order] for name, each in joined.items()
        }
        return rows | {"dataset": torch.from_numpy(parts)}

    def _find(self, keys: np.ndarray) -> np.ndarray:
        return find_in_parts(self._inside.cores, keys, [share.start for share in self._inside.shares])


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
