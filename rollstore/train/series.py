"""Reading several small batches in one gather, since the calls around a gather cost more than its copying."""

import copy
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from rollstore.schema.errors import RollstoreError
from rollstore.train.items import Items
from rollstore.train.reader import Reader, to_tensor

# What is read together should fit the processor's cache. It is also what a batch that is kept can keep alive.
_MOST_BYTES = 1 << 20
_LEAST_BATCHES, _MOST_BATCHES = 8, 32  # Splitting fewer costs as much as it saves.


class Series:
    """Consecutive draws that a sampler has worked out together. edges: where each begins in `indices`, and the end."""

    def __init__(self, indices: np.ndarray, edges: list[int]) -> None:
        self.indices, self.edges = indices, edges
        self._ready: dict[tuple[Reader, int], dict[str, Any]] = {}  # Each is handed out once.
        self._expected: dict[Reader, int] = {}

    def batch(self, number: int, items: Items, reader: Reader) -> dict[str, Any]:
        """The batch of one draw. Only a reader that takes them in order has later ones read with it."""
        if batch := self._ready.pop((reader, number), None):
            return batch
        start, stop = self.edges[number : number + 2]
        is_in_order = reader.row_bytes and self._expected.get(reader) == number
        count = min(_MOST_BYTES // (reader.row_bytes * (stop - start)), _MOST_BATCHES) if is_in_order else 1
        if count >= _LEAST_BATCHES:
            with suppress(RollstoreError, IndexError):  # An error is for the batch that has its cause.
                return self._read_ahead(number, count, items, reader)
        self._expected[reader] = number + 1
        return reader.batch(*items.locate(self.indices[start:stop]))

    def _read_ahead(self, number: int, count: int, items: Items, reader: Reader) -> dict[str, Any]:
        edges, splitting = self.edges[number : number + count + 1], copy.copy(reader)
        splitting.as_entry = partial(
            _split, [slice(start - edges[0], stop - edges[0]) for start, stop in pairwise(edges)]
        )
        entries = splitting.batch(*items.locate(self.indices[edges[0] : edges[-1]]))
        first, *later = [dict(zip(entries, each, strict=True)) for each in zip(*entries.values(), strict=True)]
        self._ready |= {(reader, at): batch for at, batch in enumerate(later, number + 1)}
        self._expected[reader] = number + count
        return first


def _split(parts: list[slice], array: np.ndarray) -> list[torch.Tensor]:
    """Views of one tensor would share its storage, all of which `torch.save` writes."""
    convert = torch.from_numpy if array.dtype.kind in "fiub" else to_tensor
    return [convert(array[part]) for part in parts]
