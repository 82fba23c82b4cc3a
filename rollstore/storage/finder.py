"""LanceDB's full-text and vector search, over tables that are derived from a store and kept outside it.

So searching works on a read-only store or a tag, and an index never takes part in a commit.
"""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import FTS
from lancedb.query import FullTextOperator, MatchQuery

from rollstore.storage import cache
from rollstore.storage.backends.folder import Folder
from rollstore.storage.failures import reported

TEXTS = pa.schema([("stamp", pa.int64()), ("text", pa.large_string())])


def by_text(
    key: str, stamps: np.ndarray, read: Callable[[np.ndarray], Iterable[pa.RecordBatch]], words: str, limit: int
) -> pa.Table:
    """`stamp` and `score` of the best rows that have all the words.

    stamps: for each episode, a number that changes with its text. read: the rows at some positions of `stamps`.
    """
    folder = Folder(os.path.join(cache.folder(), "search", cache.name_of(key)))
    with reported(f"search, with an index in {folder.uri}"):
        folder.prepare()
        with folder.lock():
            with suppress(Exception):
                return _by_text(folder, stamps, read, words, limit)
            shutil.rmtree(folder.path("texts.lance"), ignore_errors=True)  # it is not synced, so a crash can spoil it
            return _by_text(folder, stamps, read, words, limit)


def _by_text(
    folder: Folder, stamps: np.ndarray, read: Callable[[np.ndarray], Iterable[pa.RecordBatch]], words: str, limit: int
) -> pa.Table:
    table = lancedb.connect(folder.uri).create_table("texts", schema=TEXTS, exist_ok=True)
    known = table.to_lance().to_table(["stamp"])["stamp"].to_numpy()
    if len(new := np.flatnonzero(~np.isin(stamps, known))):
        table.add(pa.RecordBatchReader.from_batches(TEXTS, read(new)))
        if table.list_indices():
            with warnings.catch_warnings(action="ignore"):  # about other readers, whom the lock keeps out
                table.optimize(cleanup_older_than=timedelta(0))
    if not table.list_indices():
        table.create_index("text", config=FTS(remove_stop_words=False))
    # Rows of deleted or relabelled episodes stay, since a tag may want them, and the caller leaves them out.
    query = table.search(MatchQuery(words, "text", operator=FullTextOperator.AND)).select(["stamp", "_score"])
    found = query.limit(limit + int((~np.isin(known, stamps)).sum())).to_arrow()
    return found.select(["stamp", "_score"]).rename_columns(["stamp", "score"])


def by_vector(blocks: Iterable[tuple[np.ndarray, np.ndarray]], vector: np.ndarray, limit: int) -> pa.Table:
    """`id` and `score`, the cosine similarity, of the nearest among blocks of ids and their vectors."""
    schema = pa.schema([("id", pa.int64()), ("vector", pa.list_(pa.float32(), len(vector)))])
    batches = (
        pa.record_batch([ids, pa.FixedSizeListArray.from_arrays(values.reshape(-1), len(vector))], schema=schema)
        for ids, values in blocks
    )
    with reported("search"), tempfile.TemporaryDirectory(prefix="rollstore-") as scratch:
        table = lancedb.connect(scratch).create_table("vectors", schema=schema)
        table.add(pa.RecordBatchReader.from_batches(schema, batches))
        found = table.search(vector).distance_type("cosine").select(["id", "_distance"]).limit(limit).to_arrow()
    return pa.table({"id": found["id"], "score": 1 - found["_distance"].to_numpy()})
