"""Mixing demonstrations into a buffer's batches."""

from typing import Any

import numpy as np

from rollstore.read.selection import Selection
from rollstore.replay.drawing import Drawing
from rollstore.schema.errors import InputError, number
from rollstore.schema.values import as_array, cast
from rollstore.train.dataset import DatasetCore
from rollstore.train.fields import FLAGS, is_interrupted
from rollstore.train.joining import join
from rollstore.train.padding import joining_of, masks_of
from rollstore.train.reader import to_tensor


class Demonstrations:
    """uri: that of the buffer's store."""

    def __init__(self, drawing: Drawing, uri: str) -> None:
        self.spared = np.zeros(0, np.int64)  # the ids of those in the buffer's own store, which `evict` keeps
        self._drawing, self._uri = drawing, uri
        self._data: DatasetCore | None = None
        self._revision = -1  # of the pool, when `_data` was made

    def mixed(self, count: int, beta: float, demos: Selection, ratio: float) -> dict[str, Any]:
        """The buffer's rows, then the demonstrations'. Their ids become -1 - id, which `update` passes over."""
        drawing, (_, items, reader) = self._drawing, self._dataset(demos)
        shown = round(count * number("demo_ratio", ratio, 0, 1))
        parts = [drawing.batch(count - shown, beta)] if shown < count else []
        if shown:
            weights = np.ones(shown, np.float32) if drawing.contents.priorities else None
            parts.append(drawing.layout.shown(reader, items, drawing.uniform, shown, weights))
            parts[-1]["key"][:, 0] = -1 - parts[-1]["key"][:, 0]
        if len(parts) == 2 and demos.origin.folder.uri == self._uri:
            _widen_like(*parts)
        for name in reader.joining.entries & parts[0].keys() & parts[-1].keys():
            _check_shapes(name, parts)
        (drawing.reader if shown < count else reader).check_keys(["is_demo"])
        batch = join(parts, [len(part["key"]) for part in parts])
        for name, mask in masks_of(batch).items():
            # What the demonstrations lack is masked by the row, but a window's mask has a value for each place.
            if name not in parts[-1] and batch[mask].ndim == 1 and drawing.layout.has_time(drawing.reader, name):
                batch[mask] = batch[mask][:, None].repeat(1, len(batch[name][0]))
        batch["is_demo"] = to_tensor(np.arange(count) >= count - shown)
        return batch

    def _dataset(self, demos: Selection) -> DatasetCore:
        drawing, pool = self._drawing, self._drawing.contents.pool
        if not self._data or self._data.selection is not demos or self._revision != pool.revision:
            if pool.columns and not pool.columns.keys() & demos.columns.keys():
                raise InputError(f"the demonstrations have none of the buffer's fields: {', '.join(pool.columns)}")
            fields = drawing.fields
            if pool.columns:
                offered = demos.columns.keys() | (FLAGS.keys() - demos.specs.keys())
                offered |= {name for name, spec in demos.specs.items() if is_interrupted(spec)}
                fields = {name: stored for name, stored in drawing.sources().items() if stored in offered}
            reader = drawing.reader_over(demos, fields)
            self._data, self._revision = DatasetCore(demos, reader.items(demos), reader), pool.revision
            if demos.origin.folder.uri == self._uri:
                self.spared = np.union1d(self.spared, demos.ids)
        return self._data


def _check_shapes(name: str, parts: list[dict[str, Any]]) -> None:
    masks = (part[masks_of(part)[name]] for part in parts if name in joining_of(part).ragged)
    varying = max((mask.ndim for mask in masks), default=1)
    shapes = sorted({tuple(part[name].shape[varying:]) for part in parts if not isinstance(part[name], list)})
    if len(shapes) > 1:
        raise InputError(f"{name!r} has different shapes in the buffer and the demonstrations: {shapes}")


def _widen_like(own: dict[str, Any], shown: dict[str, Any]) -> None:
    """Demonstrations may be a snapshot from before their store's columns were widened."""
    for name in own.keys() & shown.keys():
        if hasattr(shown[name], "dtype") and shown[name].dtype != getattr(own[name], "dtype", shown[name].dtype):
            shown[name] = to_tensor(cast(as_array(shown[name])[0], False, as_array(own[name])[0].dtype))
