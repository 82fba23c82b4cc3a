"""Telling an .npz file's layout by its keys, and cutting its arrays into episodes."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollstore.formats.archive import first_name
from rollstore.formats.flat import Flat, as_numbers, edges_after, flagged, read_ahead, unrecognised
from rollstore.formats.frames import digest
from rollstore.formats.interface import Episode, Request, Source
from rollstore.formats.mapping import FieldMap, RequestError
from rollstore.formats.npz import dreamer
from rollstore.formats.npz.members import Npz
from rollstore.formats.progress import ANEW
from rollstore.formats.rollout import ENDS, NEXT, Rollout, to_episode, usual_name, usual_names
from rollstore.formats.rows import Rows
from rollstore.schema.errors import InputError
from rollstore.schema.spelling import argument

_FACT_BYTES = 1 << 16
_PLAIN, _DREAMER = "a file for each episode", "Dreamer or ExORL, a file for each episode"


class _Cut(NamedTuple):
    """A layout's episodes. others: the arrays that belong to none of them."""

    layout: str
    episodes: int
    rollout: Callable[[int], Rollout]
    notes: list[str]
    others: Mapping[str, Rows] = {}


def detect(path: Path) -> bool:
    return _has_chunks(path) or (first_name(path) or "").endswith(".npy")


def _has_chunks(path: Path) -> bool:
    return any(dreamer.CHUNK.fullmatch(file.name) for file in (path.glob("*.npz") if path.is_dir() else [path]))


def read(path: Path, request: Request) -> Source:
    if _has_chunks(path):
        return Source(dreamer.records(path, request), layout="DreamerV3 (npz)")
    try:
        return _read_file(path, request)
    except InputError as error:
        if not request.skip_bad or isinstance(error, RequestError):
            raise InputError(f"{path}: {error}") from None
        return Source(request.bad(path, error))  # The other files of its folder may be good.


def _read_file(path: Path, request: Request) -> Source:
    file, field_map = Npz(path), request.field_map
    cut = None if field_map.role("episode") else _known(file, path, field_map)
    if cut is None:
        flat = Flat(file.arrays, field_map, [*file.unread, *file.scalars])
        layout, others, records = "D4RL", flat.others, flat.records("npz", path, request)
    else:

        def load(number: int) -> Episode:
            rollout = cut.rollout(number)
            rollout.attributes = {"source": path.stem, "episode_index": number} | rollout.attributes
            rollout.unread = [*rollout.unread, *file.unread, *file.arrays, *file.scalars]
            rollout.extras = {name: each for name, each in rollout.extras.items() if not field_map.leaves_out(name)}
            return to_episode(rollout, field_map)

        layout, others, records = cut.layout, dict(cut.others), request.records(range(cut.episodes), path, load)
    facts: dict[str, Any] = {} if cut and cut.layout in (_PLAIN, _DREAMER) else dict(file.scalars)
    facts = {name: value for name, value in facts.items() if not field_map.leaves_out(name)}
    notes = [*file.notes, *(cut.notes if cut else ())]
    for name, rows in others.items():
        if field_map.leaves_out(name):
            continue
        if is_small := len(rows) * rows.entry_bytes <= _FACT_BYTES:
            facts[name] = rows.between(0, len(rows)).tolist()
        fate = "is kept among the store's facts" if is_small else "was left out"
        notes.append(f"source's {name!r} has not one entry a step, and {fate}")
    for note in notes:
        request.progress.note(note, request.is_mine(0))
    return Source(records, {"npz": facts} if facts else {}, layout=f"{layout} (npz)")


def _known(file: Npz, path: Path, field_map: FieldMap) -> _Cut | None:
    """None if its flags must tell where episodes end."""
    arrays = {name: read_ahead(rows) for name, rows in file.arrays.items()}
    keys = {*arrays, *file.unread}
    if {"obs", "acts", "indices", "terminal"} <= keys:
        return _imitation(arrays, field_map)
    if {"obs", "actions", "episode_starts"} <= keys and "episode_starts" in arrays:
        return _stable_baselines(arrays)
    is_told = any(map(field_map.role, (*ENDS, "reward")))
    has_more = {"reward", "truncated", NEXT} & {usual_name(name).partition("/")[0] for name in keys}
    if {"observations", "actions", "terminals"} <= arrays.keys() and not has_more and not is_told:
        return _ogbench(arrays)
    return _one_episode(file, arrays, path, field_map)


def _check_counts(arrays: Mapping[str, Rows], counts: Mapping[str, int]) -> None:
    """counts: how many entries these must have."""
    for name, count in counts.items():
        if name not in arrays:
            raise InputError(f"{name!r} is needed, and it is missing or is a pickle, which is never loaded")
        if len(arrays[name]) != count:
            raise InputError(f"{name!r} has {len(arrays[name]):,} entries, where {count:,} are needed")


def _imitation(arrays: dict[str, Rows], field_map: FieldMap) -> _Cut:
    _check_counts(arrays, {name: len(arrays.get(name, ())) for name in ("acts", "indices")})
    splits, steps = arrays.pop("indices"), len(arrays["acts"])
    edges = np.concatenate([[0], splits.between(0, len(splits)).ravel(), [steps]])
    if (np.diff(edges) < 1).any() or (edges % 1).any():
        raise InputError(f"'indices' must be whole numbers that rise, between 0 and the {steps:,} steps")
    count = len(edges) - 1
    _check_counts(arrays, {"obs": steps + count, "terminal": count} | ({"rews": steps} if "rews" in arrays else {}))
    ends, observations = set(flagged(arrays.pop("terminal")).tolist()), arrays.pop("obs")

    def rollout(number: int) -> Rollout:
        start, stop = map(int, edges[number : number + 2])
        columns: dict[str, Any] = {name: rows.part(start, stop) for name, rows in arrays.items() if len(rows) == steps}
        columns["obs"] = observations.part(start + number, stop + number + 1)
        columns["terminal"] = (np.arange(start, stop) == stop - 1) & (number in ends)
        return Rollout("imitation", number, columns)

    remedy = argument("map", {"truncated": "terminal"})
    note = f"source's 'terminal' is also set at a time limit; if that ended them, use {remedy}{ANEW}"
    others = {name: rows for name, rows in arrays.items() if len(rows) != steps}
    is_told = any(map(field_map.role, ENDS)) or field_map.leaves_out("terminal", "terminated")
    return _Cut("imitation", count, rollout, [note] * bool(ends and not is_told), others)


def _stable_baselines(arrays: dict[str, Rows]) -> _Cut:
    starts = arrays.pop("episode_starts")
    steps = len(starts)
    _check_counts(arrays, dict.fromkeys({"obs", "actions"} | (arrays.keys() & {"rewards"}), steps))
    edges = edges_after([flagged(starts) - 1], steps).tolist()
    returns = arrays.pop("episode_returns") if len(arrays.get("episode_returns", ())) == len(edges) - 1 else None
    if "rewards" in arrays and arrays["rewards"].shape == (1,):  # A vector environment's come so.
        arrays["rewards"] = as_numbers(arrays["rewards"])
    notes = ["source does not say how its episodes ended, so they are neither terminated nor truncated"]
    if arrays["obs"].dtype.kind == "U":
        notes.append("source's 'obs' are paths of pictures, which are kept as text")

    def rollout(number: int) -> Rollout:
        columns = {name: rows.part(*edges[number : number + 2]) for name, rows in arrays.items() if len(rows) == steps}
        extras = {"episode_returns": returns.between(number, number + 1).squeeze().tolist()} if returns else {}
        return Rollout("stable-baselines", number, columns, extras=extras)

    others = {name: rows for name, rows in arrays.items() if len(rows) != steps}
    return _Cut("Stable-Baselines", len(edges) - 1, rollout, notes, others)


def _ogbench(arrays: dict[str, Rows]) -> _Cut:
    count = len(arrays["observations"])
    _check_counts(arrays, {"actions": count, "terminals": count})
    edges = edges_after([flagged(arrays["terminals"])], count).tolist()

    def rollout(number: int) -> Rollout:
        start, stop = edges[number : number + 2]
        if stop - start < 2:
            raise InputError("it has one observation and no step")
        columns = {name: rows.part(start, stop) for name, rows in arrays.items() if len(rows) == count}
        columns["actions"] = arrays["actions"].part(start, stop - 1)
        columns["terminals"] = arrays["terminals"].part(start + 1, stop)
        return Rollout("ogbench", number, columns, {"terminals": "truncated"})

    note = (
        "source has no rewards, so it is taken for OGBench's: 'terminals' marks a truncated episode's final "
        f"observation, whose void action is left out; with {argument('map', {'terminated': 'terminals'})} "
        f"that row is a step{ANEW}"
    )
    others = {name: rows for name, rows in arrays.items() if len(rows) != count}
    return _Cut("OGBench", len(edges) - 1, rollout, [note], others)


def _one_episode(file: Npz, arrays: dict[str, Rows], path: Path, field_map: FieldMap) -> _Cut | None:
    """Its number is the one that its name begins with, or that follows a word."""
    digits = re.match(r"\D*(\d{1,9})(?![\dA-Za-z])", path.stem)
    number = int(digits[1]) if digits else 0
    extras, attributes = dict(file.scalars), {"episode_index": number}
    # Files with equal arrays are other episodes if a single value or any number in their names differs.
    label = digest(list(map(int, re.findall(r"\d+", path.stem))), sorted(extras.items()))
    if dreamer.is_episode(arrays):
        rollout = dreamer.to_rollout(arrays, label, field_map, 1)
        rollout.extras, rollout.attributes = extras, rollout.attributes | attributes
        note = "episode's first action and reward are zeros, so they are taken for Dreamer's filling and left out"
        return _Cut(_DREAMER, 1, lambda _: rollout, [note])
    usual = usual_names([*arrays, *extras])
    roles = {name: [column] for column, name in usual.items()} | field_map.plan(usual, file.unread)
    roots = {name.partition("/")[0] for name, found in roles.items() if found[0] in arrays}
    if "action" not in roots:
        raise InputError("; ".join([unrecognised([*usual]), *file.notes]))
    flags = [roles[name][0] for name in ENDS if name in roles]
    if any((flagged(arrays[each]) < len(arrays[each]) - 1).any() for each in flags if each in arrays):
        return None
    if NEXT in roots and len(Flat(arrays, field_map).edges) > 2:
        return None
    columns: dict[str, Any] = arrays | {each: np.array([extras.pop(each)]) for each in flags if each in extras}
    extras |= {name: extras.pop(own) for name, (own, *_) in roles.items() if own in extras and field_map.role(name)}
    for column in roles.get("reward", ())[:1]:
        if column in arrays and arrays[column].shape == (1,):
            columns[column] = as_numbers(arrays[column])
    remedy = argument("map", {"episode": "NAME"})
    note = f"file has no flags, so it is taken for one episode; {remedy} tells where episodes end{ANEW}"
    return _Cut(_PLAIN, 1, lambda _: Rollout("npz", label, columns, {}, attributes, extras), [note] * (not flags))
