"""verl's and TRL's logs of completions. They have no token ids, so they become episodes of text without steps."""

import base64
import json
import math
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.formats import jsonl
from rollstore.formats.files import reading
from rollstore.formats.frames import digest, group_id
from rollstore.formats.interface import Candidate, Episode, Record, Records, Request, Source
from rollstore.schema.errors import InputError

_RENAMED = {"step": "trainer_step", "reward": "dump_reward"}  # In a store, both names belong to steps.


def detect_verl(path: Path) -> bool:
    return path.is_file() and jsonl.kind(path) == "verl"


def read_verl(path: Path, request: Request) -> Source:
    def convert(row: dict[str, Any], key: str) -> list[Episode]:
        for name, kind in (("score", float), ("step", int)):  # Tools that rewrite JSON turn 1 into 1.0 or "1".
            with suppress(KeyError, TypeError, ValueError, OverflowError):
                if (number := float(row[name])) == kind(number):
                    row[name] = kind(number)
        return _episode(path, row, ("input", "output"), row.get("score"), f"verl:{key}")

    return Source(jsonl.records(path, request, convert))


def detect_trl(path: Path) -> bool:
    if not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        if file.read(4) != b"PAR1":
            return False
        names = pq.read_schema(path).names
    if not {"prompt", "completion"} <= set(names):
        raise InputError(f"{path} is not a TRL dump (prompt, completion): its columns are {', '.join(names):.200}")
    return True


def read_trl(path: Path, request: Request) -> Source:
    return Source(_trl_records(path, request))


def _trl_records(path: Path, request: Request) -> Records:
    seen: Counter[str] = Counter()
    with reading(path), pq.ParquetFile(path) as file:
        floats = [field.name for field in file.schema_arrow if pa.types.is_floating(field.type)]
        # TRL names a column after each reward function, and does not log their weights.
        rewards = ["reward"] if "reward" in floats else [name for name in floats if name not in ("advantage", "step")]
        for number, row in enumerate(row for batch in file.iter_batches(256) for row in batch.to_pylist()):
            row = json.loads(json.dumps(row, default=_as_text))
            seen[content := digest(row)] += 1
            if request.is_mine(int(content, 16)):
                key = f"trl:{content}.{seen[content]}"
                scores = [row[name] for name in rewards if row[name] is not None and not math.isnan(row[name])]
                score = sum(scores) if scores else None
                load = partial(_episode, path, row, ("prompt", "completion"), score, key)
                yield Record(f"{path}, row {number}", load, (number + 1) / file.metadata.num_rows, key)


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _episode(path: Path, row: dict[str, Any], texts: tuple[str, str], score: Any, key: str) -> list[Episode]:
    attributes: dict[str, Any] = {}
    for name in texts:
        if row.get(name) is None:
            raise InputError(f"field {name!r} is missing")
        attributes[name] = row[name] if isinstance(row[name], str) else json.dumps(row[name], ensure_ascii=False)
    attributes["group_id"] = group_id(digest(row.get("step"), attributes[texts[0]]))
    episode = Episode({}, attributes | {"source": path.name, "source_key": key})
    if type(score) is float and math.isfinite(score):
        episode.attributes["total_reward"] = score
    else:
        episode.notes.append("episode has no finite score, so its total_reward is NULL")
    episode.extras = {name: value for name, value in row.items() if name not in texts and value is not None}
    for name, value in episode.extras.items():
        if type(value) is int and name != "step" and abs(value) < 2**53:
            value = float(value)  # A first score of 0 must not make the column an integer one.
        episode.candidates.append(Candidate(_RENAMED.get(name, name), value, replaces=name))
    return [episode]
