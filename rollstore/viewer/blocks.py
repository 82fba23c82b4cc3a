"""A message as blocks to read: its text, reasoning, pictures, and calls with their arguments and results."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rollstore.query.tool_calls import Call, Result, paired, parsed, sequences_in
from rollstore.schema.messages import COPIED, Turn
from rollstore.viewer.pictures import IN_TEXT, Picture, Pictures

_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_calls", "function_call")
_BOOKKEEPING = ("role", "content", "type", "id", "tool_call_id", "tool_use_id", "call_id", COPIED)
# A chat template may supply the opening tag, and a reply that was cut off lacks the closing one.
_THINKING = re.compile(r"<think>(.*?)(?:</think>|\Z)", re.DOTALL)
_DEEPEST = 8  # What is nested deeper is shown as JSON.


@dataclass(frozen=True, slots=True)
class Block:
    """A transcript is a flat list of these, so that any stretch of it can be shown alone."""

    kind: str
    text: str = ""
    label: str = ""
    picture: Picture | None = None
    role: str | None = None  # of the message that it is shown in
    is_in_call: bool = False


def _leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each text with its path, and without JSON's quotes and escapes. A list of numbers stays together."""
    is_nested = isinstance(value, list) and any(isinstance(part, str | list | dict) for part in value)
    if isinstance(value, dict) and value and depth < _DEEPEST:
        for key, part in value.items():
            yield from _leaves(part, f"{path}.{key}" if path else key, depth + 1)
    elif is_nested and depth < _DEEPEST:
        for at, part in enumerate(value):
            yield from _leaves(part, f"{path}[{at}]", depth + 1)
    else:
        yield path, value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)


def _address(part: Mapping[str, Any]) -> Any:
    """Where a part that is a picture has it, in OpenAI's, Anthropic's or transformers' form."""
    keys = ("image_url", "image", "source", "url", "path")
    found = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(found, dict) and isinstance(found.get("data"), str):
        return f"data:{found.get('media_type')};base64,{found['data']}"
    return found.get("url") or found.get("path") or found if isinstance(found, dict) else found


class Messages:
    """Lays out the turns of one conversation. A result is shown with its call, and not where it came."""

    def __init__(self, turns: list[Turn], pictures: Pictures) -> None:
        self._turns, self._pictures = turns, pictures
        self._events: defaultdict[int, list[Call | Result]] = defaultdict(list)
        self._answers: set[Result | None] = set()
        for sequence in sequences_in(turns):
            for event in paired(sequence):
                self._events[event.turn].append(event)
                self._answers.add(event.answer if isinstance(event, Call) else None)

    def blocks(self, number: int) -> list[Block]:
        """None at all, if the turn is nothing but results that their calls show."""
        message, events = self._turns[number].message, self._events[number]
        body = list(self._body(message, list(events)))
        if events and not body:
            return []
        repeated = ", repeated from before" if message.get(COPIED) is True else ""
        heading = Block("turn", label=f"turn {number}{repeated}")
        return [replace(block, role=str(message["role"])) for block in (heading, *body)]

    def _body(self, message: Mapping[str, Any], events: list[Call | Result]) -> Iterator[Block]:
        if events and events[0].source is message:
            yield from self._event(events[0])
            return
        thoughts = [key for key in _REASONING if isinstance(message.get(key), str)]
        for key in thoughts:
            yield from self._text("reasoning", message[key], "reasoning")
        yield from self._content("text", message.get("content"), events, message["role"] == "assistant")
        for event in events:  # These have no place in the content.
            yield from self._event(event)
        yield from self._details(message, *thoughts, *_CALLS)

    def _details(self, entry: Mapping[str, Any], *shown: str) -> Iterator[Block]:
        for key, value in entry.items():
            if key not in _BOOKKEEPING and key not in shown and value not in (None, [], {}, ""):
                yield from self._values("detail", value, key)

    def _values(self, kind: str, value: Any, path: str = "") -> Iterator[Block]:
        for label, text in _leaves(value, path):
            yield from self._text(kind, text, label) if text.strip() else [Block(kind, json.dumps(text), label)]

    def _content(self, kind: str, content: Any, events: list[Call | Result], may_think: bool) -> Iterator[Block]:
        """It takes from `events` those that it shows."""
        for part in content if isinstance(content, list) else [content]:
            form = str(part.get("type")) if isinstance(part, dict) else ""
            text = part.get("text") if form else part
            if form and events and events[0].source is part:
                yield from self._event(events.pop(0))
            elif form in _REASONING and isinstance(thought := part.get(form, text), str):
                yield from self._text("reasoning", thought, "reasoning")
            elif isinstance(text, str):
                yield from self._tagged(kind, text, events, may_think)
            elif "image" in form:
                yield from self._image(_address(part))
            elif part is not None:
                yield from self._values("argument", part)

    def _tagged(self, kind: str, text: str, events: list[Call | Result], may_think: bool) -> Iterator[Block]:
        if may_think and "</think>" in text and "<think>" not in text.partition("</think>")[0] and not events:
            text = "<think>" + text
        for at, stretch in enumerate(_THINKING.split(text) if may_think else [text]):
            if at % 2:
                yield from self._text("reasoning", stretch, "reasoning")
                continue
            start = 0
            while events and isinstance(tags := events[0].source, str) and (found := stretch.find(tags, start)) >= 0:
                yield from self._text(kind, stretch[start:found])
                yield from self._event(events.pop(0))
                start = found + len(tags)
            yield from self._text(kind, stretch[start:])

    def _text(self, kind: str, text: str, label: str = "") -> Iterator[Block]:
        start, stretches = 0, list[Block]()
        for match in IN_TEXT.finditer(text) if "<image " in text or ";base64," in text else ():
            if picture := self._pictures.named(match):
                stretches += [Block(kind, text[start : match.start()], label), Block("picture", "", label, picture)]
                start = match.end()
        for block in (*stretches, Block(kind, text[start:], label)):
            if block.picture or block.text.strip():
                yield replace(block, text=block.text.strip("\n"))

    def _image(self, address: Any) -> Iterator[Block]:
        if address is None and (own := self._pictures.next_own()):
            yield Block("picture", label=own.field, picture=own)
        elif address is None:
            yield Block("note", label="a picture that was not stored")
        elif isinstance(address, str) and (match := IN_TEXT.fullmatch(address)) and self._pictures.named(match):
            yield from self._text("text", address)
        else:
            for _, text in _leaves(address):
                yield Block("argument", text, "a picture that is not loaded")

    def _event(self, event: Call | Result) -> Iterator[Block]:
        if isinstance(event, Call):
            yield from (replace(block, is_in_call=True) for block in self._call(event))
        elif event not in self._answers:
            yield from (replace(block, is_in_call=True) for block in self._result(event, "result without a call"))

    def _call(self, call: Call) -> Iterator[Block]:
        yield Block("call", call.name or "", "call" if call.name else "call without a name")
        if isinstance(arguments := parsed(call.arguments), dict):
            yield from self._values("argument", arguments) if arguments else ()
        elif call.arguments:
            yield from self._text("argument", call.arguments, "as written")
        if call.answer:
            yield from self._result(call.answer, f"result, turn {call.answer.turn}")
        else:
            yield Block("note", label="no result")

    def _result(self, result: Result, label: str) -> Iterator[Block]:
        is_tagged = isinstance(result.source, str)
        body = list(self._content("result", result.text if is_tagged else result.source.get("content"), [], False))
        yield Block("answer", label=label if body else f"{label}: empty")
        yield from body
        yield from () if is_tagged else self._details(result.source, *["name"] * (result in self._answers))
