"""Cutting a row of units (episodes or whole groups) into batches, and sharing those out among ranks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rollstore.schema.compiled import kernel
from rollstore.schema.layout import ramps, starts_of
from rollstore.train.collate import Draw


@kernel
def _cut(
    sizes: np.ndarray, widths: np.ndarray, depths: np.ndarray, budget: int, edges: np.ndarray, batch: np.ndarray
) -> int:
    """batch: `[3, axes]`, room for the size, the width and the depth of the batch so far."""
    batches, (size, width, depth) = 0, (batch[0], batch[1], batch[2])
    for unit in range(len(sizes)):
        cost = 0
        for axis in range(len(size)):
            area = max(width[axis], widths[unit, axis]) * max(depth[axis], depths[unit, axis])
            cost += (size[axis] + sizes[unit, axis]) * area
        if unit == 0 or cost > budget:
            edges[batches] = unit
            batches += 1
            for axis in range(len(size)):
                size[axis] = width[axis] = depth[axis] = 0
        for axis in range(len(size)):
            size[axis] += sizes[unit, axis]
            width[axis], depth[axis] = max(width[axis], widths[unit, axis]), max(depth[axis], depths[unit, axis])
    edges[batches] = len(sizes)
    return batches


def cut(
    sizes: np.ndarray, budget: int, widths: np.ndarray | None = None, depths: np.ndarray | None = None
) -> np.ndarray:
    """The edges of batches that each cost at most `budget`.

    All three arrays are `[units, axes]`. On each axis, a batch costs its sizes' sum times its largest width and depth.
    """
    sizes = sizes[:, None] if sizes.ndim == 1 else sizes
    widths, depths = (np.ones(sizes.shape, np.int64) if each is None else each for each in (widths, depths))
    edges = np.empty(len(sizes) + 1, np.int64)
    return edges[: _cut(sizes, widths, depths, budget, edges, np.zeros((3, sizes.shape[1]), np.int64)) + 1]


def even_out(edges: np.ndarray, world_size: int) -> np.ndarray:
    """Give every rank equally many batches, as far as that is possible."""
    return halved(edges, -(-(len(edges) - 1) // world_size) * world_size)


def halved(edges: np.ndarray, batches: int) -> np.ndarray:
    """Halve the batches with the most units until there are enough, or each has one."""
    while len(edges) - 1 < batches and (counts := np.diff(edges)).max() > 1:
        at = len(counts) - 1 - int(counts[::-1].argmax())
        edges = np.insert(edges, at + 1, edges[at] + (counts[at] + 1) // 2)
    return edges


class Units(NamedTuple):
    """Unit u is the items `items[starts[u] : starts[u + 1]]`."""

    items: np.ndarray
    starts: np.ndarray

    @staticmethod
    def of(items: np.ndarray, labels: np.ndarray) -> "Units":
        counts = np.bincount(labels)
        return Units(items[np.argsort(labels, kind="stable")], starts_of(counts[counts > 0]))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def members(self, units: np.ndarray) -> np.ndarray:
        counts = self.starts[units + 1] - self.starts[units]
        return self.items[np.repeat(self.starts[units], counts) + ramps(counts)]


class Plan(NamedTuple):
    """An epoch: batch b of all ranks' is the units `order[spans[b, 0] : spans[b, 1]]`."""

    units: Units
    order: np.ndarray
    spans: np.ndarray

    def rounds(self, world_size: int) -> int:
        return -(-len(self.spans) // world_size)

    def after(self, batches: int, world_size: int) -> "Plan":
        """What is left once this many batches have been taken, for another number of ranks."""
        firsts, stops = self.spans[batches:].T
        order = self.order[np.repeat(firsts, stops - firsts) + ramps(stops - firsts)]
        edges = even_out(starts_of(stops - firsts), world_size)
        return Plan(self.units, order, np.stack([edges[:-1], edges[1:]], 1))

    def share(self, rank: int, world_size: int, start: int) -> Iterator[Draw]:
        """A rank that would be left without a last batch repeats one from the start."""
        for turn in range(start, self.rounds(world_size)):
            first, stop = self.spans[(turn * world_size + rank) % len(self.spans)]
            yield Draw(self.units.members(self.order[first:stop]))
