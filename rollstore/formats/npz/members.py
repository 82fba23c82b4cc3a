"""The arrays of an .npz file, read a part at a time. `np.load` would hold each one whole."""

import io
import math
import zipfile
import zlib
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from rollstore.formats.archive import checked, unzipping
from rollstore.formats.large import through_file
from rollstore.formats.rows import BLOCK_BYTES, Rows
from rollstore.schema.errors import InputError

MAX_ENTRY_BYTES = 256 << 20
_HEADER_BYTES = 12_000  # NumPy takes no longer header.
_STEP_BYTES = 1 << 20
_PLACES = 64


class Npz:
    """arrays: those with a dimension. scalars: the others. notes: what is left out, whose names are `unread`."""

    def __init__(self, path: Path) -> None:
        self.arrays: dict[str, Rows] = {}
        self.scalars: dict[str, Any] = {}
        self.notes, self.unread = list[str](), list[str]()
        with unzipping("it"), zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                with archive.open(checked(member, path.stat().st_size)) as file:
                    head = file.read(_HEADER_BYTES)
                if problem := self._take(name, _Member(path, member, head)):
                    self.notes.append(f"source's {name!r} {problem}, so it was left out")
                    self.unread.append(name)

    def _take(self, name: str, member: "_Member") -> str | None:
        """Why it is left out, if it is."""
        if not member.head.startswith(np.lib.format.MAGIC_PREFIX):
            return "is no array"
        shape, is_fortran, dtype, start = _header(name, member.head)
        if dtype.hasobject:
            return "is a pickle, which is never loaded"
        if dtype.kind not in "biufUS" or not dtype.itemsize or 0 in shape[1:]:
            return f"holds no plain numbers or text ({dtype} of shape {shape})"
        count, entry, size = (shape or (1,))[0], shape[1:], math.prod(shape[1:]) * dtype.itemsize
        if min(shape, default=0) < 0 or start + count * size != member.size:
            raise InputError(f"{name!r} claims the shape {shape} of {dtype}, and has {member.size - start:,} bytes")
        if size > MAX_ENTRY_BYTES:
            raise InputError(f"{name!r} has entries of {size:,} bytes, over the limit of {MAX_ENTRY_BYTES:,}")
        plain = np.dtype(f"U{dtype.itemsize}") if dtype.kind == "S" else dtype.newbyteorder("=")

        def read(first: int, stop: int) -> np.ndarray:
            if is_fortran:  # An entry's values are spread over the whole array.
                values = member.whole[start:].view(dtype).reshape(shape, order="F")[first:stop]
            else:
                data = member.read(start + first * size, start + max(first, stop) * size)
                values = np.frombuffer(data, dtype).reshape(-1, *entry)
            return np.ascontiguousarray(np.char.decode(values) if dtype.kind == "S" else values, plain)

        rows = Rows(read, count, entry, plain, repr(name))
        if shape:
            self.arrays[name] = rows
        else:
            self.scalars[name] = rows.between(0, 1).item()
        return None


def _header(name: str, head: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """An array's shape, whether it is in Fortran's order, its dtype, and where its values begin."""
    file, npy = io.BytesIO(head), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        return *read(file), file.tell()
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"the header of {name!r} is damaged: {error}") from None


class _Member:
    """A file in a zip file. None of it is given out before its checksum has been compared. head: its first bytes."""

    def __init__(self, path: Path, member: zipfile.ZipInfo, head: bytes) -> None:
        self._path, self._member, self.head, self.size = path, member, head, member.file_size
        # Places from which inflating can go on: for a position in the content, that in the file and the decoder.
        self._places: dict[int, tuple[int, Any]] = {0: (0, zlib.decompressobj(-zlib.MAX_WBITS))}
        self._lasting = {0: 0}

    @cached_property
    def whole(self) -> np.ndarray:
        """A large one is a mapped file."""
        if self.size > BLOCK_BYTES:
            content = Rows(lambda *span: np.frombuffer(self.read(*span), np.uint8), self.size, (), np.dtype("u1"))
            return through_file(content)
        if self.size < _HEADER_BYTES:
            return np.frombuffer(self.head, np.uint8)
        with unzipping(self._member.filename), zipfile.ZipFile(self._path) as zipped, zipped.open(self._member) as file:
            return np.frombuffer(file.read(self.size + 1), np.uint8)

    @cached_property
    def _start(self) -> int:
        """Where it begins in the zip file. It is read through first, since the checksum is that of all of it."""
        with zipfile.ZipFile(self._path) as zipped, zipped.open(self._member) as file:
            while file.read(_STEP_BYTES):
                pass
        with self._path.open("rb") as raw:
            raw.seek(self._member.header_offset + 26)
            name_and_extra = int(np.frombuffer(raw.read(4), "<u2").sum())
            return raw.tell() + name_and_extra

    def read(self, start: int, stop: int) -> bytes | memoryview:
        if self.size <= BLOCK_BYTES:
            return self.whole[start:stop].data
        with unzipping(self._member.filename), self._path.open("rb") as file:
            if self._member.compress_type == zipfile.ZIP_STORED:
                file.seek(self._start + start)
                return file.read(stop - start)
            at = max(place for place in self._places if place <= start)
            while at < start:
                at += len(self._inflate(file, at, min(start - at, BLOCK_BYTES)))
            return self._inflate(file, start, stop - start)

    def _inflate(self, file: io.BufferedReader, start: int, count: int) -> bytes:
        position, decoder = self._places[start]
        decoder, parts, left = decoder.copy(), [], count
        while left:
            file.seek(self._start + position)
            data = file.read(1 << 16)
            parts.append(decoder.decompress(data, left))
            if not parts[-1] and (decoder.eof or not data):
                raise EOFError("it ends too soon")
            position += len(data) - len(decoder.unconsumed_tail)
            left -= len(parts[-1])
        self._remember(start + count, position, decoder)
        return b"".join(parts)

    def _remember(self, at: int, position: int, decoder: Any) -> None:
        """The latest places are kept, and a few that are evenly spread, so that going back never costs much."""
        self._places.pop(at, None)
        self._places[at] = position, decoder
        self._lasting.setdefault(at * _PLACES // self.size, at)
        lasting = set(self._lasting.values())
        for place in [place for place in self._places if place not in lasting][:-_PLACES]:
            del self._places[place]
