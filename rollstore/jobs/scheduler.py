"""Sharing an ingest out among workers, whether local or on Ray.

On Ray a task writes data files and returns their names, and only this process commits. So a task that dies has
stored nothing, and can be run again. A local worker has one task, in which it draws on a budget that all share and
commits as any writer does. So no worker's episodes wait for another's.
"""

import math
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple

from rollstore.envs.play import EnvRunner
from rollstore.formats.interface import Shard
from rollstore.formats.progress import Progress, Summary
from rollstore.jobs.tasks import Block, Budget, Import, SharedBudget, collect
from rollstore.jobs.workers import LocalWorkers, RayWorkers, Workers
from rollstore.schema import spelling
from rollstore.schema.errors import RollstoreError, StorageError
from rollstore.storage.appender import Appender, Staged, Stager
from rollstore.store import Store, database_of

TASK_SECONDS, COMMIT_SECONDS = 5.0, 2.0
_TASKS_A_SECOND = 5  # Each takes its turn at the store's counters, so in a large cluster tasks get longer.
_TASKS_A_WORKER = 4  # This many shards make up an import, and this many blocks may wait for an earlier one.

_Task = Block | Shard | SharedBudget


class _Result(NamedTuple):
    """error: what ended the task early. The episodes before it are staged all the same.

    played: what it has taken of the budget. For a game that is not what it has stored.
    """

    staged: Staged
    summary: Summary
    played: Summary
    seconds: float
    warned: list[str]
    error: RollstoreError | None


def _nothing_staged(error: RollstoreError | None) -> _Result:
    return _Result({}, Summary(), Summary(), math.inf, [], error)


def _commit_share(store: Store, job: EnvRunner | Import, task: _Task, should_stop: Callable[[], bool]) -> _Result:
    """A local task. It lasts as long as the ingest, so it shows its own warnings as they come."""
    assert isinstance(job, EnvRunner) and isinstance(task, SharedBudget)
    try:
        collect(job, store, Progress(), task, should_stop)
    except RollstoreError as error:
        return _nothing_staged(error)
    return _nothing_staged(None)


def _stage(
    store: Store, job: EnvRunner | Import, folder: str, is_command: bool, task: _Task, should_stop: Callable[[], bool]
) -> _Result:
    """A task on Ray. folder: the scheduler's working folder, from which a policy or an environment may come."""
    spelling.follow(is_command)
    if folder not in sys.path:
        sys.path.append(folder)
    began, progress = time.monotonic(), Progress()
    staged: Staged = {}
    failure, budget = None, Budget(task) if isinstance(task, Block) else None
    with warnings.catch_warnings(record=True) as warned:
        try:
            stager = Stager(database_of(store))
            staged = stager.staged
            if isinstance(job, EnvRunner) and budget:
                collect(job, store, progress, budget, should_stop, stager)
            elif isinstance(job, Import) and isinstance(task, Shard):
                job.run(store, progress, task, stager)
        except RollstoreError as error:
            failure = error
    messages = [str(each.message) for each in warned]
    played = budget.begun if budget else Summary()
    return _Result(staged, progress.summary(), played, time.monotonic() - began, messages, failure)


def ingest_on_workers(
    store: Store, job: EnvRunner | Import, count: int | None, ray: bool | str, progress: Progress
) -> None:
    database = database_of(store).writable()
    workers: Workers[_Task, _Result]
    with ExitStack() as stack:
        if ray:
            appender = stack.enter_context(closing(Appender(database, for_others=True)))
            workers = RayWorkers(partial(_stage, store, job, os.getcwd(), spelling.is_command()), count, ray)
        else:
            appender, workers = None, LocalWorkers(partial(_commit_share, store, job), count or 1)
        with closing(workers), progress.stopped_by_signals():
            _Scheduler(store, appender, workers, progress).run(job)


class _Scheduler:
    def __init__(
        self, store: Store, appender: Appender | None, workers: Workers[_Task, _Result], progress: Progress
    ) -> None:
        """appender: commits what the tasks stage. Without one, they commit for themselves."""
        self._store, self._database, self._appender = store, database_of(store), appender
        self._workers, self._progress = workers, progress
        self._ended: dict[int, _Result] = {}  # by task number, until they are accepted or discarded
        self._accepted: list[_Result] = []  # until they are committed
        self._error: RollstoreError | None = None
        self._warned: set[str] = set()
        self._commit_at = time.monotonic() + COMMIT_SECONDS

    def run(self, job: EnvRunner | Import) -> None:
        count = self._workers.count
        try:
            if isinstance(job, Import):
                shards = _TASKS_A_WORKER * count
                self._run_unordered([Shard(number, shards) for number in range(shards)], self._progress.report)
            elif self._appender:
                self._run_blocks(job)
            else:
                budget = SharedBudget(Block.whole(job), count)
                self._run_unordered([budget] * count, lambda _: budget.report(self._progress))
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

    def _run_unordered(self, tasks: Sequence[_Task], report: Callable[[float], None]) -> None:
        started = done = 0
        while done < len(tasks) and self._goes_on():
            while self._has_room() and started < len(tasks):
                self._workers.start(started, tasks[started])
                started += 1
            self._wait()
            while self._ended:
                self._accept(self._ended.popitem()[1])
                done += 1
            report(done / len(tasks))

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
                    ids = range(0)  # No one knows how many episodes a game has, so its task reserves their ids.
                    if not runner.is_game:
                        ids = range(first_id := self._database.reserve("episode", count), first_id + count)
                        unused_ids = range(unused_ids.start if unused_ids.stop == ids.start else ids.start, ids.stop)
                    blocks.append(Block(started, count, max_steps - steps, ids, runner.is_game))
                    workers.start(started, blocks[-1])
                    started += count
                self._wait()
                while blocks and blocks[0].first in self._ended and steps < max_steps and not self._error:
                    block, left = blocks[0], max_steps - steps
                    if block.steps > left and self._ended[block.first].played.steps >= left:
                        if self._has_room():  # The budget ends in this block, so it is played again up to there.
                            self._discard(self._ended.pop(block.first))
                            blocks[0] = block._replace(steps=left)
                            workers.start(block.first, blocks[0])
                        break
                    result = self._ended.pop(blocks.popleft().first)
                    # Accepting may raise, so ids are withheld first. A failed block may hold more than it counted.
                    held = block.episodes if result.error else result.played.episodes
                    unused_ids = range(max(unused_ids.start, block.ids.start + held), unused_ids.stop)
                    self._accept(result)
                    episodes, steps = episodes + result.played.episodes, steps + result.played.steps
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
            self._ended[number] = result if isinstance(result, _Result) else _nothing_staged(result)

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
        if accepted and self._appender:
            self._appender.commit(staged)
            for result in accepted:
                self._progress.episodes += result.summary.episodes
                self._progress.steps += result.summary.steps
                self._progress.notes += result.summary.notes
            with suppress(StorageError):  # The next writer tries again.
                self._appender.tidy()
        self._commit_at = time.monotonic() + COMMIT_SECONDS
