"""verl's and TRL's logs of completions. They have no token ids, so they become episodes of text without steps."""

import base64
import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.formats import jsonl
from rollstore.formats.files import reading
from rollstore.formats.frames import digest, group_id
from rollstore.formats.interface import Candidate, Episode, Record, Records, Request, Source
from rollstore.formats.rewards import Scores, Total, Weights, given_total, inferred_total
from rollstore.formats.tables.file import column_names
from rollstore.schema.errors import InputError, suggest
from rollstore.schema.spelling import argument

_RENAMED = {"step": "trainer_step", "reward": "dump_reward"}  # In a store, both names belong to steps.


def detect_verl(path: Path) -> bool:
    return path.is_file() and jsonl.kind(path) == "verl"


def read_verl(path: Path, request: Request) -> Source:
    total = Total(request.rewards) if request.rewards else None

    def convert(row: dict[str, Any], key: str) -> list[Episode]:
        for name, kind in (("score", float), ("step", int)):  # Tools that rewrite JSON turn 1 into 1.0 or "1".
            with suppress(KeyError, TypeError, ValueError, OverflowError):
                if (number := float(row[name])) == kind(number):
                    row[name] = kind(number)
        for name in request.rewards or ():
            if name not in row:
                raise InputError(f"{argument('rewards')} is wrong: there is no field {name!r}{suggest(name, row)}")
        return _episode(path, row, ("input", "output"), total, f"verl:{key}")

    return Source(jsonl.records(path, request, convert))


def detect_trl(path: Path) -> bool:
    return {"prompt", "completion"} <= set(column_names(path))


def read_trl(path: Path, request: Request) -> Source:
    return Source(_trl_records(path, request))


def _trl_records(path: Path, request: Request) -> Records:
    with reading(path), pq.ParquetFile(path) as file:
        total = _trl_total(path, file, request.rewards)
        for number, (row, content, key) in enumerate(_trl_rows(file)):
            if request.is_mine(int(content, 16)):
                load = partial(_episode, path, row, ("prompt", "completion"), total, key)
                yield Record(f"{path}, row {number}", load, (number + 1) / file.metadata.num_rows, key)


def trl_keys(path: Path) -> Iterator[str]:
    """The `source_key` that each row has as TRL's."""
    with reading(path), pq.ParquetFile(path) as file:
        yield from (key for _, _, key in _trl_rows(file))


def _trl_rows(file: pq.ParquetFile) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each with its digest and its key."""
    seen: Counter[str] = Counter()
    for row in (row for batch in file.iter_batches(256) for row in batch.to_pylist()):
        row = json.loads(json.dumps(row, default=_as_text))
        seen[content := digest(row)] += 1
        yield row, content, f"trl:{content}.{seen[content]}"


def _trl_total(path: Path, file: pq.ParquetFile, weights: Weights | None) -> Total:
    kinds = {field.name: field.type for field in file.schema_arrow}
    floats = [name for name, kind in kinds.items() if pa.types.is_floating(kind)]
    numeric = [
        name for name, kind in kinds.items() if name in floats or pa.types.is_integer(kind) or kind == pa.bool_()
    ]
    for name in weights or ():
        if name not in numeric:
            raise InputError(
                f"{argument('rewards')} is wrong: {path} has no column of numbers {name!r}; "
                f"it has {', '.join(numeric):.200}"
            )
    table = file.read(numeric)
    columns = {name: table[name].cast(pa.float64(), safe=False).to_numpy() for name in numeric}
    batches = file.iter_batches(256, columns=[name for name in ("step", "prompt") if name in kinds])
    prompts = [digest(row) for batch in batches for row in batch.to_pylist()]
    scores = Scores(
        {name: columns[name] for name in weights or floats if weights or name not in ("advantage", "step")},
        columns.get("advantage", np.full(len(prompts), np.nan)),
        np.unique(prompts, return_inverse=True)[1],
    )
    return given_total(weights, scores) if weights and prompts else inferred_total(scores)


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _episode(path: Path, row: dict[str, Any], texts: tuple[str, str], total: Total | None, key: str) -> list[Episode]:
    """total: None if the row's `score` is its reward."""
    attributes: dict[str, Any] = {}
    for name in texts:
        if row.get(name) is None:
            raise InputError(f"field {name!r} is missing")
        attributes[name] = row[name] if isinstance(row[name], str) else json.dumps(row[name], ensure_ascii=False)
    attributes["group_id"] = group_id(digest(row.get("step"), attributes[texts[0]]))
    episode = Episode({}, attributes | {"source": path.name, "source_key": key})
    score = total.of(row) if total else row.get("score")
    episode.notes += [total.note] if total else []
    if type(score) is float and math.isfinite(score):
        episode.attributes["total_reward"] = score
    elif not total or total.weights:
        episode.notes.append("episode has no finite score, so its total_reward is NULL")
    episode.extras = {name: value for name, value in row.items() if name not in texts and value is not None}
    for name, value in episode.extras.items():
        if type(value) is int and name != "step" and abs(value) < 2**53:
            value = float(value)  # A first score of 0 must not make the column an integer one.
        episode.candidates.append(Candidate(_RENAMED.get(name, name), value, replaces=name))
    return [episode]
