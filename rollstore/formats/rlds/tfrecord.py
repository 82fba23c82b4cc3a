"""TFRecord files, and the `tf.train.Example` in each record.

A record is a whole episode. Protobuf's own parser would copy all of it, so its few fields are found here in a map.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollstore.formats.files import reading
from rollstore.schema.errors import InputError, require

MAX_RECORD = 2 << 30  # bytes, which is also protobuf's limit
BYTES, FLOATS, INTEGERS = 1, 2, 3  # the field numbers of a feature's list
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_BLOCK = 1 << 20


class Frame(NamedTuple):
    """Where a record lies in its file."""

    start: int
    size: int
    checksum: int


class Values(NamedTuple):
    """parts: a string each, or runs of packed numbers."""

    kind: int
    parts: list[memoryview]


def _checksum(data: bytes | memoryview) -> int:
    extend, crc = require("google_crc32c", "rlds").extend, 0
    for start in range(0, len(data), _BLOCK):
        crc = extend(crc, bytes(data[start : start + _BLOCK]))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frames(path: Path) -> tuple[list[Frame], str | None]:
    """The records up to the first whose length cannot be trusted, and what is wrong with that one."""
    found: list[Frame] = []
    with reading(path), path.open("rb", buffering=0) as file:
        end, at = path.stat().st_size, 0
        while header := file.read(_HEADER.size):
            if len(header) < _HEADER.size:
                return found, f"the file is cut short at byte {end:,}"
            size, checksum = _HEADER.unpack(header)
            if checksum != _checksum(header[:8]):
                return found, f"the length at byte {at:,} fails its checksum, so this is no TFRecord or a damaged one"
            start, at = at + _HEADER.size, at + _HEADER.size + size + _FOOTER.size
            if at > end:
                return found, f"the file is cut short: a record claims {size:,} bytes, and {end - start:,} are left"
            file.seek(start + size)
            found.append(Frame(start, size, *_FOOTER.unpack(file.read(_FOOTER.size))))
    return found, None


def example(path: Path, frame: Frame) -> dict[str, Values]:
    if frame.size > MAX_RECORD:
        raise InputError(f"its {frame.size:,} bytes are over the limit of {MAX_RECORD:,}")
    record = np.memmap(path, np.uint8, "r", frame.start, (frame.size,)).data
    if _checksum(record) != frame.checksum:
        raise InputError("it fails its checksum, so the file is damaged")
    found = {}
    for _, features in _fields(record):
        for _, entry in _fields(features):
            pair = dict(_fields(entry))
            for kind, values in _fields(pair.get(2, record[:0])):
                found[str(pair[1], "utf-8")] = Values(kind, [part for _, part in _fields(values)])
    return found


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and bytes. A number that is not packed has the same bytes as a run of one."""
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        if tag & 7 == 2:
            size, start = _varint(message, start)
        elif tag & 7 in (0, 5):
            size = 4 if tag & 7 else _varint(message, start)[1] - start
        else:
            size = len(message)
        if (at := start + size) > len(message):
            raise InputError("it is not a tf.train.Example")
        yield tag >> 3, message[start:at]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise InputError("it is not a tf.train.Example")


def numbers(values: Values, dtype: np.dtype) -> np.ndarray:
    """All of a list as `dtype`, which TFDS has widened to int64 or turned into float32."""
    data = values.parts[0] if len(values.parts) == 1 else memoryview(b"".join(values.parts))
    if values.kind == FLOATS:
        return np.frombuffer(data, "<f4").astype(dtype, copy=False)
    blocks = [np.empty(0, dtype)]
    for block in _integers(np.frombuffer(data, np.uint8)):
        blocks.append(block.astype(dtype))
        if dtype != np.uint64 and (blocks[-1] != block).any():
            raise InputError(f"it has integers that its {dtype} cannot hold")
    return np.concatenate(blocks)


def _integers(data: np.ndarray) -> Iterator[np.ndarray]:
    while len(data):
        ends = np.flatnonzero(data[:_BLOCK] < 0x80) + 1
        sizes = np.diff(ends, prepend=0)
        if not len(ends) or sizes.max() > 10:
            raise InputError("its integers are damaged")
        block, data, starts = data[: ends[-1]], data[ends[-1] :], ends - sizes
        shifts = 7 * (np.arange(len(block)) - np.repeat(starts, sizes))
        yield np.bitwise_or.reduceat((block & 0x7F).astype(np.int64) << shifts, starts)
