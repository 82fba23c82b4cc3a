"""Any rows of a Parquet file, read a row group at a time."""

from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.formats.files import reading
from rollstore.formats.rows import BLOCK_BYTES
from rollstore.schema.arrow import one_array
from rollstore.schema.errors import InputError
from rollstore.schema.layout import starts_of

MAX_GROUP_BYTES = 4 << 30
MAX_ROWS = 1 << 30


def column_names(path: Path) -> list[str]:
    """Those of a Parquet file, and none of any other path."""
    if not path.is_file():
        return []
    with reading(path), path.open("rb") as file:
        return list(pq.read_schema(file).names) if file.read(4) == b"PAR1" else []


class TableFile:
    """The members of a struct are columns of their own, named with dots. content: is read in place of the path."""

    def __init__(self, path: Path, content: IO[bytes] | None = None) -> None:
        self.path = path
        with reading(path):
            self._file = pq.ParquetFile(content or pa.OSFile(str(path)))
            footer = self._file.metadata
            groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
            self.metadata: dict[bytes, bytes] = footer.metadata or {}
            empty = self._file.schema_arrow.empty_table()
            self._roots = {
                name: root for root in empty.column_names for name in _flat(empty.select([root])).schema.names
            }
            self.types = {field.name: field.type for field in _flat(empty).schema}
        sizes = [group.total_byte_size for group in groups]
        self._starts = starts_of(np.array([group.num_rows for group in groups], np.int64))
        self.count = int(self._starts[-1])
        if self.count > MAX_ROWS or max(sizes, default=0) > MAX_GROUP_BYTES:
            raise InputError(
                f"{path} is over the limit of {MAX_ROWS:,} rows, or {MAX_GROUP_BYTES >> 30} GB a row group"
            )
        self.block_rows = max(BLOCK_BYTES // max(sum(sizes) // max(self.count, 1), 8 * len(self.types), 1), 1)
        self._held: dict[str, tuple[int, pa.Array]] = {}

    def take(self, name: str, rows: np.ndarray) -> pa.Array:
        if not len(rows):
            return pa.nulls(0, self.types[name])
        first, last = np.searchsorted(self._starts, [rows.min(), rows.max()], "right") - 1
        if first == last:
            return self._group(name, int(first)).take(rows - self._starts[first])
        groups = np.searchsorted(self._starts, rows, "right") - 1
        parts = [self.take(name, rows[groups == group]) for group in np.unique(groups)]
        return pa.concat_arrays(parts).take(np.argsort(np.argsort(groups, kind="stable")))

    def whole(self, name: str) -> pa.Array:
        parts = [self._group(name, number) for number in range(len(self._starts) - 1)]
        return pa.concat_arrays(parts) if parts else pa.nulls(0, self.types[name])

    def _group(self, name: str, number: int) -> pa.Array:
        if self._held.get(name, (None,))[0] != number:
            with reading(f"{self.path}, column {name!r}"):
                table = _flat(self._file.read_row_group(number, [self._roots[name]], use_threads=False))
                array = one_array(table[name])
                self._held[name] = number, array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        return self._held[name][1]


def _flat(table: pa.Table) -> pa.Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def leaf_of(kind: pa.DataType) -> pa.DataType:
    return leaf_of(kind.value_type) if is_list(kind) else kind


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
