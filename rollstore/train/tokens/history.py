"""Which turns continue the context of those before them, and which begin a new sequence."""

import numpy as np

from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError
from rollstore.schema.field import RAW, STEP
from rollstore.schema.layout import spans, starts_of
from rollstore.train.tokens.runs import joined_runs
from rollstore.train.tokens.turns import Turns

ADDED, WHOLE = "added", "whole"
RESTART = "restart"
_AT_ONCE = 1 << 20  # tokens compared at a time
_LEAST_EVIDENCE = 4  # Fewer equal tokens can be chance.
_TEMPLATE_END = 8  # A chat template may end a prompt with this many tokens that it leaves out of later ones.


def split_history(selection: Selection, turns: Turns, history: str | None) -> tuple[np.ndarray, np.ndarray]:
    """For each turn: whether it begins a sequence, and how many tokens of its first field are there already."""
    restarts, repeated = _restarts(selection, turns), np.zeros(len(turns.steps), np.int64)
    begins = (turns.steps == 0) | restarts
    if history != WHOLE and turns.axis == STEP and selection.trimmed is not None:
        _refuse_lost_context(turns, (turns.steps == 0) & (selection.trimmed[turns.episodes, 0] > 0), restarts)
    later = np.flatnonzero(~begins)
    if history == WHOLE and turns.axis:
        if not turns.specs[0].ragged:
            raise InputError(f"history='whole' needs each turn's context, but {turns.specs[0].label} is not ragged")
        before = turns.sizes[later - 1].sum(1)
        extends = _begin_with(turns, later, later - 1, before)
        begins[later[~extends]], repeated[later[extends]] = True, before[extends]
    elif history is None and len(later):
        _refuse_repeats(turns, later, np.flatnonzero(begins)[begins.cumsum()[later] - 1])
    return begins, repeated


def _restarts(selection: Selection, turns: Turns) -> np.ndarray:
    column = selection.columns.get(RESTART)
    if column is None or not turns.has(spec := column.spec) or not len(turns.steps):
        return np.zeros(len(turns.steps), bool)
    if spec.codec != RAW or spec.shape or spec.ragged:
        raise InputError(f"{spec.label} must say whether a step begins a new context, but is {spec.describe()}")
    flags = column.at(turns.episodes, turns.entries_of(column, slice(None))) != 0
    column.check()
    return flags


def _refuse_lost_context(turns: Turns, follows_trim: np.ndarray, restarts: np.ndarray) -> None:
    """A field that is not ragged opens only the recorded first turn, so it would be wrong even before a restart."""
    has_opening = turns.sizes[:, : _first_ragged(turns)].sum(1) > 0
    if (is_lost := follows_trim & (has_opening | ~restarts)).any():
        id = turns.ids[turns.episodes[is_lost.argmax()]]
        raise InputError(
            f"episode {id} has its first turns trimmed off, and those that are left continue their context. If each "
            f"turn has its entire context, give history='whole'. Otherwise undo that by store.trim({{{id}: None}}), "
            "or select 'trimmed_start = 0'"
        )


def _refuse_repeats(turns: Turns, later: np.ndarray, openers: np.ndarray) -> None:
    """A turn that has more than its sequence's first prompt, and begins with that, was given its whole context."""
    field, sizes = _first_ragged(turns), turns.sizes[openers]
    prompts = sizes[:, 0]
    evidence = np.maximum(prompts - np.minimum(prompts // 4, _TEMPLATE_END), np.minimum(sizes.sum(1), _LEAST_EVIDENCE))
    is_longer = (turns.sizes[later, field] > prompts) & (evidence > 1)
    later, openers, evidence = later[is_longer], openers[is_longer], evidence[is_longer]
    if (repeats := _begin_with(turns, later, openers, evidence)).any():
        raise InputError(
            f"{turns.specs[field].label} at {turns.place(later[repeats.argmax()])} repeats the beginning of its "
            "context, so joining the turns would have it twice. If each turn has its entire context, give "
            f"history='whole'. If this one starts anew, set the step field {RESTART!r} there. If the repeat is meant, "
            "give history='added'"
        )


def _first_ragged(turns: Turns) -> int:
    return next(at for at, spec in enumerate(turns.specs) if spec.ragged)


def _begin_with(turns: Turns, later: np.ndarray, earlier: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Whether each later turn's first ragged field begins with the first `counts` tokens of an earlier turn."""
    field = _first_ragged(turns)
    is_same, done = turns.sizes[later, field] >= counts, np.zeros(len(later), np.int64)
    for at, column in enumerate(turns.values):
        sizes = np.minimum(turns.sizes[earlier, at], counts - done)
        open_pairs = np.flatnonzero(is_same & (sizes > 0))
        for span in spans(sizes[open_pairs], _AT_ONCE):
            pairs = open_pairs[span]
            episodes, size = turns.episodes[later[pairs]], sizes[pairs]
            ours = joined_runs(turns.values[field], episodes, turns.firsts[later[pairs], field] + done[pairs], size)
            theirs = joined_runs(column, episodes, turns.firsts[earlier[pairs], at], size)
            is_same[pairs] = np.logical_and.reduceat(ours == theirs, starts_of(size)[:-1])
        done += sizes
    for column in turns.values:
        column.check()
    return is_same
