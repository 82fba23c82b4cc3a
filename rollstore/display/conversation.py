"""A language rollout's text as turns, whichever way it was stored."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rollstore.read.selection import Selection

TEXTS = ("messages", "prompt", "input", "completion", "output")
_ROLES = {"prompt": "user", "input": "user", "completion": "assistant", "output": "assistant", "messages": "text"}
# The chat templates of Llama 3 and of ChatML.
_HEADER = re.compile(r"<\|(?:start_header_id|im_start)\|>(\w+)(?:<\|end_header_id\|>)?")
_CONTROL = re.compile(r"<\|(?:begin_of_text|end_of_text|eot_id|im_end|endoftext)\|>")


def turns(episode: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each turn's role and text."""
    return [
        turn for name in TEXTS if isinstance(episode.get(name), str) for turn in _turns(episode[name], _ROLES[name])
    ]


def turns_of(selection: Selection, position: int) -> list[tuple[str, str]]:
    # A field of steps may have one of these names too, and be long.
    names = [name for name in TEXTS if name in selection.specs and selection.specs[name].is_scalar]
    return turns({name: selection.value(name, position) for name in names})


def _turns(text: str, role: str) -> list[tuple[str, str]]:
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError):
        messages = None
    if isinstance(messages, list) and messages and all(isinstance(each, dict) and "role" in each for each in messages):
        return [(str(each["role"]), _content(each)) for each in messages]
    before, *parts = _HEADER.split(_CONTROL.sub("", text))
    return [
        (who, said.strip())
        for who, said in [(role, before), *zip(parts[::2], parts[1::2], strict=True)]
        if said.strip()
    ]


def _content(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    parts = [_part(part) for part in (content if isinstance(content, list) else [content]) if part is not None]
    others = [
        f"{key}: {json.dumps(value, ensure_ascii=False)}"
        for key, value in message.items()
        if key not in ("role", "content") and value is not None
    ]
    return "\n".join(parts + others)


def _part(part: Any) -> str:
    if isinstance(part, dict) and "type" in part:
        return str(part["text"]) if "text" in part else f"[{part['type']}]"
    return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
