"""Where an episode's other axes, and the cameras on them, lie along its steps."""

from typing import Any

import numpy as np

from rollstore.codecs.pixels import has_pixels
from rollstore.read.selection import Selection
from rollstore.schema.clocks import clocks_of
from rollstore.schema.field import EPISODE, STEP


def times_of(one: Selection, axis: str) -> np.ndarray | None:
    """When each entry of an axis was taken, if that is known of all."""
    name = next((name for name in clocks_of(axis, one.specs) if name in one.columns), None)
    times = np.arange(one.lengths[0]) / one.rates[0] if axis == STEP else np.zeros(0)
    if name:
        times = np.ma.filled(one.value(name, 0).astype(np.float64), np.nan).reshape(-1)
    return times if len(times) and np.isfinite(times).all() else None


def streams(one: Selection) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each other axis with a clock: the times of its entries, and those of the steps."""
    steps = times_of(one, STEP)
    axes = {column.spec.axis for column in one.columns.values() if not column.spec.is_timed} - {EPISODE}
    return {axis: (times, steps) for axis in axes if steps is not None and (times := times_of(one, axis)) is not None}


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
