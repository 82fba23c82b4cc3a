"""Values that fit no column. While an episode is open they are lines of a track, and then they join `metadata`."""

import json
from typing import Any

from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, PRIVATE, TEXT, Spec
from rollstore.schema.values import to_json
from rollstore.write.blocks import Spilled
from rollstore.write.catalog import Values

NOTES = Spec(f"{PRIVATE}notes", f"{PRIVATE}notes", TEXT)


def note(name: str, at: int, value: Any) -> str:
    try:
        return to_json([name, at, value])
    except InputError:
        return to_json([name, at, repr(value)])


def merge_notes(columns: dict[str, Values]) -> None:
    """`metadata` gains a dict for each name, of its values by their place."""
    if NOTES.name not in columns:
        return
    notes: dict[str, dict[int, Any]] = {}
    lines = columns.pop(NOTES.name).entries
    for name, at, value in map(json.loads, lines.read() if isinstance(lines, Spilled) else lines):
        notes.setdefault(name, {})[at] = value
    given = json.loads(columns["metadata"].entries[0]) if "metadata" in columns else {}
    ordered = {name: dict(sorted(values.items())) for name, values in notes.items()}
    merged = (given if isinstance(given, dict) else {"metadata": given}) | ordered
    columns["metadata"] = Values(BUILTIN["metadata"], [to_json(merged)])
