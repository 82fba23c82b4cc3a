"""Which tokens the loss is about."""

from collections.abc import Iterator, Sequence

import numpy as np

from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import existing
from rollstore.schema.errors import InputError
from rollstore.schema.field import RAW
from rollstore.schema.layout import ramps, spans
from rollstore.train.padding import IGNORED
from rollstore.train.tokens.alignment import PerToken, align
from rollstore.train.tokens.runs import joined_runs
from rollstore.train.tokens.sequences import Placement, Sequences

LOSS_MASK = "loss_mask"
_AT_ONCE = 1 << 20  # values looked through at a time


class Loss:
    """names: fields of ids, and masks, all of which must hold. runs: bool `[turns, fields]`, before the masks."""

    def __init__(self, selection: Selection, sequences: Sequences, names: Sequence[str] | None) -> None:
        ids = [spec.name for spec in sequences.turns.specs]
        masks = _stored_masks(selection, ids) if names is None else [name for name in names if name not in ids]
        self.masks = [align(_checked(selection.column(name)), sequences) for name in masks]
        self._off = [IGNORED if _holds_labels(mask.column) else 0 for mask in self.masks]
        by_token = [mask for mask in self.masks if isinstance(mask, PerToken)]
        chosen, last = np.isin(ids, names or []), np.arange(len(ids)) == len(ids) - 1
        self.runs = np.tile(chosen if chosen.any() else last | bool(by_token), (len(sequences.sizes), 1))
        for mask in by_token:
            self.runs &= mask.firsts >= 0
            if names is None:
                self.runs |= (mask.firsts < 0).all(1, keepdims=True) & last
        if names is not None and (partial := [mask.column.spec for mask in self.masks if mask.is_partial]):
            raise InputError(
                f"loss= names {partial[0].label}, which some episodes or turns lack; select those that have it"
            )
        turns, self._selected_tokens = sequences.turns, None
        if selection.steps and turns.axis:
            self.runs &= selection.steps.hold(turns.episodes, turns.steps)[:, None]
        elif selection.steps:  # Each token of a field of the steps is a step, and no other token is.
            self.runs &= [spec.is_timed for spec in turns.specs]
            self._selected_tokens = selection.steps

    def mask(self, labels: np.ndarray, placed: Placement) -> None:
        for mask, off in zip(self.masks, self._off, strict=True):
            np.putmask(labels, mask.gather(placed, 1) == off, IGNORED)
        if self._selected_tokens:
            sizes = placed.sizes.reshape(-1)
            episodes, steps = placed.episodes.repeat(placed.sizes.sum(1)), ramps(sizes)
            places = placed.places.reshape(-1).repeat(sizes) + steps
            labels[places[~self._selected_tokens.hold(episodes, steps)]] = IGNORED


def _stored_masks(selection: Selection, ids: Sequence[str]) -> list[str]:
    if LOSS_MASK in selection.columns:
        return [LOSS_MASK]
    labels = selection.columns.get("labels")
    if labels is None or "labels" in ids or labels.spec.codec != RAW or labels.spec.is_scalar:
        return []
    return ["labels"] if any((values == IGNORED).any() for values in _values(labels)) else []


def _checked(column: Column) -> Column:
    if column.spec.codec != RAW or column.spec.shape:
        raise InputError(
            f"loss takes the names of fields of ids, or of masks, but {column.spec.label} is {column.spec.describe()}"
        )
    return column


def _holds_labels(column: Column) -> bool:
    """Whether a mask has the token or -100, and not 1 or 0. Only in the first kind is 0 a token."""
    if column.spec.is_scalar or column.spec.numpy.kind != "i":
        return False
    return any((values >> 1).any() for values in _values(column))


def _values(column: Column) -> Iterator[np.ndarray]:
    values = existing(column)
    episodes, counts = np.arange(len(values.counts)), np.maximum(values.counts, 0).astype(np.int64)
    for span in spans(counts, _AT_ONCE):
        yield joined_runs(values, episodes[span], np.zeros_like(counts[span]), counts[span])
