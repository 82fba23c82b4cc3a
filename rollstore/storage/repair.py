"""Repairing a store without destroying anything, undoing that, and accepting another tool's edit."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import asdict

import numpy as np
import pyarrow as pa

from rollstore.schema.errors import InputError, StorageError, ranges
from rollstore.schema.field import CHECKSUM
from rollstore.schema.spelling import either
from rollstore.storage import aside, structure, upkeep
from rollstore.storage.checksums import with_checksums
from rollstore.storage.database import Database
from rollstore.storage.failures import is_damage, reported
from rollstore.storage.index import Index, by_fragment
from rollstore.storage.merging import unreferenced
from rollstore.storage.renamed import followed_rows
from rollstore.storage.rows import Rows, files_of
from rollstore.storage.table import Table
from rollstore.storage.verify import Damage, Findings, RowCheck, intact_in_file, readable, verify
from rollstore.storage.version import ANNOTATION, EPISODES, MEDIA, REFERRED
from rollstore.storage.widening import in_types

_ROWS_AT_ONCE = 256


def repair(database: Database) -> list[Damage]:
    """Restore the small files, then set aside the rows that are damaged. Returns what was found."""
    folder, home = database.folder, aside.new_folder()
    with reported(f"repair {folder.uri}"), folder.lock("upkeep"):  # The lock keeps rows where they were found.
        if replaced := [table.home for table in database.tables() if structure.is_replaced(table)]:
            raise StorageError(
                f"nothing was repaired, since another tool has written {replaced[0]} anew, or it was copied at another "
                f"time than the rest. {_how_to_accept()}"
            )
        if damage := [Damage([], problem) for problem in structure.problems(database)]:
            with folder.lock():
                structure.restore(database, home)
        check = RowCheck(database, database.version())
        _refuse_edits(check)
        if damage := damage + check.damage:
            with folder.lock():
                folder.write(f"{home}/report.json", json.dumps([asdict(each) for each in damage]).encode())
        if any(_touched(found) or found.lost for found in check.found.values()):
            _set_aside(database, check, home)
        return damage + check.tags()


def _refuse_edits(check: RowCheck) -> None:
    """Damage is local. A column that is gone, or a change to every episode, is somebody's edit."""
    episodes, dropped = check.found[EPISODES], sorted(name for found in check.found.values() for name in found.dropped)
    if dropped:
        raise StorageError(
            f"nothing was removed: another tool has dropped or renamed the column {dropped[0]!r}. {_how_to_accept()}"
        )
    if 1 < len(episodes.failing) == episodes.rows.dataset.count_rows() and not episodes.unmapped:
        raise StorageError(
            "nothing was removed: every episode fails its checksum. If no other tool has edited the table, that is "
            f"damage, and only a backup mends it. {_how_to_accept()}"
        )


def _set_aside(database: Database, check: RowCheck, home: str) -> None:
    """Keep the files and what it takes to undo this. Only then take the bad rows out of the tables."""
    folder, removals = database.folder, {}
    for name, found in check.found.items():
        table, rows = database.table(name), found.rows
        if touched := _touched(found) | found.lost.keys():
            files = [f"{table.home}/{file}" for number in touched for file in files_of(rows.fragments[number])]
            # Files from before a merge may still hold intact what the merged one has lost.
            earlier = folder.files(f"{table.home}/data").keys() - {f"{table.home}/{file}" for file in rows.files}
            for file in {*files, *earlier, table.manifests()[rows.version]}:
                folder.copy(file, f"{home}/{file}")
            folder.sync(folder.files(home))
        # Until it is known what the removal leaves without an episode, everything is spared.
        spared = [] if name == EPISODES else np.concatenate(found.seen).tolist()
        removals[name] = aside.Removal(rows.version, sorted(set(found.bad)), list(found.lost), spared)
    with folder.lock():
        aside.record(folder, home, removals)
    for name in sorted(check.found, key=lambda name: name != EPISODES):  # Episodes go before their chunks.
        _remove(database, database.table(name), check.found[name])
    for name, ids in unreferenced(database.version()).items():
        if name in removals:
            removals[name] = removals[name]._replace(spared=ids.tolist())
    with folder.lock():
        aside.record(folder, home, removals)


def _touched(found: Findings) -> set[int]:
    return {address >> 32 for address in found.bad} | found.unmapped


def _remove(database: Database, table: Table, found: Findings) -> None:
    bad = np.unique(np.array(found.bad, np.int64))
    with database.folder.lock():
        present = table.latest().fragments.keys()
        if len(bad) or found.lost:
            table.commit(drop=found.lost.keys() & present, delete=bad[np.isin(bad >> 32, list(present))])
        if group := sorted(_touched(found) & table.latest().fragments.keys()):
            upkeep.rewrite(database, table, table.latest(), group)


def undo(database: Database) -> list[Damage]:
    """Put back the rows that the last repair took out, as they were. Returns the damage that the store has then."""
    folder = database.folder
    with reported(f"undo the repair of {folder.uri}"), folder.lock("upkeep"):
        if not (repairs := aside.repairs(folder)):
            raise InputError(f"no repair of {folder.uri} has removed anything that could be put back")
        home, removals = repairs.popitem()
        left = []
        for name in sorted(removals, key=lambda name: name not in REFERRED):  # They come before their episodes.
            removal = removals[name]
            if removal.rows or removal.fragments:
                rows = Table(folder, f"{home}/{name}").at(removal.version)
                left += _put_back(database.table(name), rows, removal)
            if left and name in REFERRED:
                break  # Episodes would come back without their frames or values.
        if not left:
            folder.remove(f"{home}/undo.json")
    advice = "cannot be read, so rows are not back; put a sound copy in its place, and undo again"
    return [Damage([], f"{file} {advice}") for file in left] + verify(database)


def _put_back(table: Table, rows: Rows, removal: aside.Removal) -> list[str]:
    """Returns the files of which some rows could not be read."""
    addresses, left = np.array(removal.rows, np.int64), []
    for number in sorted({*(addresses >> 32).tolist(), *removal.fragments}):
        file = f"{rows.home}/{files_of(rows.fragments[number])[0]}"
        _take_restored(table, rows, number)
        try:
            index = rows.read_index([number])
        except StorageError as error:
            if not is_damage(error):
                raise
            left.append(file)
            continue
        index = index if number in removal.fragments else index.take(np.isin(index.addresses, addresses))
        with table.folder.lock():
            index = index.take(table.latest().lookup(index.ids) < 0)
            renames, since = table.latest().renames, len(rows.renames)
            parts = ((at, followed_rows(part, renames, since)) for at, part in _tables(rows, index))
            if len(_append(table, parts)) < len(index.ids):
                left.append(file)
    return left


def _take_restored(table: Table, kept: Rows, number: int) -> None:
    """A file that was missing or cut short may be whole again in its own place, as when a copy is resumed."""
    for file in kept.fragments[number].files:
        own, aside_name = (f"{home}/data/{file.path}" for home in (table.home, kept.home))
        sizes = [entry and entry.size for entry in map(table.folder.stat, (own, aside_name))]
        if sizes[0] and sizes[0] == file.file_size_bytes != sizes[1]:
            table.folder.remove(aside_name)
            table.folder.copy(own, aside_name)


def _tables(rows: Rows, index: Index) -> Iterable[tuple[np.ndarray, pa.Table]]:
    for start in range(0, len(index.ids), _ROWS_AT_ONCE):
        for part in readable(rows, index.take(slice(start, start + _ROWS_AT_ONCE))):
            yield part.rows.addresses, part.table


def _append(table: Table, parts: Iterable[tuple[np.ndarray, pa.Table]], replacing: bool = False) -> np.ndarray:
    """Commit rows, and return the addresses that they came from. replacing: those are this table's, and go."""
    staged, sources = [], [np.zeros(0, np.int64)]
    for addresses, part in parts:
        schema = table.latest().schema
        if gone := [name for name in part.column_names if name not in schema.names]:
            raise StorageError(f"cannot put rows back into {table.uri}: its column {gone[0]!r} has been dropped since")
        if any(field not in list(schema) for field in part.schema):  # A column has been widened since.
            part = in_types(part, pa.schema(map(schema.field, part.column_names)))
        staged += table.stage(part)
        sources.append(addresses)
    addresses = np.concatenate(sources)
    if staged:
        table.commit(staged, delete=addresses if replacing else addresses[:0])
    return addresses


def accept(database: Database) -> list[Damage]:
    """Take another tool's edits as right: rows that read, but fail their checksums, get new ones.

    Returns the damage that is left.
    """
    accepted = []
    with reported(f"accept the edits of {database.folder.uri}"), database.folder.lock("upkeep"):
        with database.folder.lock():
            for table in database.tables():
                is_dropped = table.name.startswith(ANNOTATION) and not database.folder.files(table.home)
                if is_dropped or structure.is_replaced(table):
                    structure.forget_copies(table)
        for name, found in RowCheck(database, database.version()).found.items():
            if found.failing and name != MEDIA:
                with database.folder.lock():
                    rows = database.table(name).latest()
                    index = rows.index_of(rows.fragments.keys() - found.lost.keys())
                    index = _edited(rows, index.take(np.isin(index.addresses, found.failing)))
                    parts = ((at, _resealed(part)) for at, part in _tables(rows, index))
                    is_done = np.isin(index.addresses, _append(database.table(name), parts, replacing=True))
                if is_done.any():
                    accepted.append(f"ids {ranges(sorted(index.ids[is_done].tolist()))} in {rows.home}")
    if accepted:
        warnings.warn(f"these now pass as they read, whatever has changed them: {'; '.join(accepted)}", stacklevel=3)
    return verify(database)


def _edited(rows: Rows, failing: Index) -> Index:
    """Those of some rows whose checksums fail that are not known to be damaged."""
    is_edited = np.ones(len(failing.ids), bool)
    for number, members in by_fragment(failing.addresses).items():
        if rows.dropped_columns(number):
            is_edited[members] = intact_in_file(rows, number, failing.addresses[members])
    return failing.take(is_edited)


def _resealed(rows: pa.Table) -> pa.Table:
    return with_checksums(rows.drop_columns(CHECKSUM.name)).select(rows.column_names)


def _how_to_accept() -> str:
    return "To take the table as it is: " + either("verify(accept=True)", "`rollstore verify --accept`")
