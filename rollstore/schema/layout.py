"""Where a column's values lie in files: what storage finds out and readers map."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

PAGE, OFFSET, COUNT = range(3)


class RemoteFile(Protocol):
    def read(self, start: int, stop: int) -> bytes: ...


class Page(NamedTuple):
    """Consecutive entries in one file.

    Fixed-width entries are the bytes at `position`. Text and chunks are too, and the uint64 end offset
    of each, modulo `modulus`, lies at `ends`. remote: how to fetch the file, if it is in a bucket.
    held: the content, if it is in memory. `path` then only names it.
    """

    path: str
    entries: int
    position: int
    size: int
    ends: int = -1
    modulus: int = 0
    remote: RemoteFile | None = None
    held: bytes | None = None


@dataclass(frozen=True)
class Layout:
    """rows: int32 `[n, 3]`: each row's first page, its offset there, and its entry count (-1 for NULL).

    A row that outgrows its page goes on in the next one.
    """

    pages: list[Page]
    rows: np.ndarray

    @staticmethod
    def absent(count: int) -> "Layout":
        rows = np.zeros((count, 3), np.int32)
        rows[:, COUNT] = -1
        return Layout([], rows)

    def take(self, rows: np.ndarray) -> "Layout":
        return Layout(self.pages, self.rows.take(rows, 0))

    def overlay(self, other: "Layout") -> "Layout":
        """These rows, replaced by the other's wherever it has one."""
        shifted = other.rows + np.array([len(self.pages), 0, 0], np.int32)
        return Layout(self.pages + other.pages, np.where(other.rows[:, COUNT, None] >= 0, shifted, self.rows))


def find(sorted_ids: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The position of each of `ids` in `sorted_ids`, and -1 where it is missing."""
    if not len(sorted_ids):
        return np.full(len(ids), -1)
    at = np.minimum(np.searchsorted(sorted_ids, ids), len(sorted_ids) - 1)
    return np.where(sorted_ids[at] == ids, at, -1)


def starts_of(counts: np.ndarray) -> np.ndarray:
    """int64 `[n + 1]`: where each of the runs begins when they are laid end to end, then the total."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def ramps(counts: np.ndarray) -> np.ndarray:
    """0, 1, ..., count - 1 for each count, end to end."""
    starts = starts_of(counts)
    return np.arange(starts[-1]) - np.repeat(starts[:-1], counts)


def runs_in_pages(
    entries: np.ndarray, pages: np.ndarray, offsets: np.ndarray, counts: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut runs that begin `offsets` entries after their `pages` begin into runs within one page each.

    entries: how many each page has. Returns the pages, offsets and counts, without what is empty or beyond all pages.
    """
    edges = starts_of(entries)
    firsts = edges[np.clip(pages, 0, len(entries))] + offsets
    return cut_at(edges, firsts, firsts + counts)


def cut_at(edges: np.ndarray, firsts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut ranges at ascending edges that begin with 0. For each piece: the edge before it, its offset and its count."""
    stops = np.minimum(stops, edges[-1])
    firsts, stops = firsts[stops > firsts], stops[stops > firsts]
    lowest = np.searchsorted(edges, firsts, "right") - 1
    pieces = np.searchsorted(edges, stops) - lowest
    which = np.repeat(lowest, pieces) + ramps(pieces)
    firsts = np.maximum(np.repeat(firsts, pieces), edges[which])
    counts = np.minimum(np.repeat(stops, pieces), edges[which + 1]) - firsts
    return which[counts > 0], (firsts - edges[which])[counts > 0], counts[counts > 0]


def merged(runs: np.ndarray) -> np.ndarray:
    """`[n, 2]` starts and stops, in order, with those that overlap or touch made one, and none empty."""
    runs = runs[runs[:, 0] < runs[:, 1]]
    starts, stops = np.sort(runs[:, 0]), np.sort(runs[:, 1])
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    return np.stack([np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])], 1)


def spans(sizes: np.ndarray, budget: int) -> list[slice]:
    """Cut items into consecutive groups whose sizes add up to about `budget`, at least one item each."""
    groups = starts_of(sizes)[:-1] // budget
    edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(sizes)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges) if stop > start]
