"""A snapshot as a Ray Data dataset. Each task gets the places of some episodes, and reads them itself."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rollstore.remote.cluster import connect
from rollstore.schema.layout import spans

if TYPE_CHECKING:
    from rollstore.read.snapshot import Snapshot

_BLOCK_BYTES = 64 << 20


def to_ray(snapshot: "Snapshot", names: list[str]) -> Any:
    ray = connect(True)[0]
    from ray.data.block import BlockMetadata

    columns = {name: snapshot._column(name) for name in names}
    sizes = np.full(len(snapshot), 64)
    for column in columns.values():
        spec = column.spec  # text and pictures of varying size are guessed at
        size = spec.itemsize if spec.dtype and (spec.shape or not spec.is_image) else 1 << (20 if spec.is_image else 8)
        sizes += np.maximum(column.counts, 0).astype(np.int64) * size

    class Episodes(ray.data.Datasource):  # type: ignore[name-defined]
        def __init__(self, snapshot: "Snapshot") -> None:
            super().__init__()
            self._snapshot = snapshot  # and with it its lease

        def estimate_inmemory_data_size(self) -> int:
            return int(sizes.sum())

        def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
            return [
                ray.data.ReadTask(
                    partial(_blocks, self._snapshot._take(np.arange(span.start, span.stop), names), names),
                    BlockMetadata(span.stop - span.start, int(sizes[span].sum()), None, None),
                )
                for span in spans(sizes, min(_BLOCK_BYTES, -(-int(sizes.sum()) // parallelism)))
            ]

    return ray.data.read_datasource(Episodes(snapshot))


def _blocks(part: "Snapshot", names: list[str]) -> list[pa.Table]:
    from ray.data._internal.delegating_block_builder import DelegatingBlockBuilder

    builder = DelegatingBlockBuilder()
    for episode in part:
        builder.add({name: episode.get(name) for name in names})
    return [builder.build()]
