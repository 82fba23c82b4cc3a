"""An episode as chat records: the one that it was imported from, or else one for each of its sequences."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from rollstore.codecs.encoded import data_url
from rollstore.formats.chat.plain import LAYOUT, are_tools, spelt_out, usual_key
from rollstore.formats.chat.rollout import column_for
from rollstore.formats.chat_kinds import MARKER, kind_of
from rollstore.read.conversation import turns_of
from rollstore.read.selection import Selection
from rollstore.schema.field import EPISODE, OBSERVATION, RAW, STEP, TEXT, Spec
from rollstore.schema.messages import RESTART, ROLES, STEP_MESSAGES, Turn
from rollstore.schema.values import widened

_BOOKKEEPING = ("id", "length", "created_at", "source_key", "source", "metadata")
_USUALLY_FALSE = ("terminated", "truncated", "interrupted")
_STEPWISE = ("messages", STEP_MESSAGES)
_TYPES = {"int": int, "bool": bool}
Record = dict[str, Any]


def holds(spec: Spec) -> bool:
    """Whether records have a column. Frames and fields of vectors would swamp them."""
    if spec.axis == EPISODE:
        return spec.codec in (RAW, TEXT, "encoded") and not spec.ragged
    if spec.is_image:
        return spec.name == "images" and spec.codec == "encoded" and spec.axis not in (STEP, OBSERVATION)
    return not spec.shape and spec.axis != OBSERVATION


def records_of(selection: Selection, position: int) -> list[Record]:
    """There are none if the episode has no conversation. Pictures inside messages are as they were given."""
    metadata = selection.value("metadata", position)
    layout = metadata.get(LAYOUT) if isinstance(metadata, dict) else None
    if isinstance(layout, dict):
        base = _kept(metadata, layout)
    else:
        layout, base = {}, {} if metadata is None else {"metadata": metadata}
    values = _values(selection, position, layout)
    said = {name: values.pop(name) for name in ROLES if name in values and _is_said(selection.specs[name])}
    if not said:
        return []
    if "group_id" not in layout.get("derived", ()):
        base = {"group_id": None} | base  # Without it, an import would group the episode by its prompt.
    records: list[Record] = []
    for record, steps, counts in _conversations(selection, position, said, values.get(RESTART), layout):
        record |= base
        columns = []
        # An annotation comes last, so that it replaces the record's own value of the same key.
        for name, value in sorted(values.items(), key=lambda item: item[0] in selection.annotated):
            spec, known = selection.specs[name], layout.get("keys", {}).get(name)
            key = known or ("step_reward" if name == "reward" else usual_key(name))
            record[key] = _as_json(value[steps] if spec.axis == STEP else value, spec, layout.get("types", {}).get(key))
            if spec.ragged and name in layout.get("unmarked", ()):
                record[key] = record[key][0]  # An import made one turn of the record's tokens.
            if not known and name not in layout.get("unmarked", ()) and _needs_marker(spec, value):
                columns.append(_described(spec, key))
        if steps != slice(None):
            record["sequence"] = len(records)
        if counts or columns or (not layout and _is_misleading(record, values)):
            record[MARKER] = {"messages": counts, "columns": columns}
        records.append(record)
    return records


def _values(selection: Selection, position: int, layout: Record) -> Record:
    """An episode's own values: not those that an import worked out, nor the parts of a dict that is there whole."""
    derived = set(layout.get("derived", ())) - selection.annotated
    values = {
        name: selection.value(name, position, as_files=column.spec.is_image)
        for name, column in selection.columns.items()
        if holds(column.spec) and name not in _BOOKKEEPING and name not in derived
    }
    return {
        name: value
        for name, value in values.items()
        if value is not None and (name not in _USUALLY_FALSE or value is not False or name in layout.get("types", ()))
        if not any(isinstance(values.get(name[:at]), dict) for at, letter in enumerate(name) if letter == "/")
    }


def _is_said(spec: Spec) -> bool:
    return spec.codec == TEXT and (spec.axis == EPISODE or (spec.axis == STEP and spec.name in _STEPWISE))


def _is_misleading(record: Record, values: Record) -> bool:
    """Whether an import would take one of the store's attributes for something else."""
    names = record.keys() & values.keys() - {"group_id", "tools"}
    is_other_format = "tokens" in record or {"input", "output"} <= record.keys() or kind_of(record) is None
    return is_other_format or "score" in names or any(column_for(name) != name for name in names)


def _kept(metadata: dict[str, Any], layout: dict[str, Any]) -> Record:
    """The record's keys that got no column, and its own `metadata`."""
    rest = {name: value for name, value in metadata.items() if name != LAYOUT}
    rest |= {LAYOUT: layout["shadowed"][0]} if "shadowed" in layout else {}
    kept = {name: rest.pop(name) for name in layout.get("kept", ()) if name in rest}
    return kept | ({"metadata": rest} if rest else {})


def _conversations(
    selection: Selection, position: int, said: Record, restarts: Any, layout: Record
) -> Iterator[tuple[Record, slice, list[Record]]]:
    """For each sequence: the keys that hold its messages, its steps, and what `_by_step` gives."""
    stepwise = [name for name in said if selection.specs[name].axis == STEP]
    if not stepwise or "messages" in layout.get("unmarked", ()):
        said = said | {name: said[name][0] for name in stepwise}  # An import put all of them into one step.
        record = {}
        for name, value in said.items():
            usual = {"input": "prompt", "output": "completion"}.get(name, name)  # as verl calls them
            is_old = isinstance(value, str) and name not in layout.get("types", ())
            record[name if usual in said else usual] = (is_old and spelt_out(name, value)) or value
        yield record, slice(None), []
        return
    flags = np.ma.filled(restarts, False) if getattr(restarts, "dtype", None) == np.bool_ else np.zeros(0, bool)
    starts = [None, *(np.flatnonzero(flags[1:]) + 1).tolist(), None]
    sequences = itertools.groupby(turns_of(selection, position), lambda turn: turn.sequence)
    turns = {number: list(own) for number, own in sequences}
    for number, steps in enumerate(itertools.starmap(slice, itertools.pairwise(starts))):
        own = turns.get(number, [])
        yield (
            {"messages": [turn.message for turn in own]},
            steps,
            _by_step(own, steps, int(selection.lengths[position])),
        )


def _by_step(turns: list[Turn], steps: slice, length: int) -> list[Record]:
    """For the marker: how many of a sequence's messages each column has, and each of its steps."""
    columns = []
    for name, own in itertools.groupby(turns, lambda turn: turn.column):
        places = [turn.step for turn in own]
        if places[0] is None:
            columns.append({"name": name, "axis": EPISODE, "counts": [len(places)]})
        else:
            counts = np.bincount(np.array(places), minlength=length)[steps].tolist()
            columns.append({"name": name, "axis": STEP, "counts": counts})
    return columns


def _as_json(value: Any, spec: Spec, original: str | None) -> Any:
    if spec.is_image:
        return data_url(value[0]) if spec.axis == EPISODE else list(map(data_url, value))
    if spec.ragged:
        return [each if each is None else widened(each).tolist() for each in value]
    if isinstance(value, np.ndarray):
        return widened(value).tolist()
    with suppress(KeyError, ValueError, OverflowError, TypeError):
        restored = _TYPES[original or ""](value)
        if restored == value or (spec.name == "group_id" and str(restored) == value):
            return restored
    return value


def _needs_marker(spec: Spec, value: Any) -> bool:
    if spec.axis != EPISODE:
        return True
    if spec.name == "tools":
        return not are_tools(value)
    return not spec.is_image and isinstance(value, dict | list | np.ndarray)


def _described(spec: Spec, key: str) -> Record:
    """Every column has the same keys, so that Arrow finds one type for them."""
    dtype = spec.dtype if spec.codec == RAW else ""
    return {"name": spec.name, "key": key, "axis": spec.axis, "dtype": dtype, "ragged": spec.ragged}
