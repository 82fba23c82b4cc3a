"""Reading `shared` and the annotations under the names that their columns have since been given."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from lance import FragmentMetadata

from rollstore.schema.field import CHECKSUM
from rollstore.schema.layout import Layout
from rollstore.schema.renames import Renames, is_dropped
from rollstore.storage.checksums import checksums, remainders
from rollstore.storage.index import Index
from rollstore.storage.rows import Rows
from rollstore.storage.version import EPISODES, MEDIA


class RenamedRows(Rows):
    """The same rows, under a schema whose fields stand for the stored ones in order."""

    def __init__(self, stored: Rows, schema: pa.Schema) -> None:
        super().__init__(stored.folder, stored.home, stored.dataset, stored.known)
        self.schema = schema
        self._stored, self._names = stored, dict(zip(schema.names, stored.schema.names, strict=True))

    @cached_property
    def _field_ids(self) -> dict[str, list[int]]:
        return {name: self._stored.ids_of([stored]) for name, stored in self._names.items()}

    @cached_property
    def fragments(self) -> dict[int, FragmentMetadata]:
        return self._stored.fragments

    @cached_property
    def index(self) -> Index:
        return self._stored.index

    def take(self, addresses: np.ndarray, columns: Sequence[str]) -> pa.Table:
        table = self._stored.take(addresses, [self._names[name] for name in columns])
        return pa.Table.from_arrays(table.columns, schema=pa.schema(map(self.schema.field, columns)))

    def layout(self, name: str, addresses: np.ndarray) -> Layout:
        return self._stored.layout(self._names[name], addresses)


def under_present_names(tables: Mapping[str, Rows]) -> dict[str, Rows]:
    """The tables that no rename has touched are given back as they are."""
    shown, renames = dict(tables), tables[EPISODES].renames
    for name, rows in tables.items() if renames else ():
        if name not in (EPISODES, MEDIA):
            schema = pa.schema(map(renames.shown, rows.schema))
            shown[name] = rows if schema.equals(rows.schema, check_metadata=True) else RenamedRows(rows, schema)
    return shown


def without_dropped(part: pa.Table) -> pa.Table:
    """Whole rows without their dropped columns. A row whose checksum fails goes on failing."""
    if not (dropped := list(filter(is_dropped, part.column_names))):
        return part
    error_of_row, has_checksum = remainders(part, len(part))
    kept = part.drop_columns(dropped)
    at = kept.schema.get_field_index(CHECKSUM.name)
    return kept.set_column(at, kept.field(at), pa.array(checksums(kept) + error_of_row, mask=~has_checksum))


def followed_rows(part: pa.Table, renames: Renames, since: int) -> pa.Table:
    """Whole rows of an earlier version of `episodes`, with the columns that they would have now."""
    schema = pa.schema([renames.followed_field(field, since) for field in part.schema])
    return without_dropped(pa.Table.from_arrays(part.columns, schema=schema))
