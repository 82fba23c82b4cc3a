"""The tool calls in a conversation, each with its result, in whichever way they were written down."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rollstore.schema.messages import COPIED, Turn, text_of

_RESULT_ROLES = ("tool", "function", "ipython")
_TAG = re.compile("(</?(?:tool_call|tool_response|think)>)")
# What a call that is not JSON begins with: broken JSON, or Qwen3-Coder's XML.
_NAME = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"|<function=([^>\s]+)>')


@dataclass(eq=False)
class Result:
    id: str | None
    name: str | None
    text: str
    source: Any  # the message or the part that it is, or its text with the tags
    turn: int = 0


@dataclass(eq=False)
class Call:
    id: str | None
    name: str | None
    arguments: str | None
    source: Any  # as for a result
    turn: int = 0
    answer: Result | None = None

    @property
    def result(self) -> str | None:
        return self.answer.text if self.answer else None


def parsed(value: Any) -> Any:
    """What JSON text stands for. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _first(entry: Mapping[str, Any], *keys: str) -> str | None:
    return _text(next((entry[key] for key in keys if entry.get(key) is not None), None))


def _call(written: Any, source: Any) -> Call:
    """One that cannot be read is kept as its text, since that is one way in which a model fails."""
    if not isinstance(entry := parsed(written), dict):
        name = _NAME.match(text := _text(written) or "")
        return Call(None, name and (name[1] or name[2]), text, source)
    function = entry["function"] if isinstance(entry.get("function"), dict) else entry
    arguments = _first(function, "arguments", "input", "parameters", "args")
    return Call(_first(entry, "call_id", "id") or None, _first(function, "name"), arguments, source)


def _tagged(text: str | None, has_calls: bool) -> Iterator[Call | Result]:
    """What Hermes's and Qwen's templates put in tags. A call that the model only thinks about is none."""
    pieces, is_thinking = _TAG.split(text or ""), False
    for tag, body, following in zip(pieces[1::2], pieces[2::2], pieces[3::2], strict=False):
        is_thinking = tag == "<think>" or (is_thinking and tag != "</think>")
        if is_thinking or following != tag.replace("<", "</"):
            continue
        source, body = tag + body + following, body.strip()
        if tag == "<tool_response>":
            yield Result(None, None, body, source)
        elif tag == "<tool_call>" and has_calls and body.startswith(("{", "<function=")):
            yield _call(body, source)


def _events(message: Mapping[str, Any]) -> list[Call | Result]:
    """The calls that a message makes, and the results that it brings."""
    role, content, events = message["role"], message.get("content"), list[Call | Result]()
    for part in content if isinstance(content, list) else ():
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if kind.endswith("tool_use"):
            events.append(_call(part, part))
        elif kind.endswith("tool_result"):
            events.append(Result(_first(part, "tool_use_id") or None, None, text_of(part) or "", part))
    if role in _RESULT_ROLES:
        text, id = text_of(message) or "", _first(message, "tool_call_id", "call_id") or None
        tagged = list(_tagged(text, False)) if id is None and text.startswith("<tool_response>") else []
        return events or tagged or [Result(id, _first(message, "name"), text, message)]
    calls = parsed(message.get("tool_calls") or message.get("function_call")) or []
    # Some logs have each call in both forms.
    events = events or [_call(each, each) for each in (calls if isinstance(calls, list) else [calls])]
    # A system prompt's tags are examples.
    return events or (list(_tagged(text_of(message), role == "assistant")) if role != "system" else [])


class _Matcher:
    """Gives the results of one sequence to its calls: by id, or else in order to those of the latest message."""

    def __init__(self) -> None:
        self._by_id: dict[str | None, deque[Call]] = {}
        self._latest: list[Call] = []
        self._unmatched: list[Result] = []

    def called(self, call: Call) -> None:
        if self._latest and self._latest[0].turn != call.turn:
            self.settle()
        self._latest.append(call)
        waiting = self._by_id.setdefault(call.id, deque())
        if waiting and waiting[0].turn != call.turn:  # Some servers number the calls of each message from 0.
            waiting.clear()
        waiting.append(call)

    def answered(self, result: Result) -> None:
        if result.id is not None and (waiting := self._by_id.get(result.id)):
            waiting.popleft().answer = result
        elif self._latest:
            self._unmatched.append(result)

    def settle(self) -> None:
        """Results that no id has matched come last, so that they take no call which has its own."""
        waiting = deque(call for call in self._latest if call.answer is None)
        for result in self._unmatched:
            possible = [call for call in waiting if call.id is None or result.id is None]
            if call := next((call for call in possible if result.name in (None, call.name)), None):
                call.answer = result
                waiting.remove(call)
        self._latest, self._unmatched = [], []


def paired(turns: dict[int, Turn]) -> list[Call | Result]:
    """The calls and results of one sequence, whose turns are given by number. Each call has its answer, if one came."""
    matcher, events = _Matcher(), list[Call | Result]()
    for number, turn in turns.items():
        for event in _events(turn.message):
            event.turn = number
            events.append(event)
            if isinstance(event, Call):
                matcher.called(event)
            else:
                matcher.answered(event)
    matcher.settle()
    return events


def sequences_in(turns: list[Turn]) -> Iterator[dict[int, Turn]]:
    return (dict(sequence) for _, sequence in groupby(enumerate(turns), lambda each: each[1].sequence))


def calls_in(turns: list[Turn]) -> list[Call]:
    """Each call once, although the context after a restart may repeat it."""
    found: list[Call] = []
    for numbered in sequences_in(turns):
        made = [event for event in paired(numbered) if isinstance(event, Call)]
        found += _new(made, numbered, found) if found else made
    # What a subagent's context copies was called in another episode.
    return [call for call in found if turns[call.turn].message.get(COPIED) is not True]


def _new(calls: list[Call], sequence: dict[int, Turn], earlier: list[Call]) -> list[Call]:
    """Those that the sequence's first step does not merely repeat. A repeat may bring a result that was still due."""
    first_step = next(iter(sequence.values())).step
    context = {number for number, turn in sequence.items() if turn.step == first_step}
    reply = max((number for number in context if sequence[number].message["role"] == "assistant"), default=None)
    originals: defaultdict[tuple[str | None, ...], deque[Call]] = defaultdict(deque)
    for call in earlier:
        originals[call.id, call.name, call.arguments].append(call)
    new = []
    for call in calls:
        same = originals[call.id, call.name, call.arguments]
        # Without an id, the step's own reply is a second try.
        if same and call.turn in context and (call.id is not None or call.turn != reply):
            original = same.popleft()
            original.answer = original.answer or call.answer
        else:
            new.append(call)
    return new
