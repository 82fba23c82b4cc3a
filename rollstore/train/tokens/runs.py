"""Reading runs of a column's entries that begin anywhere in their episodes."""

import numpy as np

from rollstore.read import kernels
from rollstore.read.arrays import ArrayColumn, Reach
from rollstore.read.columns import Column
from rollstore.schema.layout import COUNT, OFFSET, starts_of


def place_runs(
    column: Column,
    episodes: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
    places: np.ndarray,
    total: int,
    fill: int = 0,
) -> np.ndarray:
    """`[total, ...]`: each run from its place on, and `fill` between them. Places ascend."""
    assert isinstance(column, ArrayColumn)
    spec = column.spec
    blank = np.full(spec.shape or 1, fill, spec.numpy).reshape(-1).view(np.uint8)

    def read(columns: list[ArrayColumn]) -> np.ndarray:
        # To the kernel, each run is an episode of its own.
        rows, out = column.rows[episodes], np.empty(total * spec.itemsize, np.uint8)
        rows[:, OFFSET] += firsts
        rows[:, COUNT] = counts
        if not kernels.gather_rows(rows, columns[0].table, np.arange(len(rows)), places, blank, out):
            raise column.damaged()
        return np.ndarray((total, *spec.shape), spec.numpy, out)

    return column.fetching([Reach(column, episodes, firsts, firsts + counts - 1)], read)


def joined_runs(column: Column, episodes: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The runs end to end."""
    starts = starts_of(counts)
    return place_runs(column, episodes, firsts, counts, starts[:-1], int(starts[-1]))
