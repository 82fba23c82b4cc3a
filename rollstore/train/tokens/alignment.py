"""Bringing a stored number to its tokens, whether there is one for each token, each turn or each rollout."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rollstore.read.columns import HERE, Column
from rollstore.read.sparse import SparseColumn, existing
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, RAW, Spec
from rollstore.schema.layout import ramps, starts_of
from rollstore.train.tokens.runs import place_runs
from rollstore.train.tokens.sequences import Placement, Sequences
from rollstore.train.tokens.turns import Turns, axis_of

_OF_PROMPTS = ("mm_token_type_ids", "token_type_ids", "position_ids")  # A processor makes these.


@dataclass(frozen=True)
class PerToken:
    """firsts: `[turns, fields]`, where the values of each run begin, or -1. is_partial: some are missing."""

    column: Column
    firsts: np.ndarray
    is_partial: bool

    def gather(self, placed: Placement, fill: int = 0) -> np.ndarray:
        """`[total, ...]`, with `fill` at the tokens that the field is not about."""
        episodes, firsts, counts, places = self._runs(placed)
        if not self._has_holes:
            return place_runs(existing(self.column), episodes, firsts, counts, places, placed.total, fill)
        out, ramp = np.full((placed.total, *self.column.spec.shape), fill, self.column.spec.numpy), ramps(counts)
        out[places.repeat(counts) + ramp] = self.column.at(episodes.repeat(counts), firsts.repeat(counts) + ramp)
        return out

    def exists(self, placed: Placement) -> np.ndarray:
        mask = placed.spread(self.firsts[placed.turns] >= 0)
        if self._has_holes:
            assert isinstance(self.column, SparseColumn)
            episodes, firsts, counts, _ = self._runs(placed)
            spans = self.column.spans_at(episodes.repeat(counts), firsts.repeat(counts) + ramps(counts))
            mask[mask.copy()] = spans[:, 1] > 0
        return mask

    @property
    def _has_holes(self) -> bool:
        return isinstance(self.column, SparseColumn) and not self.column.spec.ragged

    def _runs(self, placed: Placement) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        firsts = self.firsts[placed.turns]
        turns, _ = runs = (firsts >= 0).nonzero()
        return placed.episodes[turns], firsts[runs], placed.sizes[runs], placed.places[runs]


@dataclass(frozen=True)
class PerTurn:
    """An attribute counts as the same value in every turn."""

    column: Column
    turns: Turns
    is_partial: bool

    def gather(self, placed: Placement, fill: int = 0) -> np.ndarray:
        values, exists = self._read(placed)
        values[~exists] = fill
        return placed.spread(values)

    def exists(self, placed: Placement) -> np.ndarray:
        return placed.spread(self._read(placed)[1])

    def _read(self, placed: Placement) -> tuple[np.ndarray, np.ndarray]:
        steps = self.turns.steps[placed.turns] * (self.column.spec.axis != EPISODE)
        return self.column.window(placed.episodes, steps, HERE)


Aligned = PerToken | PerTurn


def align(column: Column, sequences: Sequences) -> Aligned:
    """Lengths tell which tokens a field is about, and they must fit in every episode."""
    spec, turns = column.spec, sequences.turns
    if spec.codec != RAW or (spec.ragged and not turns.has(spec)):
        raise InputError(f"{spec.label} is {spec.describe()}, which goes neither by token nor by turn")
    if spec.axis == EPISODE:
        return PerTurn(column, turns, bool((column.counts < 0).any()))
    is_sparse = isinstance(column, SparseColumn)
    if turns.has(spec) and not spec.ragged:
        return PerTurn(column, turns, is_sparse or bool((column.counts < turns.counts)[turns.counts > 0].any()))
    firsts, found = turns.spans_of(column) if spec.ragged else (None, column.counts)
    misses = []
    for covered in _coverings(spec, turns):
        sizes = (turns.sizes if spec.ragged else sequences.sizes) * covered
        wanted = sizes.sum(1) if spec.ragged else turns.by_episode(sizes.sum(1))
        if (is_wrong := (found >= 0) & (found != wanted)).any():
            misses.append((int(is_wrong.sum()), int(is_wrong.argmax()), wanted, covered))
            continue
        starts = starts_of(sizes.reshape(-1))[:-1].reshape(sizes.shape)
        if firsts is None:
            starts, is_there = starts - starts[turns.starts[turns.episodes], :1], found[turns.episodes] >= 0
        else:
            starts, is_there = starts - starts[:, :1] + firsts[:, None] + sequences.skipped, found >= 0
        is_partial = (is_sparse and not spec.ragged) or bool(((found < 0) & (wanted > 0)).any())
        return PerToken(column, np.where(is_there[:, None] & covered, starts, -1), is_partial)
    if turns.axis is None and spec.is_timed and (found <= 1).all():  # The rollout is a single step.
        return PerTurn(column, turns, is_sparse or bool((found < 1).any()))
    _, at, wanted, covered = min(misses, key=lambda miss: miss[0])
    place = turns.place(at) if spec.ragged else f"episode {turns.ids[at]}"
    names = " and ".join(repr(each.name) for each, is_in in zip(turns.specs, covered, strict=True) if is_in)
    raise InputError(
        f"{spec.label} does not line up with the tokens: at {place} it has {found[at]} values "
        f"for the {wanted[at]} tokens of {names}"
    )


def _coverings(spec: Spec, turns: Turns) -> Iterator[np.ndarray]:
    """The sets of id fields that a field may be about, the likeliest first, since lengths can coincide."""

    def likelihood(at: int) -> tuple[bool, bool, int]:
        ids = turns.specs[at]
        is_namesake = ids.name.rpartition("_")[0] in spec.name.split("_")
        return axis_of(ids) == axis_of(spec), is_namesake, -at if spec.name in _OF_PROMPTS else at

    fields = np.arange(len(turns.specs))
    yield from (fields == at for at in sorted(fields.tolist(), key=likelihood, reverse=True))
    yield from (fields >= at for at in fields[:-1])
