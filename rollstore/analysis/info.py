"""What a selection holds, and the room it takes."""

from typing import Any

import numpy as np

from rollstore.analysis.health import examine
from rollstore.analysis.stats import blocks
from rollstore.read.columns import Column, MappedColumn
from rollstore.read.frames import FrameColumn
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn, existing
from rollstore.schema.clocks import clocks_of
from rollstore.schema.field import BUILTIN, OBSERVATION, RAW, STEP, TEXT, is_interrupted
from rollstore.schema.layout import COUNT
from rollstore.schema.sparse import MISSING, SIZE

_TIMED_EPISODES = 16  # A rate is measured on this many, since a bucket takes two requests for each.
_SAME_RATE = 1.5  # Measured rates within this factor are one rate, with jitter and dropped entries.


def describe(selection: Selection, stats: bool = False) -> dict[str, Any]:
    own = [name for name, spec in selection.specs.items() if is_interrupted(spec)]
    rates = {axis: _rate(selection, axis) for axis in {spec.axis for spec in selection.specs.values()}}
    fields = [_field(selection, name, rates) for name in selection.specs if name not in (*BUILTIN, *own)]
    found = {"episodes": len(selection), "steps": int(selection.lengths.sum()), "fields": fields}
    if selection.steps:
        found["steps"] = selection.steps.total
    found["interrupted"] = sum(int(selection.scalars(name).sum()) for name in own)
    found["trimmed"] = 0 if selection.trimmed is None else int(selection.trimmed.any(1).sum())
    if stats:
        found["stats"], found["warnings"] = examine(selection)
    return found


def _field(selection: Selection, name: str, rates: dict[str, float | None]) -> dict[str, Any]:
    spec, column = selection.specs[name], selection.column(name)
    entries, taken = _total(column), _stored_bytes(column)
    missing, rows = _missing_and_rows(column)
    is_compressed = taken and spec.is_image and (spec.shape or spec.codec != "encoded")
    return {
        "name": name,
        "axis": spec.axis,
        "dtype": spec.dtype or TEXT,
        "shape": list(spec.shape),
        "codec": None if spec.codec in (RAW, TEXT) else spec.codec,
        "names": spec.names and list(spec.names),
        "annotation": name in selection.annotated,
        "episodes": int((column.counts >= 0).sum()),
        "entries": entries,
        "bytes": taken,
        "compression": round(rows * spec.itemsize / taken, 1) if is_compressed else None,
        "missing": missing,
        "ragged": spec.ragged,
        "clock": spec.is_clock,
        "shared": spec.is_shared,
        "rate": rates.get(spec.axis),
    }


def _total(column: Column) -> int:
    return int(np.maximum(column.counts, 0).sum())


def _missing_and_rows(column: Column) -> tuple[int, int]:
    """How many entries are missing, and how many values of the column's shape the others hold."""
    if not (column.spec.ragged and isinstance(column, SparseColumn)):
        return _total(column) - _total(existing(column)), _total(existing(column))
    missing = rows = 0
    for spans in blocks(column.spans):
        missing += int((spans[:, SIZE] == MISSING).sum())
        rows += int(np.maximum(spans[:, SIZE], 0).sum())
    return missing, rows


def _rate(selection: Selection, axis: str) -> float | None:
    """Entries a second by the axis's clock, over some episodes from all parts of the selection.

    Episodes of differing rates have none, since their mean would be that of no episode.
    """
    if axis in (STEP, OBSERVATION) and len(np.unique(selection.rates[selection.rates > 0])) > 1:
        return None
    name = next((name for name in clocks_of(axis, selection.specs) if name in selection.columns), None)
    if name is None:
        return _frame_rate(selection) if axis in (STEP, OBSERVATION) else None
    clock = existing(selection.column(name))
    timed = np.flatnonzero(clock.counts > 1)
    periods, seconds, rates = 0, 0.0, []
    for position in timed[:: len(timed) // _TIMED_EPISODES + 1].tolist():
        last = int(clock.counts[position]) - 1
        span = clock.run(position, last, last + 1).item() - clock.run(position, 0, 1).item()
        periods, seconds = periods + last, seconds + span
        rates += [last / span] if span > 0 else []
    clock.check()
    return float(f"{periods / seconds:.4g}") if seconds > 0 and max(rates) <= _SAME_RATE * min(rates) else None


def _frame_rate(selection: Selection) -> float | None:
    """The episodes' own, if they all have the same."""
    rates = np.unique(selection.rates)
    return float(rates[0]) if len(rates) == 1 and rates[0] > 0 else None


def _stored_bytes(column: Column) -> int:
    if isinstance(column, SparseColumn):
        return _stored_bytes(column.values) + _stored_bytes(column.spans)
    if isinstance(column, FrameColumn):
        chunks = np.unique(column.clips[:, :2], axis=0).tolist()
        return sum(size for _, _, size in column.pages.extents(place for place in chunks if place[0] >= 0))
    if isinstance(column, MappedColumn) and column.spec.codec == TEXT:
        return sum(page.size for page in column.pages.pages)
    if isinstance(column, MappedColumn) and column.spec.is_shared:  # Episodes that share a value have the same row.
        return int(np.maximum(np.unique(column.rows, axis=0)[:, COUNT], 0).sum()) * column.spec.itemsize
    return _total(column) * column.spec.itemsize
