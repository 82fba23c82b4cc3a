"""Reading several small batches in one gather, since the calls around a gather cost more than its copying."""

import copy
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from rollstore.schema.errors import RollstoreError
from rollstore.train.items import Items
from rollstore.train.reader import Reader, to_tensor

# What is read together should fit the processor's cache. It is also what a batch that is kept can keep alive.
_MOST_BYTES = 1 << 20
_LEAST_BATCHES, _MOST_BATCHES = 8, 32  # Splitting fewer costs as much as it saves.


@dataclass
class _Ahead:
    """What a series has for one reader: batches by their number, and the number that is to be read next."""

    ready: dict[int, dict[str, Any]] = field(default_factory=dict)
    expected: int = -1


class Series:
    """Consecutive draws that a sampler has worked out together. edges: where each begins in `indices`, and the end."""

    def __init__(self, indices: np.ndarray, edges: list[int]) -> None:
        self._indices, self._edges = indices, edges
        self._aheads = WeakKeyDictionary[Reader, _Ahead]()  # A draw that is kept must not keep a snapshot's lease.

    def batch(self, number: int, items: Items, reader: Reader) -> dict[str, Any]:
        """The batch of one draw. Only a reader that takes them in order has later ones read with it."""
        ahead = self._aheads.get(reader) or self._aheads.setdefault(reader, _Ahead())
        if batch := ahead.ready.pop(number, None):
            return batch
        start, stop = self._edges[number : number + 2]
        count = min(_MOST_BYTES // (reader.row_bytes * (stop - start)), _MOST_BATCHES)
        if ahead.expected == number and count >= _LEAST_BATCHES and reader.has_room_ahead():
            with suppress(RollstoreError, IndexError):  # An error is for the batch that has its cause.
                first, *later = self._read(self._edges[number : number + count + 1], items, reader)
                ahead.ready.update(enumerate(later, number + 1))
                ahead.expected = number + count
                return first
        ahead.expected = number + 1
        return reader.batch(*items.locate(self._indices[start:stop]))

    def _read(self, edges: list[int], items: Items, reader: Reader) -> list[dict[str, Any]]:
        splitting = copy.copy(reader)
        splitting.as_entry = partial(_split, [slice(*pair) for pair in pairwise(edge - edges[0] for edge in edges)])
        with torch.inference_mode(False):  # The later batches may be for training.
            entries = splitting.batch(*items.locate(self._indices[edges[0] : edges[-1]]))
        return [dict(zip(entries, each, strict=True)) for each in zip(*entries.values(), strict=True)]


def _split(parts: list[slice], array: np.ndarray) -> list[torch.Tensor]:
    """Views of one tensor would share its storage, all of which `torch.save` writes."""
    convert = torch.from_numpy if array.dtype.kind in "fiub" else to_tensor
    return [convert(array[part]) for part in parts]
