"""Conversations as chat templates and TRL's trainers take them, which is not quite as OpenAI writes them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from rollstore.codecs import encoded
from rollstore.read.conversation import turns_of
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError
from rollstore.schema.field import STEP, TEXT
from rollstore.schema.messages import ROLES, STEP_MESSAGES

Message = dict[str, Any]
TEMPLATE_KWARGS = "chat_template_kwargs"
PLAIN_PAIRS = (["prompt", "completion"], ["input", "output"])


def conversation_columns(selection: Selection) -> list[str]:
    """Those that hold a part of some episode's conversation."""
    specs = [selection.columns[name].spec for name in ROLES if name in selection.columns]
    turned = ("messages", STEP_MESSAGES)
    return [s.name for s in specs if s.codec == TEXT and (s.is_scalar or (s.axis == STEP and s.name in turned))]


def is_plain(selection: Selection, names: Iterable[str]) -> bool:
    """Whether these columns hold only text for a model to continue, and no messages."""
    values = (_parsed(selection.value(name, at)) for name in names for at in range(len(selection)))
    listed = (value if isinstance(value, list) else [value] for value in values)
    return not any(isinstance(each, dict) and "role" in each for value in listed for each in value)


def has_pictures(selection: Selection) -> bool:
    messages = (turn.message for at in range(len(selection)) for turn in turns_of(selection, at))
    return any(_picture_in(part) for message in messages for part in _parts(message))


def template_kwargs(selection: Selection, position: int) -> dict[str, Any]:
    """What TRL passes to the chat template, and it takes no null. An import keeps them in `metadata`."""
    column = selection.columns.get(TEMPLATE_KWARGS)
    found = selection.value(TEMPLATE_KWARGS, position) if column and column.spec.is_scalar else None
    if found is None and isinstance(metadata := selection.value("metadata", position), dict):
        found = metadata.get(TEMPLATE_KWARGS)
    return found if isinstance(found := _parsed(found), dict) else {}


def has_template_kwargs(selection: Selection) -> bool:
    return any(template_kwargs(selection, at) for at in range(len(selection)))


def stored_pictures(selection: Selection, position: int) -> list[bytes]:
    """Those that an episode has beside its conversation, under the names that TRL gives them."""
    names = [name for name in ("images", "image") if name in selection.columns and selection.specs[name].is_image]
    found = (selection.value(name, position, as_files=True) or () for name in names)
    return [encoded.to_bytes(each) for files in found for each in files if each is not None]


def for_trainer(messages: Iterable[Message], beside: Iterable[bytes] = ()) -> tuple[list[Message], list[bytes]]:
    """The messages with `{"type": "image"}` in the place of each picture, and the pictures' files in that order.

    beside: pictures for the places that the messages have marked so already. The rest of them come last.
    """
    spare, pictures = list(beside), []
    found = [_for_template(message) for message in messages]
    for message in found:
        parts = _parts(message)
        for at, part in enumerate(parts):
            if picture := _picture_in(part) or (spare and _is_place(part) and spare.pop(0)):
                pictures.append(picture)
                parts[at] = {"type": "image"}
        if parts:
            message["content"] = parts
    for message in found if pictures else ():
        # TRL would mark a place for every picture again, in the first message of the user's that is a string.
        if message["role"] == "user" and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
    return found, pictures + [each for each in spare if each not in pictures]


def _for_template(message: Message) -> Message:
    """Templates ask whether a key is there, join `content` to text, and write a call's arguments as JSON themselves."""
    found = {
        key: "" if value is None else value for key, value in message.items() if key == "content" or value is not None
    }
    found.setdefault("content", "")
    if isinstance(calls := _parsed(found.get("tool_calls")), list):
        found["tool_calls"] = [_call(_parsed(each)) for each in calls]
    return found


def _call(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _call(call["function"])}
    return call | {"arguments": found} if isinstance(found := _parsed(call.get("arguments")), dict) else call


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _parts(message: Message) -> list[Any]:
    return list(content) if isinstance(content := message.get("content"), list) else []


def _is_place(part: Any) -> bool:
    return isinstance(part, dict) and {key: value for key, value in part.items() if value} == {"type": "image"}


def _picture_in(part: Any) -> bytes | None:
    """The file in a part of a message, as OpenAI, Anthropic or transformers write one. A link is not followed."""
    if isinstance(part, dict) and "image" not in str(part.get("type")):
        return None
    for key, value in _leaves("", part):
        if key == "data" or encoded.looks_like_picture(value):
            with suppress(InputError):
                encoded.check(file := encoded.to_bytes(value))
                return file
    return None


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _leaves(name, part)
    else:
        yield key, value


def json_text(value: Any) -> str:
    """A picture that is still inside becomes a data URL."""
    return json.dumps(value, default=lambda picture: encoded.data_url(encoded.to_bytes(picture)))
