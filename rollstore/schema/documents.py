"""Documents: lists and dicts, which a text column holds as JSON.

A column may have both strings and documents, so each document says what it is. It ends in a mark that is all JSON
whitespace, and to SQL and to other readers it is therefore plain JSON text.
"""

import json
from collections.abc import Mapping
from typing import Any

from rollstore.schema.errors import InputError, StorageError

MARK = "\t \r\t \r\t"


def is_document(value: Any) -> bool:
    """Whether a value is a dict, or a list with more in it than numbers."""
    if isinstance(value, list):
        return any(isinstance(part, str) or part is None or is_document(part) for part in value)
    return isinstance(value, Mapping)


def dumps(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")) + MARK
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"cannot be written as JSON: {error}") from None


def loads(text: str | None) -> Any:
    """What was given: a document, or else the text itself."""
    if text is None or not text.endswith(MARK):
        return text
    try:
        return json.loads(text)
    except ValueError:
        raise StorageError("a stored list or dict is not JSON; run `rollstore verify`") from None
