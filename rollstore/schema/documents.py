"""Documents: lists and dicts, which a text column holds as JSON.

A column may have both strings and documents, so each document says what it is. It ends in a mark that is all JSON
whitespace, and to SQL and to other readers it is therefore plain JSON text.
"""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, RAW, TEXT, Spec, is_storable

MARK = "\t \r\t \r\t"
# The pictures that were taken out of an episode's documents, each once.
PICTURES = Spec("inline_pictures", "inline_picture", "encoded", "uint8")
LISTS = ("messages", "step_messages", "tools", "tool_calls")  # Under these names an empty list is a document.
_PLAIN = frozenset({bool, int, float, type(None)})
_DEEPEST = 200


class Stored(str):
    """Text as its column holds it, which is written unchanged. pictures: those that were just taken out of it."""

    pictures: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Whole:
    """A list or dict to be stored as one document, and neither as a vector nor as a column for each leaf."""

    value: Any


def may_hold(spec: Spec) -> bool:
    return spec.codec == TEXT and spec.name not in BUILTIN


def is_vector(spec: Spec) -> bool:
    """Whether a column is an attribute of arrays, which can be widened to one of documents."""
    return spec.axis == EPISODE and spec.codec == RAW and bool(spec.shape) and not spec.is_declared


def widened(spec: Spec) -> Spec:
    return replace(spec, codec=TEXT, dtype="", shape=(), names=None, is_document=True)


def is_document(value: Any, depth: int = 0) -> bool:
    """Whether a value is a dict, or a list with more in it than numbers."""
    if not isinstance(value, list):
        return isinstance(value, Mapping | Whole) or (isinstance(value, Stored) and value.endswith(MARK))
    if depth > _DEEPEST or _PLAIN.issuperset(map(type, value)):
        return False
    return any(isinstance(part, str) or is_document(part, depth + 1) for part in value)


def is_dict(text: Any) -> bool:
    return isinstance(text, str) and text.startswith("{") and text.endswith(MARK)


def dumps(value: Any, swap: Callable[[Any], Any] = lambda leaf: leaf) -> Stored:
    """Only what comes back equal is accepted. swap: sees each leaf that is not a number first."""
    text = json.dumps(_exact(value, swap, ()), ensure_ascii=False, separators=(",", ":"))
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text after {text[: error.start][-30:]!r} is not valid Unicode") from None
    return Stored(text + MARK)


def _exact(value: Any, swap: Callable[[Any], Any], path: tuple[Any, ...]) -> Any:
    if type(value) in _PLAIN:
        return value
    if len(path) > _DEEPEST:
        raise InputError(f"it contains itself, or is nested more than {_DEEPEST} levels deep")
    if isinstance(value, list):
        is_plain = _PLAIN.issuperset(map(type, value))
        return value if is_plain else [_exact(part, swap, (*path, at)) for at, part in enumerate(value)]
    if isinstance(value, Mapping):
        if others := [key for key in value if not isinstance(key, str)]:
            raise InputError(f"the key {others[0]!r}{_at(path)} would come back as text; give it as text")
        return {key: _exact(part, swap, (*path, key)) for key, part in value.items()}
    try:
        value = value.item() if isinstance(value, np.generic) and is_storable(value.dtype) else swap(value)
    except InputError as error:
        raise InputError(f"{error}{_at(path)}") from None
    if not isinstance(value, str | int | float):
        advice = "; give it as a list" if isinstance(value, tuple | set) or hasattr(value, "tolist") else ""
        raise InputError(f"the {type(value).__name__}{_at(path)} would not come back as one from JSON{advice}")
    return value


def _at(path: tuple[Any, ...]) -> str:
    return " at " + "".join(f"[{key!r}]" for key in path) if path else ""


def escaped(text: str) -> str:
    """A string as it is stored. One that would be taken for a document becomes the document of that string."""
    return text if loads(text) is text else dumps(text)


def loads(text: str | None) -> Any:
    """What was given, with placeholders for its pictures: a document, or else the text itself."""
    if text is not None and text.endswith(MARK):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def as_stored(texts: Any) -> Any:
    """A column's text, alone or in lists, for a copy that writes it unchanged."""
    if isinstance(texts, list):
        return [as_stored(text) for text in texts]
    return Stored(texts) if isinstance(texts, str) and texts.endswith(MARK) else texts


def with_pictures(names: Collection[str], specs: Mapping[str, Spec]) -> list[str]:
    """These columns, and that of the pictures if they may need it."""
    is_needed = PICTURES.name in specs and any(name in specs and may_hold(specs[name]) for name in names)
    return [*names, PICTURES.name] if is_needed else list(names)
