"""An episode as chat records: the one that it was imported from, or else one for each of its sequences."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from rollstore.formats.chat.kinds import MARKER, kind_of
from rollstore.formats.chat.pictures import data_url
from rollstore.formats.chat.plain import CONVERSATION, LAYOUT, usual_key
from rollstore.formats.chat.rollout import column_for
from rollstore.read.conversation import turns_of
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, OBSERVATION, RAW, STEP, TEXT, Spec
from rollstore.schema.messages import RESTART, ROLES, STEP_MESSAGES, Turn, messages_in
from rollstore.schema.values import widened

_BOOKKEEPING = ("id", "length", "created_at", "source_key", "source", "metadata")
_USUALLY_FALSE = ("terminated", "truncated", "interrupted")
_TYPES = {"int": int, "bool": bool}
Record = dict[str, Any]


def holds(spec: Spec) -> bool:
    """Whether records have a column. Frames and fields of vectors would swamp them."""
    if spec.axis == EPISODE:
        return spec.codec in (RAW, TEXT) and not spec.ragged
    if spec.is_image:
        return spec.name == "images" and spec.codec == "encoded" and spec.axis not in (STEP, OBSERVATION)
    return not spec.shape and spec.axis != OBSERVATION and not spec.name.startswith("_")


def records_of(selection: Selection, position: int) -> list[Record]:
    """There are none if the episode has no conversation. Pictures inside messages are as they were given."""
    turns = turns_of(selection, position)
    specs = {name: column.spec for name, column in selection.columns.items() if holds(column.spec)}
    values = {
        name: value
        for name, spec in specs.items()
        if name not in _BOOKKEEPING and (value := selection.value(name, position, as_files=spec.is_image)) is not None
    }
    if not turns and values.keys().isdisjoint(CONVERSATION):
        return []
    metadata = selection.value("metadata", position)
    layout = metadata.get(LAYOUT) if isinstance(metadata, dict) else None
    is_imported = isinstance(layout, dict)
    layout, kept = (layout, _kept(metadata, layout)) if isinstance(layout, dict) else ({}, {"metadata": metadata})
    derived = set(layout.get("derived", ())) - selection.annotated
    types, keys, unmarked = layout.get("types", {}), layout.get("keys", {}), layout.get("unmarked", ())
    values = {
        name: value
        for name, value in values.items()
        if name not in derived and (name not in _USUALLY_FALSE or value or name in types)
        if not any(isinstance(values.get(name[:at]), dict) for at, letter in enumerate(name) if letter == "/")
    }
    is_stepwise = any(specs[name].axis == STEP for name in values.keys() & {"messages", STEP_MESSAGES} - {*unmarked})
    if "messages" in unmarked and specs.get("messages", Spec("", "")).axis == STEP and "messages" in values:
        values["messages"] = values["messages"][0]
    base: Record = {} if "group_id" in layout.get("derived", ()) else {"group_id": None}
    base |= kept if is_imported or metadata is not None else {}
    records = []
    for own, steps in _sequences(turns, values.get(RESTART) if is_stepwise else None, is_stepwise):
        record, marker = _conversation(own, steps, values, specs, types, int(selection.lengths[position]), is_stepwise)
        record |= base
        columns = []
        for name, value in values.items():
            spec = specs[name]
            if name in ROLES and spec.codec == TEXT and (spec.axis == EPISODE or name in ("messages", STEP_MESSAGES)):
                continue
            key = keys.get(name) or ("step_reward" if name == "reward" else usual_key(name))
            record[key] = _as_json(value[steps] if spec.axis == STEP else value, spec, types.get(key))
            if name not in unmarked and name not in keys and _needs_marker(spec, value):
                columns.append(_described(spec, key))
        marker |= {"columns": columns} if columns else {}
        if steps != slice(None):
            record["sequence"] = len(records)
        is_ambiguous = "tokens" in record or {"input", "output"} <= record.keys() or kind_of(record) is None
        is_renamed = any(column_for(name) != name for name in record.keys() & values.keys() - {*ROLES, "group_id"})
        if marker or (not is_imported and (is_ambiguous or is_renamed or "score" in record)):
            record[MARKER] = marker or {"columns": []}
        records.append(record)
    return records


def _kept(metadata: dict[str, Any], layout: dict[str, Any]) -> Record:
    """The record's keys that got no column, and its own `metadata`."""
    rest = {name: value for name, value in metadata.items() if name != LAYOUT}
    rest |= {LAYOUT: each for each in layout.get("shadowed", ())}
    kept = {name: rest.pop(name) for name in layout.get("kept", ()) if name in rest}
    return kept | ({"metadata": rest} if rest else {})


def _sequences(turns: list[Turn], restarts: Any, is_stepwise: bool) -> Iterator[tuple[list[Turn], slice]]:
    """The messages and the steps of each."""
    flags = np.ma.filled(restarts, False) if getattr(restarts, "dtype", None) == np.bool_ else np.zeros(0, bool)
    starts = [0, *(np.flatnonzero(flags[1:]) + 1).tolist(), None]
    if len(starts) == 2 or not is_stepwise:
        yield turns, slice(None)
        return
    grouped = {number: list(own) for number, own in itertools.groupby(turns, lambda turn: turn.sequence)}
    for number, (start, stop) in enumerate(itertools.pairwise(starts)):
        yield grouped.get(number, []), slice(start, stop)


def _conversation(
    turns: list[Turn],
    steps: slice,
    values: Record,
    specs: dict[str, Spec],
    types: Record,
    length: int,
    is_stepwise: bool,
) -> tuple[Record, Record]:
    """The record's keys for it, and the marker's."""
    if is_stepwise:
        counts: list[Any] = []
        for column, own in itertools.groupby(turns, lambda turn: turn.column):
            places = [turn.step for turn in own]
            by_step = np.bincount([each or 0 for each in places], minlength=length)[steps].tolist()
            counts.append({"name": column, "counts": [len(places)] if places[0] is None else by_step})
            counts[-1]["axis"] = specs[column].axis
        return {"messages": [turn.message for turn in turns]}, {"messages": counts}
    record = {}
    for name, role in ROLES.items():
        if name in values and specs[name].codec == TEXT and (specs[name].axis == EPISODE or name == "messages"):
            usual = {"input": "prompt", "output": "completion"}.get(name, name)  # as verl calls them
            key, value = name if usual in values else usual, values[name]
            is_text = (
                not isinstance(value, str) or types.get(key) == "str" or not (name == "messages" or _is_json(value))
            )
            record[key] = value if is_text else messages_in(value, role)
    return record, {}


def _is_json(text: str) -> bool:
    """Whether a text is the JSON of messages, as older imports stored them."""
    with suppress(ValueError, RecursionError):
        return bool(json.loads(text) == messages_in(text, "") != [])
    return False


def _as_json(value: Any, spec: Spec, original: str | None) -> Any:
    if spec.is_image:
        return list(map(data_url, value))
    if spec.ragged:
        return [each if each is None else widened(each).tolist() for each in value]
    if isinstance(value, np.ndarray):
        return widened(value).tolist()
    with suppress(InputError, KeyError, ValueError, OverflowError, TypeError):
        if (restored := _TYPES[original or ""](value)) == value:
            return restored
    return value


def _needs_marker(spec: Spec, value: Any) -> bool:
    return spec.axis != EPISODE or (spec.name != "tools" and isinstance(value, dict | list | np.ndarray))


def _described(spec: Spec, key: str) -> Record:
    """Every column has the same keys, so that Arrow finds one type for them."""
    dtype = spec.dtype if spec.codec == RAW else ""
    return {"name": spec.name, "key": key, "axis": spec.axis, "dtype": dtype, "ragged": spec.ragged}
