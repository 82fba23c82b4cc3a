"""Chat JSONL, with a line for each conversation."""

import gzip
import json
from typing import Any

from rollstore.codecs import encoded
from rollstore.codecs.encoded import data_url
from rollstore.formats.chat.records import holds, records_of
from rollstore.formats.interface import Export
from rollstore.schema.documents import PICTURES
from rollstore.schema.errors import InputError


def write(export: Export) -> None:
    """A name that ends in .gz is gzipped."""
    selection, lines = export.selection, 0
    export.leave_out([name for name, spec in export.specs.items() if holds(spec) or name == PICTURES.name])
    with (gzip.open if export.out.suffix == ".gz" else open)(export.out, "wt", encoding="ascii") as file:
        for position in export.positions():
            records = records_of(selection, position)
            export.progress.note("episode has no conversation, and is left out", not records)
            export.progress.note("episode has restarts, so each of its sequences is a line", len(records) > 1)
            file.writelines(json.dumps(record, default=_picture) + "\n" for record in records)
            lines += len(records)
    if len(selection) and not lines:
        raise InputError("none of these episodes has a conversation: `messages`, or `prompt` and `completion`")


def _picture(value: Any) -> str:
    """Documents have nothing else that JSON cannot hold."""
    return data_url(encoded.to_bytes(value))
