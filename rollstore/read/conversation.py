"""An episode's conversation, from all the columns that may hold a part of it."""

import numpy as np

from rollstore.read.selection import Selection
from rollstore.schema.field import STEP, TEXT
from rollstore.schema.messages import RESTART, ROLES, STEP_MESSAGES, Turn, messages_in


def turns_of(selection: Selection, position: int) -> list[Turn]:
    turns: list[Turn] = []
    for name, role in ROLES.items():
        spec = selection.specs.get(name)
        if spec is None or spec.codec != TEXT:
            continue
        if spec.is_scalar:
            sequence = turns[-1].sequence if turns else 0
            turns += [Turn(each, name, None, sequence) for each in messages_in(selection.value(name, position), role)]
        elif spec.axis == STEP and name in ("messages", STEP_MESSAGES):
            entries = selection.value(name, position) or []
            for step, sequence in enumerate(sequence_numbers(selection, position, len(entries))):
                turns += [Turn(each, name, step, sequence) for each in messages_in(entries[step], role)]
    return turns


def sequence_numbers(selection: Selection, position: int, steps: int) -> list[int]:
    """Each step's number of restarts so far. One at step 0 counts for nothing."""
    spec = selection.specs.get(RESTART)
    flags = selection.value(RESTART, position) if spec and (spec.axis, spec.dtype) == (STEP, "bool") else None
    restarts = np.zeros(steps, bool) if flags is None else np.ma.filled(flags, False)[:steps]
    return np.cumsum(restarts & (np.arange(steps) > 0)).tolist()
