"""One episode's numbers and texts: exact at some entries, and reduced over stretches. All read a block at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore.analysis.stats import BLOCK_VALUES
from rollstore.read.columns import Column
from rollstore.read.sparse import SparseColumn
from rollstore.schema import documents
from rollstore.schema.field import TEXT
from rollstore.schema.sparse import FIRST, MISSING, SIZE

MOST_SPANS = 300
_TEXTS, _ENTRIES = 4096, 1 << 18  # in a block
_LABEL_LETTERS = 80


def _spans(column: Column, start: int, stop: int) -> np.ndarray:
    if isinstance(column, SparseColumn):
        return column.spans_between(0, start, stop)
    return np.stack([np.arange(start, stop), np.ones(stop - start, np.int64)], 1)


def places_of(column: Column, entries: np.ndarray) -> np.ndarray:
    """Where entries lie among the values that exist, and -1 for the missing ones."""
    spans = np.concatenate([_spans(column, entry, entry + 1) for entry in entries.tolist()])
    return np.where(spans[:, SIZE] == MISSING, -1, spans[:, FIRST])


def _blocks(column: Column, start: int, stop: int, is_read: bool = True) -> Iterator[tuple[int, int]]:
    most = _TEXTS if column.spec.codec == TEXT else max(BLOCK_VALUES // max(math.prod(column.spec.shape), 1), 1)
    most = min(most, _ENTRIES) if is_read else _ENTRIES
    for first in range(start, stop, most):
        yield first, min(first + most, stop)
        column.check()


def _numbers(column: Column, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """`[entries, width]`, and which entries exist. A ragged entry counts as its number of rows."""
    sizes = _spans(column, start, stop)[:, SIZE]
    values = sizes if column.spec.ragged else np.asarray(column.run(0, start, stop))
    return values.reshape(stop - start, -1), sizes != MISSING


def _written(number: np.generic) -> str:
    return str(number).removesuffix(".0").replace("nan", "NaN").replace("True", "true").replace("False", "false")


def exact(column: Column, entry: int, dimensions: slice, letters: int) -> Any:
    """Numbers as the shortest text that reads back as the stored value, since JavaScript would round some.
    Text as its first `letters` and its whole length. None is a missing entry.
    """
    if column.spec.codec != TEXT:
        values, exists = _numbers(column, entry, entry + 1)
        return [_written(value) for value in values[0, dimensions]] if exists[0] else None
    text = column.run(0, entry, entry + 1)[0]
    if text is None:
        return None
    text = "\n".join(text) if column.spec.ragged else text
    text = text.removesuffix(documents.MARK)
    return {"text": text[:letters], "more": max(len(text) - letters, 0)}


def _parts(edges: np.ndarray, start: int, stop: int) -> tuple[slice, np.ndarray]:
    """The stretches that a block of entries touches, and where in the block each begins."""
    touched = slice(int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop)))
    return touched, np.maximum(edges[touched] - start, 0)


def extremes(column: Column, edges: np.ndarray, dimensions: slice) -> np.ndarray:
    """`[1 + 2 * lines, stretches]` for the stretches between `edges`: whether NaN or infinity occurs, and then each
    line's lowest and highest finite value. A stretch without one has NaN.
    """
    width = len(range(1 if column.spec.ragged else math.prod(column.spec.shape))[dimensions])
    found = np.full((1 + 2 * width, len(edges) - 1), np.nan)
    is_odd, lows, highs = found[0], found[1::2], found[2::2]
    is_odd[:] = 0
    for start, stop in _blocks(column, int(edges[0]), int(edges[-1]), not column.spec.ragged):
        (values, exists), (touched, starts) = _numbers(column, start, stop), _parts(edges, start, stop)
        lines = np.array(values[:, dimensions].T, np.float64, order="C")
        is_finite = np.isfinite(lines)
        is_odd[touched] = np.maximum(is_odd[touched], np.logical_or.reduceat(~is_finite.all(0) & exists, starts))
        lines[~(is_finite & exists)] = np.nan
        lows[:, touched] = np.fmin(lows[:, touched], np.fmin.reduceat(lines, starts, 1))
        highs[:, touched] = np.fmax(highs[:, touched], np.fmax.reduceat(lines, starts, 1))
    return found


def _flags(column: Column, start: int, stop: int, kind: str) -> np.ndarray:
    if kind == "nonzero":
        values, exists = _numbers(column, start, stop)
        return np.logical_and((values != 0).any(1), exists)
    return np.equal(_spans(column, start, stop)[:, SIZE] == MISSING, kind == "missing")


def flagged(column: Column, edges: np.ndarray, kind: str) -> list[list[int]]:
    """The start and stop of each run of stretches in which some entry is "missing", "present" or "nonzero"."""
    found = np.zeros(len(edges) - 1, bool)
    for start, stop in _blocks(column, int(edges[0]), int(edges[-1]), kind == "nonzero"):
        touched, starts = _parts(edges, start, stop)
        found[touched] |= np.logical_or.reduceat(_flags(column, start, stop, kind), starts)
    runs: list[list[int]] = edges[np.flatnonzero(np.diff(found, prepend=False, append=False))].reshape(-1, 2).tolist()
    return runs


def next_nonzero(column: Column, entry: int, is_forward: bool) -> int | None:
    count = int(column.counts[0])
    blocks = list(_blocks(column, entry + 1, count) if is_forward else _blocks(column, 0, min(entry, count)))
    for start, stop in blocks if is_forward else reversed(blocks):
        found = np.flatnonzero(_flags(column, start, stop, "nonzero"))
        column.check()
        if len(found):
            return start + int(found[0 if is_forward else -1])
    return None


def labels(column: Column, first: int, last: int) -> list[tuple[int, int, str]] | None:
    """The start, stop and value of each run of equal entries, or None if there are too many to show."""
    starts, before = list[int](), None
    for start, stop in _blocks(column, first, last):
        if column.spec.codec == TEXT:
            keys = column.run(0, start, stop)[:, None]
        else:  # By their bytes, NaNs are equal.
            values, exists = _numbers(column, start, stop)
            keys = np.column_stack([np.ascontiguousarray(values).view(np.uint8), exists])
        is_new = np.append(before is None or (keys[0] != before).any(), (keys[1:] != keys[:-1]).any(1))
        starts, before = starts + (start + np.flatnonzero(is_new)).tolist(), keys[-1]
        if len(starts) > 2 * MOST_SPANS:
            return None
    runs = zip(starts, [*starts[1:], last], strict=True)
    found = [(start, stop, exact(column, start, slice(1), _LABEL_LETTERS)) for start, stop in runs]
    return [(start, stop, _label(value)) for start, stop, value in found if value is not None]


def _label(value: Any) -> str:
    return str(value[0] if isinstance(value, list) else value["text"] + "…" * bool(value["more"]))
