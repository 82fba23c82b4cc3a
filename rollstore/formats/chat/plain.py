"""Chat records and verifiers' results. `metadata["_chat"]` has what it takes to write a record again as it was."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollstore.formats.chat.pictures import is_exact, is_picture
from rollstore.formats.chat.rollout import Logged, expected
from rollstore.formats.chat.steps import TOKENS, numbers_in, ragged
from rollstore.formats.chat_kinds import MARKER, VERIFIERS, kind_of
from rollstore.formats.files import blaming, reading, whole
from rollstore.formats.interface import Candidate
from rollstore.formats.rewards import Total
from rollstore.schema.documents import Whole
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, RAW, STEP, TEXT, Spec, numpy_dtype
from rollstore.schema.messages import messages_in
from rollstore.schema.sparse import Sparse, spans_of

LAYOUT = "_chat"
CONVERSATION = ("messages", "prompt", "completion")
_TOOLS = ("tools", "tool_defs", "oai_tools")
_LABELS = ("example_id", "group", "prompt_id", "uid")
# Rollouts that differ in these are no group.
_RUN = ("step", "trainer_step", "policy_version", "model", "env_id", "env", "task")
_TOKENS = {
    "prompt_ids": (("prompt_ids", "prompt_token_ids"), "prompt"),
    "completion_ids": (("completion_ids", "completion_token_ids", "response_ids"), STEP),
    "logprobs": (("logprobs", "completion_logprobs"), STEP),
}


@dataclass
class _Chat(Logged):
    keys: dict[str, str] = field(default_factory=dict)  # the record's key for each column that is not a candidate's
    types: dict[str, str] = field(default_factory=dict)  # of the values that a column may give back otherwise

    def fit(self, known: Mapping[str, Spec]) -> None:
        if type(self.attributes.get("group_id")) is int and "group_id" in known and known["group_id"].codec == TEXT:
            self.types["group_id"] = "int"  # The store names its groups, so the number is stored as text.
        self._make_one_turn(known)
        super().fit(known)

    def _make_one_turn(self, known: Mapping[str, Spec]) -> None:
        """In a store that has tokens for each turn, a record's are those of one turn."""
        stored = [known[name] for name in TOKENS if name in known]
        if not stored or not all(spec.ragged and spec.axis == STEP for spec in stored):
            return
        for at, each in enumerate(self.candidates):
            if each.column in TOKENS and each.axis != EPISODE:
                spec = Spec(each.column, STEP, RAW, each.value.dtype.name, ragged=True)
                turn = Sparse(each.value, spans_of(spec, np.array([len(each.value)])))
                self.candidates[at] = each._replace(value=turn, axis=STEP)
                self.specs.append(spec)

    def metadata(self, leftovers: dict[str, Any]) -> Any:
        """The record's own `metadata` comes first. A record that is just as an export would write it needs no more."""
        taken = {each.column: each.replaces for each in self.candidates if each.replaces not in (None, *leftovers)}
        keys = {column: key for column, key in (self.keys | taken).items() if key != usual_key(column)}
        unmarked = [each.column for each in self.candidates if each.axis != EPISODE]
        unmarked += ["messages"] if "messages" in self.fields and "messages" in self.keys else []
        own, others = leftovers.get("metadata"), [name for name in leftovers if name != "metadata"]
        self.notes += [f"episode kept {name!r} in metadata" for name in others if leftovers[name] not in (None, [], {})]
        is_merged = isinstance(own, dict) and own and own.keys().isdisjoint([*others, LAYOUT])
        derived = [column for column in self.derived if column not in taken]
        layout = {"keys": keys, "derived": derived, "unmarked": unmarked, "types": self.types}
        if not others and not any(layout.values()) and (is_merged or not isinstance(own, dict | None) or not leftovers):
            return own
        # A column of whole numbers or flags may have to widen for another record's value.
        numbers = {name: value for name, value in self.extras.items() if name not in leftovers}
        layout["types"] = self.types | {
            name: type(each).__name__ for name, each in numbers.items() if isinstance(each, int)
        }
        kept = {name: leftovers[name] for name in others} if is_merged else dict(leftovers)
        layout |= {"kept": list(kept), "shadowed": [kept[LAYOUT]] if LAYOUT in kept else []}
        return (own if is_merged else {}) | kept | {LAYOUT: {name: part for name, part in layout.items() if part}}  # type: ignore[operator]


def usual_key(column: str) -> str:
    return "reward" if column == "total_reward" else column


def spelt_out(name: str, text: str) -> list[dict[str, Any]] | None:
    """The messages of a text that is their JSON, or of `messages` in a chat template, as older imports stored them."""
    if name != "messages" and not text.lstrip().startswith(("[", "{")):
        return None
    found = messages_in(text, "")
    return found if found and all(each["role"] for each in found) else None


def to_episodes(record: dict[str, Any], total: Total | None, run: Mapping[str, str]) -> list[Logged]:
    """run: labels that the whole file has."""
    episode, row = _Chat({}, {}), dict(record)
    if MARKER in row:
        with blaming(f"field {MARKER!r}"), reading("it"):
            _restore(episode, row, row.pop(MARKER))
    _take_conversation(episode, row)
    # In an export, `score` is an attribute like any other.
    if key := episode.score(row if total or MARKER not in record else {"reward": row.get("reward")}, total):
        episode.keys["total_reward"] = key
        episode.types |= {} if type(row.pop(key)) is float else {key: type(record[key]).__name__}
    _take_group(episode, row, {**run, **record})
    if MARKER in record:
        # These are a store's own attributes, under their own names.
        plain = {name: value for name, value in row.items() if name != "metadata" and _is_scalar(value)}
        episode.attributes |= plain
        row = {name: value for name, value in row.items() if name not in plain}
    else:
        _offer_fields(episode, row)
    episode.keep(row)
    labels = {"env" if name == "env_id" else name: value for name, value in run.items()}  # Atropos's is a number.
    episode.candidates += [Candidate(name, value) for name, value in labels.items() if name not in row]
    episode.derived += [name for name in labels if name not in row]
    episode.types |= {name: "bool" for name in ("terminated", "truncated") if row.get(name) is False}
    return [episode]


def _is_scalar(value: Any) -> bool:
    return isinstance(value, bool | int | float | str)


def are_tools(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, dict) for each in value)
    return isinstance(value, str) and value.lstrip().startswith("[")


def _take_conversation(episode: _Chat, row: dict[str, Any]) -> None:
    if not episode.fields and not episode.attributes and all(row.get(name) is None for name in CONVERSATION):
        raise InputError("field 'messages' is missing, and so are 'prompt' and 'completion'")
    tools = [name for name in _TOOLS if row.get(name) and are_tools(row[name])][:1]
    for key in (*CONVERSATION, *tools):
        if row.get(key) in (None, []):
            continue
        column, value = "tools" if key in tools else key, row.pop(key)
        if key in CONVERSATION and not isinstance(value, str):
            for number, message in enumerate([value] if isinstance(value, dict) else expected(value, list, key)):
                if not isinstance(message.get("role"), str):
                    raise InputError(f"field {key!r}: message {number} has no 'role'; it has {', '.join(message):.200}")
        elif key in CONVERSATION and spelt_out(key, value):
            episode.types[key] = "str"
        episode.attributes[column], episode.keys[column] = value, key


def _take_group(episode: _Chat, row: dict[str, Any], record: Mapping[str, Any]) -> None:
    """A record's own `group_id` stands. Else a group is the rollouts of one prompt that have the same labels."""
    own = whole(row.get("group_id"))
    if "group_id" in row and (own is None or isinstance(own, str) or (type(own) is int and abs(own) < 2**63)):
        episode.attributes["group_id"] = own
        del row["group_id"]
        return
    opening = record.get("prompt")
    if opening is None:
        messages = messages_in(record.get("messages"), "user")
        opening = messages[: next((at for at, each in enumerate(messages) if each["role"] == "assistant"), None)]
    labels = [*_LABELS, *_RUN, *(["id"] if kind_of(record) == VERIFIERS and "example_id" not in record else [])]
    shown = [episode.attributes.get("tools"), record.get("images"), record.get("image")]
    episode.group(opening, shown, own, {name: record.get(name) for name in labels})


def _offer_fields(episode: _Chat, row: Mapping[str, Any]) -> None:
    for column, (keys, axis) in _TOKENS.items():
        key = next((each for each in keys if row.get(each)), None)
        if key and (array := numbers_in(row[key], TOKENS[column])) is not None:
            episode.candidates.append(Candidate(column, array, replaces=key, axis=axis))
    images = row.get("images")
    if isinstance(images, list) and images and all(map(is_picture, images)):
        are_exact = all(map(is_exact, images))
        episode.candidates.append(Candidate("images", images, replaces="images" if are_exact else None, axis="image"))
        episode.derived += [] if are_exact else ["images"]


def _restore(episode: _Chat, row: dict[str, Any], marker: Mapping[str, Any]) -> None:
    """Take from an exported record the values that plain JSON does not tell how to store."""
    start = 0
    for column in marker.get("messages") or ():
        parts = []
        for count in column["counts"]:
            parts.append(row["messages"][start : start + count])
            start += count
        if column["axis"] == STEP:
            episode.specs.append(Spec(column["name"], STEP, TEXT))
            episode.fields[column["name"]] = parts
        else:
            episode.attributes[column["name"]] = parts[0]
    if marker.get("messages") and start != len(row.pop("messages")):
        raise InputError(f"it counts {start} messages, which the record no longer has; remove it from an edited record")
    for column in marker.get("columns") or ():
        name, axis, values = column["name"], column["axis"], row.pop(column.get("key") or column["name"])
        dtype = numpy_dtype(column["dtype"]) if column.get("dtype") else None
        if axis == EPISODE:
            document = Whole(values) if isinstance(values, list) else values  # It is no vector, whatever it holds.
            episode.attributes[name] = document if dtype is None else np.array(values, dtype)
            continue
        episode.axes[name] = axis
        if dtype is None:
            episode.fields[name] = _with_gaps(values, np.array("", object))
        elif column.get("ragged"):
            ragged(episode, name, [None if each is None else np.array(each, dtype) for each in values])
        else:
            episode.specs.append(Spec(name, axis, RAW, dtype.name))
            episode.fields[name] = _with_gaps(values, np.zeros((), dtype))


def _with_gaps(values: list[Any], filler: np.ndarray) -> Any:
    gaps = [each is None for each in values]
    if not any(gaps) and filler.dtype == object:
        return values
    array = np.full(len(values), filler)
    for at, value in enumerate(values):
        array[at] = filler.item() if value is None else value
    return np.ma.array(array, mask=gaps) if any(gaps) else array
