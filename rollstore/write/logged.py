"""Episodes as a write-ahead log takes them: as columns, in a record, and at last as a table.

Arrow costs much for each call and little for each row, so it is used once for a segment and not for each record.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollstore.schema.layout import starts_of


class Episodes(NamedTuple):
    """columns: a list with a value for each episode, or for a step field one array with their entries end to end."""

    lengths: list[int]
    columns: dict[str, Any]


def stamped(episodes: Episodes) -> Episodes:
    lengths, columns = episodes
    return Episodes(lengths, columns | {"created_at": [time.time_ns() // 1000] * len(lengths)})


def encoded(parts: Sequence[Episodes]) -> tuple[list[dict[str, Any]], bytes]:
    """What a record says of them, in which an array is named by its dtype, and its body: the arrays end to end."""
    said, arrays = [], list[Any]()
    for lengths, columns in parts:
        own = {name: value for name, value in columns.items() if type(value) is np.ndarray}
        said.append({"lengths": lengths, "columns": columns | {name: each.dtype.str for name, each in own.items()}})
        arrays += own.values()
    return said, b"".join(arrays)


def decoded(said: Sequence[dict[str, Any]], body: bytes) -> Iterator[Episodes]:
    at = 0
    for part in said:
        lengths, columns = part["lengths"], dict(part["columns"])
        for name, value in part["columns"].items():
            if isinstance(value, str):
                columns[name] = np.frombuffer(body, value, sum(lengths), at)
                at += columns[name].nbytes
        yield Episodes(lengths, columns)


def table_of(parts: Sequence[Episodes], ids: Sequence[int], schema: pa.Schema) -> pa.Table:
    """A column that some of them lack is NULL there."""
    lengths = np.array([length for part in parts for length in part.lengths], np.int64)
    unset = pa.array(np.zeros(len(lengths), bool))
    arrays = {"id": pa.array(ids, pa.int64()), "length": pa.array(lengths), "terminated": unset, "truncated": unset}
    for name in dict.fromkeys(name for part in parts for name in part.columns):
        given = [part.columns[name] for part in parts if name in part.columns]
        if isinstance(given[0], np.ndarray):
            has = np.repeat([name in part.columns for part in parts], [len(part.lengths) for part in parts])
            entries = np.concatenate(given).view(np.uint8 if given[0].dtype == bool else given[0].dtype)
            offsets = pa.array(starts_of(lengths * has))
            arrays[name] = pa.LargeListArray.from_arrays(offsets, pa.array(entries), mask=pa.array(~has))
        else:
            values = (part.columns.get(name) or [None] * len(part.lengths) for part in parts)
            arrays[name] = pa.array(list(itertools.chain.from_iterable(values)), schema.field(name).type)
    return pa.Table.from_arrays(list(arrays.values()), schema=pa.schema(map(schema.field, arrays)))
