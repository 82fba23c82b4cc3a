"""A snapshot as a Ray Data dataset. Each task gets the places of some episodes, and reads them itself."""

import datetime
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore.cluster.connection import connect, cpus
from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn, existing
from rollstore.schema.errors import InputError
from rollstore.schema.field import TEXT, Spec
from rollstore.schema.layout import spans
from rollstore.schema.values import to_json, widened

_BLOCK_BYTES = 64 << 20


def to_ray(selection: Selection, names: list[str]) -> Any:
    selection = selection.with_defaults(names)
    masked = [name for name in names if _needs_mask(selection.column(name))]
    if clash := next((name for name in masked if f"{name}_mask" in names), None):
        raise InputError(f"the mask of {clash!r} would take the name of '{clash}_mask'; leave one out of fields=")
    ray = connect(True)[0]
    sizes = np.full(len(selection), 64)
    for column in map(existing, map(selection.column, names)):
        spec = column.spec  # text and frames of varying size are guessed at
        is_fixed = spec.dtype and (not spec.is_image or (spec.shape and not spec.ragged))
        size = spec.itemsize if is_fixed else 1 << (20 if spec.is_image else 8)
        sizes += np.maximum(column.counts, 0).astype(np.int64) * size
    tasks = 2 * cpus(ray)
    parts = [
        selection.take(np.arange(span.start, span.stop), names)
        for span in spans(sizes, min(_BLOCK_BYTES, -(-int(sizes.sum()) // tasks)))
    ]
    read = _Reader([ray.put(part) for part in parts], names, masked, selection.origin.lease)
    return ray.data.range(len(parts), override_num_blocks=len(parts)).flat_map(read.episodes)


class _Reader:
    """The dataset keeps it alive, and with it the selection's lease."""

    def __init__(self, parts: list[Any], names: list[str], masked: list[str], lease: object) -> None:
        self._parts, self._names, self._masked, self._lease = parts, names, masked, lease

    def episodes(self, task: dict[str, int]) -> Iterator[dict[str, Any]]:
        import ray

        part = ray.get(self._parts[task["id"]])
        for position in range(len(part)):
            row = {name: part.value(name, position, as_text=True) for name in self._names}
            for name in self._masked:
                row[name], row[f"{name}_mask"] = _with_mask(part.specs[name], row[name])
            yield {name: _for_ray(name, value) for name, value in row.items()}


def _needs_mask(column: Column) -> bool:
    """Ray would drop the mask of a masked array. Text and pictures of varying size are lists, which hold None."""
    spec = column.spec
    return isinstance(column, SparseColumn) and spec.codec != TEXT and (spec.codec != "encoded" or bool(spec.shape))


def _with_mask(spec: Spec, entries: Any) -> tuple[Any, Any]:
    """One array and its mask, as a batch has them: ragged entries are padded, and what does not exist is zeros."""
    if entries is None:
        return None, None
    if not spec.ragged:
        return np.asarray(entries), ~np.ma.getmaskarray(entries).all(tuple(range(1, entries.ndim)))
    sizes = np.array([0 if entry is None else len(entry) for entry in entries], np.int64)
    mask = np.arange(sizes.max(initial=1)) < sizes[:, None]
    padded = np.zeros((*mask.shape, *spec.shape), spec.numpy)
    for at in np.flatnonzero(sizes).tolist():
        padded[at, : sizes[at]] = entries[at]
    return padded, mask


def _for_ray(name: str, value: Any) -> Any:
    """Ray has no time zones and no bfloat16, and gives all dicts in a column the same keys."""
    if name == "metadata" and value is not None:
        return to_json(value)
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=None)
    return widened(value) if isinstance(value, np.ndarray) else value
