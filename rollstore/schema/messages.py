"""What a conversation is: which columns hold one, and how its messages are read, whichever way it was stored."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

STEP_MESSAGES = "step_messages"
RESTART = "restart"  # a bool for each step: the model's context there does not continue the steps before
COPIED = "is_copied_context"  # true in a message that a restart repeats. The name is ATIF's.
# In the order in which they are read, each with the role of text that names none.
ROLES = {
    "messages": "text",
    "prompt": "user",
    "input": "user",
    STEP_MESSAGES: "text",
    "completion": "assistant",
    "output": "assistant",
}
# The chat templates of Llama 3 and of ChatML.
_HEADER = re.compile(r"<\|(?:start_header_id|im_start)\|>(\w+)(?:<\|end_header_id\|>)?")
_CONTROL = re.compile(r"<\|(?:begin_of_text|end_of_text|eot_id|im_end|endoftext)\|>")


class Turn(NamedTuple):
    """One message of an episode."""

    message: dict[str, Any]  # as it was given, with at least a `role`
    column: str
    step: int | None = None  # if it was recorded with a step
    sequence: int = 0  # how many restarts came before it


def messages_in(value: Any, role: str) -> list[dict[str, Any]]:
    """The messages in a document, in JSON text, in text with a chat template, or in plain text said by `role`."""
    found = _parsed(value) if isinstance(value, str) else value
    found = [found] if isinstance(found, Mapping) else found
    if isinstance(found, list) and found and all(isinstance(each, dict) and "role" in each for each in found):
        return found
    if not isinstance(value, str):
        return [{"role": role, "content": value}] if value else []
    before, *parts = _HEADER.split(_CONTROL.sub("", value))
    said = [(role, before), *zip(parts[::2], parts[1::2], strict=True)]
    return [{"role": who, "content": text.strip()} for who, text in said if text.strip()]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def text_of(message: Mapping[str, Any]) -> str | None:
    """A message's content. Its parts have a line each, and one that is not text is named, as in `[image]`."""
    content = message.get("content")
    parts = [_part(part) for part in (content if isinstance(content, list) else [content]) if part is not None]
    return None if content is None else "\n".join(parts)


def _part(part: Any) -> str:
    if isinstance(part, dict) and "type" in part:
        return str(part["text"]) if part.get("text") is not None else f"[{part['type']}]"
    return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str)
