"""The commit that renames columns of `episodes`, and the one that later takes dropped ones out of its schema."""

import copy
import dataclasses
import gc
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lance.fragment import FragmentMetadata
from lance.schema import LanceSchema

from rollstore.schema.errors import StorageError
from rollstore.schema.field import CHECKSUM, closed_to_format_1
from rollstore.schema.rates import facts_key
from rollstore.schema.renames import RENAMES_KEY, is_dropped
from rollstore.schema.values import to_json
from rollstore.storage import leases, marker
from rollstore.storage.backends.base import LEASES, Backend
from rollstore.storage.checksums import checksums
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.index import by_fragment
from rollstore.storage.rows import Rows
from rollstore.storage.table import Table

_RELEASE_SECONDS = 2.0  # In a bucket, a thread removes a lease a moment after its writer has closed.
_FIELD_ID = b"lance:field_id"
_REPLACED = -2  # Lance's number for a column of a data file that a later file replaces
Totals = tuple[np.ndarray, np.ndarray]  # the addresses of rows that have no `total_reward`, and one for each


@contextmanager
def alone(database: Database, doing: str) -> Iterator[None]:
    """Hold both locks, unless a process is at work that knows the columns by their present names."""
    folder = database.folder
    with reported(f"{doing} in {folder.uri}"):
        if _holders(folder):
            gc.collect()  # A replay buffer that was let go without being closed is then no obstacle.
        deadline = time.monotonic() + _RELEASE_SECONDS * folder.lock_can_lapse
        while _holders(folder) and time.monotonic() < deadline:
            time.sleep(0.05)
        with folder.lock("upkeep"), database.writing():
            if holders := _holders(folder):
                lapse = f". If it was killed, remove the object in {folder.path(LEASES)} that names it, or wait a day"
                raise StorageError(
                    f"cannot {doing} while {holders[0]} has a writer, replay buffer or server open on {folder.uri}; "
                    f"close or stop that first{lapse * folder.lock_can_lapse}"
                )
            yield


def _holders(folder: Backend) -> list[str]:
    return sorted(claim.holder for claim in leases.read(folder) if claim.relies_on_names)


def commit(database: Database, edit: dict[str, str], facts: Mapping[str, Any], totals: Totals | None = None) -> None:
    """Give columns new names. Call within `alone`. facts: the store's from then on."""
    table = database.episodes
    rows = table.latest()
    renames = rows.renames.plus(edit)
    fields = [renames.followed_field(field, len(rows.renames)) for field in rows.schema]
    metadata = {**(rows.schema.metadata or {}), RENAMES_KEY: json.dumps(renames.edits, ensure_ascii=False)}
    schema = _numbered(rows, rows.schema.names, closed_to_format_1(pa.schema(fields, metadata)))
    fragments = _with_totals(table, rows, *totals) if totals else None
    marker.require(database.folder, renames.format_version)
    # Lance cannot change the table's metadata together with its schema, so the facts wait under the key to come.
    stale = {facts_key(len(rows.renames) - 1): None} if rows.renames else {}
    table.set_metadata({**stale, facts_key(len(renames)): to_json(facts)})
    table.apply(lance.LanceOperation.Merge(fragments, schema) if fragments else lance.LanceOperation.Project(schema))


def holding_dropped(rows: Rows) -> set[int]:
    """The fragments whose files still have a dropped column."""
    dropped = list(filter(is_dropped, rows.schema.names))
    return {number for name in dropped for number in rows.fragments if rows.written(name, [number])}


def forget_dropped(database: Database) -> None:
    """Remove the dropped columns once no file has them. Nobody writes them, so Lance may use their numbers again."""
    if any(map(is_dropped, database.episodes.latest().schema.names)):
        with database.writing():
            rows = database.episodes.latest()
            kept = [field for field in rows.schema if not is_dropped(field.name) or rows.written(field.name)]
            if len(kept) < len(rows.schema):
                schema = _numbered(rows, [field.name for field in kept], pa.schema(kept, rows.schema.metadata))
                database.episodes.apply(lance.LanceOperation.Project(schema))


def _numbered(rows: Rows, names: Sequence[str], schema: pa.Schema) -> LanceSchema:
    """`schema`, whose fields stand for the columns `names`, with the numbers by which the data files know those."""

    def numbered(field: pa.Field, ids: Iterator[int]) -> pa.Field:
        field = field.with_metadata({**(field.metadata or {}), _FIELD_ID: str(next(ids))})
        if pa.types.is_struct(field.type):
            return field.with_type(pa.struct([numbered(child, ids) for child in field.type]))
        if pa.types.is_list(field.type) or pa.types.is_large_list(field.type):
            kind = pa.list_ if pa.types.is_list(field.type) else pa.large_list
            return field.with_type(kind(numbered(field.type.value_field, ids)))
        return field

    def ids_in(fields: Sequence[Any]) -> list[int]:
        return [each for field in fields for each in (field.id(), *ids_in(field.children()))]

    fields = [numbered(field, iter(rows.ids_of([name]))) for name, field in zip(names, schema, strict=True)]
    result = LanceSchema.from_pyarrow(pa.schema(fields, schema.metadata))
    if ids_in(result.fields()) != rows.ids_of(names):
        raise StorageError(f"cannot change the columns of {rows.uri}: this version of Lance would number them anew")
    return result


def _with_totals(table: Table, rows: Rows, addresses: np.ndarray, totals: np.ndarray) -> list[FragmentMetadata]:
    """Every fragment. One that gains totals gets a second file, which has only those and the checksums."""
    names, fragments = ["total_reward", CHECKSUM.name], dict(rows.fragments)
    schema, replaced = pa.schema(map(rows.schema.field, names)), rows.ids_of(names)
    for number, members in by_fragment(addresses).items():
        fragment = rows.fragments[number]
        physical = (number << 32) + np.arange(fragment.physical_rows)
        old = rows.take(np.where(np.isin(physical, rows.index_of([number]).addresses), physical, -1), names)
        values, is_new = np.zeros(len(physical)), np.zeros(len(physical), bool)
        values[addresses[members] & 0xFFFFFFFF], is_new[addresses[members] & 0xFFFFFFFF] = totals[members], True
        new = pa.table([pa.array(values, mask=~is_new)], schema=schema.remove(1))
        # Only the totals' share is added, so a row whose checksum fails goes on failing.
        sums = old[CHECKSUM.name].fill_null(0).to_numpy() + checksums(new)
        columns = [pc.coalesce(new[0], old[0]), pa.array(sums, mask=old[CHECKSUM.name].is_null().to_numpy())]
        (patch,) = table.stage(pa.table(columns, schema=schema).combine_chunks(), rows)
        files = list(map(copy.copy, fragment.files))
        for file in files:
            file.fields = [_REPLACED if field in replaced else field for field in file.fields]
        files = [file for file in files if set(file.fields) != {_REPLACED}]
        fragments[number] = dataclasses.replace(fragment, files=[*files, *patch.files])
    return list(fragments.values())
