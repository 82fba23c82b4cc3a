"""Rows by their ids and addresses, and addresses by their fragments."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rollstore.schema.layout import find

_LONG_RUN = 1000  # rows, which take longer to sort than a run takes in Python
Groups = dict[int, np.ndarray | slice]


class Index(NamedTuple):
    """Rows in id order. An address is a fragment's number times 2**32, plus the physical row in it."""

    ids: np.ndarray
    addresses: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Index":
        return Index(self.ids[rows], self.addresses[rows])

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        """The address of each id, and -1 where there is none."""
        at = find(self.ids, ids)
        return np.where(at < 0, -1, self.addresses[at]) if len(self.ids) else at


def in_id_order(index: Index) -> Index:
    return index if (index.ids[1:] > index.ids[:-1]).all() else index.take(np.argsort(index.ids, kind="stable"))


def by_fragment(addresses: np.ndarray) -> Groups:
    """Which of the addresses lie in each fragment: as slices where they are together, which is usual and quicker."""
    numbers = np.ascontiguousarray(addresses, "<i8").view("<i4")[1::2]
    changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    edges = [0, *changes.tolist(), len(numbers)] if len(numbers) else [0]
    runs: Groups = dict(zip(numbers[edges[:-1]].tolist(), map(slice, edges, edges[1:]), strict=True))
    if len(runs) < len(edges) - 1 < len(numbers) // _LONG_RUN:  # Some fragment has several runs, and they are long.
        parts = defaultdict(list)
        for number, run in zip(numbers[edges[:-1]].tolist(), map(slice, edges, edges[1:]), strict=True):
            parts[number].append(run)
        runs |= {number: np.r_[*each] for number, each in parts.items() if len(each) > 1}
    elif len(runs) < len(edges) - 1:
        order = np.argsort(numbers, kind="stable")
        runs = {number: order[run] for number, run in by_fragment(addresses[order]).items()}
    return {number: runs[number] for number in sorted(runs) if number >= 0}
