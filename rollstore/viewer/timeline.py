"""One episode's plots and texts, laid along its steps."""

import math
from typing import Any

import numpy as np

from rollstore.analysis.stats import BLOCK_VALUES
from rollstore.codecs.pixels import has_pixels
from rollstore.display.alignment import streams
from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.field import TEXT
from rollstore.schema.sparse import MISSING, SIZE

_POINTS, _LINES, _LETTERS = 2000, 32, 2000
_NOT_PLOTTED = ("tokens", "masks", "input_ids", "timestamp")


def is_missing(column: Column, entry: int) -> bool:
    return isinstance(column, SparseColumn) and column.spans_between(0, entry, entry + 1)[0, SIZE] == MISSING


def texts(one: Selection) -> dict[str, list[str | None]]:
    """A ragged entry has a line for each of its texts."""
    one = one.with_placeholders()
    return {
        name: [
            text and ("\n".join(text) if column.spec.ragged else text)[:_LETTERS]
            for text in one.value(name, 0, as_text=True)
        ]
        for name, column in one.columns.items()
        if column.spec.is_timed and column.spec.codec == TEXT
    }


def plots(one: Selection) -> list[dict[str, Any]]:
    """A missing entry is None, and leaves a gap. Of a ragged field, the number of rows is plotted."""
    clocks, found = streams(one), []
    for name, column in one.columns.items():
        spec = column.spec
        count = int(one.lengths[0] if spec.is_timed else column.counts[0] if spec.axis in clocks else 0)
        if not count or spec.codec == TEXT or has_pixels(spec) or spec.is_clock or name in _NOT_PLOTTED:
            continue
        starts = np.unique(np.linspace(0, count - 1, min(count, _POINTS)).astype(np.int64))
        values, is_gap = _lines(column, count)
        lines = np.ma.array(_peaks(values, starts))
        lines[np.logical_and.reduceat(is_gap, starts)] = np.ma.masked
        steps: np.ndarray = starts
        if not spec.is_timed:
            times, step_times = clocks[spec.axis]
            steps = np.interp(times[starts], step_times, np.arange(len(step_times)), np.nan, np.nan)
            lines, steps = lines[~np.isnan(steps)], steps[~np.isnan(steps)]
        name = f"{name} (rows)" if spec.ragged else name
        labels = spec.names or [f"{name}[{at}]" if spec.shape else name for at in range(values.shape[1])]
        plot = {"name": name, "labels": [name] if spec.ragged else labels[:_LINES], "steps": steps, "lines": lines.T}
        found.append(plot | {"hasEachStep": spec.is_timed and len(starts) == count})
    first = ("action", "reward", "priority")
    return sorted(found, key=lambda plot: [*(str(plot["name"]).startswith(name) for name in first), True].index(True))


def _lines(column: Column, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`[count, lines]` with NaN for the missing entries, and which those are. Wide entries are read a few at a time."""
    sizes = column.spans_between(0, 0, count)[:, SIZE] if isinstance(column, SparseColumn) else np.ones(count)
    width = math.prod(column.spec.shape)
    if column.spec.ragged:
        values = sizes[:, None].astype(np.float64)
    else:
        values, most = np.empty((count, min(width, _LINES))), max(BLOCK_VALUES // width, 1)
        for start in range(0, count, most):
            block = np.asarray(column.run(0, start, min(start + most, count)))
            values[start : start + most] = block.reshape(-1, width)[:, :_LINES]
    column.check()
    values[sizes == MISSING] = np.nan
    return values, sizes == MISSING


def _peaks(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Of each stretch of a long episode, the value farthest from 0, so that a rare reward still shows."""
    low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    return np.where(-low > high, low, high)
