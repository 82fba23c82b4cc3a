"""Keeping tables small and quick: merging fragments, and deleting the rows that nothing needs.

Whoever does this holds the upkeep lock. The commit lock is taken only for the moments that change something.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import list_values, one_array
from rollstore.schema.layout import spans
from rollstore.storage.cleanup import VERSIONS_KEPT, clean, is_cluttered
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.rows import Rows, files_of
from rollstore.storage.table import Table
from rollstore.storage.version import ANNOTATION, Version

TIER = 8  # this many fragments of about one size become one
SMALLEST_TIER_BYTES = 32 << 10
LARGE_BYTES = 128 << 20  # writers leave fragments of this size alone
MERGED_BYTES = 1 << 30


def tidy(database: Database, tables: Sequence[Table]) -> None:
    """The little that is due after a commit, unless another process is at it."""
    due = [table for table in tables if _due(table.latest()) or is_cluttered(table)]
    if not due:
        return
    with reported(f"tidy {database.folder.uri}"), database.folder.lock("upkeep", wait=False) as mine:
        for table in due if mine else ():
            while _merge(database, table, _due):
                pass
            if is_cluttered(table):
                clean(database, table, VERSIONS_KEPT)


def compact(database: Database, merge: bool = True) -> None:
    """Free all space that no tag, snapshot or writer needs. With `merge`, also leave as few fragments as can be."""
    with reported(f"compact {database.folder.uri}"), database.folder.lock("upkeep"):
        _collect(database)
        for table in database.tables():
            clean(database, table, 1)  # first, in case the disk is nearly full
            plan = _everything if merge else _due
            if not any(_merge(database, table, plan) is not False for _ in range(3)):
                with database.folder.lock():  # deletes kept getting in the way
                    _merge(database, table, plan)
            clean(database, table, 1)


def _live_bytes(rows: Rows, number: int) -> int:
    fragment = rows.fragments[number]
    return int(rows.size(number) * fragment.num_rows // fragment.physical_rows)


def _due(rows: Rows) -> list[list[int]]:
    """Full tiers, so a row is rewritten a few times in its life, and fragments that are mostly deleted."""
    tiers, sparse = defaultdict(list), []
    for number, fragment in rows.fragments.items():
        size = _live_bytes(rows, number)
        if fragment.num_rows * 2 < fragment.physical_rows:
            sparse.append(number)
        elif size < LARGE_BYTES:
            tiers[int(math.log(max(size / SMALLEST_TIER_BYTES, 1), TIER))].append(number)
    return [group for group in tiers.values() if len(group) >= TIER] + _grouped(rows, sparse)


def _everything(rows: Rows) -> list[list[int]]:
    spoilt = {number for number, fragment in rows.fragments.items() if fragment.num_deletions}
    chosen = [number for number in rows.fragments if number in spoilt or rows.size(number) < MERGED_BYTES // 2]
    return [group for group in _grouped(rows, chosen) if len(group) > 1 or group[0] in spoilt]


def _grouped(rows: Rows, numbers: list[int]) -> list[list[int]]:
    sizes = np.array([_live_bytes(rows, number) for number in numbers], np.int64)
    return [numbers[span] for span in spans(sizes, MERGED_BYTES)]


def _merge(database: Database, table: Table, plan: Callable[[Rows], list[list[int]]]) -> bool | None:
    """Whether every planned group was rewritten, and None if there was none."""
    rows = table.latest()  # only the holder of the upkeep lock removes files, so this needs no lease
    done = [rewrite(database, table, rows, group) for group in plan(rows)]
    return all(done) if done else None


def rewrite(database: Database, table: Table, rows: Rows, group: list[int]) -> bool:
    """Replace fragments by one with their live rows in id order. False if they changed meanwhile."""
    columns = [name for name in rows.schema.names if rows.written(name, group)]
    addresses = rows.index_of(group).addresses

    def batches() -> Iterator[pa.RecordBatch]:
        for part in rows.batches(addresses, columns):
            yield from part.combine_chunks().to_batches()

    schema = pa.schema([rows.schema.field(name) for name in columns])
    staged = table.stage(pa.RecordBatchReader.from_batches(schema, batches()), rows)
    with database.folder.lock():
        now = table.latest().fragments
        if all(number in now and files_of(now[number]) == files_of(rows.fragments[number]) for number in group):
            table.commit(staged, drop=group)
            return True
    for name in (name for fragment in staged for name in files_of(fragment)):
        database.folder.remove(f"{table.home}/{name}")
    return False


def _collect(database: Database) -> None:
    """Delete the chunks that no episode refers to, and the annotations of deleted episodes.

    Older versions keep theirs, since a tag or a lease pins every table at once.
    """
    with database.folder.lock():
        version = database.version()
        floors = [lease["chunk"] for lease in map(json.loads, database.folder.leases()) if "chunk" in lease]
    chunks = version.media.index.ids
    unused = chunks[~np.isin(chunks, _referenced(version))]
    for floor in floors:  # a live writer may yet refer to its chunks from this one on
        unused = unused[(unused < floor) | (unused >> 32 != floor >> 32)]
    database.media.delete(unused)
    for name, rows in version.tables.items():
        if name.startswith(ANNOTATION):
            database.table(name).delete(np.setdiff1d(rows.index.ids, version.episodes.index.ids))


def _referenced(version: Version) -> np.ndarray:
    episodes, found = version.episodes, [np.zeros(0, np.int64)]
    images = [spec for spec in episodes.specs.values() if spec.is_image]
    for part in episodes.batches(episodes.index.addresses, [spec.name for spec in images]) if images else ():
        found += [np.unique(list_values(spec, one_array(part[spec.name]))[:, 0]) for spec in images]
    return np.concatenate(found)
