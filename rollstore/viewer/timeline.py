"""One episode's cameras and plots, all laid along its steps."""

import math
from typing import Any

import numpy as np

from rollstore.analysis.stats import BLOCK_VALUES
from rollstore.codecs.pixels import has_pixels
from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.clocks import clocks_of
from rollstore.schema.field import EPISODE, STEP, TEXT
from rollstore.schema.sparse import MISSING, SIZE

_POINTS, _LINES, _LETTERS = 2000, 32, 2000
_NOT_PLOTTED = ("tokens", "masks", "input_ids", "timestamp")


def is_missing(column: Column, entry: int) -> bool:
    return isinstance(column, SparseColumn) and column.spans_between(0, entry, entry + 1)[0, SIZE] == MISSING


def _times(one: Selection, axis: str) -> np.ndarray | None:
    """When each entry of an axis was taken, if that is known of all."""
    name = next((name for name in clocks_of(axis, one.specs) if name in one.columns), None)
    times = np.arange(one.lengths[0]) / one.rates[0] if axis == STEP else np.zeros(0)
    if name:
        times = np.ma.filled(one.value(name, 0).astype(np.float64), np.nan).reshape(-1)
    return times if len(times) and np.isfinite(times).all() else None


def streams(one: Selection) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each other axis with a clock: the times of its entries, and those of the steps."""
    steps = _times(one, STEP)
    axes = {column.spec.axis for column in one.columns.values() if not column.spec.is_timed} - {EPISODE}
    return {axis: (times, steps) for axis in axes if steps is not None and (times := _times(one, axis)) is not None}


def cameras(one: Selection) -> list[dict[str, Any]]:
    """One on a clock of its own has `entries`: its latest frame at each step, and -1 before its first."""
    clocks, found = streams(one), []
    for name, column in one.columns.items():
        spec, count = column.spec, int(column.counts[0])
        if has_pixels(spec) and count > 0 and spec.is_timed:
            found.append({"name": name, "count": count})
        elif has_pixels(spec) and count > 0 and spec.axis in clocks:
            times, steps = clocks[spec.axis]
            found.append({"name": name, "count": len(steps), "entries": times.searchsorted(steps, "right") - 1})
    return found


def texts(one: Selection) -> dict[str, list[str | None]]:
    """A ragged entry has a line for each of its texts."""
    return {
        name: [text and ("\n".join(text) if column.spec.ragged else text)[:_LETTERS] for text in one.value(name, 0)]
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
