"""A Parquet file's rows as the records that they were made of."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.codecs.encoded import data_url
from rollstore.formats.chat_kinds import CHAT, VERIFIERS, kind_of
from rollstore.formats.files import parse, reading
from rollstore.formats.tables.file import column_names, is_bytes, is_list, is_number

_BATCH_ROWS = 32
_OF_STEPS = {"action", "actions", "observation", "observations", "obs"}


def kind(path: Path) -> str | None:
    """None also for TRL's completions, and for a step table that happens to have a column `messages`."""
    names = column_names(path)
    found = kind_of(names)
    if found not in (CHAT, VERIFIERS):
        return found
    if {"prompt", "completion"}.issubset(names):
        return found if "example_id" in names and "step" not in names else None
    if "messages" not in names or _OF_STEPS.intersection(name.partition(".")[0] for name in names):
        return None
    with reading(path), pq.ParquetFile(path) as file:
        first = next(file.iter_batches(_BATCH_ROWS, columns=["messages"]), None)
        return found if first and any(map(_is_conversation, first[0].to_pylist())) else None


def _is_conversation(value: Any) -> bool:
    for _ in range(2):  # The list may be JSON text, and so may each message.
        try:
            value = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            return False
        value = value[0] if isinstance(value, list) and value else value
    return isinstance(value, dict) and "role" in value


def rows(path: Path) -> Iterator[tuple[Callable[[], dict[str, Any]], float]]:
    """What gives each row, and the fraction of the file that is read after it."""
    with reading(path), pq.ParquetFile(path, buffer_size=1 << 20) as file:
        row_type, done = pa.struct(file.schema_arrow), 0
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                for row in batch.to_pylist():
                    done += 1
                    yield (lambda row=row: _plain(row, row_type)), done / file.metadata.num_rows  # type: ignore[misc]


def _plain(value: Any, kind: pa.DataType) -> Any:
    """As JSON would have it. A struct has every key that any row has, so a null there is a key that was absent."""
    if value is None or is_number(kind):
        return value
    if getattr(kind, "extension_name", "") == "arrow.json":
        return parse(value)
    if pa.types.is_struct(kind):
        kept = [
            field for field in kind if value[field.name] is not None or (field.name == "content" and "role" in value)
        ]
        if value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes):  # a `datasets.Image`
            return data_url(value["bytes"])
        return {field.name: _plain(value[field.name], field.type) for field in kept}
    if pa.types.is_map(kind):
        return {str(key): _plain(part, kind.item_type) for key, part in value}
    if is_list(kind):
        return value if is_number(kind.value_type) else [_plain(part, kind.value_type) for part in value]
    return data_url(value) if is_bytes(kind) else value if isinstance(value, int | float) else str(value)
