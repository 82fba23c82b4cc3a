"""The items of `Tokens`, each a run of turns with one context, and where their tokens go in a batch."""

from functools import cached_property

import numpy as np

from rollstore.read.selection import Selection
from rollstore.read.steps import StepRuns
from rollstore.schema.errors import InputError
from rollstore.schema.field import STEP
from rollstore.schema.layout import ramps, starts_of
from rollstore.train.items import Items
from rollstore.train.padding import TokenForm
from rollstore.train.tokens.history import split_history
from rollstore.train.tokens.turns import Turns


class Sequences(Items):
    """Sequence s has the turns from `opens[s]` up to `closes[s]`, and `lengths[s]` tokens. None is empty.

    sizes, skipped, offsets: `[turns, fields]`. Of each run: the tokens that its sequence takes, those before them that
    it has already, and where in the sequence they go.
    recorded: how many sequences each episode has, counting those that are no items for lack of a selected step.
    """

    def __init__(self, selection: Selection, turns: Turns, history: str | None) -> None:
        begins, repeated = split_history(selection, turns, history)
        self.turns, self.skipped = turns, np.zeros_like(turns.sizes)
        self.skipped[:, 0] = repeated
        self.sizes = turns.sizes - self.skipped
        edges, fields = np.append(np.flatnonzero(begins), len(begins)), self.sizes.shape[1]
        starts = starts_of(self.sizes.reshape(-1))
        self.offsets = starts[:-1].reshape(-1, fields) - starts[edges[:-1] * fields].repeat(np.diff(edges))[:, None]
        lengths = np.diff(starts[edges * fields])
        self.opens, self.closes, self.lengths = edges[:-1][lengths > 0], edges[1:][lengths > 0], lengths[lengths > 0]
        self.recorded = np.bincount(turns.episodes[self.opens], minlength=len(selection))
        if selection.steps:
            self._keep_selected(selection.steps, selection.lengths)
        self.episodes = turns.episodes[self.opens]
        super().__init__(np.bincount(self.episodes, minlength=len(selection)))

    def _keep_selected(self, steps: StepRuns, lengths: np.ndarray) -> None:
        """A sequence without a selected step would have no loss. The steps are its turns, or else its tokens."""
        turns, episodes = self.turns, self.turns.episodes[self.opens]
        if turns.axis != STEP and (turns.axis or not any(spec.is_timed for spec in turns.specs)):
            raise InputError(
                f"the snapshot was selected with steps=, but {turns.specs[-1].label} lies on the "
                f"{turns.specs[-1].axis} axis, so neither its turns nor its tokens are steps; select without it"
            )
        steps.check_any()
        stops = turns.steps[self.closes - 1] + 1 if turns.axis else lengths[episodes]
        if not (is_kept := steps.touch(episodes, turns.steps[self.opens], stops)).any():
            raise InputError("no step that steps= selects has any tokens")
        self.opens, self.closes, self.lengths = self.opens[is_kept], self.closes[is_kept], self.lengths[is_kept]

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        episodes, numbers = super().locate(indices)
        return episodes, self.turns.steps[self.opens[self.starts[episodes] + numbers]]

    def at(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The sequences that begin at these steps."""
        return self.opens.searchsorted(self.turns.starts[episodes] + steps)

    def find(self, ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
        turns = Items(self.turns.counts).find(ids, keys)
        items = self.opens.searchsorted(turns)
        if (is_inside := (turns >= 0) & (np.append(self.opens, -1)[items] != turns)).any():
            episode, step = keys[is_inside.argmax()]
            raise InputError(f"no sequence begins at step {step} of episode {episode}")
        return np.where(turns < 0, -1, items)


class Placement:
    """Where some sequences go among a batch's `total` tokens, with its rows taken end to end.

    starts, lengths: `[B]`. turns, episodes: one for each of their turns. sizes, places: `[turns, fields]`.
    """

    def __init__(self, sequences: Sequences, items: np.ndarray, form: TokenForm) -> None:
        self.items, self.lengths = items, sequences.lengths[items]
        self.shape, self.starts = form.lay_out(self.lengths)
        self.total = self.shape[0] * self.shape[1]
        self.turns, starts = sequences.opens[items], self.starts
        if sequences.turns.axis:
            counts = sequences.closes[items] - self.turns
            self.turns, starts = self.turns.repeat(counts) + ramps(counts), starts.repeat(counts)
        self.episodes, self.sizes = sequences.turns.episodes[self.turns], sequences.sizes[self.turns]
        self.places = sequences.offsets[self.turns] + starts[:, None]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """`[total, ...]` from `[turns, fields or 1, ...]`: a run's value at each of its tokens, and 0 on padding."""
        slots = np.zeros((len(self.turns), self.sizes.shape[1] + 1, *values.shape[2:]), values.dtype)
        slots[:, :-1] = values
        return slots.reshape(-1, *values.shape[2:]).repeat(self._repeats, 0)

    @cached_property
    def _repeats(self) -> np.ndarray:
        """The sizes of each turn's runs, and then that of the padding after it."""
        gaps = np.append(self.places[1:, 0], self.total) - self.places[:, -1] - self.sizes[:, -1]
        return np.column_stack([self.sizes, gaps]).reshape(-1)
