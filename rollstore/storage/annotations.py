"""An annotation's table: `id`, the value and `checksum`, one row for each annotated episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import build_column
from rollstore.schema.field import ID, Spec
from rollstore.storage.checksums import with_checksums
from rollstore.storage.database import Database
from rollstore.storage.rows import Rows


def stored(database: Database, name: str) -> Rows | None:
    table = database.annotation(name)
    return table.latest() if table.manifests() else None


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
        old = table.latest().index.lookup(ids)
        table.commit(table.stage(data) if kept else [], delete=old[old >= 0])
