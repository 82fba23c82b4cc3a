"""One leaf of a topic. Its entries wait in a temporary file, so that a bag's length does not matter."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Any

import numpy as np

from rollstore.codecs import lossless, pixels, planes
from rollstore.formats.bags.messages import Listed
from rollstore.formats.bags.sensors import Frame, Joints, Points
from rollstore.formats.files import in_order
from rollstore.formats.frames import Encoded, Part, from_files
from rollstore.formats.rows import Rows
from rollstore.schema.errors import InputError
from rollstore.schema.field import RAW, TEXT, Spec
from rollstore.schema.layout import starts_of
from rollstore.schema.sparse import MISSING, Sparse, spans_of


class Column:
    """An entry is some rows of one dtype and shape. A picture file is its bytes, and a text its place in a table."""

    def __init__(self, file: IO[bytes], first: Any) -> None:
        self._file, self._sizes = file, array("i")
        self._texts: dict[Any, int] = {}  # each different text, or each different list of joints
        self._joint_lists = array("i")
        self.kind = type(first)
        rows = self._rows(first)
        self._dtype, self._shape = rows.dtype, rows.shape[1:]

    def _rows(self, value: Any) -> np.ndarray:
        if isinstance(value, np.generic | Frame):
            return np.asarray(value.pixels if isinstance(value, Frame) else value)[None]
        if isinstance(value, str | list):
            texts = [value] if isinstance(value, str) else value
            return np.array([self._texts.setdefault(text, len(self._texts)) for text in texts], np.int32)
        if isinstance(value, bytes):
            return np.frombuffer(value, np.uint8)
        if isinstance(value, Points) and value.rows.nbytes > planes.MAX_RAGGED_BYTES:
            raise InputError(f"it is over the limit of {planes.MAX_RAGGED_BYTES:,} bytes")
        return value.rows if isinstance(value, Points) else value.values if isinstance(value, Joints) else value

    def put(self, at: int, value: Any) -> None:
        """The messages before `at` that did not have the leaf are missing."""
        rows = self._rows(value)
        if type(value) is not self.kind or rows.dtype != self._dtype or rows.shape[1:] != self._shape:
            now, before = _described(type(value), rows.dtype, rows.shape[1:]), self._description
            raise InputError(f"it is {now}, and was {before} in the earlier messages")
        if len(self._sizes) < at:
            self.end(at)
        self._sizes.append(len(rows))
        self._file.write(rows.tobytes())
        if self.kind is Joints:
            self._joint_lists.extend([MISSING] * (at - len(self._joint_lists)))
            self._joint_lists.append(self._texts.setdefault(value.names, len(self._texts)))

    def end(self, count: int) -> None:
        """A list that a message does not have is empty."""
        self._sizes.extend([0 if self.kind in (list, Listed, np.ndarray) else MISSING] * (count - len(self._sizes)))

    @property
    def _description(self) -> str:
        return _described(self.kind, self._dtype, self._shape)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.frombuffer(self._sizes, np.intc)

    @property
    def has_absent_joints(self) -> bool:
        return self.kind is Joints and any(len(each) < len(self.spec.names or ()) for each in self._texts)

    @cached_property
    def spec(self) -> Spec:
        """Without a name and an axis. Joints go by name, so that every bag of a robot has them in one order."""
        spec = Spec("", "", RAW, self._dtype.name, self._shape)
        if self.kind in (str, list):
            return Spec("", "", TEXT, ragged=self.kind is list)
        if self.kind is Joints:
            names = tuple(in_order(sorted({name for names in self._texts for name in names})))
            return replace(spec, shape=(len(names),), names=names)
        if self.kind is Points:
            return replace(spec, codec="lossless", ragged=True)
        if self.kind is Frame:
            return replace(spec, codec="lossless")
        if self.kind is np.ndarray and len(sizes := np.unique(self.sizes)) == 1:
            return replace(spec, shape=(int(sizes[0]),))
        return replace(spec, ragged=self.kind in (np.ndarray, Listed))

    @property
    def needs_declaring(self) -> bool:
        """Whether a store would not tell its type from its values."""
        return self.spec.ragged or (self.kind is Frame and not pixels.is_frame(self._dtype, self._shape))

    def take(self, entries: np.ndarray) -> Any:
        """These entries, as a column of a `Rollout`."""
        spec, sizes = self.spec, self.sizes[entries].astype(np.int64)
        present = entries[sizes != MISSING]
        values = self._values(_Entries(self._file, self._dtype, self._shape, starts_of(self.sizes.clip(0)), present))
        if not spec.ragged and len(present) == len(entries):
            return values
        values = values.if_small() if isinstance(values, Rows) else values
        return Sparse(values, spans_of(spec, sizes if spec.ragged else np.where(sizes == MISSING, MISSING, 1)))

    def _values(self, entries: "_Entries") -> Any:
        spec, count = self.spec, len(entries.numbers)
        if spec.codec == TEXT:
            return list(map(list(self._texts).__getitem__, entries.rows(0, count).tolist()))
        if self.kind is bytes:
            return from_files(_Files(entries))
        if self.kind is Points:
            return Encoded(spec.codec, spec.shape, entries.as_chunks, spec.dtype, ragged=True)
        if self.kind is Joints:
            return Rows(lambda start, stop: self._by_joint(entries, start, stop), count, spec.shape, self._dtype)
        if not spec.ragged:
            return Rows(lambda *span: entries.rows(*span).reshape(-1, *spec.shape), count, spec.shape, self._dtype)
        edges = starts_of(self.sizes[entries.numbers])

        def read(start: int, stop: int) -> np.ndarray:
            first, last = int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))
            return entries.rows(first, last)[start - edges[first] : stop - edges[first]]

        return Rows(read, int(edges[-1]), spec.shape, self._dtype)

    def _by_joint(self, entries: "_Entries", start: int, stop: int) -> np.ndarray:
        numbers, place = entries.numbers[start:stop], {name: at for at, name in enumerate(self.spec.names or ())}
        values, firsts = entries.rows(start, stop), starts_of(self.sizes[numbers])
        lists, table = np.frombuffer(self._joint_lists, np.intc)[numbers], list(self._texts)
        out = np.full((len(numbers), len(place)), np.nan, self._dtype)
        for which in np.unique(lists).tolist():
            rows, places = np.flatnonzero(lists == which)[:, None], [place[name] for name in table[which]]
            out[rows, places] = values[firsts[rows] + np.arange(len(places))]
        return out


def _described(kind: type, dtype: np.dtype, shape: tuple[int, ...]) -> str:
    words = {str: "text", list: "a list of text", bytes: "a picture file", np.ndarray: f"a list of {dtype}"}
    return words.get(kind, f"{dtype} of shape {shape}")


@dataclass(frozen=True)
class _Entries:
    """Some entries of a column's file. starts: the first row of each entry that the file has."""

    file: IO[bytes]
    dtype: np.dtype
    shape: tuple[int, ...]
    starts: np.ndarray
    numbers: np.ndarray

    def rows(self, start: int, stop: int) -> np.ndarray:
        numbers, size, data = self.numbers[start:stop], self.dtype.itemsize * math.prod(self.shape), bytearray()
        for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1) if len(numbers) else ():
            first, end = int(self.starts[run[0]]), int(self.starts[run[-1] + 1])
            self.file.seek(first * size)
            data += self.file.read((end - first) * size)
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape)

    def as_chunks(self) -> Iterator[Part]:
        for chunk in lossless.ragged_chunks(self.rows(at, at + 1) for at in range(len(self.numbers))):
            yield lossless.encode(chunk), len(chunk), 0, len(chunk)


@dataclass(frozen=True)
class _Files(Sequence[bytes]):
    """Neither it nor a slice of it holds a file."""

    entries: _Entries

    def __len__(self) -> int:
        return len(self.entries.numbers)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return _Files(replace(self.entries, numbers=self.entries.numbers[at]))
        at = range(len(self))[at]
        return self.entries.rows(at, at + 1).tobytes()
