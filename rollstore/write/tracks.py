"""One field of an unfinished episode, filled an entry at a time.

`put(at, value)` checks and copies a value. It may be repeated for the same place, so a step in which a later
field is refused leaves no trace: how many entries count is the episode's business.
"""

from typing import Any

import numpy as np

from rollstore import codecs
from rollstore.codecs import lossless
from rollstore.schema.errors import InputError
from rollstore.schema.field import TEXT, Spec
from rollstore.schema.values import cast
from rollstore.write.catalog import Catalog
from rollstore.write.pipeline import Clip, Clips, Pipeline

# For a scalar field: the Python type that it takes without a check, and the magnitude below which that holds.
_UNCHECKED: dict[str, tuple[type | None, float]] = {
    "float64": (float, np.inf),
    "float32": (float, 3e38),
    "int64": (int, 2**63),
    "bool": (bool, 2),
}


class Track:
    buffer: Any  # the entries, if the track keeps them all in memory. It may have room for more.

    def __init__(self, spec: Spec, catalog: Catalog) -> None:
        self.spec = spec
        self._catalog = catalog

    def put(self, at: int, value: Any) -> None:
        raise NotImplementedError

    def entries(self, count: int) -> Any:
        raise NotImplementedError

    def holds(self, at: int, value: Any) -> bool:
        return bool(self.entries(at + 1)[-1] == self.checked(value))

    def checked(self, value: Any) -> Any:
        values = self._catalog.convert(self.spec.name, [value], self.spec.axis, self.spec)
        assert values
        return values.entries[0]


class ArrayTrack(Track):
    def __init__(self, spec: Spec, catalog: Catalog, capacity: int = 0) -> None:
        super().__init__(spec, catalog)
        self.buffer = np.empty((capacity or max(1, min(256, (1 << 20) // spec.itemsize)), *spec.shape), spec.numpy)
        self._adopt(spec)

    def _adopt(self, spec: Spec) -> None:
        self.spec, self._dtype, self._shape = spec, spec.numpy, spec.shape
        catalog = self._catalog
        must_warn = spec.dtype == "float32" and not catalog.is_strict(spec) and spec.name not in catalog.fitting.rounded
        must_check = must_warn or (spec.is_clock and spec.dtype == "float32")
        self._plain, self._bound = _UNCHECKED.get("" if spec.shape or must_check else spec.dtype, (None, 0))

    def put(self, at: int, value: Any) -> None:
        kind = type(value)
        if kind is self._plain:
            is_ready = -self._bound < value < self._bound
        else:
            is_numpy = kind is np.ndarray or kind is self._dtype.type  # A masked array, for one, is checked.
            is_ready = is_numpy and value.dtype is self._dtype and value.shape == self._shape
        if not is_ready:
            value = self._fitted(at, value)
        if at == len(self.buffer):
            self.buffer = np.concatenate([self.buffer, np.empty_like(self.buffer)])
        self.buffer[at] = value

    def _fitted(self, at: int, value: Any) -> Any:
        """The value in the track's dtype, which is widened if it has to be."""
        values = self._catalog.convert(self.spec.name, [value], self.spec.axis, self.spec)
        assert values
        if values.spec is not self.spec:
            self.retype(values.spec, at)
        return values.entries[0]

    def retype(self, spec: Spec, count: int) -> None:
        """Give the first `count` entries another dtype, or raise if it cannot hold them."""
        buffer = np.empty(self.buffer.shape, spec.numpy)
        buffer[:count] = cast(self.buffer[:count], False, spec.numpy)
        self.buffer = buffer
        self._adopt(spec)

    def holds(self, at: int, value: Any) -> bool:
        entry = self.buffer[at]
        if type(value) is not np.ndarray or value.dtype != self._dtype or value.shape != self._shape:
            value = self.checked(value)
        return bool(value.tobytes() == entry.astype(value.dtype, copy=False).tobytes())

    def entries(self, count: int) -> np.ndarray:
        return self.buffer[:count]


class ListTrack(Track):
    """Text, or picture files that are kept in memory."""

    def __init__(self, spec: Spec, catalog: Catalog) -> None:
        super().__init__(spec, catalog)
        self.buffer = []

    def put(self, at: int, value: Any) -> None:
        self.buffer[at:] = [self.checked(value)]

    def entries(self, count: int) -> list[Any]:
        return self.buffer[:count]


class FrameTrack(Track):
    """Frames go to the encoder a chunk at a time, so a long episode takes bounded memory."""

    def __init__(self, spec: Spec, catalog: Catalog, pipeline: Pipeline) -> None:
        super().__init__(spec, catalog)
        self._pipeline = pipeline
        self._size = 1 if spec.codec == "encoded" else codecs.codec(spec.codec).chunk_frames(spec.itemsize)
        self._clips: list[Clip] = []
        self._tail = self._empty()

    def _empty(self) -> Track:
        if self.spec.codec == "encoded":
            return ListTrack(self.spec, self._catalog)
        return ArrayTrack(self.spec, self._catalog, self._size)

    def put(self, at: int, value: Any) -> None:
        if at == (len(self._clips) + 1) * self._size:
            self._clips += self._shipped(self._size)
            self._tail = self._empty()
        self._tail.put(at % self._size, value)

    def _shipped(self, count: int) -> list[Clip]:
        quality = self._catalog.field(self.spec.name).quality
        return ship(self._pipeline, self.spec, self._tail.entries(count), quality, copy=False).parts

    def entries(self, count: int) -> Clips:
        rest = count - len(self._clips) * self._size
        if rest < 0:
            raise InputError("frames that are already encoded cannot be taken back")
        return Clips(self.spec.codec, self.spec.shape, self._clips + self._shipped(rest), self.spec.dtype)


def ship(pipeline: Pipeline, spec: Spec, entries: Any, quality: int | None, copy: bool = True) -> Clips:
    """Hand an image field's entries to the pipeline.

    A ragged field's are a list with an array for each entry that is present, as `Catalog.convert_rows` gives them.
    They must be the writer's own copies. A track that gathers them ships them when `lossless.is_full` says so.
    """
    if isinstance(entries, Clips):
        return entries
    if spec.codec == "encoded":
        return Clips(spec.codec, spec.shape, [Clip(pipeline.file(file), 0, 1) for file in entries])
    if spec.ragged:
        clips = [pipeline.frames(spec, chunk, quality) for chunk in lossless.ragged_chunks(entries)]
        return Clips(spec.codec, spec.shape, clips, spec.dtype, ragged=True)
    size = codecs.codec(spec.codec).chunk_frames(spec.itemsize)
    chunks = (entries[start : start + size] for start in range(0, len(entries), size))
    clips = [pipeline.frames(spec, chunk.copy() if copy else chunk, quality) for chunk in chunks]
    return Clips(spec.codec, spec.shape, clips, spec.dtype)


def new_track(spec: Spec, catalog: Catalog, pipeline: Pipeline | None) -> Track:
    """Without a pipeline, frames stay in memory until the episode ends."""
    if spec.is_image and pipeline:
        return FrameTrack(spec, catalog, pipeline)
    return ListTrack(spec, catalog) if spec.codec in (TEXT, "encoded") else ArrayTrack(spec, catalog)
