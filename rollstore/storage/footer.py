"""The footer of a Lance 2.0 data file, as Lance's `file2.proto` and `encodings_v2_0.proto` specify it.

The few messages are read by hand, since importing the protobuf library takes longer than opening a store.
Whatever is malformed raises `ValueError`.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from io import BytesIO
from typing import Literal, NamedTuple

_TRAILER = struct.Struct("<8xQ12xI4x4s")  # the position of the table of columns, their number, and the magic bytes
_FLAT, _NULLABLE, _FIXED_SIZE_LIST, _LIST, _BINARY = 1, 2, 3, 4, 6  # the fields of ArrayEncoding
_NO_NULLS, _ALL_NULLS = (_NULLABLE, 1, 1), 3
_BUFFER_COUNTS = {"nulls": 0, "values": 1, "list": 1, "binary": 2}


class Encoding(NamedTuple):
    """width: the bytes of each of the "values". modulus: what "list" and "binary" add to the end offset of a NULL."""

    kind: Literal["nulls", "values", "list", "binary", "other"]
    width: int = 0
    modulus: int = 0


class StoredPage(NamedTuple):
    encoding: Encoding
    rows: int
    buffers: list[tuple[int, int]]  # the position and size of each


def _varint(stream: BytesIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise ValueError("a number in its footer is cut short or too large")


class _Message:
    """A protobuf message's fields by number. One that is absent reads as 0, or as an empty message."""

    def __init__(self, data: bytes) -> None:
        self.fields: dict[int, list[bytes]] = defaultdict(list)
        stream = BytesIO(data)
        while stream.tell() < len(data):
            number, wire_type = divmod(_varint(stream), 8)
            start, value = stream.tell(), _varint(stream)
            if wire_type == 0:  # A number is kept as a packed list of one.
                self.fields[number].append(data[start : stream.tell()])
            elif wire_type == 2 and value <= len(data) - stream.tell():
                self.fields[number].append(stream.read(value))
            else:
                raise ValueError("a field in its footer is malformed")

    def content(self, field: int) -> bytes:
        return b"".join(self.fields.get(field, ()))

    def numbers(self, field: int) -> Iterator[int]:
        stream = BytesIO(data := self.content(field))
        while stream.tell() < len(data):
            yield _varint(stream)

    def number(self, field: int) -> int:
        return [0, *self.numbers(field)][-1]

    def child(self, field: int, *deeper: int) -> "_Message":
        child = _Message(self.content(field))
        return child.child(*deeper) if deeper else child


def read_columns(read: Callable[[int, int], bytes], size: int, columns: list[int]) -> list[list[StoredPage]]:
    """The pages of some columns. read: gives the bytes of the file at a position and of a size, or raises."""
    table, count, magic = _TRAILER.unpack(read(size - _TRAILER.size, _TRAILER.size))
    if magic != b"LANC" or not all(0 <= column < count for column in columns):
        raise ValueError("its footer is missing or lacks a column")
    return [_pages(read(*struct.unpack("<QQ", read(table + 16 * column, 16))), size) for column in columns]


@lru_cache(16384)
def _pages(column: bytes, file_size: int) -> list[StoredPage]:
    return [_page(_Message(page), file_size) for page in _Message(column).fields[2]]


def _page(page: _Message, file_size: int) -> StoredPage:
    buffers = list(zip(page.numbers(1), page.numbers(2), strict=True))
    encoding = _encoding(page.child(4, 2).content(1))  # Page.encoding.direct.encoding
    if any(position + size > file_size for position, size in buffers):
        raise ValueError("a page lies beyond its end")
    if len(buffers) != _BUFFER_COUNTS.get(encoding.kind, len(buffers)):
        raise ValueError("a page's buffers do not match its encoding")
    return StoredPage(encoding, page.number(3), buffers)


@lru_cache(1024)
def _encoding(data: bytes) -> Encoding:
    """data: an ArrayEncoding inside a protobuf `Any`. Only what is recognised in full is not "other"."""
    wrapper = _Message(data)
    if not wrapper.content(1).endswith(b"/lance.encodings.ArrayEncoding"):
        return Encoding("other")
    array = wrapper.child(2)
    lists, binary, values = array.child(_LIST), array.child(_BINARY), array.child(*_NO_NULLS)
    if _ALL_NULLS in array.child(_NULLABLE).fields:
        return Encoding("nulls")
    if _width(lists.child(1, *_NO_NULLS)) == 8 and lists.number(2):
        return Encoding("list", modulus=lists.number(2))
    if _width(binary.child(1, *_NO_NULLS)) == 8 and _width(binary.child(2), buffer=1) == 1 and binary.number(3):
        return Encoding("binary", modulus=binary.number(3))
    vector = values.child(_FIXED_SIZE_LIST)
    is_vector = vector.fields.keys() == {1, 2}  # a dimension and items, without a validity bitmap
    width = vector.number(1) * _width(vector.child(2, *_NO_NULLS)) if is_vector else _width(values)
    return Encoding("values", width) if width else Encoding("other")


def _width(array: _Message, buffer: int = 0) -> int:
    """The bytes of each value, if the array lies uncompressed in that buffer of its page. Otherwise 0."""
    flat = array.child(_FLAT)
    bits, place = flat.number(1), flat.child(2)
    is_plain = flat.fields.keys() == {1, 2} and (place.number(1), place.number(2)) == (buffer, 0)
    return bits // 8 if is_plain and bits in (8, 16, 32, 64) else 0
