"""An annotation's table: `id`, the value and `checksum`, one row for each annotated episode."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import build_column
from rollstore.schema.errors import StorageError
from rollstore.schema.field import ID, Spec
from rollstore.storage import upkeep
from rollstore.storage.checksums import with_checksums
from rollstore.storage.database import Database
from rollstore.storage.origin import Origin
from rollstore.storage.rows import Rows
from rollstore.storage.version import Version


def stored(database: Database, name: str) -> Rows | None:
    table = database.annotation(name)
    return table.latest() if table.exists() else None


def latest(database: Database) -> Version:
    """Call with the commit lock held, under which it needs no lease."""
    origin = Origin(database.folder, database.confirm_identity(), None, {}, None)
    return Version(database.latest(), origin)


def tidy(database: Database, name: str) -> None:
    """Call without the commit lock. The annotation is stored by now, so a failure here is only a warning."""
    try:
        if stored(database, name):
            upkeep.tidy(database, [database.annotation(name)])
            upkeep.drop_replaced(database, database.annotation(name))
    except StorageError as error:
        warnings.warn(f"{error}; nothing is lost", stacklevel=4)


def put(database: Database, spec: Spec, ids: np.ndarray, values: Sequence[Any], replace: bool = False) -> None:
    """Set the values of some episodes in one commit. None removes one. Call with the commit lock held.

    replace: these are all of the values, and the type may change.
    """
    kept = [at for at in np.argsort(ids).tolist() if values[at] is not None]
    columns = [pa.array(ids[kept]), build_column(spec, [values[at] for at in kept])]
    data = with_checksums(pa.Table.from_arrays(columns, schema=pa.schema([ID.to_arrow(), spec.to_arrow()])))
    table = database.annotation(spec.name)
    table.create(data.schema)
    if replace:
        table.replace(data)
    else:
        old = table.latest().lookup(ids)
        table.commit(table.stage(data) if kept else [], delete=old[old >= 0])
