"""LanceDB's full-text index of a store's text, which is kept in the cache and not in the store.

So searching works on a read-only store or a tag, and an index never takes part in a commit.
"""

import os
import shutil
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import lancedb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lancedb.index import FTS
from lancedb.query import FullTextOperator, MatchQuery

from rollstore.storage import cache
from rollstore.storage.backends.folder import Folder
from rollstore.storage.failures import reported

TEXTS = pa.schema([("stamp", pa.int64()), ("text", pa.large_string())])
# The index's name changes whenever its settings or its texts' form do, so that one built with others is built again.
_INDEX = "words_3"
_LONGEST_WORD = 1024  # bytes. Lance drops longer words, and by default even a hash.
_WORDS = {"remove_stop_words": False, "max_token_length": _LONGEST_WORD}
_BATCH_ROWS = 256
Reader = Callable[[np.ndarray], Iterable[pa.RecordBatch]]


class Query(NamedTuple):
    words: str  # empty if there are only phrases
    phrases: list[str]
    limit: int


def terms(text: str) -> set[str]:
    """A text's words as the index has them: in lower case, and without accents and endings."""
    return {token.text for token in lancedb.tokenize(text, **_WORDS)}


def search(key: str, stamps: np.ndarray, read: Reader, query: Query) -> pa.Table:
    """`stamp` and `score` of the best rows that have all the words and phrases.

    stamps: for each episode, a number that changes with its text. read: the rows at some positions of `stamps`.
    """
    folder = Folder(os.path.join(cache.folder(), "search", cache.name_of(key)))
    with reported(f"search, with an index in {folder.uri}"):
        folder.prepare()
        with folder.lock():
            with suppress(Exception):
                return _update_and_search(folder, stamps, read, query)
            shutil.rmtree(folder.path("texts.lance"), ignore_errors=True)  # It is outdated, or spoilt by a crash.
            return _update_and_search(folder, stamps, read, query)


def _update_and_search(folder: Folder, stamps: np.ndarray, read: Reader, query: Query) -> pa.Table:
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
        table.create_index("text", config=FTS(**_WORDS), name=_INDEX)
    # Rows of deleted or relabelled episodes stay, since a tag may want them, and the caller leaves them out.
    holding = (
        _with_phrases(table.to_lance().to_batches(batch_size=_BATCH_ROWS), query.phrases) if query.phrases else None
    )
    if holding is not None and not query.words:
        return holding
    ranked = table.search(MatchQuery(query.words, "text", operator=FullTextOperator.AND)).select(["stamp", "_score"])
    found = ranked.limit(query.limit + int((~np.isin(known, stamps)).sum())).to_arrow()
    found = found.select(["stamp", "_score"]).rename_columns(["stamp", "score"])
    return found if holding is None else found.filter(np.isin(found["stamp"], holding["stamp"]))


def _with_phrases(batches: Iterable[pa.RecordBatch], phrases: list[str]) -> pa.Table:
    """The score is how often they occur. An index of words knows no punctuation, so this reads the texts."""
    found = [pa.table({"stamp": np.zeros(0, np.int64), "score": np.zeros(0, np.float32)})]
    for batch in batches:
        counts = np.stack([pc.count_substring(batch["text"], phrase, ignore_case=True) for phrase in phrases])
        scored = pa.table({"stamp": batch["stamp"], "score": counts.sum(0, np.float32)})
        found.append(scored.filter(counts.all(0)))
    return pa.concat_tables(found)
