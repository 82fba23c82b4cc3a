"""Where the token ids of every turn lie. A rollout without ragged ids is one turn."""

from collections.abc import Sequence

import numpy as np

from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn, existing
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, RAW, STEP, Spec
from rollstore.schema.layout import ramps, starts_of
from rollstore.schema.sparse import FIRST, MISSING, SIZE


def axis_of(spec: Spec) -> str:
    return STEP if spec.is_timed else spec.axis


class Turns:
    """A turn has a run of tokens from each field of ids. Those of a field that is not ragged are in the first turn.

    axis: the one whose entries are the turns, or None. counts: the turns of each episode.
    episodes, steps: `[turns]`. firsts, sizes: `[turns, fields]`, each run's place among its episode's values.
    """

    def __init__(self, selection: Selection, names: Sequence[str]) -> None:
        self.ids, columns = selection.ids, [selection.column(name) for name in names]
        self.specs, self.values = [each.spec for each in columns], [existing(each) for each in columns]
        self.axis = _turn_axis(self.specs)
        for column in columns:
            _check_ids(column, selection)
        if self.axis is None:
            self.counts = np.ones(len(selection), np.int64)
        elif self.axis == STEP:
            self.counts = selection.lengths.astype(np.int64)
        else:
            self.counts = np.max([each.counts for each in columns if each.spec.ragged], 0).astype(np.int64)
        self.starts = starts_of(self.counts)
        self.episodes, self.steps = np.arange(len(selection)).repeat(self.counts), ramps(self.counts)
        self.firsts, self.sizes = np.zeros((2, len(self.steps), len(columns)), np.int64)
        for at, column in enumerate(columns):
            if column.spec.ragged:
                self.firsts[:, at], sizes = self.spans_of(column)
            else:
                sizes = column.counts[self.episodes] * (self.steps == 0)
            self.sizes[:, at] = np.maximum(sizes, 0)

    def has(self, spec: Spec) -> bool:
        """Whether a field has an entry for each turn."""
        return axis_of(spec) == self.axis

    def entries_of(self, column: Column, turns: np.ndarray | slice) -> np.ndarray:
        """The turns' entries in a column, and -1 where it has none."""
        steps = self.steps[turns]
        return np.where(steps < column.counts[self.episodes[turns]], steps, -1)

    def spans_of(self, column: Column) -> tuple[np.ndarray, np.ndarray]:
        """Where each turn's entry begins among the values that exist, and its size, which may be `MISSING`."""
        entries = self.entries_of(column, slice(None))
        if not isinstance(column, SparseColumn) or not len(entries):
            return np.maximum(entries, 0), np.where(entries < 0, MISSING, 1)
        spans = column.spans_at(self.episodes, entries)
        column.check()
        return spans[:, FIRST], spans[:, SIZE]

    def by_episode(self, values: np.ndarray) -> np.ndarray:
        """The sums of a number of each turn."""
        return np.diff(starts_of(values)[self.starts])

    def place(self, turn: int) -> str:
        episode = f"episode {self.ids[self.episodes[turn]]}"
        return f"{'step' if self.axis == STEP else 'entry'} {self.steps[turn]} of {episode}" if self.axis else episode


def _turn_axis(specs: Sequence[Spec]) -> str | None:
    ragged = [spec for spec in specs if spec.ragged]
    if len({axis_of(spec) for spec in ragged}) > 1:
        found = " and ".join(f"{spec.name!r} on {spec.axis}" for spec in ragged)
        raise InputError(f"ragged ids are joined turn by turn, so they must lie on one axis; got {found}")
    if late := [spec for spec in specs[len(specs) - len(ragged) :] if not spec.ragged]:
        raise InputError(
            f"{late[0].label} is not ragged, so it can only begin a conversation; name it before {ragged[0].name!r}"
        )
    return axis_of(ragged[0]) if ragged else None


def _has_replies(selection: Selection) -> np.ndarray:
    """A conversation that was stored whole has no steps, yet it is a rollout."""
    said = [selection.columns[name] for name in ("messages", "completion") if name in selection.columns]
    whole = [each.counts >= 0 for each in said if each.spec.axis == EPISODE]
    return np.asarray(np.any([selection.lengths > 0, *whole], 0))


def _check_ids(column: Column, selection: Selection) -> None:
    spec = column.spec
    if spec.axis == EPISODE:
        raise InputError(
            f"{spec.label} is one value an episode; record token ids as a field, with Field(axis='prompt') for a prompt"
        )
    if spec.codec != RAW or spec.shape or spec.numpy.kind not in "iu":
        raise InputError(f"{spec.label} must hold token ids, one integer each, but is {spec.describe()}")
    is_lacking = (column.counts < 0) & (_has_replies(selection) if spec.is_timed else True)
    if isinstance(column, SparseColumn) and not spec.ragged:
        is_lacking |= column.counts > column.values.counts
    if is_lacking.any():
        raise InputError(
            f"episode {selection.ids[is_lacking.argmax()]} lacks token ids in {spec.label}; "
            "select only the episodes that have them"
        )
