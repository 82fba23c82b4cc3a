"""An annotation's table: a row for each annotated episode, with `id`, the value, `checksum` and perhaps spans."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import build_column
from rollstore.schema.errors import StorageError
from rollstore.schema.field import CHECKSUM, ID, Spec
from rollstore.schema.sparse import Sparse
from rollstore.storage import marker, trims, upkeep
from rollstore.storage.checksums import with_checksums
from rollstore.storage.database import Database
from rollstore.storage.origin import Origin
from rollstore.storage.table import Table
from rollstore.storage.version import Version


def is_annotated(version: Version, name: str, ids: np.ndarray) -> np.ndarray:
    """Which of these episodes have an annotation that has this name, or had it before a rename."""
    renames, found = version.episodes.renames, np.zeros(len(ids), bool)
    for present in {renames.followed(name, since) for since in range(len(renames) + 1)} & version.annotations.keys():
        found |= version.annotations[present].lookup(ids) >= 0
    return found


def _table(database: Database, name: str) -> Table:
    return database.annotation(database.episodes.latest().renames.stored(name))


def latest(database: Database) -> Version:
    """Call with the commit lock held, under which it needs no lease."""
    origin = Origin(database.folder, database.confirm_identity(), None, {}, None)
    return Version(database.latest(), origin)


def tidy(database: Database, name: str) -> None:
    """Call without the commit lock. The annotation is stored by now, so a failure here is only a warning."""
    try:
        if (table := _table(database, name)).exists():
            upkeep.tidy(database, [table])
            upkeep.drop_replaced(database, table)
    except StorageError as error:
        warnings.warn(f"{error}; nothing is lost", stacklevel=4)


def put(database: Database, spec: Spec, ids: np.ndarray, values: Sequence[Any], replace: bool = False) -> None:
    """Set the values of some episodes in one commit. None removes one. Call with the commit lock held.

    replace: these are all of the values, and the type may change.
    """
    spec = database.episodes.latest().renames.stored_spec(spec)
    kept = [at for at in np.argsort(ids).tolist() if values[at] is not None]
    rows = [values[at] for at in kept]
    columns = {ID: pa.array(ids[kept])}
    columns[spec] = build_column(spec, [row.values if isinstance(row, Sparse) else row for row in rows])
    if any(isinstance(row, Sparse) for row in rows):
        columns[spec.spans] = build_column(spec.spans, [row.spans if isinstance(row, Sparse) else None for row in rows])
    data = with_checksums(pa.table(list(columns.values()), schema=pa.schema([each.to_arrow() for each in columns])))
    data = data.select([ID.name, spec.name, CHECKSUM.name, *data.column_names[2:-1]])  # Spans may be added later.
    marker.require(database.folder, max(each.format_version for each in columns))
    table = database.annotation(spec.name)
    table.create(data.schema)
    if not replace and spec.spans in columns and spec.spans.name not in table.latest().specs:
        table.add_columns([spec.spans])
    if replace:
        table.replace(data)
    else:
        old = table.latest().lookup(ids)
        table.commit(table.stage(data) if kept else [], delete=old[old >= 0])
    trims.give_way(database.table(trims.TRIMS), spec.name, ids)
