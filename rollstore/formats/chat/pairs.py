"""The format "pairs": each group's best and worst rollout, as the JSONL that TRL's `DPOTrainer` takes."""

import gzip
from typing import Any, NamedTuple

import numpy as np

from rollstore.formats.interface import Export
from rollstore.huggingface import chat
from rollstore.read import groups
from rollstore.read.conversation import turns_of
from rollstore.read.selection import Selection
from rollstore.schema.documents import PICTURES
from rollstore.schema.errors import InputError
from rollstore.schema.field import INTERRUPTED, TEXT, is_interrupted
from rollstore.schema.messages import Turn

_PROMPTS = ("prompt", "input")
_OTHER_PROMPTS = "its best and worst have different prompts"
_SAME = "its best and worst say the same"


class _NoPair(Exception):
    """Why a group has none."""


class _Said(NamedTuple):
    """One message, in a form that compares equal however its pictures and calls were written."""

    messages: list[chat.Message]
    pictures: list[bytes]

    @property
    def is_assistants(self) -> bool:
        return bool(self.messages[0]["role"] == "assistant")


def write(export: Export) -> None:
    """A pair a line. A name that ends in .gz is gzipped."""
    selection, progress = export.selection, export.progress
    spoken = chat.conversation_columns(selection)
    if not spoken:
        raise InputError("pairs are made of conversations, and no selected episode has messages or a completion")
    if "group_id" not in selection.columns:
        raise InputError("a pair is the best and the worst of a group, and no selected episode has a group_id")
    plain = spoken if spoken in chat.PLAIN_PAIRS and chat.is_plain(selection, spoken) else None
    beside = [name for name in ("images", "image") if name in export.specs and export.specs[name].is_image]
    has_pictures = bool(beside) or chat.has_pictures(selection)
    has_kwargs = chat.has_template_kwargs(selection)
    scores, members = _scores(export), groups.members(groups.labels(selection.column("group_id")))
    with (gzip.open if export.out.suffix == ".gz" else open)(export.out, "wt", encoding="ascii") as file:
        for done, positions in enumerate(members, 1):
            try:
                pair = _best_and_worst(export, positions[~np.isnan(scores[positions])], scores)
                record = _texts(selection, pair, plain) if plain else _messages(selection, pair)
                record |= _tools(selection, pair) | (_template_kwargs(selection, pair) if has_kwargs else {})
            except _NoPair as reason:
                progress.note(f"group has no pair, since {reason}")
            else:
                if not has_pictures:  # Else every line has the key, as TRL expects.
                    del record["images"]
                file.write(chat.json_text(record | _origin(selection, pair, scores)) + "\n")
                progress.episodes += 2
                progress.steps += int(selection.lengths[pair].sum())
                for name, at in zip(("best", "worst"), pair, strict=True):
                    is_tied = (scores[positions] == scores[at]).sum() > 1
                    progress.note(f"group has a tie for its {name}, so the earliest was taken", is_tied)
            progress.report(done / len(members))
    if not progress.episodes:
        reasons = "; ".join(f"{count} x {note}" for note, count in progress.notes.items())
        raise InputError(f"no group has a pair: {reasons}")
    export.leave_out([*spoken, *beside, PICTURES.name, "tools", chat.TEMPLATE_KWARGS, "group_id", "total_reward"])


def _scores(export: Export) -> np.ndarray:
    """NaN for an episode that cannot be ranked."""
    selection = export.selection
    values, is_scored = groups.attribute(selection.column("total_reward"))
    scores = np.where(is_scored & np.isfinite(values), values, np.nan)
    export.progress.note("episode has no finite total_reward, so it is in no pair", np.isnan(scores).sum())
    if (spec := export.specs.get(INTERRUPTED.name)) and is_interrupted(spec):
        is_cut = selection.scalars(spec.name) & ~np.isnan(scores)
        export.progress.note("episode was interrupted by a crash, so it is in no pair", is_cut.sum())
        scores[is_cut] = np.nan
    return scores


def _best_and_worst(export: Export, positions: np.ndarray, scores: np.ndarray) -> list[int]:
    """Each is the earliest with its score, among those that are one conversation."""
    usable = []
    for at in positions.tolist():
        turns = turns_of(export.selection, at)
        if not turns:
            export.progress.note("episode has no conversation, so it is in no pair")
        elif turns[-1].sequence:
            export.progress.note("episode has restarts, so it is not one conversation and is in no pair")
        else:
            usable.append(at)
    if len(usable) < 2:
        raise _NoPair("it has fewer than two rollouts to compare")
    best, worst = max(usable, key=scores.__getitem__), min(usable, key=scores.__getitem__)
    if best == worst:
        raise _NoPair("its rewards are all equal")
    return [best, worst]


def _texts(selection: Selection, pair: list[int], names: list[str]) -> dict[str, Any]:
    """Text that a model continues is written as it is, with its spaces and its template."""
    prompts, (chosen, rejected) = ([_text(selection.value(name, at)) for at in pair] for name in names)
    if prompts[0] != prompts[1]:
        raise _NoPair(_OTHER_PROMPTS)
    if chosen == rejected:
        raise _NoPair(_SAME)
    return {"prompt": prompts[0], "chosen": chosen, "rejected": rejected, "images": _beside(selection, pair)}


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _NoPair("its best or worst lacks a prompt or a completion in text")
    return value


def _messages(selection: Selection, pair: list[int]) -> dict[str, Any]:
    turns = [turns_of(selection, at) for at in pair]
    best, worst = ([_Said(*chat.for_trainer([turn.message])) for turn in own] for own in turns)
    size, common = _stored_prompt(turns[0]), min(len(best), len(worst))
    if not size or size != _stored_prompt(turns[1]):
        size = next((at for at in range(common) if best[at] != worst[at]), common)
    if best[:size] != worst[:size] or not size:
        raise _NoPair(_OTHER_PROMPTS)
    if best == worst:
        raise _NoPair(_SAME)
    if size == common or not best[size].is_assistants or not worst[size].is_assistants:
        is_asking = size < common and not any(each.is_assistants for each in best[:size])
        raise _NoPair(_OTHER_PROMPTS if is_asking else "its best and worst do not part at a message of the assistant's")
    if any(each.pictures for each in best[size:] + worst[size:]):
        raise _NoPair("it has pictures after the prompt, which DPOTrainer does not take")
    prompt, pictures = chat.for_trainer([turn.message for turn in turns[0][:size]], _beside(selection, pair))
    chosen, rejected = ([each.messages[0] for each in own[size:]] for own in (best, worst))
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, "images": pictures}


def _beside(selection: Selection, pair: list[int]) -> list[bytes]:
    pictures, others = (chat.stored_pictures(selection, at) for at in pair)
    if pictures != others:
        raise _NoPair(_OTHER_PROMPTS)
    return pictures


def _stored_prompt(turns: list[Turn]) -> int:
    """How many messages were stored as the prompt, if the conversation begins with those."""
    return sum(turn.column in _PROMPTS for turn in turns) if turns[0].column in _PROMPTS else 0


def _tools(selection: Selection, pair: list[int]) -> dict[str, Any]:
    column = selection.columns.get("tools")
    if not column or column.spec.codec != TEXT or not column.spec.is_scalar:
        return {}
    tools, others = (selection.value("tools", at) for at in pair)
    if tools != others:
        raise _NoPair("its best and worst have different tools")
    return {"tools": tools}


def _template_kwargs(selection: Selection, pair: list[int]) -> dict[str, Any]:
    kwargs, others = (chat.template_kwargs(selection, at) for at in pair)
    if kwargs != others:
        raise _NoPair(f"its best and worst have different {chat.TEMPLATE_KWARGS}")
    return {chat.TEMPLATE_KWARGS: kwargs}


def _origin(selection: Selection, pair: list[int], scores: np.ndarray) -> dict[str, Any]:
    found = {"group_id": selection.value("group_id", pair[0])}
    for name, at in zip(("chosen", "rejected"), pair, strict=True):
        found |= {f"{name}_id": int(selection.ids[at]), f"{name}_reward": float(scores[at])}
    return found
