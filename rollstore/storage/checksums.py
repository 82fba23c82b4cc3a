"""A checksum for each row, since Lance has none.

It is the sum, modulo 2**32, of a CRC-32 of each value that is not NULL, seeded with the CRC-32 of the column's
first name. So it depends neither on the order of columns, nor on those that are added later, nor on renames.
"""

import functools
import itertools
import zlib

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import is_present, leaves, one_array
from rollstore.schema.field import CHECKSUM, is_described
from rollstore.schema.renames import summed_name
from rollstore.storage.pages import entry_bytes

_MANY_ROWS = 128


def checksums(table: pa.Table) -> np.ndarray:
    total = np.zeros(len(table), np.uint32)
    for field, column in zip(table.schema, table.columns, strict=True):
        if is_described(field) and field.name != CHECKSUM.name and column.null_count < len(column):
            array = one_array(column)
            present = is_present(array)
            crcs = _crcs(array.drop_null() if array.null_count else array, zlib.crc32(summed_name(field)))
            total[present] += np.array(crcs, np.uint32)
    return total


@functools.cache
def _byte_crcs(after: int) -> np.ndarray:
    """What each byte changes in a CRC, if this many others follow it."""
    return np.array([zlib.crc32(bytes([byte]) + bytes(after)) for byte in range(256)], np.uint32) ^ np.uint32(
        zlib.crc32(bytes(after + 1))
    )


def _number_crcs(array: pa.Array, seed: int) -> np.ndarray:
    """All at once, since a CRC is linear in the bytes."""
    rows = np.frombuffer(_bytes(array), np.uint8).reshape(len(array), -1)
    crcs = np.full(len(array), zlib.crc32(bytes(rows.shape[1]), seed), np.uint32)
    for after, column in enumerate(rows.T[::-1]):
        crcs ^= _byte_crcs(after)[column]
    return crcs


def _crcs(array: pa.Array, seed: int) -> list[int] | np.ndarray:
    if len(array) >= _MANY_ROWS and pa.types.is_primitive(array.type):
        return _number_crcs(array, seed)
    if len(array) == 1 and array.type == pa.large_list(pa.large_string()):  # A long episode's text is not copied.
        data, edges = _row_bytes(array.flatten())
        for start, stop in itertools.pairwise(edges.tolist()):
            seed = zlib.crc32(b"\xff", zlib.crc32(data[start:stop], seed))
        return [seed]
    data, edges = _row_bytes(array)
    return [zlib.crc32(data[start:stop], seed) for start, stop in itertools.pairwise(edges.tolist())]


def remainders(table: pa.Table, count: int) -> tuple[np.ndarray, np.ndarray]:
    """What the columns that `table` lacks must add to each row's checksum, and whether the row has one.

    Rows that another tool wrote have none.
    """
    if CHECKSUM.name not in table.column_names:
        return np.zeros(count, np.uint32), np.zeros(count, bool)
    stored = one_array(table[CHECKSUM.name])
    return stored.fill_null(0).to_numpy() - checksums(table), is_present(stored).copy()


def holds(table: pa.Table) -> np.ndarray:
    """For each of some whole rows, whether it is as it was written."""
    left, has_checksum = remainders(table, len(table))
    return (left == 0) | ~has_checksum


def with_checksums(table: pa.Table) -> pa.Table:
    return table.append_column(CHECKSUM.to_arrow(), pa.array(checksums(table)))


def _row_bytes(array: pa.Array) -> tuple[memoryview, np.ndarray]:
    """The values' bytes, and where each row begins in them. Text in a list is ended by the byte 0xFF."""
    kind = array.type
    if pa.types.is_large_list(kind):
        entries, offsets = array.flatten(), array.offsets.to_numpy()
        offsets = offsets - offsets[0]
        if width := entry_bytes(entries.type):
            return _bytes(leaves(entries)), offsets * width
        data, edges = _row_bytes(entries)
        ended = np.insert(np.frombuffer(data, np.uint8), edges[1:], 0xFF)
        return ended.data, edges[offsets] + offsets
    if pa.types.is_large_string(kind) or pa.types.is_large_binary(kind):
        _, offsets, values = array.buffers()
        edges = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1] if len(array) else np.zeros(1, int)
        return memoryview(values or b"")[edges[0] : edges[-1]], edges - edges[0]
    data = _bytes(array)
    return data, np.arange(len(array) + 1) * (len(data) // max(len(array), 1))


def _bytes(array: pa.Array) -> memoryview:
    return array.to_numpy(zero_copy_only=False).view(np.uint8).data
