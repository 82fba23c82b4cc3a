"""What a batch can hold: the columns of a set of episodes, and flags that follow from where an episode ends."""

from typing import NamedTuple

import numpy as np

from rollstore.read.arrays import ArrayColumn, Window
from rollstore.read.columns import HERE, Column
from rollstore.read.episode_set import EpisodeSet
from rollstore.read.sparse import SparseColumn
from rollstore.schema.documents import PICTURES
from rollstore.schema.field import EPISODE, INTERRUPTED, RAW, STEP, Spec, is_interrupted
from rollstore.schema.rates import is_automatic

Gathered = dict[str, np.ndarray]
FLAGS = {name: Spec(name, STEP, RAW, "bool") for name in ("is_first", "is_last", "is_terminal")}
FLAGS[INTERRUPTED.name] = INTERRUPTED  # for a store that has never recovered an episode, and so has no such column


def readable(episodes: EpisodeSet) -> dict[str, Spec]:
    """A stored column takes the place of the flag of the same name."""
    return FLAGS | dict(episodes.specs)


def is_unasked(spec: Spec) -> bool:
    """Whether a batch has the column only if `fields=` names it: documents, and what the store added by itself."""
    return is_interrupted(spec) or is_automatic(spec) or spec.is_document or spec == PICTURES


class FlagColumn(Column):
    """One of `FLAGS`. An episode that is still running has no last step yet."""

    def __init__(self, spec: Spec, episodes: EpisodeSet) -> None:
        self.spec, self._episodes = spec, episodes

    @property
    def counts(self) -> np.ndarray:
        return self._episodes.lengths

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        if is_interrupted(self.spec):
            return np.zeros(len(entries), bool)
        if self.spec.name == "is_first":
            return entries == 0
        is_last = (entries >= 0) & (entries == self.counts[episodes] - 1) & ~self._episodes.is_open[episodes]
        return is_last & self._episodes.terminated[episodes] if self.spec.name == "is_terminal" else is_last


class BatchField(NamedTuple):
    name: str  # in the batch
    column: Column
    masked: bool  # some episode lacks it, or it is sparse
    mask: str  # the name of its mask, if it gets one

    @property
    def axis(self) -> str:
        return self.column.spec.axis

    @property
    def is_array(self) -> bool:
        """Whether a `WindowGather` can read it."""
        return isinstance(self.column, ArrayColumn) and self.column.spec.is_timed

    @property
    def is_sparse(self) -> bool:
        """Whether it has ragged or missing entries."""
        return isinstance(self.column, SparseColumn)

    def window(self, offsets: np.ndarray | None, masked: bool, is_later: bool = False) -> Window:
        """Without offsets, the entry at the step itself."""
        assert isinstance(self.column, ArrayColumn)
        at = HERE if offsets is None else offsets
        return Window(self.name, self.column, at, self.mask if masked else None, is_later, is_flat=offsets is None)

    def gather_one(self, out: Gathered, episodes: np.ndarray, steps: np.ndarray) -> None:
        """One entry an item: a field at its step, or an attribute."""
        at = np.zeros(len(steps), np.int64) if self.axis == EPISODE else steps
        if isinstance(self.column, FlagColumn):  # Every step has it, so nothing is clamped or masked.
            out[self.name] = self.column.at(episodes, at)
            return
        values, mask = self.column.window(episodes, at, HERE)
        out[self.name] = values[:, 0]
        if self.masked:
            out[self.mask] = mask[:, 0]
