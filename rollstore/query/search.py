"""Finding episodes by the words and phrases in their text, or by their embeddings."""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from rollstore.query import cells
from rollstore.query.passages import passages, stored_texts
from rollstore.query.scan import in_order, per_batch
from rollstore.read.conversation import turns_of
from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError, suggest
from rollstore.schema.field import BUILTIN, EPISODE, RAW, TEXT, is_float
from rollstore.schema.layout import find
from rollstore.schema.spelling import argument
from rollstore.storage.index import Index
from rollstore.storage.version import Version

_BLOCK = 1024
# Thai, Japanese and Chinese put no spaces between words, so each character counts as one.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_UNSPACED = re.compile(f"[{UNSPACED}]")
# Quotes within a word, as in `print("a")`, neither open nor close a phrase.
_PHRASE = re.compile(r'(?<!\S)"((?:\\"|.)+?)"(?!\S)', re.DOTALL)


def _indexed(passage: str) -> str:
    return passage if passage.isascii() else " ".join(_UNSPACED.sub(r" \g<0> ", passage).split())


def words_and_phrases(query: str) -> tuple[str, list[str]]:
    if not isinstance(query, str) or not query.strip():
        raise InputError("give some words to search for")
    phrases = [" ".join(each.replace('\\"', '"').split()) for each in _PHRASE.findall(query) if each.strip()]
    words = " ".join(_PHRASE.sub(" ", query).split()) if phrases else query
    return "" if phrases and not re.search(r"[^\W_]", words) else words, phrases


def _stamps(version: Version, selection: Selection, names: list[str]) -> np.ndarray:
    """For each episode, a number that changes with its text."""
    stamps = selection.scalars("created_at").view(np.int64) + selection.ids * 0x5851F42D4C957F2D
    if selection.trimmed is not None:
        stamps += selection.trimmed @ np.array([0x2545F4914F6CDD1D, 0x14057B7EF767814F])
    annotated = [name for name in names if name in version.annotations]
    is_annotated = sum(version.annotations[name].lookup(selection.ids) >= 0 for name in annotated)
    for position in np.flatnonzero(is_annotated).tolist():
        texts = {name: found for name in annotated if (found := stored_texts(selection, name, position))}
        stamps[position] ^= int.from_bytes(hashlib.sha256(repr(texts).encode()).digest()[:7])
    return stamps


def by_text(version: Version, among: Index, query: str, role: str | None, limit: int) -> pa.Table:
    words, phrases = words_and_phrases(query)
    selection, text_at, matches = _matches(version, among, query, role, limit)
    best = dict(islice(matches, limit))
    excerpts = [_excerpt(text_at(position), [*phrases, words, *words.split()]) for position in best]
    if role is not None and not best:
        _warn_if_unheard(selection, role)
    scores, texts = np.array(list(best.values()), np.float32), cells.texts(excerpts).cast(pa.string())
    return pa.table({"id": selection.ids[list(best)], "score": scores, "text": texts})


def with_text(version: Version, query: str) -> np.ndarray:
    """The ids of all the episodes that a search finds."""
    index = version.episodes.index
    selection, _, matches = _matches(version, index, query, None, max(len(index.ids), 1))
    return selection.ids[[position for position, _ in matches]]


def _matches(
    version: Version, among: Index, query: str, role: str | None, limit: int
) -> tuple[Selection, Callable[[int], str], Iterator[tuple[int, float]]]:
    """All episodes, how to get the text of one, and the positions and scores of the matches, best first.

    Each role that is asked for gets an index of its own.
    """
    from rollstore.storage import text_index  # LanceDB takes two seconds to load

    words, phrases = words_and_phrases(query)
    names = [name for name, spec in version.specs.items() if spec.codec == TEXT and name not in BUILTIN]
    if not names:
        raise InputError("the store has no text to search: no task, prompt, messages or other text")
    selection = load(version, version.episodes.index, ["created_at", *names])
    names = [name for name in names if name in selection.columns]
    stamps, passages_at = _stamps(version, selection, names), partial(passages, selection, names, role=role)

    def read(positions: np.ndarray) -> Iterator[pa.RecordBatch]:
        block, texts, size = list[int](), list[str](), 0
        for position in in_order(selection, positions):
            block.append(position)
            texts.append("\n".join(map(_indexed, passages_at(position))))  # No phrase has a line break.
            size += len(texts[-1]) + 1
            if not per_batch(4 * size) or position == positions[-1]:
                yield pa.record_batch([stamps[block], cells.texts(texts)], schema=text_index.TEXTS)
                block, texts, size = [], [], 0

    key = version.episodes.uri if role is None else repr((version.episodes.uri, role))
    if renames := version.episodes.renames:  # The stamps do not tell which columns an episode's text came from.
        key = repr((key, renames.edits))
    most = len(selection) if phrases else limit + len(selection) - len(among.ids)
    found = text_index.search(key, stamps, read, text_index.Query(_indexed(words), [*map(_indexed, phrases)], most))
    order = np.argsort(stamps)
    at = find(stamps[order], found["stamp"].to_numpy())
    positions, scores = order[at[at >= 0]], found["score"].to_numpy()[at >= 0]
    ranked = np.lexsort((positions, -scores))
    ranked = ranked[np.isin(selection.ids[positions[ranked]], among.ids)]

    def text_at(position: int) -> str:
        return "\n".join(passages_at(position))

    # The index has spaces between the characters of unspaced scripts, so the text itself has the last word.
    candidates = zip(positions[ranked].tolist(), scores[ranked].tolist(), strict=True)
    return selection, text_at, (each for each in candidates if all(_find(one, text_at(each[0])) for one in phrases))


def _warn_if_unheard(selection: Selection, role: str) -> None:
    """A misspelt role must not look like a search that found nothing."""
    roles: set[str] = set()
    for position in range(len(selection)):
        roles.update(str(turn.message["role"]) for turn in turns_of(selection, position))
        if role in roles:
            return
    warnings.warn(f"no message has the role {role!r}{suggest(role, roles)}", stacklevel=4)


def _find(piece: str, text: str) -> re.Match[str] | None:
    return re.search(re.escape(piece), text, re.IGNORECASE)


def _excerpt(text: str, wanted: list[str]) -> str:
    text = text.replace("\n", " ")
    found = (_find(each, text) for each in wanted)
    start = max(next((match.start() for match in found if match), 0) - 20, 0)
    return "…" * bool(start) + text[start : start + 160] + "…" * (start + 160 < len(text))


def by_example(version: Version, among: Index, episode: Index, name: str | None, limit: int) -> pa.Table:
    attributes = [spec for spec in version.specs.values() if (spec.axis, spec.codec) == (EPISODE, RAW)]
    vectors = [spec.name for spec in attributes if len(spec.shape) == 1 and is_float(spec.numpy)]
    name = name or ("embedding" if "embedding" in vectors else vectors[0] if len(vectors) == 1 else None)
    if name is None or name not in vectors:
        choose = f"choose one of {', '.join(vectors)} with {argument('embedding')}"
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
