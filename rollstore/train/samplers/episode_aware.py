"""`EpisodeAwareSampler`: each item once an epoch."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import repeat

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollstore.read.demand import fits
from rollstore.read.memory import giving_back
from rollstore.schema.errors import InputError, number, one_of, whole_number
from rollstore.schema.layout import cut_at, ramps, starts_of
from rollstore.train.collate import Draw, draws_of
from rollstore.train.dataset import Batched, Dataset, DatasetCore
from rollstore.train.episodes import EpisodeReader
from rollstore.train.items import Items
from rollstore.train.rng import key_of, permute
from rollstore.train.samplers.ahead import Indices, Kept, Prefetcher
from rollstore.train.samplers.blocks import Blocks
from rollstore.train.samplers.footprint import footprint
from rollstore.train.samplers.packing import Plan, Units, cut, even_out
from rollstore.train.samplers.parts import Runs, check_shares, runs_of, units_of
from rollstore.train.samplers.sampler import Sampler
from rollstore.train.samplers.shards import Batching, Shard
from rollstore.train.sumtree import as_numbers

_AT_ONCE = 16384  # items worked out at a time
_LEAST_MEMORY = 1024  # A smaller number was surely meant in another unit.


class EpisodeAwareSampler(Sampler):
    """A batch sampler that draws each item once an epoch.

    Args:
        data: The dataset or mixture to draw from.
        batch_size: How many items a batch has, on each rank.
        episodes: The ids of the episodes to draw from. The default is all.
        drop_n_first_frames: How many steps at the start of each episode give no item.
        drop_n_last_frames: How many steps at the end of each episode give no item.
        shuffle: Draw in a new random order each epoch, instead of the dataset's own.
        last: What to do with a short last batch: "keep" it, "drop" it, or "wrap" round to fill it from the start.
        by: An attribute, such as "group_id", whose groups stay whole. Batches then hold at most `batch_size` items.
        memory: Shuffle within about this many bytes, and read ahead. It is for data beyond memory or in a bucket, and
            changes the order.
        seed: The seed of the shuffle. Give all ranks the same.
        rank: This process's number in a distributed job. By default that of `torch.distributed`, or 0.
        world_size: How many processes the job has. By default that of `torch.distributed`, or 1.
    """

    def __init__(
        self,
        data: Batched,
        batch_size: int,
        episodes: Iterable[int] | None = None,
        drop_n_first_frames: int = 0,
        drop_n_last_frames: int = 0,
        shuffle: bool = False,
        last: str = "keep",
        by: str | None = None,
        *,
        memory: float | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._size, self._shuffle = whole_number("batch_size", batch_size, 1), bool(shuffle)
        self._last = one_of("last", last, ("keep", "drop", "wrap"))
        super().__init__(data, seed, rank, world_size, batch_size=self._size, shuffle=self._shuffle, last=last, by=by)
        head = whole_number("drop_n_first_frames", drop_n_first_frames, 0)
        tail = whole_number("drop_n_last_frames", drop_n_last_frames, 0)
        self._memory = None if memory is None else _checked_memory(memory)
        if len(data):
            with giving_back(sum(len(core.selection) for core in self._cores)):
                self._choose_items(episodes, head, tail, by)

    def _choose_items(self, episodes: Iterable[int] | None, head: int, tail: int, by: str | None) -> None:
        data, cores, runs = self._data, self._cores, runs_of(self._data)
        self._firsts, counts = _eligible(cores, runs, episodes, head, tail)
        self._is_all = int(counts.sum()) == len(data)
        if self._is_all and isinstance(data, Dataset):  # Its own numbering serves.
            self._items, self._firsts = cores[0].items, cores[0].items.starts[:-1]
        else:
            self._items = Items(counts)
        self._settings["selection"] = hashlib.sha256(np.stack([self._firsts, counts]).data).hexdigest()[:16]
        if not self._items.total:
            raise InputError("no item is left to draw: no episode was chosen, or all of their steps are dropped")
        check_shares(data, runs, counts)
        self._units = None if by is None else self._grouped(runs, by)
        if self._memory:
            self._footprint = footprint(cores, runs, counts)
            shares = np.bincount(runs.parts, counts, len(cores)) / [max(core.items.whole.total, 1) for core in cores]
            is_all_cached = self._world == 1 and shares.min() >= 0.9 and fits(self._footprint.total)
            self._indices = Indices(cores, starts_of(runs.counts), runs.parts, runs.episodes, bool(is_all_cached))
            self._settings |= {"memory": self._memory, "bytes_to_read": list(self._footprint)}
        if not len(self):
            raise InputError(f"last='drop' leaves no batch: there are only {self._items.total} items")

    def _grouped(self, runs: Runs, by: str) -> Units:
        units = units_of(self._data, self._indices_of(np.arange(self._items.total)), by)
        if (largest := units.sizes.max()) > self._size:
            run = np.searchsorted(np.cumsum(runs.counts), units.items[units.starts[units.sizes.argmax()]], "right")
            raise InputError(
                f"the {by} group of episode {runs.ids[run]} has {largest} items, more than a batch of {self._size}"
            )
        return units

    def _indices_of(self, items: np.ndarray) -> np.ndarray:
        """From numbers among the items that may be drawn to the dataset's."""
        if self._is_all:
            return items
        runs, offsets = self._items.locate(items)
        return self._firsts[runs] + offsets

    def __len__(self) -> int:
        if not len(self._data):
            return 0
        if not self._units:
            return self._rounds(self._items.total, self._world)
        return self._shard([]).rounds if self._memory else super().__len__()

    def _rounds(self, total: int, world: int) -> int:
        rounds, rest = divmod(total, self._size * world)
        return rounds + (rest > 0 and self._last != "drop")

    def _batches(self, start: int) -> Iterator[Draw]:
        if self._memory:
            return self._block_batches(start)
        return super()._batches(start) if self._units else self._plain_batches(start)

    def _plain_batches(self, start: int) -> Iterator[Draw]:
        """Ranks take turns, so those of earlier stretches have drawn the first places of the order."""
        done, size, stride = 0, self._size, self._size * self._world
        for world, taken in self._earlier:
            full, tail = self._tail(self._items.total - done, world)
            drawn = taken * size * world if taken <= full else int(tail[min((taken - full) * world, len(tail) - 1)])
            done = min(done + drawn, self._items.total)
        at = partial(self._at, key_of(self._seed, self._epoch), done)
        (full, tail), step = self._tail(self._items.total - done, self._world), max(_AT_ONCE // size, 1)
        for first in range(start, full, step):
            places = np.arange(first, min(first + step, full))[:, None] * stride + self._rank * size + np.arange(size)
            yield from draws_of(at(places.reshape(-1)), list(range(0, places.size + 1, size)), repeat(None))
        for batch in range(max(start - full, 0) * self._world + self._rank, len(tail) - 1, self._world):
            yield Draw(at(np.arange(*tail[batch : batch + 2])))

    def _tail(self, total: int, world: int) -> tuple[int, np.ndarray]:
        """How many rounds have only full batches, and the edges of the batches that follow."""
        stride, rounds = self._size * world, self._rounds(total, world)
        full = total // stride if self._last == "keep" else rounds
        if self._last == "keep" and full and 0 < total % stride < world:
            full -= 1  # the last round has too few items to give each rank one, so the last two rounds share theirs
        batches = (rounds - full) * world
        each, more = divmod(max(total - full * stride, batches), batches or 1)
        return full, full * stride + starts_of(each + (np.arange(batches) < more))

    def _at(self, key: int, done: int, places: np.ndarray) -> np.ndarray:
        """The items at these ascending places of the epoch's order after `done`. What is left of it goes round."""
        left = self._items.total - done
        places = done + (places if places[-1] < left else places % left)
        if self._shuffle:
            permute(key, self._items.total, places)
        return self._indices_of(places)

    def _shard(self, earlier: list[tuple[int, int]]) -> Shard:
        assert self._memory
        sizes = self._units.sizes if self._units else None
        count, first_world = self._items.total if sizes is None else len(sizes), (earlier or [(self._world, 0)])[0][0]
        block_sizes = self._footprint.sizes(count, self._size * count / self._items.total, self._memory, first_world)
        blocks = Blocks(count, block_sizes, key_of(self._seed, self._epoch) if self._shuffle else None)
        return Batching(self._size, self._last, sizes).shard(blocks, earlier, self._rank, self._world)

    def _block_batches(self, start: int) -> Iterator[Draw]:
        shard, step = self._shard(self._earlier), max(_AT_ONCE // self._size, 1)
        if start >= shard.rounds:
            return
        with closing(Prefetcher(shard, int(shard.edges(np.array(start))), self._announce)) as prefetcher:
            for first in range(start, shard.rounds, step):
                edges = shard.edges(np.arange(first, min(first + step, shard.rounds) + 1))
                units, within = shard.units(int(edges[0]), int(edges[-1])), (edges - edges[0]).tolist()
                if not self._units:
                    yield from draws_of(self._indices_of(units), within, prefetcher.windows(edges))
                    continue
                for low, high, window in zip(within, within[1:], prefetcher.windows(edges), strict=False):
                    yield Draw(self._units.members(units[low:high]), frames=window)

    def _announce(self, firsts: np.ndarray, stops: np.ndarray) -> Kept:
        """These ranges of units."""
        if self._units:
            items = self._units.members(np.repeat(firsts, stops - firsts) + ramps(stops - firsts))
            return self._indices.announce(items, items + 1)
        runs, offsets, counts = cut_at(self._items.starts, firsts, stops)
        return self._indices.announce(self._firsts[runs] + offsets, self._firsts[runs] + offsets + counts)

    def _make_plan(self, world: int) -> Plan:
        assert self._units
        sizes = self._units.sizes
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


def _checked_memory(memory: float) -> int:
    if (size := number("memory", memory)) < _LEAST_MEMORY:
        raise InputError(f"memory counts bytes, as in memory=2e9, and must be at least {_LEAST_MEMORY}; got {memory!r}")
    return int(size)


def _eligible(
    cores: list[DatasetCore], runs: Runs, ids: Iterable[int] | None, head: int, tail: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each run: the first of its items that may be drawn, and how many follow."""
    skipped, stops = np.zeros(len(runs.counts), np.int64), runs.counts.copy()
    for part, (selection, items, reader) in enumerate(cores) if head or tail else ():
        if isinstance(reader, EpisodeReader):
            raise InputError("frames cannot be dropped from Episodes, whose items are whole episodes")
        if reader.joining.tokens:
            raise InputError("frames cannot be dropped from Tokens, whose items are whole sequences")
        is_own = runs.parts == part
        episodes = runs.episodes[is_own]
        skipped[is_own] = np.maximum(items.before(episodes, head), 0)
        if tail:
            stops[is_own] = np.minimum(stops[is_own], items.before(episodes, selection.lengths[episodes] - tail))
    counts = np.maximum(stops - skipped, 0)
    if ids is not None:
        wanted = as_numbers("episodes", ids if hasattr(ids, "shape") else list(ids), np.int64).reshape(-1)
        if (unknown := wanted[~np.isin(wanted, runs.ids)]).size:
            raise InputError(f"there is no episode {unknown[0]} in the snapshot")
        counts = counts * np.isin(runs.ids, wanted)
    return starts_of(runs.counts)[:-1] + skipped, counts
