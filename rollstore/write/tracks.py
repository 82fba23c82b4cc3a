"""One column of an unfinished episode, filled an entry at a time and sealed a block at a time.

`put(at, value)` checks and copies a value. It may be repeated for the same place, so a step in which a later
field is refused leaves no trace: how many entries count is the episode's business.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from rollstore import codecs
from rollstore.codecs import lossless
from rollstore.read.memory import Buffers
from rollstore.schema.clocks import may_be_clock
from rollstore.schema.errors import InputError
from rollstore.schema.field import Spec
from rollstore.schema.values import cast
from rollstore.write.blocks import UNSEALED, Block, Chunk, Clip, Clips, Spilled, is_listed, weight
from rollstore.write.catalog import Catalog, Values
from rollstore.write.documents import pictures_in
from rollstore.write.entries import check_clock

BLOCK_BYTES = 1 << 20
Leaves = dict[str, tuple["Track", int]]  # the track of each stored column, and how many of its entries count

# For a scalar field: the Python type that it takes without a check, and the magnitude below which that holds.
_UNCHECKED: dict[str, tuple[type | None, float]] = {
    "float64": (float, np.inf),
    "float32": (float, 3e38),
    "int64": (int, 2**63),
    "bool": (bool, 2),
}


class Spill(Protocol):
    buffers: Buffers

    def take(self, block: Block) -> None:
        """Take over a sealed block."""


class Track:
    """Without `spill` it has one block, and `buffer` holds all entries. It may have room for more.

    The journal's thread reads `blocks` meanwhile. That is safe, since an entry that counts never changes.
    """

    buffer: Any

    def __init__(self, spec: Spec, catalog: Catalog, spill: Spill | None) -> None:
        self.spec, self._catalog, self._spill = spec, catalog, spill
        self._has_chunks = spill is not None and spec.is_image
        self.blocks: list[Block] = []
        self._begin(0)

    def _begin(self, start: int) -> None:
        self._start, self.buffer = start, self._new_buffer(start)
        self.blocks.append(Block(self.spec, start, self.buffer, UNSEALED, Chunk(0) if self._has_chunks else None))

    def _new_buffer(self, start: int) -> Any:
        raise NotImplementedError

    def _seal(self, at: int) -> None:
        """The entries before `at` are final."""
        block, count = self.blocks[-1], at - self._start
        if count and self._spill:
            block.entries, block.count = self.buffer[:count], count
            if block.chunk:
                block.chunk.frames = count
            self._begin(at)
            self._spill.take(block)

    def put(self, at: int, value: Any) -> None:
        raise NotImplementedError

    def admit(self, at: int, values: Values) -> None:
        """Raise unless converted entries can follow the first `at`."""

    def append(self, at: int, entries: Any) -> None:
        """Copy admitted entries. Like `put`, it may be repeated, unless these are several frames."""
        raise NotImplementedError

    def holds(self, at: int, value: Any) -> bool:
        return bool(np.array_equal(self.buffer[at], self.converted(value).entries[0]))

    def converted(self, value: Any) -> Values:
        values = self._catalog.convert(self.spec.name, [value], self.spec.axis, self.spec)
        assert values
        return values

    def list_leaves(self, count: int, leaves: Leaves) -> None:
        """Add the columns that hold the field's first `count` entries."""
        leaves[self.spec.name] = self, count

    def entries(self, count: int) -> Any:
        if (chunk := self.blocks[-1].chunk) is not None:
            clips = [Clip(block.chunk, 0, block.count) for block in self.blocks[:-1] if block.chunk]
            clips += [Clip(chunk, 0, count - self._start)] if count > self._start else []
            if count < self._start:
                raise InputError("frames that are already encoded cannot be taken back")
            return replace(Clips.of(self.spec, clips), seal=partial(self._seal, count))
        return Spilled(self.spec, list(self.blocks), count) if self._start else self.buffer[:count]


class ArrayTrack(Track):
    def __init__(self, spec: Spec, catalog: Catalog, spill: Spill | None) -> None:
        self._limit = max(BLOCK_BYTES // spec.itemsize, 1)  # entries in a block
        self._least = min(self._limit, 256)  # entries in a buffer
        if not spill:
            self._limit = UNSEALED
        elif spec.is_image:
            self._limit = self._least = codecs.codec(spec.codec).chunk_frames(spec.itemsize)
        super().__init__(spec, catalog, spill)
        self._adopt(spec)

    def _new_buffer(self, start: int) -> np.ndarray:
        """After a block, room is made only once it is needed, since the episode may have ended."""
        return np.empty((0 if start or self._has_chunks else self._least, *self.spec.shape), self.spec.numpy)

    def _adopt(self, spec: Spec) -> None:
        self.spec, self._dtype, self._shape = spec, spec.numpy, spec.shape
        catalog = self._catalog
        must_warn = spec.dtype == "float32" and not catalog.is_strict(spec) and spec.name not in catalog.fitting.rounded
        must_check = must_warn or (spec.dtype == "float32" and may_be_clock(spec))
        self._plain, self._bound = _UNCHECKED.get("" if spec.shape or must_check else spec.dtype, (None, 0))

    def put(self, at: int, value: Any) -> None:
        kind = type(value)
        if kind is self._plain:
            is_ready = -self._bound < value < self._bound
        else:
            is_numpy = kind is np.ndarray or kind is self._dtype.type  # A masked array, for one, is checked.
            is_ready = is_numpy and value.dtype is self._dtype and value.shape == self._shape
        if not is_ready:
            self.admit(at, values := self.converted(value))
            value = values.entries[0]
        try:
            self.buffer[at - self._start] = value
        except IndexError:
            self._make_room(at, 1)
            self.buffer[at - self._start] = value

    def admit(self, at: int, values: Values) -> None:
        if values.spec.dtype != self.spec.dtype:
            self.retype(values.spec, at)

    def append(self, at: int, entries: np.ndarray) -> None:
        for place, part in enumerate(entries[:, None], at) if self.spec.is_image else [(at, entries)]:
            if place + len(part) - self._start > len(self.buffer):
                self._make_room(place, len(part))
            self.buffer[place - self._start :][: len(part)] = part

    def _make_room(self, at: int, count: int) -> None:
        if at - self._start >= self._limit:
            self._seal(at)
        filled = at - self._start
        size = max(min(2 * len(self.buffer), self._limit), filled + count, self._limit if self._start else self._least)
        size += count if count > 1 else 0  # Rows come in runs, and the one that fills the block needs room too.
        room = self._spill.buffers.empty_bytes(size * self.spec.itemsize) if self._spill and self._has_chunks else None
        buffer = np.ndarray((size, *self._shape), self._dtype, room)
        buffer[:filled] = self.buffer[:filled]
        self.blocks[-1].entries = self.buffer = buffer

    def retype(self, spec: Spec, count: int) -> None:
        """Give the first `count` entries another dtype, or raise if it cannot hold them."""
        if self.spec.dtype in ("int64", "uint64"):  # The others fit whichever dtype is wider.
            for _ in Spilled(spec, self.blocks[:-1], self._start).parts():
                pass
        buffer, filled = np.empty(self.buffer.shape, spec.numpy), count - self._start
        buffer[:filled] = cast(self.buffer[:filled], False, spec.numpy)
        self.blocks[-1].entries = self.buffer = buffer
        self.blocks[-1].spec = spec
        self._adopt(spec)

    def holds(self, at: int, value: Any) -> bool:
        entry = self.buffer[at]
        if type(value) is not np.ndarray or value.dtype != self._dtype or value.shape != self._shape:
            value = self.converted(value).entries[0]
        return bool(value.tobytes() == entry.astype(value.dtype, copy=False).tobytes())


class ClockTrack(ArrayTrack):
    def __init__(self, spec: Spec, catalog: Catalog, spill: Spill | None) -> None:
        super().__init__(spec, catalog, spill)
        self._last_sealed = -math.inf

    def _seal(self, at: int) -> None:
        self._last_sealed = self._before(at)
        super()._seal(at)

    def _before(self, at: int) -> float:
        return float(self.buffer[at - self._start - 1]) if at > self._start else self._last_sealed

    def put(self, at: int, value: Any) -> None:
        before = self._before(at)
        super().put(at, value)
        if not max(before, -1e308) <= self.buffer[at - self._start].item() < math.inf:
            check_clock(self.buffer[at - self._start :][:1], before)

    def admit(self, at: int, values: Values) -> None:
        check_clock(values.entries, self._before(at), at)
        super().admit(at, values)


class ListTrack(Track):
    """Text, picture files, or frames of varying size."""

    def __init__(self, spec: Spec, catalog: Catalog, spill: Spill | None) -> None:
        super().__init__(spec, catalog, spill)
        self.pictures: list[bytes] = []  # out of the documents that were appended last, for the episode to keep

    def _new_buffer(self, start: int) -> list[Any]:
        self._weight = 0
        return []

    def put(self, at: int, value: Any) -> None:
        self.append(at, self.converted(value).entries)

    def append(self, at: int, entries: list[Any]) -> None:
        self.pictures = pictures_in(entries)
        for place, part in enumerate(([entry] for entry in entries), at) if self.spec.is_image else [(at, entries)]:
            if self._spill and self._is_full(place - self._start):
                self._seal(place)
            self.buffer[place - self._start :] = part
            self._weight += weight(part)

    def _is_full(self, count: int) -> bool:
        if self.spec.codec == "lossless":
            return lossless.is_full(count, self._weight)
        return self.spec.codec == "encoded" or self._weight >= BLOCK_BYTES


def new_track(spec: Spec, catalog: Catalog, spill: Spill | None) -> Track:
    return (ListTrack if is_listed(spec) else ClockTrack if spec.is_clock else ArrayTrack)(spec, catalog, spill)
