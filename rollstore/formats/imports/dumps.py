"""verl's and TRL's logs of completions. They have no token ids, so they become episodes of text without steps."""

import base64
import json
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.formats.imports.files import reading
from rollstore.formats.imports.intake import Intake, digest
from rollstore.schema.errors import InputError


def verl_row(intake: Intake, row: dict[str, Any], key: str, path: Path) -> None:
    for name, kind in (("score", float), ("step", int)):  # tools that rewrite JSON turn 1 into 1.0 or "1"
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            row[name] = kind(number) if (number := float(row[name])) == kind(number) else row[name]
    _add(intake, row, ("input", "output"), row.get("score"), f"verl:{key}", path)


def check_trl(path: Path) -> None:
    with reading(path):
        names = pq.read_schema(path).names
    if not {"prompt", "completion"} <= set(names):
        raise InputError(f"{path} is not a TRL dump (prompt, completion): its columns are {', '.join(names):.200}")


def read_trl(intake: Intake, paths: list[Path]) -> None:
    for done, path in enumerate(paths):
        seen: Counter[str] = Counter()
        with reading(path), pq.ParquetFile(path) as file:
            floats = [field.name for field in file.schema_arrow if pa.types.is_floating(field.type)]
            # TRL names a column after each reward function, and does not log their weights.
            rewards = (
                ["reward"] if "reward" in floats else [name for name in floats if name not in ("advantage", "step")]
            )
            for number, row in enumerate(row for batch in file.iter_batches(256) for row in batch.to_pylist()):
                row = json.loads(json.dumps(row, default=_as_text))
                seen[content := digest(row)] += 1
                scores = [row[name] for name in rewards if row[name] is not None and not math.isnan(row[name])]
                if intake.is_mine(int(content, 16)):
                    with intake.record(f"{path}, row {number}"):
                        key = f"trl:{content}.{seen[content]}"
                        _add(intake, row, ("prompt", "completion"), sum(scores) if scores else None, key, path)
                intake.tally.report(done, len(paths))


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _add(intake: Intake, row: dict[str, Any], texts: tuple[str, str], score: Any, key: str, path: Path) -> None:
    for name in texts:
        if row.get(name) is None:
            raise InputError(f"field {name!r} is missing")
    if intake.has(key):
        return
    said = {
        name: row[name] if isinstance(row[name], str) else json.dumps(row[name], ensure_ascii=False) for name in texts
    }
    group = intake.group_id(digest(row.get("step"), said[texts[0]]))
    draft = intake.draft({}, **said, group_id=group, source=path.name, source_key=key)
    if type(score) in (int, float) and abs(score) < math.inf:
        intake.offer(draft, "total_reward", score)
    intake.note("episode has no finite score, so its total_reward is NULL", "total_reward" not in draft.whole)
    rest = {}
    for name, value in row.items():
        # A first score of 0 must not make the column an integer one, and `reward` is a field of steps.
        column = {"step": "trainer_step", "reward": "dump_reward"}.get(name, name)
        offered = float(value) if type(value) is int and name != "step" and abs(value) < 2**53 else value
        if name not in texts and value is not None and not intake.offer(draft, column, offered):
            rest[name] = value
            intake.note(f"episode kept {name!r} in metadata")
    draft.set({}, {"metadata": rest or None})
    intake.add([draft])
