"""Running numbered tasks in other processes: on this machine, or on a Ray cluster."""

import multiprocessing
import pickle
import signal
import threading
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Generic, Protocol, TypeVar

from rollstore import posix
from rollstore.cluster.connection import connect, cpus
from rollstore.envs.loading import explained
from rollstore.schema.errors import InputError, RollstoreError

RETRIES, WAIT_SECONDS, CLOSE_SECONDS = 5, 0.1, 5.0
_ADVICE = "workers need a policy, wrappers and env_kwargs that they can import, such as 'module:callable'"
Task = TypeVar("Task", contravariant=True)
Result = TypeVar("Result")
Work = Callable[[Task, Callable[[], bool]], Result]  # Its second argument says whether to stop early.


class Workers(Protocol[Task, Result]):
    count: int

    @property
    def running(self) -> Sized: ...

    def start(self, number: int, task: Task) -> None:
        """Only while fewer than `count` are running."""

    def wait(self) -> dict[int, Result | RollstoreError]:
        """Wait a moment. Returns the results of the tasks that have ended, with an error for each that died."""

    def stop(self) -> None:
        """Have the running tasks end early, or else abandon them."""

    def close(self) -> None: ...


def check_portable(job: object) -> None:
    try:
        pickle.dumps(job)
    except Exception as error:
        raise InputError(f"{_ADVICE}: {error}") from None


class _Packed:
    """It arrives in the worker as bytes, so that the worker lives to say why it cannot load them."""

    def __init__(self, work: object) -> None:
        self._work = work

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(ForkingPickler.dumps(self._work)),)


class LocalWorkers(Generic[Task, Result]):
    """Each task has a process of its own."""

    def __init__(self, work: Work[Task, Result], count: int) -> None:
        self.count, self._work = count, _Packed(work)
        self.running: dict[Connection, int] = {}
        self._processes: dict[Connection, BaseProcess] = {}
        # Workers stop when this pipe closes, which it also does if this process is killed.
        self._stop_reader, self._stop_writer = multiprocessing.Pipe(duplex=False)

    def start(self, number: int, task: Task) -> None:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("spawn")  # Lance does not survive a fork.
        process = context.Process(target=_serve, args=(self._work, task, theirs, self._stop_reader))
        resource_tracker.ensure_running()  # If `start` had to do this, it would let Ctrl-C through again.
        posix.block_interrupts(True)  # The worker inherits this, so that Ctrl-C cannot kill it while it loads.
        try:
            process.start()
        finally:
            posix.block_interrupts(False)
            theirs.close()
        self._processes[ours], self.running[ours] = process, number

    def wait(self) -> dict[int, Result | RollstoreError]:
        ready = wait(list(self.running), WAIT_SECONDS)
        return {self.running.pop(pipe): self._result(pipe) for pipe in list(self.running) if pipe in ready}

    def _result(self, pipe: Connection) -> Result | RollstoreError:
        try:
            result: Result = pipe.recv()
        except (EOFError, OSError):
            self._processes[pipe].join()
            code = self._processes[pipe].exitcode
            return RollstoreError(f"a worker died with exit code {code}; the episodes it had committed are kept")
        return result

    def stop(self) -> None:
        self._stop_writer.close()

    def close(self) -> None:
        self.stop()
        self._stop_reader.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        while self.running and time.monotonic() < deadline:  # They have a moment to commit what they have played.
            self.wait()
        for pipe, process in self._processes.items():
            pipe.close()
            if pipe in self.running:
                process.kill()
        for process in self._processes.values():
            process.join()


def _serve(packed: bytes, task: object, pipe: Connection, stop: Connection) -> None:
    """A local worker. Signals that go to the whole process group are left to its parent."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    posix.block_interrupts(False)
    try:
        with explained(_ADVICE):
            work = pickle.loads(packed)
    except InputError as error:
        result = error
    else:
        watcher = threading.Thread(target=wait, args=([stop],), daemon=True)
        watcher.start()
        if stop.poll():  # It was stopped while it loaded, so it must not take even one step.
            watcher.join()
        result = work(task, lambda: not watcher.is_alive())
    with suppress(ConnectionError):  # The parent may have been killed.
        pipe.send(result)


class RayWorkers(Generic[Task, Result]):
    """A task that dies is run again."""

    def __init__(self, work: Work[Task, Result], count: int | None, address: bool | str) -> None:
        self._ray, self._is_ours = connect(address)
        self.running: dict[object, int] = {}
        try:
            self.count = count or cpus(self._ray)
            self._remote = self._ray.remote(num_cpus=1, max_retries=RETRIES)(_run_to_the_end)
            self._work = self._ray.put(work)
        except BaseException:
            self.close()
            raise

    def start(self, number: int, task: Task) -> None:
        self.running[self._remote.remote(self._work, task)] = number

    def wait(self) -> dict[int, Result | RollstoreError]:
        if not self.running:
            return {}
        self._ray.wait(list(self.running), timeout=WAIT_SECONDS)
        ended, _ = self._ray.wait(list(self.running), num_returns=len(self.running), timeout=0)
        return {self.running.pop(reference): self._result(reference) for reference in ended}

    def _result(self, reference: object) -> Result | RollstoreError:
        try:
            result: Result = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or str(error).strip().splitlines()[-1]
            return RollstoreError(f"a Ray task failed for good: {cause}")
        return result

    def stop(self) -> None:
        while self.running:
            self._ray.cancel(self.running.popitem()[0], force=True)

    def close(self) -> None:
        try:
            self.stop()
        finally:
            if self._is_ours:
                self._ray.shutdown()


def _run_to_the_end(work: Work[Task, Result], task: Task) -> Result:
    return work(task, lambda: False)
