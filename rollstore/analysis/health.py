"""Statistics for each dimension, and the signs of bad data in them."""

from typing import Any

import numpy as np

from rollstore.analysis.stats import Stats, selected_values
from rollstore.codecs.pixels import has_pixels
from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn, existing
from rollstore.schema.errors import ranges
from rollstore.schema.field import BUILTIN, EPISODE, TEXT, is_interrupted

FROZEN_FRAMES = 15
_FIGURES = ("mean", "std", "min", "max")


def examine(selection: Selection) -> tuple[list[dict[str, Any]], list[str]]:
    """A row for each dimension of each numeric field, and warnings."""
    rows, warnings = [], []
    clocked = {column.spec.axis for column in selection.columns.values() if column.spec.is_clock}
    for spec in (column.spec for column in selection.columns.values()):
        name, is_frames = spec.name, has_pixels(spec)
        if name in BUILTIN or is_interrupted(spec) or spec.codec == TEXT:
            continue
        if selection.steps and not spec.is_timed and spec.axis != EPISODE:
            warnings.append(f"{name} was not examined, since steps were selected and it lies on the {spec.axis} axis")
            continue
        if not (selected_values(selection, name).counts > 0).any():
            continue
        found = Stats(selection, name)
        figures = {key: np.ravel(getattr(found, key)) for key in (*_FIGURES, "nan_count")}
        width = len(figures["mean"])
        labels = list(spec.names) if spec.names and len(spec.names) == width else list(map(str, range(width)))
        for at, label in enumerate(labels):
            row = {key: values[at].item() for key, values in figures.items()}
            rows.append({"field": name, "dimension": label if spec.shape else ""} | row)
        should_vary = not spec.is_scalar and not _is_partial_label(selection, name)
        signs = {
            "has NaN": figures["nan_count"] * (name != "priority") > 0,  # there it stands for "not seen yet"
            "has infinite values": np.isinf(figures["min"]) | np.isinf(figures["max"]),
            "is constant": (figures["min"] == figures["max"]) & should_vary & (np.ravel(found.count) > 1),
        }
        for sign, where in signs.items():
            dimensions = np.flatnonzero(where).tolist()
            listed = ", ".join(labels[at] for at in dimensions) if spec.names else ranges(dimensions)
            place = f" in {'channel' if is_frames else 'dimension'} {listed}" if width > 1 else ""
            if dimensions:
                warnings.append(f"{name} {sign}{place}")
        if is_frames and spec.shape and (spec.is_timed or spec.axis in clocked):
            runs = _freezes(selection, name)
            is_all = runs == existing(selection.column(name)).counts
            if (frozen := (runs >= FROZEN_FRAMES) | (is_all & (runs > 2))).any():
                episodes = ranges(selection.ids[frozen].tolist())
                warnings.append(f"{name} is frozen for up to {runs.max()} frames in episodes {episodes}")
    return rows, warnings


def _is_partial_label(selection: Selection, name: str) -> bool:
    """A label that only some steps have tells them from the others even if it has one value."""
    column = selection.column(name)
    is_partial = isinstance(column, SparseColumn) or bool((column.counts < 0).any())
    return name in selection.annotated and not column.spec.shape and is_partial


def _freezes(selection: Selection, name: str) -> np.ndarray:
    """The longest of each episode, within a run of selected steps."""
    column, longest = selection.column(name), np.zeros(len(selection), np.int64)
    owners, values = np.arange(len(selection)), existing(column)
    if selection.steps:
        owners, starts, stops = selection.steps.of_values(column)
        values = values.cut(owners, starts, stops)
    for at, owner in enumerate(owners.tolist()):
        longest[owner] = max(longest[owner], _longest_freeze(values, at))
    return longest


def _same(frame: np.ndarray, other: np.ndarray, codec: str) -> bool:
    if codec == "video":  # its key frames make even a still picture flicker a little
        return bool(np.abs(frame.astype(np.int16) - other).mean() < 0.25)
    return frame.tobytes() == other.tobytes()  # NaN, which depth often has, equals nothing


def _longest_freeze(column: Column, position: int) -> int:
    """The most frames in a row that are the same."""
    count, longest, run = int(column.counts[position]), 0, 1
    held = None
    for start in range(0, count, 32):
        for frame in column.run(position, start, min(start + 32, count)):
            if held is not None and _same(frame, held, column.spec.codec):
                run += 1
            else:
                held, run = frame, 1
            longest = max(longest, run)
    return longest
