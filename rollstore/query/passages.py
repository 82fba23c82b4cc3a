"""What search reads of an episode: the text of each message, and of each other value, without any JSON."""

import re
from collections.abc import Iterator
from typing import Any

from rollstore.codecs.inline import PLACEHOLDER
from rollstore.query.tool_calls import parsed
from rollstore.read.conversation import turns_of
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema import documents

_BOOKKEEPING = frozenset({"role", "type", "id", "tool_call_id", "tool_use_id", "call_id"})
_NESTED_JSON = frozenset({"tool_calls", "function_call", "arguments"})  # A message may have these as JSON text.
_PICTURE = re.compile(rf"data:[\w/+.-]+;base64,(?:{PLACEHOLDER.pattern}|[A-Za-z0-9+/=]*)|{PLACEHOLDER.pattern}")


def stored_texts(selection: Selection, name: str, position: int) -> list[str]:
    """Those that exist."""
    column = selection.columns[name]
    column = column.values if isinstance(column, SparseColumn) else column
    return list(column.run(position, 0, max(column.counts[position], 0)))


def passages(selection: Selection, names: list[str], position: int, role: str | None) -> list[str]:
    """Each different one once, with single spaces for its whitespace. A role leaves only its own messages."""
    turns = turns_of(selection, position)
    found = [" ".join(_leaves(turn.message, True)) for turn in turns if role in (None, turn.message["role"])]
    read = {turn.column for turn in turns}
    for name in (name for name in names if role is None and name not in read):
        for text in stored_texts(selection, name, position):
            is_messages = text.startswith('[{"') and not text.endswith(documents.MARK)
            found += _leaves(parsed(text) if is_messages else documents.loads(text), is_messages)
    return list(dict.fromkeys(filter(None, (" ".join(text.split()) for text in found))))


def _leaves(value: Any, is_message: bool) -> Iterator[str]:
    """A document's strings and numbers, without pictures. A tool's arguments count whatever their keys."""
    waiting = [(value, is_message, False)]
    while waiting:
        value, is_message, may_be_json = waiting.pop()
        if may_be_json and isinstance(inner := parsed(value), dict | list):
            value = inner
        if isinstance(value, dict):
            for key, part in reversed(value.items()):
                if not (is_message and key in _BOOKKEEPING):
                    is_given = key in ("arguments", "input")
                    waiting.append((part, is_message and not is_given, is_message and key in _NESTED_JSON))
        elif isinstance(value, list):
            waiting += [(part, is_message, may_be_json) for part in reversed(value)]
        elif isinstance(value, str):
            yield _PICTURE.sub(" ", value) if ";base64," in value or "<image " in value else value
        elif type(value) in (int, float):
            yield str(value)
