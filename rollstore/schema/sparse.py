"""Ragged and missing entries. A column holds the values that exist, and its spans say which entry each belongs to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollstore.schema.field import Spec
from rollstore.schema.layout import starts_of

FIRST, SIZE = range(2)
MISSING = -1


@dataclass(frozen=True)
class Sparse:
    """One episode's entries of a field, as they are stored.

    spans: int64 `[n, 2]`: where each entry begins in `values`, and its size. That is `MISSING`, or the first
    dimension of a ragged entry, or else 1.
    """

    values: Any
    spans: np.ndarray


def lengths_in(spec: Spec, sizes: np.ndarray) -> np.ndarray:
    """How much of the column each entry takes."""
    return np.maximum(sizes, 0) if spec.has_rows else (sizes != MISSING).astype(np.int64)


def spans_of(spec: Spec, sizes: np.ndarray) -> np.ndarray:
    return np.stack([starts_of(lengths_in(spec, sizes))[:-1], sizes], 1)


def is_missing(entry: Any) -> bool:
    """None, or an array of which all is masked."""
    if entry is None:
        return True
    is_special = isinstance(entry, np.ndarray) and type(entry) is not np.ndarray
    return is_special and bool(entry.size) and bool(np.ma.getmaskarray(entry).all())
