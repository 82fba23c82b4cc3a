"""A language rollout's turns as text to read."""

import json
from collections.abc import Mapping
from typing import Any

from rollstore.read.conversation import turns_of
from rollstore.read.selection import Selection
from rollstore.schema.messages import RESTART, text_of


def transcript(selection: Selection, position: int) -> list[tuple[str, str]]:
    """Each turn's role and text. Where the context begins anew, a turn with the role `restart` says so."""
    lines, sequence = [], 0
    for turn in turns_of(selection.with_placeholders(), position):
        if turn.sequence != sequence:
            lines.append((RESTART, f"At step {turn.step} the context begins anew, without the turns above."))
        lines.append((str(turn.message["role"]), shown(turn.message)))
        sequence = turn.sequence
    return lines


def shown(message: Mapping[str, Any]) -> str:
    others = [
        f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}"
        for key, value in message.items()
        if key not in ("role", "content") and value is not None
    ]
    return "\n".join(filter(None, [text_of(message), *others]))
