"""Ragged and missing entries. A column holds the values that exist, and its spans say which entry each belongs to."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import list_counts, list_values
from rollstore.schema.errors import StorageError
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


def misplaced(spec: Spec, spans: np.ndarray, entries: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each episode, whether its `entries` spans fail to lie end to end over its `counts` values. -1 is none."""
    firsts, sizes = spans.T
    owned = np.maximum(entries, 0)
    starts, edges = starts_of(lengths_in(spec, sizes)), starts_of(owned)
    is_odd = (sizes != MISSING) & (sizes < 0 if spec.ragged else sizes != 1)
    is_odd |= (firsts < 0) | (firsts != starts[:-1] - np.repeat(starts[edges[:-1]], owned))
    is_wrong = (np.diff(starts_of(is_odd)[edges]) > 0) | (np.diff(starts[edges]) != counts)
    return np.where(entries < 0, spec.ragged & (counts > 0), is_wrong)


def entry_sizes(spec: Spec, counts: np.ndarray, spans: pa.Array | None) -> tuple[np.ndarray, np.ndarray]:
    """The size of every entry of episodes that have `counts` values, end to end, and each one's number of entries."""
    spans = pa.nulls(len(counts), spec.spans.to_arrow().type) if spans is None else spans
    listed, places = list_counts(spans), list_values(spec.spans, spans)
    if misplaced(spec, places, listed, counts).any():
        raise StorageError(f"{spec.label} has entries that do not fit its values; run `rollstore verify`")
    entries = np.where(listed < 0, counts, listed)
    has_span = np.repeat(listed >= 0, np.maximum(entries, 0))
    sizes = np.ones(len(has_span), np.int64)
    sizes[has_span] = places[:, SIZE]
    return sizes, entries


def is_missing(entry: Any) -> bool:
    """None, or an array of which all is masked."""
    if entry is None:
        return True
    is_special = isinstance(entry, np.ndarray) and type(entry) is not np.ndarray
    return is_special and bool(entry.size) and bool(np.ma.getmaskarray(entry).all())
