"""An episode's group: its rollouts by score, and the prompt that they share."""

import math
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow.compute as pc

from rollstore.display import conversation
from rollstore.read.conversation import turns_of
from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema.field import TEXT
from rollstore.schema.messages import ROLES, Turn, text_of
from rollstore.storage.index import Index
from rollstore.storage.version import Version

PAGE_ROWS = 100
_LETTERS = 240


def _members(version: Version, id: int) -> tuple[Any, Index]:
    """The episode's `group_id` and those that have it. Only that one column is read of the others."""
    own, index = version.find(np.array([id])), version.episodes.index
    if not len(own.ids) or not (name := version.read(own, ["group_id"])["group_id"][0]).is_valid:
        return None, own
    is_member = pc.equal(version.read(index, ["group_id"])["group_id"], name).fill_null(False)
    return name.as_py(), index.take(pc.indices_nonzero(is_member).to_numpy())


def group(version: Version, id: int, page: int | None, mark: str) -> dict[str, Any] | None:
    """page: without it, the one that has the episode. An episode that is alone, or gone, has no group."""
    name, members = _members(version, id)
    if len(members.ids) < 2:
        return None
    scores = version.read(members, ["total_reward"])["total_reward"].to_numpy(zero_copy_only=False).astype(np.float64)
    order = np.argsort(-scores, kind="stable")  # Missing scores are NaN here, and NaN sorts last.
    finite = scores[np.isfinite(scores)]
    mean = math.fsum(finite / len(finite)) if len(finite) else None
    rank = int(np.flatnonzero(members.ids[order] == id)[0])
    start = min(rank // PAGE_ROWS if page is None else page, (len(order) - 1) // PAGE_ROWS) * PAGE_ROWS
    chosen = order[start : start + PAGE_ROWS]
    texts = [name for name in ROLES if name in version.specs and version.specs[name].codec == TEXT]
    shown = load(version, members.take(np.sort(chosen)), ["total_reward", mark, *texts])
    rows, shared = _rows(shown, mark, mean)
    return {
        "name": str(name),
        "size": len(order),
        "mean": mean,
        "scored": len(finite),
        "range": [finite.min(), finite.max()] if len(finite) else None,
        "rank": rank,
        "start": start,
        "pageRows": PAGE_ROWS,
        "rows": [rows[each] for each in members.ids[chosen].tolist()],
        "shared": shared,
    }


def _rows(shown: Selection, mark: str, mean: float | None) -> tuple[dict[int, dict[str, Any]], int]:
    """Each rollout by its id, and the number of messages in the prompt that all of them begin with."""
    rows, prompt = {}, None
    for at, id in enumerate(shown.ids.tolist()):
        turns, score = turns_of(shown, at), shown.value("total_reward", at)
        own = [turn.message for turn in takewhile(_is_prompt, turns)]
        same = takewhile(lambda pair: pair[0] == pair[1], zip(own, own if prompt is None else prompt, strict=False))
        prompt = [message for message, _ in same]
        rows[id] = {
            "id": id,
            "score": score,
            "standing": _standing(score, mean),
            "good": shown.value(mark, at),
            "length": shown.lengths[at],
            "turns": len(turns),
            "reply": _reply(turns),
        }
    return rows, len(prompt or ())


def _is_prompt(turn: Turn) -> bool:
    """A column of prompts may have the assistant's turns too, as examples."""
    return ROLES[turn.column] == "user" or turn.message["role"] not in ("assistant", "text")


def _standing(score: float | None, mean: float | None) -> str:
    """Rounding must not put equal scores above or below their own mean."""
    if score is None or mean is None or math.isnan(score) or math.isclose(score, mean, rel_tol=1e-14):
        return ""
    return "above" if score > mean else "below"


def _reply(turns: list[Turn]) -> str:
    """The beginning of the last reply, after its reasoning."""
    replies = [turn for turn in turns if turn.message["role"] == "assistant"] or turns
    if not replies:
        return ""
    text = text_of(replies[-1].message) or conversation.shown(replies[-1].message)
    text = text.rpartition("</think>")[2].strip() or text
    return " ".join(text[:_LETTERS].split()) + "…" * (len(text) > _LETTERS)
