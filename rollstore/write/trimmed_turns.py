"""Refusing the trims that would leave an agent's conversation with a part missing."""

import numpy as np

from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError
from rollstore.schema.field import STEP, TEXT
from rollstore.schema.messages import RESTART, ROLES, STEP_MESSAGES
from rollstore.storage.index import Index
from rollstore.storage.version import Version

_OPENINGS, _CLOSINGS = ("messages", "prompt", "input"), ("completion", "output")


def check_conversations(version: Version, index: Index, kept: np.ndarray) -> None:
    """A step's messages add to those before it, so an episode can begin only where its context restarts."""
    spoken = [name for name in ROLES if (spec := version.specs.get(name)) and spec.codec == TEXT]
    stepped = [name for name in spoken if name in ("messages", STEP_MESSAGES) and version.specs[name].axis == STEP]
    if not stepped:
        return
    selection = load(version, index, [*spoken, RESTART])
    for name in stepped:
        has_turns = selection.column(name).counts > 0
        starts = np.flatnonzero(has_turns & (kept[:, 0] > 0))
        if len(lost := starts[~_restarts(selection, starts, kept[starts, 0])]):
            raise InputError(
                f"episode {index.ids[lost[0]]} cannot begin at step {kept[lost[0], 0]}, since its {name!r} there add "
                f"to those of the steps before; cut only its end, or begin at a step whose {RESTART!r} is true"
            )
        for others, is_cut, part in (
            (_OPENINGS, kept[:, 0] > 0, "start"),
            (_CLOSINGS, kept[:, 1] < selection.lengths, "end"),
        ):
            for other in (other for other in others if other in spoken and version.specs[other].is_scalar):
                if (is_wrong := has_turns & is_cut & (selection.column(other).counts > 0)).any():
                    raise InputError(
                        f"the {part} of episode {index.ids[is_wrong][0]} cannot be cut, since its {other!r} would "
                        f"then be joined to {name!r} that were not next to it"
                    )


def _restarts(selection: Selection, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    column = selection.columns.get(RESTART)
    if column is None or (column.spec.axis, column.spec.dtype, column.spec.shape) != (STEP, "bool", ()):
        return np.zeros(len(episodes), bool)
    flags = column.at(episodes, np.where(column.counts[episodes] > 0, steps, -1)) if len(episodes) else episodes
    column.check()
    return flags.astype(bool)
