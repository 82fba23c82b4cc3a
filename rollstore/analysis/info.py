"""What a store holds, and the room it takes."""

from typing import Any

import numpy as np

from rollstore.read.columns import Column, MappedColumn
from rollstore.read.frames import FrameColumn
from rollstore.read.loading import build_snapshot
from rollstore.schema.field import BUILTIN, RAW, TEXT
from rollstore.storage.database import FORMAT_VERSION
from rollstore.storage.version import Version


def describe(version: Version, size: int) -> dict[str, Any]:
    snapshot = build_snapshot(version, version.episodes.index, None)
    fields = []
    for name, spec in version.specs.items():
        if name not in BUILTIN:
            column = snapshot._columns.get(name)
            counts = column.counts if column else np.zeros(0, int)
            entries = int(np.maximum(counts, 0).sum())
            taken = _stored_bytes(column, entries) if column else 0
            fields.append(
                {
                    "name": name,
                    "axis": spec.axis,
                    "dtype": spec.dtype or TEXT,
                    "shape": list(spec.shape),
                    "codec": None if spec.codec in (RAW, TEXT) else spec.codec,
                    "names": spec.names and list(spec.names),
                    "annotation": name in version.annotations,
                    "episodes": int((counts >= 0).sum()),
                    "entries": entries,
                    "bytes": taken,
                    "compression": round(entries * spec.itemsize / taken, 1)
                    if taken and spec.is_image and spec.shape
                    else None,
                }
            )
    return {
        "format_version": FORMAT_VERSION,
        "episodes": len(snapshot),
        "steps": int(snapshot.lengths.sum()),
        "bytes": size,
        "fields": fields,
    }


def _stored_bytes(column: Column, entries: int) -> int:
    if isinstance(column, FrameColumn):
        chunks = np.unique(column.clips[:, :2], axis=0).tolist()
        return sum(size for _, _, size in column.pages.extents(place for place in chunks if place[0] >= 0))
    if isinstance(column, MappedColumn) and column.spec.codec == TEXT:
        return sum(page.size for page in column.pages.pages)
    return entries * column.spec.itemsize
