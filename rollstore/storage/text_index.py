"""LanceDB's full-text index of a store's text, which is kept in the cache and not in the store.

So searching works on a read-only store or a tag, and an index never takes part in a commit.
"""

import os
import shutil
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
# The index's name changes whenever its settings do, so that one built with others is built again.
_INDEX = "words_2"
_LONGEST_WORD = 1024  # bytes. Lance drops longer words, and by default even a hash.
Reader = Callable[[np.ndarray], Iterable[pa.RecordBatch]]


def search(key: str, stamps: np.ndarray, read: Reader, words: str, limit: int) -> pa.Table:
    """`stamp` and `score` of the best rows that have all the words.

    stamps: for each episode, a number that changes with its text. read: the rows at some positions of `stamps`.
    """
    folder = Folder(os.path.join(cache.folder(), "search", cache.name_of(key)))
    with reported(f"search, with an index in {folder.uri}"):
        folder.prepare()
        with folder.lock():
            with suppress(Exception):
                return _update_and_search(folder, stamps, read, words, limit)
            shutil.rmtree(folder.path("texts.lance"), ignore_errors=True)  # It is outdated, or spoilt by a crash.
            return _update_and_search(folder, stamps, read, words, limit)


def _update_and_search(folder: Folder, stamps: np.ndarray, read: Reader, words: str, limit: int) -> pa.Table:
    table = lancedb.connect(folder.uri).create_table("texts", schema=TEXTS, exist_ok=True)
    if any(index.name != _INDEX for index in table.list_indices()):
        raise LookupError("the index was built with other settings")
    known = table.to_lance().to_table(["stamp"])["stamp"].to_numpy()
    if len(new := np.flatnonzero(~np.isin(stamps, known))):
        table.add(pa.RecordBatchReader.from_batches(TEXTS, read(new)))
        if table.list_indices():
            with warnings.catch_warnings(action="ignore"):  # It warns of other readers, whom the lock keeps out.
                table.optimize(cleanup_older_than=timedelta(0))
    if not table.list_indices():
        table.create_index("text", config=FTS(remove_stop_words=False, max_token_length=_LONGEST_WORD), name=_INDEX)
    # Rows of deleted or relabelled episodes stay, since a tag may want them, and the caller leaves them out.
    query = table.search(MatchQuery(words, "text", operator=FullTextOperator.AND)).select(["stamp", "_score"])
    found = query.limit(limit + int((~np.isin(known, stamps)).sum())).to_arrow()
    return found.select(["stamp", "_score"]).rename_columns(["stamp", "score"])
