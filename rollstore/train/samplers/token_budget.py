"""`TokenBudgetSampler`: rollouts of similar length together, never over a number of tokens."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollstore.read.sparse import SparseColumn
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import RAW, STEP
from rollstore.schema.layout import ramps, starts_of
from rollstore.train.dataset import Batched, DatasetCore
from rollstore.train.episodes import EpisodeReader
from rollstore.train.padding import TokenForm
from rollstore.train.samplers.packing import Plan, Units, cut, even_out
from rollstore.train.samplers.parts import parts_of, runs_of, units_of
from rollstore.train.samplers.sampler import Sampler
from rollstore.train.tokens.reader import TokenReader

ByAxis = dict[str, np.ndarray]


class TokenBudgetSampler(Sampler):
    """A batch sampler that puts items of similar length together. Each comes once an epoch, in shuffled batches.

    In `Episodes`, tokens are the steps, and the entries of every other axis on which it reads plain integers, such as a
    prompt's. Ragged integers make each entry of their axis count as many tokens as the batch's longest has.

    Args:
        data: `Episodes`, `Tokens`, or a mixture of either.
        max_tokens: The most tokens in a batch. Padding counts too, unless the dataset is packed. An item or a group
            that has more is an error.
        by: An attribute, such as "group_id", whose groups stay whole.
        seed: The seed of the shuffle. Give all ranks the same.
        rank: This process's number in a distributed job. By default that of `torch.distributed`, or 0.
        world_size: How many processes the job has. By default that of `torch.distributed`, or 1.
    """

    def __init__(
        self,
        data: Batched,
        max_tokens: int,
        by: str | None = None,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        cores = parts_of(data) if isinstance(data, Batched) else []
        reader = cores[0].reader if cores else None
        if not isinstance(reader, EpisodeReader | TokenReader):
            raise InputError(f"a token budget needs Episodes, Tokens or a mixture of them, got {type(data).__name__}")
        form = reader.form if isinstance(reader, TokenReader) else TokenForm(reader.packed)
        is_packed = form.packed
        self._budget = whole_number("max_tokens", max_tokens, 1)
        super().__init__(data, seed, rank, world_size, max_tokens=self._budget, by=by, packed=is_packed)
        if not len(data):
            return
        items, runs = np.arange(len(data)), runs_of(data)
        self._units = units = Units.of(items, items) if by is None else units_of(data, items, by)
        firsts = starts_of(np.concatenate([core.items.counts for core in cores]))  # Among the items of all parts.
        episodes = starts_of(np.array([len(core.selection) for core in cores]))[runs.parts] + runs.episodes
        rows = (firsts[episodes].repeat(runs.counts) + ramps(runs.counts))[units.items]
        self._copy, self._copies = _among_equals(rows[units.starts[:-1]])  # A mixture repeats units.
        tokens, depths = (each[rows] for each in _side_by_side([_tokens(core) for core in cores]))
        tokens = tokens if is_packed else form.rounded(tokens)
        self._widths, self._depths = (np.maximum.reduceat(each, units.starts[:-1]) for each in (tokens, depths))
        self._sizes = np.add.reduceat(tokens if is_packed else np.ones_like(tokens), units.starts[:-1])
        lengths = (self._widths * self._depths).sum(1)
        if is_packed:
            self._widths = np.ones_like(self._widths)
        # Units are sorted by these, the last first. Only units that cost the same in any batch are alike in all.
        self._ranking = [self._sizes.sum(1), *self._widths.T, lengths]
        if self._depths.max() > 1:
            self._ranking[:0] = [*self._sizes.T, *self._depths.T]
        costs = form.rounded((self._sizes * self._widths * self._depths).sum(1))
        if costs.max() > self._budget:
            episode = runs.ids.repeat(runs.counts)[units.items[units.starts[costs.argmax()]]]
            what = f"episode {episode}" if by is None else f"the {by} group of episode {episode}"
            raise InputError(f"{what} takes {costs.max()} tokens, more than max_tokens={self._budget}")
        self._budget -= self._budget % form.multiple  # A packed batch is padded up to one.

    def _make_plan(self, world: int) -> Plan:
        rng = np.random.default_rng([self._seed, self._epoch])
        # Only units that cost the same change places, so every epoch has as many batches.
        order = np.lexsort((rng.random(len(self._sizes)), *self._ranking))
        layers = self._layers(order)
        order, starts = order[layers.argsort(kind="stable")], starts_of(np.bincount(layers))
        cuts = [
            start + cut(self._sizes[own], self._budget, self._widths[own], self._depths[own])[:-1]
            for start, own in zip(starts[:-1], np.split(order, starts[1:-1]), strict=True)
        ]
        edges = even_out(np.concatenate([*cuts, starts[-1:]]), world)
        return Plan(self._units, order, rng.permutation(sliding_window_view(edges, 2)))

    def _layers(self, order: np.ndarray) -> np.ndarray:
        """Sorting would put a unit's copies in one batch, so each goes to another layer, and no batch spans two.

        Units with fewer copies than there are layers are shared out among them by length.
        """
        if (count := int(self._copies.max())) == 1:
            return np.zeros(len(order), np.int64)
        copy, copies = self._copy[order], self._copies[order]
        low, high = copy * count // copies, (copy + 1) * count // copies
        rank, total = _among_equals(copies * count + copy)
        return low + rank * (high - low) // total


def _among_equals(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value, how many equal ones come before it, and how many there are in all."""
    order, counts = values.argsort(kind="stable"), np.unique(values, return_counts=True)[1]
    before, total = np.empty((2, len(values)), np.int64)
    before[order], total[order] = ramps(counts), counts.repeat(counts)
    return before, total


def _tokens(core: DatasetCore) -> tuple[ByAxis, ByAxis]:
    """For each item, the entries on each axis, and the tokens in the longest of them."""
    if isinstance(core.reader, TokenReader):
        return {STEP: core.reader.sequences.lengths}, {}
    assert isinstance(core.reader, EpisodeReader)
    fields, lengths = core.reader.sequences, core.selection.lengths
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
    return axes, depths


def _side_by_side(parts: list[tuple[ByAxis, ByAxis]]) -> tuple[np.ndarray, np.ndarray]:
    """Both as int64 `[items of all parts, axes]`."""
    names = list(dict.fromkeys(axis for axes, _ in parts for axis in axes))
    tokens, deepest = [], []
    for axes, depths in parts:
        none = np.zeros(len(axes[STEP]), np.int64)
        tokens.append(np.stack([axes.get(axis, none) for axis in names], 1))
        deepest.append(np.stack([depths.get(axis, none + 1) for axis in names], 1))
    return np.concatenate(tokens).astype(np.int64), np.concatenate(deepest).astype(np.int64)
