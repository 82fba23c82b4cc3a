"""Giving each rank one piece of an epoch's order, so that it reads only its own blocks, and cutting that in batches."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rollstore.schema.layout import cut_at, starts_of
from rollstore.train.samplers.blocks import Blocks, WindowOrder
from rollstore.train.samplers.packing import cut, halved

Edges = Callable[[np.ndarray], np.ndarray]


class Places(NamedTuple):
    """Ranges of places in an order. Their positions count through them, end to end."""

    firsts: np.ndarray
    counts: np.ndarray

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def between(self, starts: Sequence[int] | np.ndarray, stops: Sequence[int] | np.ndarray) -> "Places":
        which, offsets, counts = cut_at(starts_of(self.counts), np.asarray(starts), np.asarray(stops))
        return Places(self.firsts[which] + offsets, counts)

    def ranges(self) -> list[tuple[int, int]]:
        return list(zip(self.firsts.tolist(), (self.firsts + self.counts).tolist(), strict=True))


class Shard(NamedTuple):
    """A rank's part of an epoch. edges: the position at which each of some batches begins."""

    order: WindowOrder
    places: Places
    rounds: int
    edges: Edges

    def units(self, start: int, stop: int) -> np.ndarray:
        """Positions beyond the rank's own go round."""
        total = self.places.total
        laps = np.arange(start // total, -(-stop // total)) * total
        return _units(self.order, self.places.between(np.maximum(start - laps, 0), stop - laps))


def _units(order: WindowOrder, places: Places) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *itertools.starmap(order.at, places.ranges())])


class Batching(NamedTuple):
    """sizes: the items in each unit, if units are groups."""

    size: int
    last: str
    sizes: np.ndarray | None

    def shard(self, blocks: Blocks, earlier: Sequence[tuple[int, int]], rank: int, world_size: int) -> Shard:
        """earlier: the world size of each earlier stretch of the epoch, and the batches that each of its ranks took."""
        left, order = Places(np.zeros(1, np.int64), np.array([blocks.count])), None
        for world, taken in (*earlier, (world_size, 0)):
            if order is None:
                bounds = self._bounds(left.total, world, lambda: blocks.at(np.arange(blocks.count)))
                order = WindowOrder(blocks, bounds)
            else:
                bounds = self._bounds(left.total, world, partial(_units, order, left))
            shards = self._shards(order, left, bounds)
            drawn = [int(shard.edges(np.array(min(taken, shard.rounds)))) for shard in shards]
            left = left.between(bounds[:-1] + drawn, bounds[1:])
        return shards[rank]

    def _bounds(self, total: int, world: int, units: Callable[[], np.ndarray]) -> np.ndarray:
        """Positions that give the ranks equally many items, or nearly."""
        if self.sizes is None:
            return np.arange(world + 1) * total // world
        starts = starts_of(self.sizes[units()])
        return np.searchsorted(starts, np.arange(world + 1) * starts[-1] // world)

    def _shards(self, order: WindowOrder, left: Places, bounds: np.ndarray) -> list[Shard]:
        """A rank that would have nothing repeats the first unit."""
        pieces = [
            left.between([start], [stop]) if stop > start else left.between([0], [1])
            for start, stop in itertools.pairwise(bounds.tolist())
        ]
        if self.sizes is None or not left.total:
            whole, rest = divmod(left.total, self.size * len(pieces))
            rounds = whole + (rest > 0 and self.last != "drop")
            return [Shard(order, own, rounds, partial(self._even_edges, own.total, rounds)) for own in pieces]
        sizes = [self.sizes[_units(order, own)] for own in pieces]
        cuts = [cut(own, self.size) for own in sizes]
        if self.last == "drop":
            is_short = [own[edges[-2] :].sum() + own.min() <= self.size for own, edges in zip(sizes, cuts, strict=True)]
            rounds = min(len(edges) - 1 - int(short) for edges, short in zip(cuts, is_short, strict=True))
        else:
            rounds = max(map(len, cuts)) - 1
        edges = map(partial(self._group_edges, rounds), sizes, cuts)
        return [Shard(order, own, rounds, each.take) for own, each in zip(pieces, edges, strict=True)]

    def _even_edges(self, total: int, rounds: int, batches: np.ndarray) -> np.ndarray:
        if self.last != "keep":
            return batches * self.size
        return np.maximum(np.minimum(batches * self.size, total - rounds + batches), batches)  # None is empty.

    def _group_edges(self, rounds: int, sizes: np.ndarray, edges: np.ndarray) -> np.ndarray:
        if self.last == "wrap":
            return cut(np.resize(sizes, len(sizes) + (rounds - len(edges) + 2) * self.size), self.size)
        edges = halved(edges, rounds)
        return np.append(edges, edges[-1] + 1 + np.arange(rounds + 1 - len(edges)))
