"""Sharing an ingest out among workers, whether local or on Ray.

A task writes data files and returns their names, and only this process commits. So a task that dies has stored
nothing, and can be run again.
"""

import math
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from rollstore.envs.play import EnvRunner
from rollstore.formats.interface import Shard
from rollstore.formats.progress import Progress, Summary
from rollstore.jobs.tasks import Block, Import, collect
from rollstore.jobs.workers import LocalWorkers, RayWorkers, Workers
from rollstore.schema.errors import RollstoreError, StorageError
from rollstore.storage.appender import Appender, Staged, Stager
from rollstore.store import Store, database_of

TASK_SECONDS, COMMIT_SECONDS = 5.0, 2.0
_TASKS_A_SECOND = 5  # Each takes its turn at the store's counters, so in a large cluster tasks get longer.
_TASKS_A_WORKER = 4  # This many shards make up an import, and this many blocks may wait for an earlier one.


class _Result(NamedTuple):
    """error: what ended the task early. The episodes before it are staged all the same."""

    staged: Staged
    summary: Summary
    seconds: float
    warned: list[str]
    error: RollstoreError | None


def _work(
    store: Store, job: EnvRunner | Import, folder: str, task: Block | Shard, should_stop: Callable[[], bool]
) -> _Result:
    """folder: the scheduler's working folder, from which a policy or an environment may come."""
    if folder not in sys.path:
        sys.path.append(folder)
    began, progress = time.monotonic(), Progress()
    staged: Staged = {}
    failure = None
    with warnings.catch_warnings(record=True) as warned:
        try:
            stager = Stager(database_of(store))
            staged = stager.staged
            if isinstance(job, EnvRunner) and isinstance(task, Block):
                collect(job, store, progress, task, should_stop, stager)
            elif isinstance(job, Import) and isinstance(task, Shard):
                job.run(store, progress, task, stager)
        except RollstoreError as error:
            failure = error
    messages = [str(each.message) for each in warned]
    return _Result(staged, progress.summary(), time.monotonic() - began, messages, failure)


def ingest_on_workers(
    store: Store, job: EnvRunner | Import, count: int | None, ray: bool | str, progress: Progress
) -> None:
    work = partial(_work, store, job, os.getcwd())
    with closing(Appender(database_of(store).writable(), for_others=True)) as appender:
        workers: Workers[Block | Shard, _Result] = (
            RayWorkers(work, count, ray) if ray else LocalWorkers(work, count or 1)
        )
        with closing(workers), progress.stopped_by_signals():
            _Scheduler(store, appender, workers, progress).run(job)


class _Scheduler:
    def __init__(
        self, store: Store, appender: Appender, workers: Workers[Block | Shard, _Result], progress: Progress
    ) -> None:
        self._store, self._database, self._appender = store, database_of(store), appender
        self._workers, self._progress = workers, progress
        self._ended: dict[int, _Result] = {}  # by task number, until they are accepted or discarded
        self._accepted: list[_Result] = []  # until they are committed
        self._error: RollstoreError | None = None
        self._warned: set[str] = set()
        self._commit_at = time.monotonic() + COMMIT_SECONDS

    def run(self, job: EnvRunner | Import) -> None:
        try:
            if isinstance(job, EnvRunner):
                self._run_blocks(job)
            else:
                self._run_shards()
            self._workers.stop()
            while self._workers.running:
                self._wait()
        finally:
            self._commit()
        for result in self._ended.values():
            self._discard(result)
        if self._error:
            raise self._error
        if isinstance(job, Import) and not self._progress.is_stopped:
            job.finish(self._store)

    def _run_shards(self) -> None:
        shards, started, done = _TASKS_A_WORKER * self._workers.count, 0, 0
        while done < shards and self._goes_on():
            while self._has_room() and started < shards:
                self._workers.start(started, Shard(started, shards))
                started += 1
            self._wait()
            while self._ended:
                self._accept(self._ended.popitem()[1])
                done += 1
            self._progress.report(done / shards)

    def _run_blocks(self, runner: EnvRunner) -> None:
        """Blocks are accepted in order, so the store gets the episodes and ids that one process would give it."""
        workers, blocks = self._workers, deque[Block]()
        max_episodes, max_steps = runner.episodes, runner.steps
        started = episodes = steps = 0
        size, seconds = 1, max(TASK_SECONDS, workers.count / _TASKS_A_SECOND)
        unused_ids = range(0)
        try:
            while episodes < max_episodes and steps < max_steps and self._goes_on():
                while self._has_room() and started < max_episodes and len(blocks) < _TASKS_A_WORKER * workers.count:
                    # Blocks shrink towards the expected end, so that workers finish together and little is wasted.
                    expected = min(max_episodes, max_steps * episodes // steps if steps else max_steps)
                    count = max(1, min(size, math.ceil((expected - started) / workers.count)))
                    first_id = self._database.reserve("episode", count)
                    unused_ids = range(unused_ids.start if unused_ids.stop == first_id else first_id, first_id + count)
                    blocks.append(Block(started, count, max_steps - steps, range(first_id, first_id + count)))
                    workers.start(started, blocks[-1])
                    started += count
                self._wait()
                while blocks and blocks[0].first in self._ended and steps < max_steps and not self._error:
                    block, left = blocks[0], max_steps - steps
                    if block.steps > left and self._ended[block.first].summary.steps >= left:
                        if self._has_room():  # The budget ends in this block, so it is played again up to there.
                            self._discard(self._ended.pop(block.first))
                            blocks[0] = block._replace(steps=left)
                            workers.start(block.first, blocks[0])
                        break
                    self._accept(result := self._ended.pop(blocks.popleft().first))
                    episodes, steps = episodes + result.summary.episodes, steps + result.summary.steps
                    unused_ids = range(max(unused_ids.start, block.ids[0] + result.summary.episodes), unused_ids.stop)
                    size = min(8 * block.episodes, int(block.episodes * seconds / result.seconds))
                self._progress.report(max(episodes / max_episodes, steps / max_steps))
        finally:
            with suppress(StorageError):  # Ids that are not given back only leave a gap.
                self._database.give_back("episode", unused_ids)

    def _goes_on(self) -> bool:
        """After Ctrl-C, what the running tasks still hand in is kept."""
        return not self._error and bool(self._workers.running or not self._progress.is_stopped)

    def _has_room(self) -> bool:
        return len(self._workers.running) < self._workers.count and not self._progress.is_stopped

    def _wait(self) -> None:
        if self._progress.is_stopped:
            self._workers.stop()
        if time.monotonic() > self._commit_at:
            self._commit()
        for number, result in self._workers.wait().items():
            self._ended[number] = (
                result if isinstance(result, _Result) else _Result({}, Summary(), math.inf, [], result)
            )

    def _accept(self, result: _Result) -> None:
        self._accepted.append(result)
        self._error = self._error or result.error
        for message in result.warned:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=2)

    def _discard(self, result: _Result) -> None:
        with suppress(StorageError, OSError):  # Files that stay are removed by the next compaction.
            for name, fragments in result.staged.items():
                self._database.table(name).unstage(fragments)

    def _commit(self) -> None:
        accepted, self._accepted = self._accepted, []
        staged: Staged = {}
        for result in accepted:
            for name, fragments in result.staged.items():
                staged.setdefault(name, []).extend(fragments)
        if accepted:
            self._appender.commit(staged)
            for result in accepted:
                self._progress.episodes += result.summary.episodes
                self._progress.steps += result.summary.steps
                self._progress.notes += result.summary.notes
            with suppress(StorageError):  # The next writer tries again.
                self._appender.tidy()
        self._commit_at = time.monotonic() + COMMIT_SECONDS
