"""Giving a column a wider dtype, and bringing along the rows and files that were prepared in the old one.

Lance cannot change a column's type in place, so the fragments that have the column are written again, and one commit
replaces the table. Older versions keep their files, so tags and open snapshots read as before.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from lance.file import LanceFileReader
from lance.fragment import FragmentMetadata

from rollstore.schema import documents
from rollstore.schema.arrow import one_array, retyped
from rollstore.schema.errors import InputError, StorageError
from rollstore.schema.field import CHECKSUM, TEXT, Row, Spec
from rollstore.schema.renames import summed_like
from rollstore.schema.values import cast
from rollstore.storage.checksums import checksums, holds, remainders
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.rows import BATCH_BYTES, FragmentKey, Rows, files_of
from rollstore.storage.table import Table


class Misfit(StorageError):
    """An episode was accepted, and then another writer gave a column a dtype that cannot hold its value."""

    def __init__(self, episode: int, problem: str) -> None:
        super().__init__(f"episode {episode} was not stored, since another writer has widened its {problem}")
        self.episode, self.problem = episode, problem


def can_hold(database: Database, new: Spec) -> bool:
    """Whether every stored value of a column stays exact in another dtype."""
    version = database.version()
    for rows in (version.episodes, version.shared, version.annotations.get(new.name)):
        old = rows.specs.get(new.name) if rows else None
        if rows and old and old.dtype != new.dtype and old.dtype in ("int64", "uint64"):  # The others always fit.
            try:
                for part in rows.batches(rows.index.addresses, [new.name]):
                    retyped(one_array(part[new.name]), old, new)
            except InputError:
                return False
    return True


def widen(database: Database, old: Spec, new: Spec) -> bool:
    """Change a column's dtype. False if it is no longer `old`. Call without the commit lock.

    An annotation that overlays the column is committed first, and its shared values next. Until the episodes follow,
    readers convert what was recorded, and if they never do, the next writer of the column finishes the work.
    """
    rewrites: list[_Rewrite] = []

    def stage() -> bool:
        if not database.specs().get(old.name, old).same_type(old):
            return False
        for rewrite in rewrites:
            rewrite.stage()
        return True

    with reported(f"widen {new.label} in {database.folder.uri}"), database.folder.lock("upkeep"):
        stored = database.episodes.latest().renames.stored_spec(new)  # The lock keeps the names as they are.
        rewrites += [_Rewrite(table, stored) for table in (database.annotation(stored.name), database.shared)]
        rewrites.append(_Rewrite(database.episodes, new))
        try:
            if not stage():  # This is the slow part, so others go on committing meanwhile.
                return False
            with database.writing():
                if not stage():
                    return False
                for rewrite in rewrites:
                    rewrite.commit()
            return True
        finally:
            for rewrite in rewrites:
                rewrite.remove_unused()


class _Rewrite:
    """One table's next version."""

    def __init__(self, table: Table, new: Spec) -> None:
        self._table, self._new = table, new
        self._schema = pa.schema([])
        self._replacements: dict[FragmentKey, list[FragmentMetadata]] = {}
        self._written: list[FragmentMetadata] = []
        self._fragments: list[FragmentMetadata] | None = None  # None if the table needs no change.

    def stage(self) -> None:
        """Write what the latest version needs, as far as an earlier call has not."""
        name, self._fragments = self._new.name, None
        rows = self._table.latest() if self._table.exists() else None
        if rows is None or rows.specs.get(name, self._new).dtype == self._new.dtype:
            return
        old = rows.specs[name]
        field = dataclasses.replace(
            documents.widened(old) if self._new.is_document else old,
            codec=self._new.codec,
            dtype=self._new.dtype,
            widened_from=old.dtype,
        ).to_arrow()
        schema = rows.schema.set(rows.schema.get_field_index(name), summed_like(field, rows.schema.field(name)))
        if list(schema)[: len(self._schema)] != list(self._schema):  # Only added columns leave the files valid.
            self._replacements = {}
        self._schema = schema
        for number, key in rows.keys.items():
            if key not in self._replacements:
                is_kept = not self._new.is_document and self._can_keep(rows, number)  # Text has fewer fields.
                self._replacements[key] = [rows.fragments[number]] if is_kept else self._write(rows, number)
        self._fragments = [fragment for key in rows.keys.values() for fragment in self._replacements[key]]

    def _can_keep(self, rows: Rows, number: int) -> bool:
        """The commit numbers fragments and fields afresh. Files name fields by number, and deletions their fragment."""
        fragment, ids = rows.fragments[number], rows.ids_of(rows.schema.names)
        if rows.written(self._new.name, [number]) or fragment.deletion_file or ids != list(range(len(ids))):
            return False
        formats = {(file.file_major_version, file.file_minor_version) for file in fragment.files}
        return formats == {(2, 0)} and all(set(file.fields) <= set(ids) for file in fragment.files)

    def _write(self, rows: Rows, number: int) -> list[FragmentMetadata]:
        parts = rows.batches(rows.index_of([number]).addresses, rows.schema.names)
        converted = (_converted(part, self._schema, rows.uri) for part in parts)
        fragments = self._table.stage_parts(self._schema, converted, anew=True)
        self._written += fragments
        return fragments

    def commit(self) -> None:
        if self._fragments is not None:
            used = {file for fragment in self._fragments for file in files_of(fragment)}
            self._table.overwrite(self._schema, self._fragments)
            self._written = [fragment for fragment in self._written if used.isdisjoint(files_of(fragment))]

    def remove_unused(self) -> None:
        if self._written:
            with suppress(StorageError, OSError):  # Clean-up removes them later.
                self._table.unstage(self._written)


def _converted(part: pa.Table, schema: pa.Schema, place: str) -> pa.Table:
    """Whole rows in the types of `schema`. A row gets its new checksum only if its old one holds."""
    with reported(f"read {place}"):
        part.validate(full=True)
    if len(failing := part["id"].filter(~holds(part))):
        raise StorageError(f"{place} is damaged, so run `rollstore verify`: episode {failing[0]} fails its checksum")
    return in_types(part, schema)


def in_types(part: pa.Table, schema: pa.Schema) -> pa.Table:
    """Whole rows in the types of `schema`. A row whose checksum fails goes on failing."""
    columns = []
    for field in schema:
        old, new = Spec.from_arrow(part.schema.field(field.name)), Spec.from_arrow(field)
        try:
            columns.append(retyped(one_array(part[field.name]), old, new) if old and new else part[field.name])
        except InputError as error:
            raise InputError(f"the values of {field.name!r} have no dtype in common: {error}") from None
    error_of_row, has_checksum = remainders(part, len(part))  # Rows that another tool wrote have no checksum.
    converted, at = pa.Table.from_arrays(columns, schema=schema), schema.get_field_index(CHECKSUM.name)
    return converted.set_column(at, schema.field(at), pa.array(checksums(converted) + error_of_row, mask=~has_checksum))


def rows_as_stored(rows: Sequence[Row], stored: Mapping[str, Spec]) -> list[Row]:
    """Episodes that wait for their commit, in the dtypes that their columns have by now."""
    result = []
    for row in rows:
        changed = {}
        for name, (spec, value) in row.items():
            if (now := stored.get(name, spec)).dtype != spec.dtype:
                try:
                    value = documents.dumps(value[0].tolist()) if now.is_document else value
                    value = str(value) if now.codec == TEXT else cast(np.asarray(value), False, now.numpy)[()]
                except InputError as error:
                    raise Misfit(row["id"][1], f"{spec.label}: {error}") from None
                changed[name] = now, value
        result.append({**row, **changed} if changed else row)
    return result


def files_as_stored(table: Table, staged: Sequence[FragmentMetadata]) -> list[FragmentMetadata]:
    """Staged files, of which those from before a widening are written again. Call with the commit lock held."""
    rows = table.latest()
    if not any(spec.widened_from for spec in rows.specs.values()):
        return list(staged)
    result: list[FragmentMetadata] = []
    for fragment in staged:
        (file,) = fragment.files
        reader = LanceFileReader(f"{rows.uri}/data/{file.path}", storage_options=table.folder.options)
        found = reader.metadata().schema
        schema = pa.schema([rows.schema.field(name) for name in found.names])
        has_same_types = list(map(Spec.from_arrow, found)) == list(map(Spec.from_arrow, schema))
        if has_same_types and set(file.fields) <= set(rows.ids_of(schema.names)):
            result.append(fragment)
            continue
        size = max(BATCH_BYTES * fragment.physical_rows // (file.file_size_bytes or BATCH_BYTES), 1)
        batches = reader.read_all(batch_size=min(size, fragment.physical_rows), batch_readahead=1).to_batches()
        parts = (pa.Table.from_batches([batch]).cast(found) for batch in batches)
        try:
            result += table.stage_parts(schema, (_converted(part, schema, rows.uri) for part in parts), rows)
        except InputError as error:
            raise StorageError(f"cannot commit to {rows.uri}, where a column was widened meanwhile: {error}") from None
    return result
