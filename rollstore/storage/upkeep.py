"""Keeping tables small and quick: merging fragments, and deleting the rows that nothing needs.

Whoever does this holds the upkeep lock. The commit lock is taken only for the moments that change something.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from rollstore.schema.layout import spans
from rollstore.schema.renames import is_dropped
from rollstore.storage import aside, leases, renaming
from rollstore.storage.cleanup import VERSIONS_KEPT, clean, is_cluttered
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.index import by_fragment
from rollstore.storage.merging import merge_equal, unreferenced
from rollstore.storage.renamed import without_dropped
from rollstore.storage.rows import Rows
from rollstore.storage.shared import originals
from rollstore.storage.table import Table
from rollstore.storage.version import REFERRED

TIER = 8  # This many fragments of about one size are merged into one.
SMALLEST_TIER_BYTES = 32 << 10
LARGE_BYTES = 128 << 20  # Writers leave fragments of this size alone.
MERGED_BYTES = 1 << 30
_SPARE_BYTES = 1 << 20
log = logging.getLogger("rollstore.compact")


def tidy(database: Database, tables: Sequence[Table]) -> None:
    """Merge and clean up what is due after a commit, unless another process is doing so."""
    due = [table for table in tables if _due(table.latest()) or is_cluttered(table)]
    if not due:
        return
    with reported(f"tidy {database.folder.uri}"), database.folder.lock("upkeep", wait=False) as is_free:
        for table in due if is_free else ():
            while _due(table.latest()) and _merge(database, table, _due):
                pass  # A merged fragment may fill the next tier.
            if is_cluttered(table):
                clean(database, table, VERSIONS_KEPT)


def compact(database: Database, merge: bool = True) -> None:
    """Free all space that no tag, snapshot or writer needs. With `merge`, also leave as few fragments as can be."""
    with reported(f"compact {database.folder.uri}"), database.folder.lock("upkeep"):
        _delete_unreferenced(database)
        merge_equal(database)
        for table in database.tables():
            clean(database, table, 1)  # This comes first in case the disk is nearly full.
            plan = _everything if merge else _due
            for _ in range(3):
                if _merge(database, table, plan):
                    break
            else:
                with database.folder.lock():  # Deletes kept getting in the way, so they are made to wait.
                    _merge(database, table, plan)
            if table is database.episodes:
                renaming.forget_dropped(database)
            clean(database, table, 1)
        _name_holders(database)


def _name_holders(database: Database) -> None:
    latest = {name: rows.version for name, rows in database.latest().items()}
    claims = leases.read(database.folder)
    holders = {claim.holder for claim in claims if not (claim.versions or {}).items() <= latest.items()}
    for holder in sorted(holders):
        log.info(f"{holder} has an older snapshot open, whose files stay until it lets go")


def drop_replaced(database: Database, table: Table) -> None:
    """Keep no spare versions of a table that is rewritten in large parts, as priorities are at every save."""
    rows, folder = table.latest(), database.folder
    live = sum(map(rows.size, rows.fragments))
    if live > _SPARE_BYTES and not folder.replaced_seconds:
        with reported(f"tidy {folder.uri}"), folder.lock("upkeep", wait=False) as is_free:
            if is_free and sum(entry.size for entry in folder.files(f"{table.home}/data").values()) > 1.5 * live:
                clean(database, table, 1)


def _live_bytes(rows: Rows, number: int) -> int:
    fragment = rows.fragments[number]
    return int(rows.size(number) * fragment.num_rows // fragment.physical_rows)


def _due(rows: Rows) -> list[list[int]]:
    """Groups to merge: full tiers, which rewrite a row only a few times in its life, and mostly deleted fragments."""
    tiers, sparse = defaultdict(list), []
    for number, fragment in rows.fragments.items():
        size = _live_bytes(rows, number)
        if fragment.num_rows * 2 < fragment.physical_rows:
            sparse.append(number)
        elif size < LARGE_BYTES:
            tiers[int(math.log(max(size / SMALLEST_TIER_BYTES, 1), TIER))].append(number)
    return [group for group in tiers.values() if len(group) >= TIER] + _grouped(rows, sparse)


def _everything(rows: Rows) -> list[list[int]]:
    thinned = {number for number, fragment in rows.fragments.items() if fragment.num_deletions}
    thinned |= renaming.holding_dropped(rows)
    chosen = [number for number in rows.fragments if number in thinned or rows.size(number) < MERGED_BYTES // 2]
    return [group for group in _grouped(rows, chosen) if len(group) > 1 or group[0] in thinned]


def _grouped(rows: Rows, numbers: list[int]) -> list[list[int]]:
    sizes = np.array([_live_bytes(rows, number) for number in numbers], np.int64)
    return [numbers[span] for span in spans(sizes, MERGED_BYTES)]


def _merge(database: Database, table: Table, plan: Callable[[Rows], list[list[int]]]) -> bool:
    """False if a planned group changed while it was being rewritten."""
    rows = table.latest()  # Only the holder of the upkeep lock removes files, so this needs no lease.
    rewritten = [rewrite(database, table, rows, group) for group in plan(rows)]
    return all(rewritten)


def rewrite(database: Database, table: Table, rows: Rows, group: list[int]) -> bool:
    """Replace fragments by one with their live rows in id order. False if they changed meanwhile."""
    index = rows.index_of(group)
    columns = [name for name in rows.schema.names if rows.written(name, by_fragment(index.addresses))]
    schema = pa.schema([rows.schema.field(name) for name in columns if not is_dropped(name)])
    staged = table.stage_parts(schema, map(without_dropped, rows.checked_batches(index.addresses)), rows)
    with database.folder.lock():
        now = table.latest()
        if all(now.keys.get(number) == rows.keys[number] for number in group):
            table.commit(staged, drop=group)
            return True
    table.remove_staged(staged)
    return False


def _delete_unreferenced(database: Database) -> None:
    """Delete the chunks and shared values that no episode refers to, and the annotations of deleted episodes.

    Older versions keep theirs, since a tag or a lease pins every table at once.
    """
    with database.folder.lock():
        version = database.version()
        floors = [claim.chunk for claim in leases.read(database.folder) if claim.chunk is not None]
    kept = {name: np.array(ids, np.int64) for name, ids in aside.spared(database.folder).items()}
    for name in version.tables.keys() & REFERRED:
        ids = version.tables[name].index.ids
        # A live writer may yet refer to any of its rows from its floor on.
        live = [ids[(ids >= floor) & (ids >> 32 == floor >> 32)] for floor in floors]
        kept[name] = np.concatenate([kept.get(name, ids[:0]), *live])
    unused = {name: ids for name, ids in unreferenced(version, kept).items() if len(ids)}
    if unused:  # A damaged id or reference would make something that is needed look unused.
        version.episodes.check(version.episodes.index.addresses)
    for name in unused:
        rows = version.tables[name]
        is_alias = originals(rows, rows.index.addresses) >= 0
        rows.check(np.union1d(rows.lookup(unused[name]), rows.index.addresses[is_alias]))
        database.table(name).delete(unused[name])
