"""Finding the chunks and shared values that no episode needs, and those that several writers have each stored."""

import hashlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import list_values, one_array
from rollstore.schema.field import CHECKSUM, ID
from rollstore.schema.layout import COUNT, find
from rollstore.schema.renames import is_dropped
from rollstore.storage.checks import pieces
from rollstore.storage.checksums import remainders, with_checksums
from rollstore.storage.database import Database
from rollstore.storage.index import Index
from rollstore.storage.pages import entry_bytes
from rollstore.storage.rows import Rows
from rollstore.storage.shared import SAME_AS, originals, shared_names
from rollstore.storage.table import Table
from rollstore.storage.version import ANNOTATION, MEDIA, REFERRED, SHARED, Version


def unreferenced(version: Version, kept: Mapping[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """By table, the ids of the rows that no episode needs. kept: more that must stay, with all that they need."""
    used = {name: version.episodes.index.ids for name in version.tables if name.startswith(ANNOTATION)}
    used |= {name: np.zeros(0, np.int64) for name in used if is_dropped(version.tables[name].schema.names[1])}
    used |= {MEDIA: _chunks_in_use(version)} | ({SHARED: _values_in_use(version)} if version.shared else {})
    unused = {}
    for name, ids in used.items():
        rows, ids = version.tables[name], np.union1d(ids, (kept or {}).get(name, ids[:0]))
        unused[name] = np.setdiff1d(rows.index.ids, np.append(ids, originals(rows, rows.index.lookup(ids))))
    return unused


def _chunks_in_use(version: Version) -> np.ndarray:
    episodes, found = version.episodes, [np.zeros(0, np.int64)]
    images = [spec for spec in episodes.specs.values() if spec.is_image and not is_dropped(spec.name)]
    for part in episodes.batches(episodes.index.addresses, [spec.name for spec in images]) if images else ():
        found += [np.unique(list_values(spec, one_array(part[spec.name]))[:, 0]) for spec in images]
    return np.concatenate(found)


def _values_in_use(version: Version) -> np.ndarray:
    addresses = version.episodes.index.addresses
    found = [np.unique(version.references(addresses, name)) for name in shared_names(version.episodes)]
    return np.concatenate([addresses[:0], *found])


def merge_equal(database: Database) -> None:
    """Keep one of each set of equal rows, and make the others its aliases. Call with the upkeep lock held.

    Aliases need format 2, so a store that shares no field keeps its chunks as they are.
    """
    for name in REFERRED if shared_names(database.episodes.latest()) else ():
        table = database.table(name)
        rows = table.latest()  # Others only add rows, so these stay where they are.
        same_as = originals(rows, rows.index.addresses)
        doubles, firsts = _doubles(rows, rows.index.take(same_as < 0))
        if len(doubles):
            moved = find(doubles, same_as)  # An alias never stands for another alias.
            ids = np.append(doubles, rows.index.ids[moved >= 0])
            rows.check(np.unique(rows.index.lookup(np.append(ids, firsts))))  # Damage must not replace a sound copy.
            _make_aliases(database, table, ids, np.append(firsts, firsts[moved[moved >= 0]]))


def _doubles(rows: Rows, index: Index) -> tuple[np.ndarray, np.ndarray]:
    """In order, the ids of the rows that equal an earlier one, and for each the id of the first such row."""
    # A checksum without the id's part tells most rows apart, so that only likely doubles are read.
    sums, has_checksum = remainders(rows.take(index.addresses, [ID.name, CHECKSUM.name]), len(index.ids))
    _, which, counts = np.unique(sums, return_inverse=True, return_counts=True)
    index = index.take((counts[which] > 1) & has_checksum)
    _, first, which = np.unique(_digests(rows, index.addresses), return_index=True, return_inverse=True)
    firsts = index.ids[first[which]]
    return index.ids[firsts != index.ids], firsts[firsts != index.ids]


def _digests(rows: Rows, addresses: np.ndarray) -> np.ndarray:
    """The SHA-256 of each row's one value, which is read a few MB at a time."""
    digests = np.zeros(len(addresses), "V32")
    for field in rows.schema:
        is_list = pa.types.is_large_list(field.type)
        if is_list or field.type in (pa.large_string(), pa.large_binary()):
            layout = rows.layout(field.name, addresses)
            width = entry_bytes(field.type.value_type) if is_list else 0
            for row in np.flatnonzero(layout.rows[:, COUNT] >= 0).tolist():
                digest = hashlib.sha256(field.name.encode() + b"\0")
                for content in pieces(layout, width, is_list, row):
                    digest.update(content)
                digests[row] = digest.digest()
    return digests


def _make_aliases(database: Database, table: Table, ids: np.ndarray, same_as: np.ndarray) -> None:
    order = np.argsort(ids)
    aliases = pa.table([ids[order], same_as[order]], schema=pa.schema([ID.to_arrow(), SAME_AS.to_arrow()]))
    with database.writing():
        if SAME_AS.name not in table.latest().specs:
            table.add_columns([SAME_AS])
        table.commit(table.stage(with_checksums(aliases)), delete=table.latest().lookup(ids))
