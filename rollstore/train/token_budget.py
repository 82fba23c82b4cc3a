"""`TokenBudgetSampler`: rollouts of similar length together, never over a number of tokens."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollstore.read import groups
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import RAW, STEP
from rollstore.train.dataset import core_of
from rollstore.train.episodes import EpisodeReader, Episodes
from rollstore.train.fields import BatchField
from rollstore.train.packing import Plan, Units, cut, even_out
from rollstore.train.sampler import Sampler


class TokenBudgetSampler(Sampler):
    """Each episode once an epoch, in batches whose order is shuffled.

    max_tokens: counts padding too, unless the dataset is packed. Tokens are the steps, and the entries of every
    other axis on which the dataset reads plain integers, such as a prompt's.
    by: an attribute, such as "group_id", whose groups stay whole.
    """

    def __init__(
        self,
        data: Episodes,
        max_tokens: int,
        by: str | None = None,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(data, Episodes):
            raise InputError(f"a token budget needs Episodes, got {type(data).__name__}")
        selection, _, reader = core_of(data)
        assert isinstance(reader, EpisodeReader)
        self._budget = whole_number("max_tokens", max_tokens, 1)
        super().__init__(data, seed, rank, world_size, max_tokens=self._budget, by=by, packed=reader.packed)
        episodes = np.arange(len(data))
        self._units = units = Units.of(episodes, episodes if by is None else groups.labels(selection.column(by)))
        tokens = _tokens(reader.sequences, selection.lengths)[units.items]
        self._widths = np.maximum.reduceat(tokens, units.starts[:-1])
        self._sizes = np.add.reduceat(tokens.sum(1), units.starts[:-1]) if reader.packed else units.sizes
        self._lengths = self._widths.sum(1)
        if reader.packed:
            self._widths = np.ones((len(self._sizes), 1), np.int64)
        costs = self._sizes * self._widths.sum(1)
        if costs.max() > self._budget:
            episode = data.snapshot.ids[units.items[units.starts[costs.argmax()]]]
            what = f"episode {episode}" if by is None else f"the {by} group of episode {episode}"
            raise InputError(f"{what} takes {costs.max()} tokens, more than max_tokens={self._budget}")

    def _make_plan(self) -> Plan:
        rng = np.random.default_rng([self._seed, self._epoch])
        # Only units that cost the same change places, so every epoch has as many batches.
        order = np.lexsort((rng.random(len(self._sizes)), self._sizes, *self._widths.T, self._lengths))
        edges = even_out(cut(self._sizes[order], self._budget, self._widths[order]), self._world)
        return Plan(self._units, order, rng.permutation(sliding_window_view(edges, 2)))


def _tokens(fields: list[BatchField], lengths: np.ndarray) -> np.ndarray:
    """int64 `[episodes, axes]`"""
    is_timed = any(each.column.spec.is_timed for each in fields)
    axes = {STEP: lengths * is_timed}
    for each in fields:
        spec = each.column.spec
        if spec.codec == RAW and not spec.shape and spec.numpy.kind in "iu":
            axis = STEP if spec.is_timed else spec.axis
            axes[axis] = np.maximum(axes.get(axis, 0), each.column.counts)
    return np.stack(list(axes.values()), 1).astype(np.int64)
