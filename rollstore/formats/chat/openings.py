"""The prompt inside a record's `messages`. Only a whole value is shared, so one that repeats is stored apart."""

from collections.abc import Iterable, Mapping
from typing import Any

from rollstore.formats.chat_kinds import MARKER
from rollstore.formats.frames import digest
from rollstore.schema.messages import text_of

SAMPLE = 64  # records, which decide for their whole file
_LONG = 1000  # characters


def opening(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages before the assistant's first."""
    return messages[: next((at for at, each in enumerate(messages) if each["role"] == "assistant"), None)]


def prompt_in(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Empty unless the record's `messages` can be stored as `prompt` and `completion`. An export's never are."""
    messages = record.get("messages")
    if not isinstance(messages, list) or not record.keys().isdisjoint([MARKER, "prompt", "completion"]):
        return []
    return opening(messages) if all(isinstance(each, dict) and "role" in each for each in messages) else []


def has_long_prompt(record: Mapping[str, Any]) -> bool:
    return sum(len(text_of(message) or "") for message in prompt_in(record)) >= _LONG


def repeat_a_long_prompt(records: Iterable[Mapping[str, Any]]) -> bool:
    prompts = [digest(prompt_in(record)) for record in records if has_long_prompt(record)]
    return len(set(prompts)) < len(prompts)
