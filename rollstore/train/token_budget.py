"""`TokenBudgetSampler`: rollouts of similar length together, never over a number of tokens."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollstore.read import groups
from rollstore.read.sparse import SparseColumn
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
    other axis on which the dataset reads plain integers, such as a prompt's. Ragged integers make each entry of
    their axis count as many tokens as the batch's longest has.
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
        tokens, depths = (each[units.items] for each in _tokens(reader.sequences, selection.lengths))
        self._widths, self._depths = (np.maximum.reduceat(each, units.starts[:-1]) for each in (tokens, depths))
        self._sizes = np.add.reduceat(tokens if reader.packed else np.ones_like(tokens), units.starts[:-1])
        lengths = (self._widths * self._depths).sum(1)
        if reader.packed:
            self._widths = np.ones_like(self._widths)
        # Units are sorted by these, the last first. Only units that cost the same in any batch are alike in all.
        self._ranking = [self._sizes.sum(1), *self._widths.T, lengths]
        if self._depths.max() > 1:
            self._ranking[:0] = [*self._sizes.T, *self._depths.T]
        costs = (self._sizes * self._widths * self._depths).sum(1)
        if costs.max() > self._budget:
            episode = data.snapshot.ids[units.items[units.starts[costs.argmax()]]]
            what = f"episode {episode}" if by is None else f"the {by} group of episode {episode}"
            raise InputError(f"{what} takes {costs.max()} tokens, more than max_tokens={self._budget}")

    def _make_plan(self) -> Plan:
        rng = np.random.default_rng([self._seed, self._epoch])
        # Only units that cost the same change places, so every epoch has as many batches.
        order = np.lexsort((rng.random(len(self._sizes)), *self._ranking))
        edges = even_out(cut(self._sizes[order], self._budget, self._widths[order], self._depths[order]), self._world)
        return Plan(self._units, order, rng.permutation(sliding_window_view(edges, 2)))


def _tokens(fields: list[BatchField], lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int64 `[episodes, axes]`, twice: the entries on each axis, and the tokens in the longest of them."""
    is_timed = any(each.column.spec.is_timed for each in fields)
    axes = {STEP: lengths * is_timed}
    depths: dict[str, np.ndarray] = {}
    for each in fields:
        spec = each.column.spec
        if spec.codec == RAW and not spec.shape and spec.numpy.kind in "iu":
            axis = STEP if spec.is_timed else spec.axis
            axes[axis] = np.maximum(axes.get(axis, 0), each.column.counts)
            if spec.ragged and isinstance(each.column, SparseColumn):
                depths[axis] = np.maximum(depths.get(axis, 1), each.column.longest())
    deepest = [depths.get(axis, np.ones_like(lengths)) for axis in axes]
    return np.stack(list(axes.values()), 1).astype(np.int64), np.stack(deepest, 1).astype(np.int64)
