"""A snapshot as a `datasets.Dataset`: an Arrow file in that library's cache, written a few episodes at a time."""

import hashlib
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.huggingface import chat
from rollstore.read.conversation import sequence_numbers, turns_of
from rollstore.read.frames import FrameColumn, is_files
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn, existing
from rollstore.schema import names
from rollstore.schema.documents import PICTURES
from rollstore.schema.errors import InputError, ranges, require
from rollstore.schema.field import EPISODE, OBSERVATION, TEXT, TIMESTAMP
from rollstore.schema.messages import ROLES, STEP_MESSAGES
from rollstore.schema.sparse import MISSING, SIZE
from rollstore.schema.values import widened
from rollstore.storage.failures import reported

_BATCH_BYTES, _BATCH_ROWS = 16 << 20, 1000


def to_datasets(selection: Selection, fields: Iterable[str] | None) -> Any:
    datasets = require("datasets", "datasets")
    rows = _Rows(selection, fields, datasets)
    folder, schema = Path(datasets.config.HF_DATASETS_CACHE) / "rollstore", rows.features.arrow_schema
    with reported(f"write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with pa.ipc.new_stream(path := f"{scratch}/rows.arrow", schema) as writer:
                for batch in _batches(rows):
                    columns = [pa.array([row[f.name] for row in batch], _stored(f.type)).cast(f.type) for f in schema]
                    writer.write_table(pa.table(columns, schema=schema))
            # A name that follows from the content is never stale, and lets `Dataset.map` find its earlier results.
            with open(path, "rb") as file:
                target = folder / hashlib.file_digest(file, "sha256").hexdigest()[:32] / "rows.arrow"
            if not target.exists():
                target.parent.mkdir(exist_ok=True)
                Path(path).replace(target)
    if rows.unspoken:
        warnings.warn(
            f"episode {ranges(rows.unspoken)} has text that names no speaker. It gets the role {ROLES['messages']!r}, "
            "which a chat template may skip",
            stacklevel=3,
        )
    return datasets.Dataset.from_file(str(target))


class _Rows:
    """The features, and the rows as Arrow takes them. An episode with restarts has a row for each sequence."""

    def __init__(self, selection: Selection, fields: Iterable[str] | None, datasets: Any) -> None:
        spoken = chat.conversation_columns(selection)
        known = [*selection.specs, *(["messages"] if spoken else [])]
        every = [name for name in selection.columns if name != PICTURES.name]  # Those are back in their documents.
        chosen = list(dict.fromkeys(["id", *(every if fields is None else names.named(fields, known))]))
        self._selection = selection = selection.with_defaults([name for name in chosen if name in selection.specs])
        self._is_whole = bool(spoken) and any(
            name in chosen and (name in spoken or name not in selection.columns) for name in ("messages", STEP_MESSAGES)
        )
        halves: list[str] = [name for name in ("prompt", "completion") if name in chosen and name in spoken]
        self._halves = [] if self._is_whole or chat.is_plain(selection, halves) else halves
        self._said = said = ["messages"] if self._is_whole else self._halves
        self._has_pictures = bool(said) and chat.has_pictures(selection)
        self._has_kwargs = False
        replaced = [*spoken, "messages"] if self._is_whole else said
        if self._has_pictures:
            replaced = [*replaced, *(name for name in ("images", "image") if name in chosen and self._is_files(name))]
        if said and (fields is None or chat.TEMPLATE_KWARGS in chosen) and chat.has_template_kwargs(selection):
            replaced, self._has_kwargs = [*replaced, chat.TEMPLATE_KWARGS], True
        self._names = [name for name in chosen if name not in replaced]
        self._documents = {name for name in self._names if self._has_documents(name)}
        self.unspoken: list[int] = []  # the ids of episodes whose `messages` are plain text, once they are read
        self._is_split = self._is_whole and any(len(self._sequences(at)) > 1 for at in range(len(selection)))
        added = {name: datasets.List(datasets.Json()) for name in said}
        added |= {"images": datasets.List(datasets.Image())} if self._has_pictures else {}
        added |= {chat.TEMPLATE_KWARGS: datasets.Json()} if self._has_kwargs else {}
        added |= {"sequence": datasets.Value("int64")} if self._is_split else {}
        if clash := next((name for name in added if name in self._names), None):
            raise InputError(f"the conversation needs the name {clash!r}, which a column has; leave it out of fields=")
        self.features = datasets.Features({name: self._feature(name, datasets) for name in self._names} | added)

    def _is_files(self, name: str) -> bool:
        return is_files(self._selection.specs[name])

    def _has_documents(self, name: str) -> bool:
        selection, spec = self._selection, self._selection.specs[name]
        if spec.codec != TEXT or spec.ragged:
            return False
        values = (selection.value(name, at) for at in range(len(selection)))
        entries = values if spec.axis == EPISODE else (each for value in values for each in value or ())
        return any(not isinstance(each, str | None) for each in entries)

    def _feature(self, name: str, datasets: Any) -> Any:
        spec = self._selection.specs[name]
        depth = (spec.axis != EPISODE) + spec.ragged
        if spec.codec == TEXT:
            feature = datasets.Json() if name in self._documents else datasets.Value("string")
        elif is_files(spec):
            feature = datasets.Image()
        else:
            other = {"bfloat16": "float32", TIMESTAMP: "timestamp[us, tz=UTC]"}
            feature, depth = datasets.Value(other.get(spec.dtype, spec.dtype)), depth + len(spec.shape)
        for _ in range(depth):
            feature = datasets.List(feature)
        return feature

    def _sequences(self, position: int) -> list[tuple[int, int]]:
        """The first step of each, and the one after its last."""
        steps = int(self._selection.lengths[position])
        starts = np.flatnonzero(np.diff(sequence_numbers(self._selection, position, steps))) + 1
        return list(pairwise([0, *starts.tolist(), steps]))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        selection = self._selection
        for position in range(len(selection)):
            cells = {name: self._cell(name, position) for name in self._names}
            turns = turns_of(selection, position) if self._said else []
            if any(turn.message["role"] == ROLES["messages"] for turn in turns):
                self.unspoken.append(int(selection.ids[position]))
            beside = chat.stored_pictures(selection, position) if self._has_pictures else []
            for sequence, steps in enumerate(self._sequences(position) if self._is_split else [None]):
                row = {name: self._within(name, cell, steps) for name, cell in cells.items()}
                if self._is_whole:
                    own = [turn for turn in turns if turn.sequence == sequence]
                else:
                    own = [turn for turn in turns if turn.column in self._halves]
                messages, pictures = chat.for_trainer([turn.message for turn in own], beside)
                row |= {name: [] for name in self._said}
                for turn, message in zip(own, messages, strict=True):
                    row["messages" if self._is_whole else turn.column].append(chat.json_text(message))
                row |= {"images": [{"bytes": each} for each in pictures]} if self._has_pictures else {}
                if self._has_kwargs:
                    row[chat.TEMPLATE_KWARGS] = chat.json_text(chat.template_kwargs(selection, position))
                yield row | ({"sequence": sequence} if self._is_split else {})

    def _within(self, name: str, cell: Any, steps: tuple[int, int] | None) -> Any:
        spec = self._selection.specs[name]
        if cell is None or steps is None or not spec.is_timed:
            return cell
        return cell[steps[0] : steps[1] + (spec.axis == OBSERVATION)]

    def _cell(self, name: str, position: int) -> Any:
        selection, spec = self._selection, self._selection.specs[name]
        value = _files(selection, name, position) if is_files(spec) else selection.value(name, position)
        if value is None:
            return None
        if name in self._documents:
            if spec.axis == EPISODE:
                return chat.json_text(value)
            return [None if each is None else chat.json_text(each) for each in value]
        return value[0] if is_files(spec) and spec.axis == EPISODE else _nested(value)


def _files(selection: Selection, name: str, position: int) -> list[dict[str, bytes] | None] | None:
    column = selection.column(name)
    if (count := int(column.counts[position])) < 0:
        return None
    selection.check(position)
    frames = existing(column)
    assert isinstance(frames, FrameColumn)
    files, is_there = frames.files(position), [True] * count
    if isinstance(column, SparseColumn):
        is_there = (column.spans_between(position, 0, count)[:, SIZE] != MISSING).tolist()
    return [{"bytes": bytes(next(files))} if each else None for each in is_there]


def _nested(value: Any) -> Any:
    """Lists down to the last dimension, which Arrow takes as an array. A missing entry is None."""
    if isinstance(value, np.ma.MaskedArray):
        missing = np.asarray(np.ma.getmaskarray(value).all(tuple(range(1, value.ndim))))
        entries = widened(value.data).tolist() if value.ndim == 1 else _nested(value.data)
        return [None if is_missing else each for is_missing, each in zip(missing, entries, strict=True)]
    if isinstance(value, np.ndarray):
        return widened(value) if value.ndim == 1 else [_nested(each) for each in value]
    return [_nested(each) for each in value] if isinstance(value, list) else value


def _stored(kind: pa.DataType) -> pa.DataType:
    """The type without its JSON extension, which Arrow cannot build from Python's values."""
    if pa.types.is_list(kind):
        return pa.list_(_stored(kind.value_type))
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        if (size := size + _size(row)) >= _BATCH_BYTES or len(batch) == _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _size(value: Any) -> int:
    """About how many bytes a cell takes in memory."""
    if isinstance(value, list | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 100 + (
        value.nbytes if isinstance(value, np.ndarray) else len(value) if isinstance(value, str | bytes) else 0
    )
