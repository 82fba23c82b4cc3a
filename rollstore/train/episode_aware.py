"""`EpisodeAwareSampler`: each item once an epoch."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollstore.read import groups
from rollstore.schema.errors import InputError, one_of, whole_number
from rollstore.schema.layout import find
from rollstore.train.collate import Draw
from rollstore.train.dataset import Dataset, core_of
from rollstore.train.episodes import Episodes
from rollstore.train.items import Items
from rollstore.train.packing import Plan, Units, cut, even_out
from rollstore.train.rng import key_of, permute
from rollstore.train.sampler import Sampler
from rollstore.train.sumtree import as_numbers

_BLOCK = 16384  # items worked out at a time


class EpisodeAwareSampler(Sampler):
    """episodes: the ids to draw from, or all.
    drop_n_first_frames, drop_n_last_frames: steps of each episode at which no item is drawn.
    last: "keep" a short last batch, "drop" it, or "wrap": fill it from the start.
    by: an attribute, such as "group_id", whose groups stay whole. Batches then hold at most `batch_size` items.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int,
        episodes: Iterable[int] | None = None,
        drop_n_first_frames: int = 0,
        drop_n_last_frames: int = 0,
        shuffle: bool = False,
        last: str = "keep",
        by: str | None = None,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._size, self._shuffle = whole_number("batch_size", batch_size, 1), bool(shuffle)
        self._last = one_of("last", last, ("keep", "drop", "wrap"))
        super().__init__(data, seed, rank, world_size, batch_size=self._size, shuffle=self._shuffle, last=last, by=by)
        head = whole_number("drop_n_first_frames", drop_n_first_frames, 0)
        tail = whole_number("drop_n_last_frames", drop_n_last_frames, 0)
        self._firsts, counts = _eligible(data, episodes, head, tail)
        self._items = Items(counts)
        self._is_all = self._items.total == len(data)
        self._settings["selection"] = hashlib.sha256(np.stack([self._firsts, counts]).data).hexdigest()[:16]
        if not self._items.total:
            raise InputError("no item is left to draw: no episode was chosen, or all of their steps are dropped")
        self._units = None if by is None else self._grouped(by)
        if not len(self):
            raise InputError(f"last='drop' leaves no batch: there are only {self._items.total} items")

    def _grouped(self, by: str) -> Units:
        episodes, offsets = self._items.locate(np.arange(self._items.total))
        labels = groups.labels(self._core.selection.column(by))[episodes]
        if (largest := (sizes := np.bincount(labels)).max()) > self._size:
            episode = self._data.snapshot.ids[episodes[labels == sizes.argmax()][0]]
            raise InputError(
                f"the {by} group of episode {episode} has {largest} items, more than a batch of {self._size}"
            )
        return Units.of(self._firsts[episodes] + offsets, labels)

    def __len__(self) -> int:
        if self._units:
            return super().__len__()
        rounds, rest = divmod(self._items.total, self._size * self._world)
        return rounds + (rest > 0 and self._last != "drop")

    def _batches(self, start: int) -> Iterator[Draw]:
        return super()._batches(start) if self._units else self._plain_batches(start)

    def _plain_batches(self, start: int) -> Iterator[Draw]:
        size, stride, total, rounds = self._size, self._size * self._world, self._items.total, len(self)
        key = key_of(self._seed, self._epoch)
        full = total // stride if self._last == "keep" else rounds
        if self._last == "keep" and full and 0 < total % stride < self._world:
            full -= 1  # the last round has too few items to give each rank one, so the last two rounds share theirs
        step = max(_BLOCK // size, 1)
        for first in range(start, full, step):
            places = np.arange(first, min(first + step, full))[:, None] * stride + self._rank * size + np.arange(size)
            yield from map(Draw, self._at(key, places.reshape(-1)).reshape(-1, size))
        if tail := (rounds - full) * self._world:
            parts = np.array_split(np.arange(full * stride, max(total, full * stride + tail)), tail)
            for places in parts[self._rank :: self._world][max(start - full, 0) :]:
                yield Draw(self._at(key, places))

    def _at(self, key: int, places: np.ndarray) -> np.ndarray:
        """The items at these places of the epoch's order, which goes round."""
        places = places % self._items.total
        if self._shuffle:
            permute(key, self._items.total, places)
        if self._is_all:
            return places
        episodes, offsets = self._items.locate(places)
        return self._firsts[episodes] + offsets

    def _make_plan(self) -> Plan:
        assert self._units
        sizes, world = self._units.sizes, self._world
        order = np.arange(len(sizes))
        if self._shuffle:
            permute(key_of(self._seed, self._epoch), len(order), order)
        edges = cut(sizes[order], self._size)
        if self._last == "keep":
            edges = even_out(edges, world)
        elif self._last == "drop":
            is_short = sizes[order[edges[-2] :]].sum() + sizes.min() <= self._size
            edges = edges[: (len(edges) - 1 - is_short) // world * world + 1]
        else:
            batches = -(-(len(edges) - 1) // world) * world
            order = np.resize(order, len(order) + self._size * world)
            edges = cut(sizes[order], self._size)[: batches + 1]
        return Plan(self._units, order, sliding_window_view(edges, 2))


def _eligible(data: Dataset, ids: Iterable[int] | None, head: int, tail: int) -> tuple[np.ndarray, np.ndarray]:
    """For each episode of the snapshot: the first of its items that may be drawn, and how many follow."""
    snapshot, items, _ = core_of(data)
    if isinstance(data, Episodes) and (head or tail):
        raise InputError("frames cannot be dropped from Episodes, whose items are whole episodes")
    skipped = np.maximum(head - items.first, 0)
    stops = np.minimum(items.counts, snapshot.lengths - tail - items.first) if tail else items.counts
    counts = np.maximum(stops - skipped, 0)
    if ids is not None:
        wanted = as_numbers("episodes", ids if hasattr(ids, "shape") else list(ids), np.int64).reshape(-1)
        if (unknown := wanted[find(snapshot.ids, wanted) < 0]).size:
            raise InputError(f"there is no episode {unknown[0]} in the snapshot")
        counts = counts * np.isin(snapshot.ids, wanted)
    return items.starts[:-1] + skipped, counts
