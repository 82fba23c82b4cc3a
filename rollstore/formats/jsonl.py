"""What the JSONL formats share: telling them apart, and a record for each line."""

import itertools
from collections import Counter
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any

from rollstore.formats.chat_kinds import MARKER, kind_of
from rollstore.formats.files import Line, head
from rollstore.formats.frames import digest
from rollstore.formats.interface import Episode, Record, Records, Request
from rollstore.formats.objects import objects
from rollstore.formats.recognition import IMPORTABLE, binary_kind
from rollstore.schema.errors import InputError


def kind(path: Path) -> str:
    """The name of a file's format, by the first of its lines that tells."""
    problem, has_objects = None, False
    for line in itertools.islice(objects(path, warn=False), 100):
        try:
            keys = line.parsed().keys()
        except InputError as error:
            problem = problem or f"{line.place}: {error}"
            if line.text is None:
                break
            continue
        has_objects = has_objects or bool(keys)
        if found := _kind_of(keys):
            return found
        problem = problem or f"{line.place} has the keys {', '.join(keys):.200}"
    if not has_objects and (seeming := binary_kind(head(path))):
        raise InputError(f"{path} seems to be {seeming}; {IMPORTABLE}")
    expected = (
        "Atropos groups (tokens, masks, scores), verl dump (input, output), chat (messages, or prompt and completion), "
        "NeMo Gym rollouts (responses_create_params, response) or ATIF (schema_version, agent, steps)"
    )
    raise InputError(f"{path} holds no {expected}: {problem or 'it is empty'}; {IMPORTABLE}")


def _kind_of(keys: Set[str]) -> str | None:
    chat = kind_of(keys)
    # Atropos's groups have `messages` too, and a chat record may count its `tokens`.
    if MARKER not in keys and "tokens" in keys and (not chat or keys & {"masks", "scores"}):
        return "atropos"
    return "verl" if MARKER not in keys and {"input", "output"} <= keys else chat


def records(path: Path, request: Request, convert: Callable[[dict[str, Any], str], list[Episode]]) -> Records:
    """convert: takes a line's object, and a key that follows from the line's text."""
    size = path.stat().st_size
    seen: Counter[str] = Counter()  # A line that a file has twice is two records.
    for line in objects(path):
        content = digest((line.text or "").encode(errors="surrogateescape"))
        seen[content] += 1

        def load(line: Line = line, key: str = f"{content}.{seen[content]}") -> list[Episode]:
            return convert(line.parsed(), key)

        if request.is_mine(int(content, 16)):
            yield Record(f"{path}, {line.place}", load, line.position / max(size, line.position))
