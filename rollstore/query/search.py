"""Finding episodes by the words in their text, or by their embeddings."""

import hashlib
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rollstore.read.loading import build_snapshot
from rollstore.read.snapshot import Snapshot
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, RAW, TEXT, is_float
from rollstore.schema.layout import find
from rollstore.storage import finder
from rollstore.storage.rows import Index
from rollstore.storage.version import Version

_BLOCK = 1024
# Thai, Japanese and Chinese put no spaces between words, so each character counts as one.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
# What JSON adds to a list of messages: escapes, which would stick to the next word, and the keys.
_JSON = re.compile(r'\\[nrt]|"role": "\w+", |"(?:content|type|text)": ')


def _spaced(text: str) -> str:
    return text if text.isascii() else _UNSPACED.sub(r" \g<0> ", text)


def _text(snapshot: Snapshot, names: list[str], position: int) -> str:
    columns = [snapshot._columns[name] for name in names if name in snapshot._columns]
    texts = dict.fromkeys(text for each in columns for text in each.run(position, 0, max(each.counts[position], 0)))
    return "\n".join(_JSON.sub(" ", text) if text.startswith('[{"') else text for text in texts)


def by_text(version: Version, among: Index, words: str, limit: int) -> pa.Table:
    if not isinstance(words, str) or not words.strip():
        raise InputError("give some words to search for")
    names = [name for name, spec in version.specs.items() if spec.codec == TEXT and name not in BUILTIN]
    if not names:
        raise InputError("the store has no text to search: no task, prompt, messages or other text")
    everything = version.episodes.index
    snapshot = build_snapshot(version, everything, None, ["length", "created_at", *names])
    stamps = snapshot._scalars("created_at").view(np.int64) + snapshot.ids * 0x5851F42D4C957F2D
    annotated = [name for name in names if name in version.annotations and name in snapshot._columns]
    is_annotated = sum(version.annotations[name].lookup(snapshot.ids) >= 0 for name in annotated)
    for position in np.flatnonzero(is_annotated).tolist():
        digest = hashlib.sha256(_text(snapshot, annotated, position).encode()).digest()
        stamps[position] ^= int.from_bytes(digest[:7])

    def read(positions: np.ndarray) -> Iterator[pa.RecordBatch]:
        for start in range(0, len(positions), _BLOCK):
            block = positions[start : start + _BLOCK]
            yield pa.record_batch(
                [stamps[block], [_spaced(_text(snapshot, names, at)) for at in block]], schema=finder.TEXTS
            )

    passed_over = len(everything.ids) - len(among.ids)
    found = finder.by_text(version.episodes.uri, stamps, read, _spaced(words), limit + passed_over)
    order = np.argsort(stamps)
    at = find(stamps[order], found["stamp"].to_numpy())
    positions, scores = order[at[at >= 0]], found["score"].to_numpy()[at >= 0]
    best = np.lexsort((positions, -scores))
    best = best[np.isin(snapshot.ids[positions[best]], among.ids)][:limit]
    excerpts = [_excerpt(_text(snapshot, names, position), words) for position in positions[best]]
    return pa.table(
        {"id": snapshot.ids[positions[best]], "score": scores[best], "text": pa.array(excerpts, pa.string())}
    )


def _excerpt(text: str, words: str) -> str:
    text = " ".join(text.split())
    found = (re.search(re.escape(each), text, re.IGNORECASE) for each in (words, *words.split()))
    start = max(next((match.start() for match in found if match), 0) - 20, 0)
    return "…" * bool(start) + text[start : start + 160] + "…" * (start + 160 < len(text))


def by_example(version: Version, among: Index, episode: Index, name: str | None, limit: int) -> pa.Table:
    vectors = [
        other
        for other, spec in version.specs.items()
        if (spec.axis, spec.codec, len(spec.shape)) == (EPISODE, RAW, 1) and is_float(spec.numpy)
    ]
    name = name or ("embedding" if "embedding" in vectors else vectors[0] if len(vectors) == 1 else None)
    if name is None or name not in vectors:
        have = (
            f"choose one of {', '.join(vectors)} with --embedding"
            if vectors
            else "store.annotate(..., axis='episode') adds one"
        )
        raise InputError(f"finding similar episodes needs an embedding, one float vector an episode: {have}")
    vector = build_snapshot(version, episode, None, ["length", name])[0].get(name)
    if vector is None or not _is_usable(vector.astype(np.float32)):
        raise InputError(f"episode {episode.ids[0]} has no {name!r}, or one that is zero or not finite")
    others = build_snapshot(version, among.take(among.ids != episode.ids[0]), None, ["length", name])
    column = others._column(name)

    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        having = np.flatnonzero(column.counts > 0)
        for start in range(0, len(having), _BLOCK):
            block = having[start : start + _BLOCK]
            values = np.concatenate([column.run(at, 0, 1) for at in block]).astype(np.float32)
            yield others.ids[block][_is_usable(values)], values[_is_usable(values)]

    return finder.by_vector(blocks(), vector.astype(np.float32), limit)


def _is_usable(vectors: np.ndarray) -> np.ndarray:
    return np.isfinite(vectors).all(-1) & vectors.any(-1)
