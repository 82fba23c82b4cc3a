"""Drawing a shard's batches, while a thread announces the cohorts that they are about to need."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from rollstore import posix
from rollstore.read import advice
from rollstore.read.decoded import FrameFiles, FrameWindow
from rollstore.read.frames import FrameColumn
from rollstore.schema.layout import cut_at
from rollstore.train.dataset import DatasetCore
from rollstore.train.needs import is_kept
from rollstore.train.samplers.blocks import AHEAD
from rollstore.train.samplers.shards import Shard

Kept = list[tuple[FrameColumn, np.ndarray, np.ndarray, np.ndarray]]
_announcing = threading.Lock()
posix.hold_while_forking(_announcing)


class Indices(NamedTuple):
    """A dataset's indices as runs of an episode's items. starts: each run's first index, and then the total."""

    cores: Sequence[DatasetCore]
    starts: np.ndarray
    parts: np.ndarray
    episodes: np.ndarray
    is_all_cached: bool  # This rank reads nearly everything, and the cache can keep it if it is in a bucket.

    def announce(self, firsts: np.ndarray, stops: np.ndarray) -> Kept:
        """What the items in these ranges read. Returns the frames among it that are worth keeping."""
        runs, offsets, counts = cut_at(self.starts, firsts, stops)
        kept: Kept = []
        for part in np.unique(self.parts[runs]).tolist():
            (_, items, reader), is_own = self.cores[part], self.parts[runs] == part
            steps = items.steps_of(items.starts[self.episodes[runs[is_own]]] + offsets[is_own], counts[is_own])
            for need in reader.needs(steps):
                if self.is_all_cached:
                    need.column.expect_all(len(steps[0]))
                column, (owners, starts, ends), reuse = need.announce()
                if isinstance(column, FrameColumn) and is_kept(column, reuse):
                    kept.append((column, owners, starts, ends))
        return kept


class Prefetcher:
    """For one pass over a shard, from the position `start` on. announce: takes ranges of units."""

    def __init__(self, shard: Shard, start: int, announce: Callable[[np.ndarray, np.ndarray], Kept]) -> None:
        self._order, self._announce = shard.order, announce
        turns = [np.zeros((0, 3), np.int64)]
        for first, stop in shard.places.between([start], [shard.places.total]).ranges():
            turns.append(shard.order.cohorts(first, stop) + np.array([0, start - first, start - first]))
            start += stop - first
        # Each cohort in its turn, with the positions at which it enters and leaves.
        self._cohorts, self._enters, self._leaves = np.concatenate(turns).T.copy()
        self._pool, self._files = ThreadPoolExecutor(1, "rollstore_prefetch"), FrameFiles()
        # A pass that is left unfinished closes at exit, while the modules that it needs are still whole.
        self.close = weakref.finalize(self, _close, self._pool, self._files)
        self._coming: dict[int, Callable[[], Kept]] = {}
        self._entered = 0
        self._loaded: deque[tuple[int, advice.Ranges]] = deque()  # Only the thread uses it.

    def windows(self, edges: np.ndarray) -> Iterator[FrameWindow]:
        """For each of the batches between these positions, once its reads have been announced."""
        oldest = np.searchsorted(self._leaves, edges[:-1], "right").tolist()
        for first, stop in zip(oldest, np.searchsorted(self._enters, edges[1:]).tolist(), strict=True):
            if stop > self._entered:
                self._enter(stop)
            yield self._files.window(range(first, stop))

    def _enter(self, stop: int) -> None:
        for turn in range(self._entered + len(self._coming), min(stop + AHEAD, len(self._cohorts))):
            job = partial(self._job, turn)
            self._coming[turn] = self._pool.submit(job).result if threading.main_thread().is_alive() else job
        for turn in range(self._entered, stop):
            self._files.add(turn, self._coming.pop(turn)())
        self._entered = stop

    def _job(self, turn: int) -> Kept:
        with _announcing:
            while self._loaded and self._leaves[self._loaded[0][0]] <= self._enters[max(turn - AHEAD, 0)]:
                advice.release(self._loaded.popleft()[1])
            start, stop = self._order.edges[self._cohorts[turn] :][:2].tolist()
            with advice.noting() as ranges:
                kept = self._announce(*self._order.blocks.between(start, stop))
            if self._loaded:  # The disk has work to do while this waits for the cohort before.
                advice.load(self._loaded[-1][1])
            self._loaded.append((turn, ranges))
            return kept


def _close(pool: ThreadPoolExecutor, files: FrameFiles) -> None:
    pool.shutdown(wait=False, cancel_futures=True)
    files.close()
