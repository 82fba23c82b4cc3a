"""A snapshot as a Ray Data dataset. Each task gets the places of some episodes, and reads them itself."""

import datetime
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore.cluster.connection import connect, cpus
from rollstore.read.selection import Selection
from rollstore.schema.layout import spans
from rollstore.schema.values import to_json, widened

_BLOCK_BYTES = 64 << 20


def to_ray(selection: Selection, names: list[str]) -> Any:
    ray = connect(True)[0]
    sizes = np.full(len(selection), 64)
    for column in map(selection.column, names):
        spec = column.spec  # text and pictures of varying size are guessed at
        size = spec.itemsize if spec.dtype and (spec.shape or not spec.is_image) else 1 << (20 if spec.is_image else 8)
        sizes += np.maximum(column.counts, 0).astype(np.int64) * size
    tasks = 2 * cpus(ray)
    parts = [
        selection.take(np.arange(span.start, span.stop), names)
        for span in spans(sizes, min(_BLOCK_BYTES, -(-int(sizes.sum()) // tasks)))
    ]
    read = _Reader([ray.put(part) for part in parts], names, selection.origin.lease)
    return ray.data.range(len(parts), override_num_blocks=len(parts)).flat_map(read.episodes)


class _Reader:
    """The dataset keeps it alive, and with it the selection's lease."""

    def __init__(self, parts: list[Any], names: list[str], lease: object) -> None:
        self._parts, self._names, self._lease = parts, names, lease

    def episodes(self, task: dict[str, int]) -> Iterator[dict[str, Any]]:
        import ray

        part = ray.get(self._parts[task["id"]])
        for position in range(len(part)):
            yield {name: _for_ray(name, part.value(name, position)) for name in self._names}


def _for_ray(name: str, value: Any) -> Any:
    """Ray has no time zones and no bfloat16, and gives all dicts in a column the same keys."""
    if name == "metadata" and value is not None:
        return to_json(value)
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=None)
    return widened(value) if isinstance(value, np.ndarray) else value
