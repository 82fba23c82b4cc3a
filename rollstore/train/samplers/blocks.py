"""An order that needs little memory: blocks of consecutive units in a random order, shuffled in a sliding window.

A unit is an item, or a whole group. Consecutive blocks of that order form a cohort. A round is a shuffle of one slice
from each cohort in the window, and then the window moves on by one. Any place can be worked out by itself.
"""

import itertools
from typing import NamedTuple

import numpy as np

from rollstore.schema.compiled import kernel
from rollstore.schema.layout import starts_of
from rollstore.train.rng import fill_uniform, key_of, permute

COHORTS = 16  # that fit in memory
AHEAD = 2  # of those, the ones that are on their way. One more is room for batches that workers have yet to read.
_STRATA = 32


class Sizes(NamedTuple):
    """block: units in one. fit: how many blocks fit in memory."""

    block: int
    fit: int


class Blocks:
    """The units, block after block. Without a key they are in order."""

    def __init__(self, count: int, sizes: Sizes, key: int | None) -> None:
        self.count, self.sizes, self.key = count, sizes, key
        self._order, self._shift = np.arange(-(-count // sizes.block)), 0
        if key is not None:  # A short block stays last, and the shift makes it another one in each epoch.
            whole = count // sizes.block
            self._order[:whole], self._shift = _stratified(whole, key_of(key, 0)), key % count

    def at(self, positions: np.ndarray) -> np.ndarray:
        """It works in place."""
        _in_blocks(self._order, self.sizes.block, self._shift, self.count, positions)
        return positions

    def between(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The units at these positions, as ranges."""
        size = self.sizes.block
        edges = np.clip(np.arange(start // size, -(-stop // size) + 1) * size, start, stop)
        firsts = self.at(edges[:-1].copy())
        stops = firsts + np.diff(edges)
        beyond = stops[stops > self.count] - self.count
        return np.append(firsts, np.zeros_like(beyond)), np.append(np.minimum(stops, self.count), beyond)


def _stratified(count: int, key: int) -> np.ndarray:
    """A shuffle of which every stretch draws evenly on all of `range(count)`.

    So a window has its share of each task, and of each part of a mixture, even when it holds few blocks.
    """
    times = np.empty(count)
    fill_uniform(key, 0, 1.0, times)
    for stratum, own in enumerate(np.array_split(times, _STRATA)):
        turns = np.arange(len(own))
        permute(key_of(key, stratum), len(own), turns)
        own[:] = (turns + own) / len(own)
    return np.argsort(times, kind="stable")


@kernel
def _in_blocks(order: np.ndarray, size: int, shift: int, count: int, positions: np.ndarray) -> None:
    for i in range(len(positions)):
        block = positions[i] // size
        unit = positions[i] + (order[block] - block) * size + shift
        positions[i] = unit - count if unit >= count else unit


@kernel
def _in_slices(ends: np.ndarray, firsts: np.ndarray, strides: np.ndarray, places: np.ndarray) -> None:
    """From places in slices that are laid end to end, to positions."""
    for i in range(len(places)):
        at = 0
        for end in ends[1:]:
            at += places[i] >= end
        places[i] = firsts[at] + (places[i] - ends[at]) * strides[at]


class WindowOrder:
    """The positions of `blocks` between each two `bounds` are a rank's, and are shuffled among themselves.

    edges: the cohorts' positions. lives: for each cohort, its first round and the one after its last.
    starts: each round's first place. windows: for each round, its first cohort and the one after its last.
    """

    def __init__(self, blocks: Blocks, bounds: np.ndarray) -> None:
        self.blocks, (block, fit) = blocks, blocks.sizes
        cohort = max(fit // COHORTS, 1)
        width = 1 if blocks.key is None else max(fit // cohort - AHEAD - 1, 1)
        self.edges = np.union1d(np.arange(0, blocks.count, cohort * block), bounds)
        windows = []
        for first, stop in itertools.pairwise(np.unique(np.searchsorted(self.edges, bounds)).tolist()):
            firsts = np.arange(first, max(stop - width, first) + 1)
            windows.append(np.stack([firsts, np.minimum(firsts + width, stop)], 1))
        self.windows = np.concatenate(windows)
        cohorts = np.arange(len(self.edges) - 1)
        self.lives = np.stack([np.searchsorted(self.windows[:, side], cohorts, "right") for side in (1, 0)], 1)
        rounds, sizes = np.arange(len(self.windows)), np.zeros(len(self.windows), np.int64)
        for at in range(width):
            members = self.windows[:, 0] + at
            is_in = members < self.windows[:, 1]
            sizes[is_in] += self._slices(rounds[is_in], members[is_in])[2]
        self.starts = starts_of(sizes)

    def _slices(self, rounds: np.ndarray | int, cohorts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What cohorts give to rounds: the first position, the stride and the count. Neighbours go to other rounds."""
        born, gone = self.lives[cohorts].T
        firsts, strides = self.edges[cohorts] + rounds - born, gone - born
        return firsts, strides, np.maximum(-((firsts - self.edges[cohorts + 1]) // strides), 0)

    def round_of(self, place: int) -> int:
        return int(np.searchsorted(self.starts, place, "right")) - 1

    def at(self, start: int, stop: int) -> np.ndarray:
        """The units at these places."""
        places = np.arange(start, stop)
        for turn in range(self.round_of(start), self.round_of(stop - 1) + 1) if self.blocks.key is not None else ():
            first, after = self.starts[turn : turn + 2].tolist()
            some = places[max(first - start, 0) : after - start]
            some -= first
            permute(key_of(self.blocks.key or 0, turn + 1), after - first, some)
            firsts, strides, counts = self._slices(turn, np.arange(*self.windows[turn]))
            _in_slices(starts_of(counts), firsts, strides, some)
        return self.blocks.at(places)

    def cohorts(self, start: int, stop: int) -> np.ndarray:
        """`[n, 3]`: each cohort that these places draw from, the place at which it enters and that after it leaves."""
        cohorts = np.arange(self.windows[self.round_of(start), 0], self.windows[self.round_of(stop - 1), 1])
        return np.column_stack([cohorts, np.clip(self.starts[self.lives[cohorts]], start, stop)])
