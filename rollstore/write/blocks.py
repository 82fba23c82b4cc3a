"""The pieces in which an episode's values wait for their commit, in memory or in its journal."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollstore.codecs import container
from rollstore.schema.field import TEXT, Spec, numpy_dtype
from rollstore.schema.layout import starts_of
from rollstore.schema.values import cast
from rollstore.storage.records import Body

UNSEALED = sys.maxsize
_LOADED_BYTES = 8 << 20


@dataclass(eq=False)
class Chunk:
    """A row of `media` to be. That of an open episode keeps its `content`, and gets its id when the episode ends."""

    frames: int
    id: int = -1
    content: bytes | Body | None = None
    digest: bytes = b""


class Clip(NamedTuple):
    chunk: Chunk
    first: int
    frames: int


@dataclass
class Clips:
    """An image field's frames. Once `seal` has been called, the pipeline has them all."""

    codec: str
    shape: tuple[int, ...]
    parts: list[Clip] = field(default_factory=list)
    dtype: str = "uint8"
    ragged: bool = False
    seal: Callable[[], None] = lambda: None

    @staticmethod
    def of(spec: Spec, parts: list[Clip]) -> "Clips":
        return Clips(spec.codec, spec.shape, parts, spec.dtype, spec.ragged)

    def __len__(self) -> int:
        return sum(clip.frames for clip in self.parts)


class Saved(NamedTuple):
    """Those entries of a block that one record has, in the dtype that they had then."""

    start: int
    stop: int
    dtype: str
    body: Body


@dataclass(eq=False)
class Block:
    """Consecutive entries of a column from `start` on. Once it is sealed, it has a `count` and never changes.

    entries: an array or a list, or None once they are encoded or only in the journal.
    """

    spec: Spec
    start: int
    entries: Any
    count: int = UNSEALED
    chunk: Chunk | None = None
    saved: list[Saved] = field(default_factory=list)

    @property
    def saved_count(self) -> int:
        return self.saved[-1].stop if self.saved else 0

    @property
    def is_sealed(self) -> bool:
        return self.count != UNSEALED

    @property
    def awaits_encoder(self) -> bool:
        return self.chunk is not None and self.chunk.content is None

    @property
    def has_left_memory(self) -> bool:
        """Whether the journal has it in its final form."""
        return isinstance(self.chunk.content, Body) if self.chunk else self.entries is None

    def parts(self, count: int = UNSEALED) -> Iterator[Any]:
        """Its first `count` entries, from wherever they are."""
        if (entries := self.entries) is not None:
            yield entries[:count]
        for start, _, dtype, body in self.saved if entries is None else ():
            if start < count:
                yield from_bytes(replace(self.spec, dtype=dtype), body.read())[: count - start]

    def read(self, count: int = UNSEALED) -> Any:
        return joined(self.spec, list(self.parts(count)))


def is_listed(spec: Spec) -> bool:
    """Whether entries are kept in a list: text, picture files, or frames of varying size."""
    return spec.codec in (TEXT, "encoded") or (spec.ragged and spec.is_image)


def weight(entries: Any) -> int:
    """Roughly the memory that a value takes."""
    kind = type(entries)
    if kind is list:
        return sum(map(weight, entries))
    return 100 + (len(entries) if kind is str or kind is bytes else getattr(entries, "nbytes", 0))


def to_bytes(spec: Spec, entries: Any) -> bytes | memoryview:
    if not is_listed(spec):
        return np.ascontiguousarray(entries).reshape(-1).view(np.uint8).data
    if spec.codec == TEXT:
        return container.pack([entry.encode() for entry in entries])
    return container.pack([entry if spec.codec == "encoded" else entry.tobytes() for entry in entries])


def from_bytes(spec: Spec, content: bytes) -> Any:
    if not is_listed(spec):
        return np.frombuffer(content, numpy_dtype(spec.dtype)).reshape(-1, *spec.shape)
    view = memoryview(content)
    parts = [container.part(view, at) for at in range(container.count(view))]
    if spec.codec in (TEXT, "encoded"):
        return [str(part, "utf-8") if spec.codec == TEXT else bytes(part) for part in parts]
    return [np.frombuffer(part, spec.numpy).reshape(-1, *spec.shape) for part in parts]


def joined(spec: Spec, parts: Sequence[Any]) -> Any:
    if is_listed(spec):
        return [entry for part in parts for entry in part]
    arrays = [cast(part, False, spec.numpy) for part in parts] or [np.empty((0, *spec.shape), spec.numpy)]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


@dataclass
class Spilled:
    """A column's first `count` entries, which are too many to be held in memory."""

    spec: Spec
    blocks: Sequence[Block]
    count: int

    def __len__(self) -> int:
        return self.count

    @property
    def size(self) -> int:
        """About how many bytes they take."""
        if self.spec.codec != TEXT:
            return self.count * self.spec.itemsize
        return sum(weight(block.entries) + sum(each.body.size for each in block.saved) for block in self.blocks)

    def parts(self) -> Iterator[Any]:
        for block in self.blocks:
            for part in block.parts(min(block.count, max(self.count - block.start, 0))):
                yield part if is_listed(self.spec) else cast(part, False, self.spec.numpy)

    def read(self) -> Any:
        return joined(self.spec, list(self.parts()))

    def mapped(self) -> Any:
        """Lance takes a row only in one piece, so a large one is put together in a file. Text comes as Arrow's."""
        journal = next((saved.body.path for block in self.blocks for saved in block.saved), None)
        if journal is None or self.size < _LOADED_BYTES:
            return self.read()
        is_text, sizes = self.spec.codec == TEXT, list[int]()
        with tempfile.TemporaryFile(dir=journal.parent) as file:
            for part in self.parts():
                if is_text:
                    sizes += [file.write(entry.encode()) for entry in part]
                else:
                    file.write(to_bytes(self.spec, part))
            file.flush()
            content = np.memmap(file, np.uint8, "r") if file.tell() else b""
        if is_text:
            offsets = pa.py_buffer(starts_of(np.array(sizes, np.int64)))
            return pa.LargeStringArray.from_buffers(len(sizes), offsets, pa.py_buffer(content))
        return np.frombuffer(content, self.spec.numpy).reshape(-1, *self.spec.shape)
