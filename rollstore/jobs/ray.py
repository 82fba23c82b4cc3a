"""Ingesting on a Ray cluster.

A task writes data files and returns their names, and only the driver commits. So a task that dies has stored
nothing, and Ray can run it again.
"""

import dataclasses
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

from rollstore.cluster.connection import connect, cpus
from rollstore.envs.play import Play
from rollstore.envs.recorder import Recorder
from rollstore.envs.spaces import describe_env
from rollstore.formats.progress import Progress, Summary
from rollstore.jobs.importing import Import
from rollstore.schema.errors import RollstoreError, StorageError
from rollstore.storage.appender import Appender, Staged, Stager
from rollstore.store import Store, database_of
from rollstore.write.sink import Sink

TASK_SECONDS, COMMIT_SECONDS, RETRIES = 5.0, 2.0, 5
_TASKS_A_SECOND = 5  # each takes its turn at the store's counters, so in a large cluster tasks get longer
_SHARES = 4  # of an import for each worker, so that a death or Ctrl-C costs only a part


class _Block(NamedTuple):
    """Episodes to play: the first one's number, their ids, and the most steps that they may take."""

    first: int
    ids: range
    steps: int | None


@dataclasses.dataclass
class _Result:
    staged: Staged
    summary: Summary
    seconds: float
    warned: list[str]


def _task(store: Store, job: Play | Import, part: Any, folder: str) -> _Result | RollstoreError:
    if folder not in sys.path:
        sys.path.append(folder)  # the driver's, from which a policy or an environment may come
    began, tally = time.monotonic(), Progress(None)
    try:
        with warnings.catch_warnings(record=True) as warned:
            stager = Stager(database_of(store).writable())
            if isinstance(job, Play):
                _play(store, job, part, stager, tally)
            else:
                job.run(store, tally, part, stager)
    except RollstoreError as error:
        return error
    return _Result(stager.staged, tally.summary(), time.monotonic() - began, [str(each.message) for each in warned])


def _play(store: Store, play: Play, block: _Block, stager: Stager, tally: Progress) -> None:
    def may_step() -> bool:
        if tally.steps == block.steps:
            return False
        tally.steps += 1
        return True

    env, policy = play.make_env(), play.load_policy()
    sink = Sink(database_of(store).writable(), play.fields, describe_env(env), 3600, appender=stager, ids=block.ids)
    sink.catalog.image_codec = play.codec
    with Recorder(env, sink, {}, play.infos, play.pixels) as recorder:
        while tally.episodes < len(block.ids) and may_step():
            play.episode(recorder, policy, block.first + tally.episodes, may_step)
            tally.episodes += 1


class _Driver:
    def __init__(self, ray: ModuleType, store: Store, job: Play | Import, workers: int | None, tally: Progress) -> None:
        self._ray, self._tally = ray, tally
        self.workers = workers or cpus(ray)
        self._remote = ray.remote(num_cpus=1, max_retries=RETRIES)(_task)
        self._shared = ray.put(store), ray.put(job)
        self._appender = Appender(database_of(store).writable(), for_others=True)
        self._taken: list[_Result] = []
        self._running: list[Any] = []
        self._warned: set[str] = set()
        self._due = time.monotonic() + COMMIT_SECONDS

    @property
    def is_stopping(self) -> bool:
        return self._tally.is_stopped

    def start(self, part: Any) -> Any:
        self._running.append(task := self._remote.remote(*self._shared, part, os.getcwd()))
        return task

    def has_room(self) -> bool:
        return len(self._running) < self.workers and not self.is_stopping

    def wait(self) -> list[Any]:
        """For a moment, and commit what is due. Returns the tasks that have ended."""
        if time.monotonic() > self._due:
            self.commit()
        if not self._running:
            return []
        self._ray.wait(self._running, timeout=0.1)
        ended, self._running = self._ray.wait(self._running, num_returns=len(self._running), timeout=0)
        return list(ended)

    def result(self, task: Any) -> _Result:
        try:
            result = self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or str(error).strip().splitlines()[-1]
            raise RollstoreError(f"a Ray task failed for good: {cause}") from error
        if isinstance(result, RollstoreError):
            raise result
        return result

    def take(self, result: _Result) -> None:
        self._taken.append(result)
        for message in result.warned:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=2)

    def commit(self) -> None:
        taken, self._taken = self._taken, []
        if taken:
            self._appender.commit({name: [f for each in taken for f in each.staged[name]] for name in taken[0].staged})
            for summary in (each.summary for each in taken):
                self._tally.episodes += summary.episodes
                self._tally.steps += summary.steps
                self._tally.notes += summary.notes
            with suppress(StorageError):  # the next writer tries again
                self._appender.tidy()
        self._due = time.monotonic() + COMMIT_SECONDS

    def close(self) -> None:
        try:
            for task in self._running:
                self._ray.cancel(task, force=True)
            self.commit()
        finally:
            self._appender.close()


@contextmanager
def _driving(
    store: Store, job: Play | Import, address: bool | str, workers: int | None, tally: Progress
) -> Iterator[_Driver]:
    ray, is_ours = connect(address)
    try:
        driver = _Driver(ray, store, job, workers, tally)
        with tally.stopped_by_signals():
            try:
                yield driver
            finally:
                driver.close()
    finally:
        if is_ours:
            ray.shutdown()


def ingest_on_ray(store: Store, job: Play | Import, address: bool | str, workers: int | None, tally: Progress) -> None:
    with _driving(store, job, address, workers, tally) as driver:
        work: Callable[..., None] = _play_all if isinstance(job, Play) else _import_all
        work(driver, store, job, tally)


def _play_all(driver: _Driver, store: Store, play: Play, tally: Progress) -> None:
    """Blocks are taken in order, so the store gets the episodes, and the ids, that one process would give it."""
    database, blocks, ended = database_of(store).writable(), deque[tuple[_Block, Any]](), set()
    begun = episodes = steps = 0
    size, unused, seconds = 1, range(0), max(TASK_SECONDS, driver.workers / _TASKS_A_SECOND)
    try:
        while episodes != play.episodes and steps != play.steps and not driver.is_stopping:
            left = None if play.steps is None else play.steps - steps
            while driver.has_room() and begun != play.episodes and len(blocks) < 4 * driver.workers:
                count = size if play.episodes is None else min(size, -(-(play.episodes - begun) // driver.workers))
                first = database.reserve("episode", count)
                block = _Block(begun, range(first, first + count), left)
                unused = range(unused.start if unused.stop == first else first, first + count)
                blocks.append((block, driver.start(block)))
                begun += count
            ended.update(driver.wait())
            while blocks and blocks[0][1] in ended and steps != play.steps:
                block, task = blocks.popleft()
                ended.remove(task)
                result = driver.result(task)
                if play.steps is not None and steps + result.summary.steps > play.steps:
                    blocks.appendleft((block, driver.start(block._replace(steps=play.steps - steps))))
                    continue
                driver.take(result)
                episodes, steps = episodes + result.summary.episodes, steps + result.summary.steps
                unused = range(max(unused.start, block.ids.start + result.summary.episodes), unused.stop)
                size = max(1, min(8 * len(block.ids), int(len(block.ids) * seconds / result.seconds)))
            tally.report(episodes / play.episodes if play.episodes else steps / (play.steps or 1))
    finally:
        with suppress(StorageError):  # it only leaves a gap
            database.give_back("episode", unused)


def _import_all(driver: _Driver, store: Store, job: Import, tally: Progress) -> None:
    shares, begun, done = _SHARES * driver.workers, 0, 0
    while done < shares and not driver.is_stopping:
        while driver.has_room() and begun < shares:
            driver.start((begun, shares))
            begun += 1
        for task in driver.wait():
            driver.take(driver.result(task))
            done += 1
        tally.report(done / shares)
    driver.commit()
    if not driver.is_stopping:
        job.finish(store)
