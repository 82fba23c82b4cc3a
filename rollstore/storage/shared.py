"""Reading what is stored once: the values of shared fields, and the chunks of frames.

An episode refers to such a row by its id. Where a compaction has found two rows equal, one of them has become an
**alias**, which holds only the other's id. So no episode is written again, and a live writer's ids stay good.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import one_array
from rollstore.schema.field import CHECKSUM, EPISODE, ID, PRIVATE, RAW, REFERENCES, Spec
from rollstore.schema.renames import is_dropped
from rollstore.storage.rows import Rows

SAME_AS = Spec(f"{PRIVATE}same_as", EPISODE, RAW, "int64")
SHARED_SCHEMA = pa.schema([spec.to_arrow() for spec in (ID, SAME_AS, CHECKSUM)])


def shared_names(episodes: Rows) -> list[str]:
    references = (name for name in episodes.specs if name.startswith(REFERENCES) and not is_dropped(name))
    return [name.removeprefix(REFERENCES) for name in references]


def overlaid_specs(episodes: Rows, shared: Rows | None, annotated: Mapping[str, Spec]) -> dict[str, Spec]:
    """The columns of all tables. A widening commits the annotation, then the shared values, and then the episodes."""
    specs = {name: spec for name, spec in (episodes.specs | dict(annotated)).items() if not is_dropped(name)}
    for name in specs.keys() & shared_names(episodes):
        stored = shared.specs.get(name, specs[name]) if shared and name not in annotated else specs[name]
        specs[name] = replace(specs[name] if stored.same_type(specs[name]) else stored, is_shared=True)
    return specs


def ids_in(table: pa.Table, name: str) -> np.ndarray:
    """A column of ids, with -1 for NULL. A table without the column has only NULL."""
    return one_array(table[name]).fill_null(-1).to_numpy() if name in table.column_names else np.full(len(table), -1)


def originals(rows: Rows, addresses: np.ndarray) -> np.ndarray:
    """For each row that is an alias, the id that it stands for. -1 for the others."""
    if SAME_AS.name not in rows.specs or not rows.written(SAME_AS.name):
        return np.full(len(addresses), -1)
    return ids_in(rows.take(addresses, [SAME_AS.name]), SAME_AS.name)


def locate(rows: Rows, ids: np.ndarray) -> np.ndarray:
    """The address of the row that holds each id's content, and -1 where there is none."""
    addresses = rows.lookup(ids)
    others = originals(rows, addresses)
    if (is_alias := others >= 0).any():
        addresses[is_alias] = rows.lookup(others[is_alias])
    return addresses


def rows_behind(rows: Rows, owners: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every row that is read for some references, aliases included: the owner of each, and its address."""
    direct, final = rows.lookup(ids), locate(rows, ids)
    return np.append(owners, owners[direct != final]), np.append(direct, final[direct != final])
