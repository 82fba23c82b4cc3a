"""An episode's single values, as the table and the head of an open episode show them."""

from typing import Any

import numpy as np

from rollstore.display import conversation
from rollstore.read.loading import load
from rollstore.schema import documents
from rollstore.schema.field import TEXT
from rollstore.schema.messages import ROLES, messages_in
from rollstore.storage.index import Index
from rollstore.storage.version import Version
from rollstore.viewer import opened

HIDDEN = ("start", "stop", "source_key", "metadata", "server_run")
_CELL_LETTERS = 200


def exact(value: Any, dtype: str) -> Any:
    """A value that JavaScript writes with the digits that it has, no fewer and no more."""
    if hasattr(value, "strftime"):
        return value.strftime("%Y-%m-%d %H:%M:%S")
    if isinstance(value, int) and abs(value) > 2**53:
        return str(value)
    if isinstance(value, float) and dtype not in ("float64", "double"):
        return float(str(np.float32(value)))
    return value.removesuffix(documents.MARK) if isinstance(value, str) else value


def cell(name: str, value: Any, dtype: str) -> Any:
    """Of a conversation, the table shows the last message."""
    if name in ROLES and isinstance(value, str):
        value = "".join(map(conversation.shown, messages_in(value, ROLES[name])[-1:]))
    value = exact(value, dtype)
    return f"{value[:_CELL_LETTERS]}…" if isinstance(value, str) and len(value) > _CELL_LETTERS else value


def episode(version: Version, index: Index) -> dict[str, Any]:
    """Texts are whole here. A conversation is left to the transcript."""
    one = load(version, index)
    about = {
        name: exact(one.with_placeholders().value(name, 0, as_text=True), str(column.spec.dtype))
        for name, column in one.columns.items()
        if column.spec.is_scalar and not (name in HIDDEN or (name in ROLES and column.spec.codec == TEXT))
    }
    stamp, trimmed = opened.stamp_of(version, index, one), opened.trimmed(version, index)
    return {"id": about["id"], "length": about["length"], "stamp": stamp, "about": about, "trimmed": trimmed}
