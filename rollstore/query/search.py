"""Finding episodes by the words in their text, or by their embeddings."""

import hashlib
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, RAW, TEXT, is_float
from rollstore.schema.layout import find
from rollstore.storage.rows import Index
from rollstore.storage.version import Version

_BLOCK = 1024
# Thai, Japanese and Chinese put no spaces between words, so each character counts as one.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
# What JSON adds to a list of messages: escapes, which would stick to the next word, and the keys.
_JSON = re.compile(r'\\[nrt]|"role": "\w+", |"(?:content|type|text)": ')


def _spaced(text: str) -> str:
    return text if text.isascii() else _UNSPACED.sub(r" \g<0> ", text)


def _text(selection: Selection, names: list[str], position: int) -> str:
    columns = [selection.columns[name] for name in names if name in selection.columns]
    columns = [each.values if isinstance(each, SparseColumn) else each for each in columns]  # the texts that exist
    texts = dict.fromkeys(text for each in columns for text in each.run(position, 0, max(each.counts[position], 0)))
    return "\n".join(_JSON.sub(" ", text) if text.startswith('[{"') else text for text in texts)


def by_text(version: Version, among: Index, words: str, limit: int) -> pa.Table:
    from rollstore.storage import text_index  # LanceDB takes two seconds to load

    if not isinstance(words, str) or not words.strip():
        raise InputError("give some words to search for")
    names = [name for name, spec in version.specs.items() if spec.codec == TEXT and name not in BUILTIN]
    if not names:
        raise InputError("the store has no text to search: no task, prompt, messages or other text")
    everything = version.episodes.index
    selection = load(version, everything, ["created_at", *names])
    stamps = selection.scalars("created_at").view(np.int64) + selection.ids * 0x5851F42D4C957F2D
    annotated = [name for name in names if name in version.annotations and name in selection.columns]
    is_annotated = sum(version.annotations[name].lookup(selection.ids) >= 0 for name in annotated)
    for position in np.flatnonzero(is_annotated).tolist():
        digest = hashlib.sha256(_text(selection, annotated, position).encode()).digest()
        stamps[position] ^= int.from_bytes(digest[:7])

    def read(positions: np.ndarray) -> Iterator[pa.RecordBatch]:
        for start in range(0, len(positions), _BLOCK):
            block = positions[start : start + _BLOCK]
            texts = [_spaced(_text(selection, names, at)) for at in block]
            yield pa.record_batch([stamps[block], texts], schema=text_index.TEXTS)

    passed_over = len(everything.ids) - len(among.ids)
    found = text_index.search(version.episodes.uri, stamps, read, _spaced(words), limit + passed_over)
    order = np.argsort(stamps)
    at = find(stamps[order], found["stamp"].to_numpy())
    positions, scores = order[at[at >= 0]], found["score"].to_numpy()[at >= 0]
    best = np.lexsort((positions, -scores))
    best = best[np.isin(selection.ids[positions[best]], among.ids)][:limit]
    excerpts = [_excerpt(_text(selection, names, position), words) for position in positions[best]]
    ids = selection.ids[positions[best]]
    return pa.table({"id": ids, "score": scores[best], "text": pa.array(excerpts, pa.string())})


def _excerpt(text: str, words: str) -> str:
    text = " ".join(text.split())
    found = (re.search(re.escape(each), text, re.IGNORECASE) for each in (words, *words.split()))
    start = max(next((match.start() for match in found if match), 0) - 20, 0)
    return "…" * bool(start) + text[start : start + 160] + "…" * (start + 160 < len(text))


def by_example(version: Version, among: Index, episode: Index, name: str | None, limit: int) -> pa.Table:
    attributes = [spec for spec in version.specs.values() if (spec.axis, spec.codec) == (EPISODE, RAW)]
    vectors = [spec.name for spec in attributes if len(spec.shape) == 1 and is_float(spec.numpy)]
    name = name or ("embedding" if "embedding" in vectors else vectors[0] if len(vectors) == 1 else None)
    if name is None or name not in vectors:
        choose = f"choose one of {', '.join(vectors)} with --embedding"
        have = choose if vectors else "store.annotate(..., axis='episode') adds one"
        raise InputError(f"finding similar episodes needs an embedding, one float vector an episode: {have}")
    vector = load(version, episode, [name]).value(name, 0)
    if vector is None or not _is_usable(vector := vector.astype(np.float64)):
        raise InputError(f"episode {episode.ids[0]} has no {name!r}, or one that is zero or not finite")
    others = load(version, among.take(among.ids != episode.ids[0]), [name])
    column = others.column(name)
    having, scores = np.flatnonzero(column.counts > 0), np.full(len(others), np.nan, np.float32)
    for start in range(0, len(having), _BLOCK):
        block = having[start : start + _BLOCK]
        values = np.concatenate([column.run(at, 0, 1) for at in block]).astype(np.float64)
        block, values = block[_is_usable(values)], values[_is_usable(values)]
        scores[block] = values @ vector / np.linalg.norm(values, axis=1) / np.linalg.norm(vector)
    column.check()
    best = np.argsort(-scores, kind="stable")[: min(limit, np.isfinite(scores).sum())]
    return pa.table({"id": others.ids[best], "score": scores[best]})


def _is_usable(vectors: np.ndarray) -> np.ndarray:
    return np.isfinite(vectors).all(-1) & vectors.any(-1)
