"""An agent's log as steps, one for each call of the model.

A step has the messages since the last one, the model's reply and its tools' results. Logs give each call's whole
prompt, of which a step keeps what is new. Where the context does not continue, the step is a `restart` and has it all.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollstore.formats.interface import Candidate, Episode
from rollstore.schema.errors import InputError
from rollstore.schema.field import RAW, STEP, Spec
from rollstore.schema.messages import COPIED, RESTART, STEP_MESSAGES
from rollstore.schema.sparse import MISSING, Sparse, spans_of

Message = dict[str, Any]
TOKENS = {"prompt_ids": "int64", "completion_ids": "int64", "logprobs": "float64"}
_NO_TOKENS = np.zeros(0, np.int64)


@dataclass
class _Step:
    messages: list[Message]
    is_restart: bool
    tokens: dict[str, np.ndarray] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=dict)


def numbers_in(value: Any, dtype: str) -> np.ndarray | None:
    """A list as an array, if that holds it exactly."""
    if not isinstance(value, list) or not set(map(type, value)) <= {int, float}:
        return None
    try:
        array = np.array(value, dtype)
    except (OverflowError, ValueError):
        return None
    return array if dtype == "float64" or array.tolist() == value else None


def take_tokens(values: dict[str, Any], keys: tuple[str, str, str], notes: list[str]) -> dict[str, np.ndarray]:
    """Remove a call's tokens from `values`. keys: the log's names for `TOKENS`."""
    found: dict[str, np.ndarray] = {}
    for (name, dtype), key in zip(TOKENS.items(), keys, strict=True):
        if values.get(key) is None:
            continue
        array = numbers_in(values[key], dtype)
        if array is None and name != "logprobs":
            raise InputError(f"field {key!r}: expected a list of token ids, got {values[key]!r:.40}")
        if array is None or (name == "logprobs" and len(array) != len(found.get("completion_ids", array))):
            notes.append(f"turn's {key!r} is not one number for each token, so it is no field")
        else:
            found[name] = array
            del values[key]
    return found


def ragged(episode: Episode, name: str, entries: list[np.ndarray | None]) -> None:
    """Give an episode a field with a list of numbers for each entry, unless all are missing."""
    if parts := [each for each in entries if each is not None]:
        spec = Spec(name, STEP, RAW, parts[0].dtype.name, ragged=True)
        sizes = np.array([MISSING if each is None else len(each) for each in entries], np.int64)
        episode.fields[name] = Sparse(np.concatenate(parts), spans_of(spec, sizes))


class Steps:
    """Takes a conversation's messages in order."""

    def __init__(self) -> None:
        self.prompt: list[Message] = []  # what came before the first call
        self._steps: list[_Step] = []
        self._context: list[Message] = []  # what the model has seen since the last restart
        self._pending: list[Message] = []  # what is in no step yet
        self._is_replaced = False
        self._tokens: np.ndarray | None = _NO_TOKENS  # of the context; None if a call left them unknown

    def say(self, message: Message) -> None:
        (self._pending if self._steps else self.prompt).append(message)

    def result(self, message: Message) -> None:
        """A tool's result stays in the step that called it."""
        if self._steps and not self._pending and not self._is_replaced:
            self._steps[-1].messages.append(message)
            self._context.append(message)
        else:
            self.say(message)

    def replace(self, kept: list[Message] | None = None) -> None:
        """The context starts again, with these of the earlier messages."""
        if self._steps:
            self._close()
            self._context, self._is_replaced = list(kept or ()), True

    def call(self, reply: Message, tokens: dict[str, np.ndarray], numbers: dict[str, Any] | None = None) -> None:
        """tokens: as `take_tokens` gives them, with the whole prompt."""
        prompt, before = tokens.get("prompt_ids"), self._tokens
        extends = prompt is None or (before is not None and np.array_equal(prompt[: len(before)], before))
        step = self._add([*self._pending, reply], self._is_replaced or not extends)
        step.tokens, step.numbers = dict(tokens), numbers or {}
        if prompt is not None:
            step.tokens["prompt_ids"] = prompt if step.is_restart or before is None else prompt[len(before) :]
            self._tokens = np.concatenate([prompt, tokens.get("completion_ids", _NO_TOKENS)])
        elif "completion_ids" in tokens:
            self._tokens = None
        elif step.is_restart:
            self._tokens = _NO_TOKENS

    def _add(self, messages: list[Message], is_restart: bool) -> _Step:
        if not self._steps:
            self._context = list(self.prompt)
        repeated = [each | {COPIED: True} for each in self._context] if is_restart else []
        self._steps.append(_Step([*repeated, *messages], is_restart))
        self._context += messages
        self._pending, self._is_replaced = [], False
        return self._steps[-1]

    def _close(self) -> None:
        """Store the messages that no call followed."""
        if self._pending and self._is_replaced:
            self._add(self._pending, True)
        elif self._pending:
            self._steps[-1].messages += self._pending
            self._pending = []

    def fill(self, episode: Episode) -> None:
        self._close()
        steps = self._steps
        episode.attributes["prompt"] = self.prompt or None
        if not steps:
            return
        episode.fields[STEP_MESSAGES] = [step.messages for step in steps]
        episode.fields[RESTART] = np.array([step.is_restart for step in steps])
        if episode.fields[RESTART].any():
            episode.notes.append("episode's context starts again, so it has several sequences")
        for name in TOKENS:
            ragged(episode, name, [step.tokens.get(name) for step in steps])
        for name in dict.fromkeys(name for step in steps for name in step.numbers):
            values = [step.numbers.get(name) for step in steps]
            masked = np.ma.array([each or 0 for each in values], mask=[each is None for each in values])
            episode.candidates.append(Candidate(name, masked, axis=STEP))


def tool_call(id: Any, name: Any, arguments: Any, others: Message) -> Message:
    return others | {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_schemas(tools: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """In the shape that chat templates take, where a log has a function's keys at the top."""
    return [
        {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        if "name" in tool and tool.get("type", "function") == "function"
        else tool
        for tool in tools
    ] or None
