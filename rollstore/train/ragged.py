"""Ragged entries in batches. A dataset gathers where they lie, as it would any numbers, and they are copied last."""

from typing import Any

import numpy as np

from rollstore.read.arrays import ArrayColumn
from rollstore.read.sparse import SparseColumn
from rollstore.schema.sparse import MISSING


class RaggedPlaces(SparseColumn):
    """A ragged column of numbers, whose entries are int64 `[3]`: the episode and the span."""

    def gather(self, episodes: np.ndarray, spans: np.ndarray) -> np.ndarray:
        return np.column_stack([episodes, spans])

    def fill_in(self, values: np.ndarray, exists: np.ndarray, fill: Any) -> None:
        """`padded` does that."""

    def padded(self, places: np.ndarray, mask: np.ndarray, fill: Any) -> tuple[np.ndarray, np.ndarray]:
        """The entries at `[..., 3]` places as `[..., longest, *shape]`, and the entries' mask as `[..., longest]`."""
        episodes, firsts, sizes = np.ascontiguousarray(places.reshape(-1, 3).T)
        counts = np.maximum(sizes, 0)
        longest = int(counts.max(initial=0))
        if isinstance(self.values, ArrayColumn):
            values = self.values.runs(episodes, firsts, counts, longest, fill)
        else:
            values = np.full((len(counts), longest, *self.spec.shape), fill, self.spec.numpy)
            present = np.flatnonzero(sizes != MISSING)
            for at, frame in zip(present, self.values.at(episodes[present], firsts[present]), strict=True):
                if len(frame) != counts[at]:
                    raise self.misplaced()
                values[at, : len(frame)] = frame
        real = (counts.reshape(mask.shape) * mask).astype(np.int32)
        return values.reshape(*mask.shape, *values.shape[1:]), np.arange(longest, dtype=np.int32) < real[..., None]
