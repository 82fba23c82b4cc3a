"""LeRobot's two language columns. A store holds each step's list of rows as JSON text."""

import json
from collections.abc import Sequence

import pyarrow as pa

from rollstore.formats.files import parse
from rollstore.schema.errors import InputError

_SAID = [("role", pa.string()), ("content", pa.string()), ("style", pa.string())]
_SHOWN = [("camera", pa.string()), ("tool_calls", pa.list_(pa.string()))]
ROWS = {
    "language_persistent": pa.struct([*_SAID, ("timestamp", pa.float32()), *_SHOWN]),
    "language_events": pa.struct([*_SAID, *_SHOWN]),
}


def column(key: str, texts: Sequence[str], start: float) -> pa.Array:
    """start: the timestamp that becomes 0 in the export."""
    kind = ROWS[key]
    try:
        steps = [parse(text or "null") for text in texts]
        for row in (row for rows in steps for row in rows or ()):
            if unknown := row.keys() - set(kind.names):
                raise InputError(f"LeRobot has no key {min(unknown)!r}")
            if row.get("timestamp") is not None:
                row["timestamp"] -= start
            if calls := row.get("tool_calls"):
                row["tool_calls"] = [call if isinstance(call, str) else json.dumps(call) for call in calls]
        return pa.array(steps, pa.list_(kind))
    except (InputError, pa.ArrowException, TypeError, AttributeError) as error:
        expected = f"a JSON list of objects with the keys {', '.join(kind.names)}"
        raise InputError(f"field {key!r}: LeRobot needs each step's text to be {expected}: {error}") from None
