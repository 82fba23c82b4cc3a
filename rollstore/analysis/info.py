"""What a selection holds, and the room it takes."""

from typing import Any

import numpy as np

from rollstore.analysis.health import examine
from rollstore.read.columns import Column, MappedColumn
from rollstore.read.frames import FrameColumn
from rollstore.read.selection import Selection
from rollstore.schema.field import BUILTIN, RAW, TEXT


def describe(selection: Selection, stats: bool = False) -> dict[str, Any]:
    fields = [_field(selection, name) for name in selection.specs if name not in BUILTIN]
    found = {"episodes": len(selection), "steps": int(selection.lengths.sum()), "fields": fields}
    if stats:
        found["stats"], found["warnings"] = examine(selection)
    return found


def _field(selection: Selection, name: str) -> dict[str, Any]:
    spec, column = selection.specs[name], selection.column(name)
    entries = int(np.maximum(column.counts, 0).sum())
    taken = _stored_bytes(column, entries)
    is_compressed = taken and spec.is_image and spec.shape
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
        "compression": round(entries * spec.itemsize / taken, 1) if is_compressed else None,
    }


def _stored_bytes(column: Column, entries: int) -> int:
    if isinstance(column, FrameColumn):
        chunks = np.unique(column.clips[:, :2], axis=0).tolist()
        return sum(size for _, _, size in column.pages.extents(place for place in chunks if place[0] >= 0))
    if isinstance(column, MappedColumn) and column.spec.codec == TEXT:
        return sum(page.size for page in column.pages.pages)
    return entries * column.spec.itemsize
