"""Dreamer's files, in which a row is an observation with the reward that came with it.

DreamerV3 writes chunks of a stream of episodes, and a row has the action that follows it. Earlier versions and ExORL
write a file for each episode, and a row has the action that led to it.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollstore.formats.files import blaming, inside
from rollstore.formats.flat import as_numbers, edges_after, flagged
from rollstore.formats.interface import Episode, Records, Request
from rollstore.formats.mapping import FieldMap, aside
from rollstore.formats.npz.members import Npz
from rollstore.formats.rollout import Rollout, observed_names, to_episode
from rollstore.formats.rows import Rows
from rollstore.schema.errors import InputError
from rollstore.schema.spelling import argument

CHUNK = re.compile(r"\d{8}T\d{6}\w*-(?P<uuid>\w+)-(?P<successor>\w+)-(?P<length>\d+)\.npz")
_FLAGS = ("is_first", "is_last", "is_terminal")
_AGENTS = ("stepid", "reset", "consec", "logprob", "enc", "dyn", "dec")


def is_episode(arrays: Mapping[str, Rows]) -> bool:
    """Whether these are one episode whose first row, that of the reset, is filled up with zeros."""
    if not {"action", "reward"} <= arrays.keys() or not arrays.keys() & {"discount", "is_first"}:
        return False
    if len(set(map(len, arrays.values()))) > 1 or len(arrays["action"]) < 2:
        return False
    if "is_first" in arrays and flagged(arrays["is_first"]).tolist() != [0]:
        return False
    return not any(arrays[name].between(0, 1).any() for name in ("action", "reward"))


def to_rollout(arrays: Mapping[str, Rows], label: str | int, field_map: FieldMap, first_action: int) -> Rollout:
    """first_action: the row that has the action which follows the first observation."""
    count = len(next(iter(arrays.values())))
    last = {name: bool(rows.between(count - 1, count).any()) for name, rows in arrays.items() if name in _FLAGS}
    if "is_terminal" not in last and "discount" in arrays:
        last["is_terminal"] = not arrays["discount"].between(count - 1, count).any()
    columns = {name: rows for name, rows in arrays.items() if name not in _FLAGS}
    names = observed_names(columns, (*_AGENTS, *(name for name in columns if name.startswith("log_"))))
    rollout = Rollout("dreamer", label, {}, names, unread=_FLAGS)
    planned = {column: name for name, found in field_map.plan(names, _FLAGS).items() for column in found}
    for column, rows in columns.items():
        name = planned.get(column, names[column])
        if name.partition("/")[0] == "action" or column == "logprob":
            rows = rows.part(first_action, first_action + count - 1)
        elif name.partition("/")[0] == "reward" or name == aside("discount"):
            if name == "reward" and rows.between(0, 1).any():
                rollout.notes.append(
                    "episode's first row has a reward for an action that is not there; it was left out"
                )
            rows = (as_numbers(rows) if rows.shape == (1,) else rows).part(1, count)
        rollout.columns[column] = rows
    if "action" not in {name.partition("/")[0] for name in (*names.values(), *planned.values())}:
        remedy = argument("map", {"action": "NAME"})
        raise InputError(f"it has no action among {', '.join(columns)}; name it with {remedy}")
    is_over, is_terminated = bool(last.get("is_last", first_action)), bool(last.get("is_terminal"))
    rollout.attributes = {"terminated": is_terminated, "truncated": is_over and not is_terminated}
    if not is_over and not is_terminated:
        rollout.notes.append("episode's end is not in the chunks, so it is neither terminated nor truncated")
    if "is_first" in arrays and not arrays["is_first"].between(0, 1).any():
        rollout.notes.append("episode's beginning is not in the chunks")
    return rollout


class _Chunk(NamedTuple):
    """lasts: the rows that end an episode. -1 stands for the last of the chunk before."""

    path: Path
    uuid: str
    successor: str
    length: int
    lasts: np.ndarray


def records(source: Path, request: Request) -> Records:
    """source: a folder of chunks, or one of them."""
    folder = source if source.is_dir() else source.parent
    files = sorted(folder.glob("[!.]*.npz")) if source.is_dir() else [source]

    def note(text: str, count: int = 1) -> None:
        request.progress.note(text, count * request.is_mine(0))

    note("file is not named as a chunk, so it was left out", sum(not CHUNK.fullmatch(file.name) for file in files))
    opened = lru_cache(4)(Npz)
    chunks: dict[str, _Chunk] = {}
    for found in filter(None, (CHUNK.fullmatch(file.name) for file in files)):
        try:
            chunk = _chunk(inside(folder, found[0]) if source.is_dir() else source, found, opened)
        except InputError as error:
            yield from request.bad(folder / found[0], error)
            continue
        for text in () if chunks else opened(chunk.path).notes:
            note(text)
        # A chunk may have been saved again after it had grown.
        chunks[chunk.uuid] = max(chunks.get(chunk.uuid, chunk), chunk, key=lambda each: each.length)
    spans = []
    for chain in _chains(chunks):
        starts = [0, *accumulate(chunk.length for chunk in chain)]
        edges = edges_after((chunk.lasts + start for chunk, start in zip(chain, starts, strict=False)), starts[-1])
        spans += [(chain, starts, start, stop) for start, stop in pairwise(edges.tolist()) if stop - start > 1]
        note("observation has no step before or after it, so it was left out", np.sum(np.diff(edges) == 1).item())

    def load(number: int) -> Episode:
        chain, starts, start, stop = spans[number]
        at = bisect_right(starts, start) - 1
        arrays = {
            name: Rows(partial(_joined, chain, starts, opened, name), starts[-1], rows.shape, rows.dtype, rows.what)
            for name, rows in opened(chain[at].path).arrays.items()
        }
        cut = {name: rows.part(start, stop) for name, rows in arrays.items()}
        rollout = to_rollout(cut, f"{chain[at].uuid}:{start - starts[at]}", request.field_map, 0)
        rollout.attributes |= {"source": folder.absolute().name, "episode_index": number}
        return to_episode(rollout, request.field_map)

    yield from request.records(range(len(spans)), source, load)


def _chunk(path: Path, named: re.Match[str], opened: Callable[[Path], Npz]) -> _Chunk:
    arrays, length = opened(path).arrays, int(named["length"])
    if "is_first" not in arrays or min(map(len, arrays.values())) < length:
        raise InputError(f"a chunk of this name needs 'is_first', and {length:,} rows in each array")
    firsts = flagged(arrays["is_first"].part(0, length))
    lasts = flagged(arrays["is_last"].part(0, length)) if "is_last" in arrays else firsts[:0]
    return _Chunk(path, named["uuid"], named["successor"], length, np.append(firsts - 1, lasts))


def _chains(chunks: dict[str, _Chunk]) -> Iterator[list[_Chunk]]:
    """Each environment's chunks in order. Where one is missing, another chain begins."""
    left, successors = dict(chunks), {chunk.successor for chunk in chunks.values()}
    for uuid in sorted(chunks, key=successors.__contains__):
        chain = []
        while uuid in left:
            chain.append(left.pop(uuid))
            uuid = chain[-1].successor
        if chain:
            yield chain


def _joined(
    chain: list[_Chunk], starts: list[int], opened: Callable[[Path], Npz], name: str, start: int, stop: int
) -> np.ndarray:
    parts = []
    for at in range(min(bisect_right(starts, start), len(chain)) - 1, len(chain)):
        with blaming(chain[at].path.name):
            rows = opened(chain[at].path).arrays[name].part(0, chain[at].length)
            parts.append(rows.between(max(start - starts[at], 0), stop - starts[at]))
        if starts[at + 1] >= stop:
            break
    return np.concatenate(parts)
