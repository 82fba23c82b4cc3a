"""JSONL files: Atropos groups, or verl's dumps."""

import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollstore.formats import atropos
from rollstore.formats.imports import dumps
from rollstore.formats.imports.files import lines
from rollstore.formats.imports.intake import Intake, digest
from rollstore.schema.errors import InputError

Reader = Callable[[Intake, dict[str, Any], str, Path], None]


def reader_for(path: Path) -> Reader:
    """By the first lines that say which kind it is."""
    problem = "it is empty"
    for at, line in enumerate(itertools.islice(lines(path, warn=False), 100)):
        try:
            keys = line.parsed().keys()
        except InputError as error:
            problem = problem if at else f"line {line.number}: {error}"
            if line.text is None:
                break
            continue
        if "tokens" in keys:
            return _atropos_group
        if {"input", "output"} <= keys:
            return dumps.verl_row
        problem = problem if at else f"line {line.number} has the keys {', '.join(keys):.200}"
    raise InputError(
        f"{path} holds no Atropos groups (tokens, masks, scores) and no verl dump (input, output): {problem}"
    )


def read(intake: Intake, paths: list[Path]) -> None:
    done, total = 0, sum(path.stat().st_size for path in paths)
    for path, reader in [(path, reader_for(path)) for path in paths]:
        seen: Counter[str] = Counter()  # a line that a file has twice is two records
        for line in lines(path):
            content = digest((line.text or "").encode(errors="surrogateescape"))
            seen[content] += 1
            if intake.is_mine(int(content, 16)):
                with intake.record(f"{path}, line {line.number}"):
                    reader(intake, line.parsed(), f"{content}.{seen[content]}", path)
            intake.tally.report(done + line.position, total)
        done += path.stat().st_size


def _atropos_group(intake: Intake, group: dict[str, Any], key: str, path: Path) -> None:
    drafts = atropos.drafts(intake, group, key, source=path.name)
    intake.add([draft for draft in drafts if not intake.has(draft.whole["source_key"].entries[0])])
