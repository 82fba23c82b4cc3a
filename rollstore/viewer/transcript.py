"""An episode's transcript: its messages, with its steps' pictures, rewards and restarts between them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore.read.conversation import turns_of
from rollstore.read.selection import Selection
from rollstore.schema.field import STEP, TEXT
from rollstore.schema.messages import Turn
from rollstore.viewer.blocks import Block, Messages
from rollstore.viewer.pictures import Entry, Pictures

TOKEN_FIELDS = ("prompt_ids", "input_ids", "tokens", "completion_ids")


def transcript(one: Selection) -> list[Block]:
    turns, pictures = turns_of(one.with_placeholders(), 0), Pictures(one)
    blocks = list(_conversation(one, turns, pictures) if turns else _tokens(one))
    return [*map(_picture, pictures.unplaced()), *blocks]


def beginning(one: Selection, count: int) -> list[Block]:
    """Only the first messages, which a group shares."""
    turns = turns_of(one.with_placeholders(), 0)[:count]
    messages = Messages(turns, Pictures(one))
    return [block for number in range(len(turns)) for block in messages.blocks(number)]


def _picture(entry: Entry) -> Block:
    return Block("picture", label=f"{entry.field} {entry.number}", picture=entry)


def _conversation(one: Selection, turns: list[Turn], pictures: Pictures) -> Iterator[Block]:
    messages, rewards = Messages(turns, pictures), _rewards(one)
    by_step = defaultdict[int | None, list[int]](list)
    for number, turn in enumerate(turns):
        by_step[turn.step].append(number)
    unstepped = by_step.pop(None, [])
    first = min((numbers[0] for numbers in by_step.values()), default=len(turns))
    yield from (block for number in unstepped if number < first for block in messages.blocks(number))
    steps, sequence = int(one.lengths[0]) if by_step else 0, 0
    for step in range(steps):
        numbers = by_step[step]
        if numbers and turns[numbers[0]].sequence != sequence:
            sequence = turns[numbers[0]].sequence
            yield Block("restart", label=f"At step {step} the context begins anew, without the turns above.")
        # A step's picture is what the model saw, so it comes before the step's own reply, which is its last.
        replies = [at for at, number in enumerate(numbers) if turns[number].message["role"] == "assistant"]
        reply = replies[-1] if replies else len(numbers)
        yield from (block for number in numbers[:reply] for block in messages.blocks(number))
        yield from map(_picture, pictures.at_step(step))
        yield from (block for number in numbers[reply:] for block in messages.blocks(number))
        yield _end_of(step, rewards)
    yield from map(_picture, pictures.at_step(steps) if steps else ())  # the final observation
    yield from (block for number in unstepped if number > first for block in messages.blocks(number))


def _rewards(one: Selection) -> Any:
    spec = one.specs.get("reward")
    is_plain = spec and spec.axis == STEP and spec.codec != TEXT and not spec.ragged and not spec.is_image
    return one.value("reward", 0) if is_plain else None


def _end_of(step: int, rewards: Any) -> Block:
    is_stored = rewards is not None and step < len(rewards) and not np.ma.is_masked(rewards[step])
    numbers = [str(each).removesuffix(".0") for each in np.ravel(rewards[step])] if is_stored else []
    return Block("step", label=f"end of step {step}" + f", reward {' '.join(numbers)}" * is_stored)


def _tokens(one: Selection) -> Iterator[Block]:
    """A store has no tokenizer, so a rollout without text is shown as its ids."""
    specs = [one.specs[name] for name in TOKEN_FIELDS if name in one.columns]
    specs = [spec for spec in specs if spec.codec != TEXT and spec.numpy.kind in "iu" and not spec.is_image]
    if specs:
        yield Block("note", label="This rollout has token ids, and no text.")
    by_turn = {spec.name: one.value(spec.name, 0) for spec in specs if spec.ragged and spec.axis == STEP}
    for spec in specs:
        if spec.name not in by_turn:
            ids = one.value(spec.name, 0)
            yield _ids(spec.name, np.concatenate([[], *filter(np.ndim, ids)]).astype(int) if spec.ragged else ids)
    rewards = _rewards(one) if by_turn else None
    for step in range(one.lengths[0] if by_turn else 0):
        yield from (_ids(name, entries[step]) for name, entries in by_turn.items() if entries[step] is not None)
        yield _end_of(step, rewards)


def _ids(name: str, ids: Any) -> Block:
    flat = np.ma.ravel(ids).tolist()
    return Block("tokens", " ".join(map(str, flat)), f"{name}: {len(flat):,} token" + "s" * (len(flat) != 1))
