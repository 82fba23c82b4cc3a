"""The writer's threads: one encodes frames, one commits in groups, and one tidies the tables."""

import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rollstore.schema.errors import InputError, RollstoreError, StorageError
from rollstore.schema.field import Spec
from rollstore.storage import journals
from rollstore.storage.appender import Appender, ChunkRow
from rollstore.storage.records import Body, DamagedJournal
from rollstore.storage.widening import Misfit
from rollstore.write.blocks import Block, Chunk, Clip, Clips, weight
from rollstore.write.chunks import ChunkIds, Frames, Row, advice, chunks_of, cut, encode, resolved

ENCODE_BACKLOG = 48 << 20
LIVE_BACKLOG = 256 << 20  # for the episodes of a control loop, which should never wait
COMMIT_BYTES = 32 << 20
_POLL_SECONDS, _POLLING_SECONDS = 0.013, 10  # how often the encoder looks for blocks, and for how long after the last
_IN_TIME = 0.8  # The commit of steps that no journal has begins after this part of `flush_seconds`.


class Pipeline:
    """Work passes through the first two threads in order, so an episode is never committed before its frames.

    What a failed commit held stays pending and is tried again.
    """

    def __init__(self, appender: Appender, flush_seconds: float) -> None:
        self._appender = appender
        self.flush_seconds, self.commits_itself = flush_seconds, appender.commits_itself
        self.on_commit: Callable[[Iterable[int]], None] = lambda ids: None
        self._state = threading.Condition()
        self._jobs: deque[tuple[Frames | list[Row], int, float]] = deque()
        self._chunks: list[ChunkRow] = []
        self._rows: list[Row] = []
        self._queued_bytes = self._pending_bytes = 0
        self._due = self._latest_due = float("inf")  # when to commit, and the latest that the newer rows allow
        # Jobs are numbered as they arrive. These count how many have reached each stage.
        self.given = self._last_rows = self._encoded = self._wanted = self.committed = 0
        self._attempts_begun = self._last_failed = 0
        self._failure: RollstoreError | None = None
        self._death: StorageError | None = None  # why a thread that episodes pass through has ended
        self._can_commit = True
        self._reported_failure: RollstoreError | None = None
        self._reports: deque[RollstoreError | str] = deque()
        self._advised: set[str] = set()
        self._ids = ChunkIds(appender.first_chunk)
        self._polls_until, self._stopping = 0.0, False
        self.commits = 0
        self._threads = [self.start(self._encode_jobs), self.start(self._commit_groups)]
        self._threads.append(self.start(self._tidy_tables, is_vital=False))

    def start(self, work: Callable[[], None], is_vital: bool = True) -> threading.Thread:
        """is_vital: episodes pass through it."""
        thread = threading.Thread(
            target=self._run, args=(work, is_vital), name=f"rollstore{work.__name__}", daemon=True
        )
        thread.start()
        return thread

    def _run(self, work: Callable[[], None], is_vital: bool) -> None:
        """Whoever waits for a thread must learn of its end."""
        try:
            work()
        except BaseException as error:
            death = StorageError(f"a background thread of the writer has died of {error!r}; open a new writer")
            death.__cause__ = error
            with self._state:
                if is_vital:
                    self._death = self._death or death
                    self._can_commit &= work != self._commit_groups
                else:
                    self._reports.append(death)
                self._state.notify_all()

    def report(self, report: RollstoreError | str) -> None:
        """An error or a warning, for the user's next call."""
        with self._state:
            self._reports.append(report)

    def withdraw(self, failure: RollstoreError | None) -> None:
        """One that has been made good is no longer worth reporting."""
        if failure:
            with self._state:
                self._reports = deque(each for each in self._reports if each is not failure)

    def advise(self, topic: str, warning: str) -> None:
        if topic not in self._advised:
            self._advised.add(topic)
            self.report(warning)

    def ship(self, spec: Spec, entries: Any, quality: int | None, copy: bool = True) -> Clips:
        """Take an image field's entries."""
        if isinstance(entries, Clips):
            entries.seal()
            return entries
        if spec.codec == "encoded":
            return Clips.of(spec, [Clip(self.file(file), 0, 1) for file in entries])
        parts = (part.copy() if copy else part for part in cut(spec, entries))
        return Clips.of(spec, [self.frames(spec, part, quality) for part in parts])

    def frames(self, spec: Spec, frames: np.ndarray | list[np.ndarray], quality: int | None) -> Clip:
        """Take over `frames` and encode them as one chunk."""
        chunk = Chunk(len(frames))
        self._give(Frames(chunk, frames, spec, quality), weight(frames))
        return Clip(chunk, 0, len(frames))

    def file(self, content: bytes, frames: int = 1) -> Chunk:
        """Store a chunk that is already encoded."""
        chunk = Chunk(frames)
        self._give(Frames(chunk, content, None, None), len(content))
        return chunk

    def block(self, block: Block, quality: int | None, size: int) -> None:
        """Encode an open episode's frames, which stay with it. With a `size` of 0, this never waits."""
        assert block.chunk
        job = Frames(block.chunk, block, block.spec, quality)
        if size:
            return self._give(job, size)
        with self._state:
            self._jobs.append((job, 0, float("inf")))
            self.given += 1
            # A thread that is woken now would take the core, or the GIL, from the step that is under way.
            if time.monotonic() > self._polls_until:
                self._state.notify_all()
            self._polls_until = time.monotonic() + _POLLING_SECONDS

    def episodes(self, rows: list[Row], unsafe_since: float | None = None) -> None:
        """These episodes are committed together. unsafe_since: when their oldest step came, if they came by steps."""
        size = weight([entries for row in rows for _, entries in row.values()])
        if unsafe_since is None:
            self._give(rows, size)
        else:
            self._give(rows, size, LIVE_BACKLOG, unsafe_since + _IN_TIME * self.flush_seconds)

    def _give(self, job: Frames | list[Row], size: int, backlog: float = 0, due: float = float("inf")) -> None:
        with self._state:
            most = backlog or ENCODE_BACKLOG
            self._state.wait_for(lambda: self._queued_bytes < most or self._stopping or self._death)
            if self._death:
                raise self._death
            if self._stopping:
                raise InputError("the writer is closed")
            self._jobs.append((job, size, due))
            self._queued_bytes += size
            self.given += 1
            if isinstance(job, list):
                self._last_rows = self.given
            self._state.notify_all()

    def check(self) -> None:
        """Pass on what happened in the background. While commits fail, a full backlog refuses more."""
        while self._reports:
            with self._state:
                if not self._reports:
                    break
                report = self._reports.popleft()
            if not isinstance(report, str):
                raise report
            warnings.warn(report, stacklevel=3)
        if self._death:
            raise self._death
        if (failure := self._failure) and self._pending_bytes > 2 * COMMIT_BYTES:
            raise failure

    @property
    def is_failing(self) -> bool:
        """Whether the last commit failed, and another try may work."""
        return self._failure is not None and self._can_commit

    @property
    def is_dead(self) -> bool:
        return self._death is not None

    def flush(self, upto: int | None = None) -> None:
        """Return once the first `upto` jobs, or all episodes so far, are committed."""
        with self._state:
            wanted = self._last_rows if upto is None else upto
            self._wanted = max(self._wanted, wanted)
            self._state.wait_for(lambda: self._encoded >= wanted or self._stopping or self._death)
            wanted = min(wanted, self._encoded)  # What was encoded before a thread died is still committed.
            if self.committed < wanted:
                begun, self._due = self._attempts_begun, 0
                self._state.notify_all()
                self._state.wait_for(
                    lambda: (
                        self.committed >= wanted or self._last_failed > begun or self._stopping or not self._can_commit
                    )
                )
            # It stops only once every episode is committed.
            if self.committed < wanted and not self._stopping and self._can_commit:
                assert self._failure
                raise self._failure
        self.check()

    def forget_digests(self) -> None:
        """Let clean-up have every chunk that no unfinished episode needs."""
        with self._state:
            self._ids.forget()
            floor = self._ids.floor()
        self._appender.protect_from(floor)

    def stop(self) -> None:
        with self._state:
            self._stopping = True
            self._state.notify_all()
        for thread in self._threads:
            thread.join()
        self._appender.close()

    def _encode_jobs(self) -> None:
        while True:
            with self._state:
                while not self._jobs and not self._stopping:
                    self._state.wait(_POLL_SECONDS if time.monotonic() < self._polls_until + 1 else None)
                self._state.wait_for(lambda: self._pending_bytes < 2 * COMMIT_BYTES or self._failure or self._stopping)
                if self._stopping:
                    return
                job, size, due = self._jobs.popleft()
            try:
                if isinstance(job, Frames):
                    self._encode(job)
                else:
                    self._accept(job, size, due)
            except RollstoreError as error:
                self.report(error)
            except Exception as error:
                self.report(StorageError(f"cannot encode frames: {error}"))
            del job
            with self._state:
                self._queued_bytes -= size
                self._encoded += 1
                if self._pending_bytes >= COMMIT_BYTES and not self._failure:
                    self._due = 0
                self._state.notify_all()

    def _encode(self, job: Frames) -> None:
        if (content := encode(job)) is None:
            return
        if job.spec and (warning := advice(job.spec, job.chunk.frames, len(content))):
            self.advise(f"size of {job.spec.name}", warning)
        if not isinstance(job.source, Block):
            with self._state:
                self._number(job.chunk, content)

    def _number(self, chunk: Chunk, content: bytes | Body) -> None:
        if self._ids.assign(chunk):
            self._chunks.append(ChunkRow(chunk.id, chunk.frames, content))
            self._pending_bytes += weight(content)

    def _accept(self, rows: list[Row], size: int, due: float) -> None:
        chunks = [(row, name, chunk) for row in rows for name, chunk in chunks_of(row) if chunk.id < 0]
        for row, name, chunk in chunks:
            if chunk.content is None:
                raise StorageError(f"episode {row['id'][1]} was not stored: {name!r} could not be encoded")
        with self._state:
            for _, _, chunk in chunks:
                self._number(chunk, chunk.content or b"")
            self._rows.extend(rows)
            self._pending_bytes += size
            due = min(due, time.monotonic() + self.flush_seconds)
            self._due, self._latest_due = min(self._due, due), min(self._latest_due, due)

    def _commit_groups(self) -> None:
        while True:
            with self._state:
                while not self._stopping and (wait := self._due - time.monotonic()) > 0:
                    self._state.wait(min(wait, 3600))
                if self._stopping:
                    return
            self._commit_pending()

    def _tidy_tables(self) -> None:
        """On a thread of its own, so that `flush` never waits for a compaction."""
        tidied, resting_until = 0, 0.0
        while True:
            with self._state:
                while self.commits == tidied and not self._stopping:
                    self._state.wait()
                if self.commits == tidied:
                    return
                tidied = self.commits
            try:
                if time.monotonic() > resting_until:
                    self._appender.tidy()
            except StorageError as error:
                if not resting_until:
                    self.report(f"{error}; nothing is lost, but small files pile up until that works")
                resting_until = time.monotonic() + 60

    def _commit_pending(self) -> None:
        with self._state:
            chunks, rows = list(self._chunks), list(self._rows)
            upto, size = self._encoded, self._pending_bytes
            self._due = self._latest_due = float("inf")
            self._attempts_begun += 1
        try:
            self._appender.append(chunks, [resolved(row) for row in rows], retry=self._failure is not None)
        except (Misfit, DamagedJournal) as error:
            return self._give_up(error)
        except Exception as error:
            failure = StorageError(f"{error}. {len(rows)} episodes are kept in memory; flush() tries again")
            failure.__cause__ = error
            with self._state:
                if not self._failure and self._wanted <= self.committed:  # else `flush` reports it
                    self._reports.append(failure)
                    self._reported_failure = failure
                self._failure, self._last_failed = failure, self._attempts_begun
                self._due = min(self._due, time.monotonic() + max(self.flush_seconds, 1))
                self._state.notify_all()
            return
        self.on_commit([row["id"][1] for row in rows])
        with self._state:
            del self._chunks[: len(chunks)], self._rows[: len(rows)], rows
            self.withdraw(self._reported_failure)
            self._reported_failure = None
            self._pending_bytes -= size
            self.committed, self._failure = upto, None
            self.commits += 1
            if self._pending_bytes < COMMIT_BYTES and self._wanted <= upto:
                self._due = self._latest_due
            self._appender.next_floor = self._ids.floor()
            self._state.notify_all()

    def _give_up(self, error: Misfit | DamagedJournal) -> None:
        """An episode that could never be committed must not hold up the others."""
        with self._state:
            id = error.episode if isinstance(error, Misfit) else journals.id_of(error.path)
            lost = {each.id for each in self._chunks if not isinstance(error, Misfit) and each.lies_in(error.path)}
            for row in list(self._rows):  # Another episode may have the same frames.
                if row["id"][1] == id or any(chunk.id in lost for _, chunk in chunks_of(row)):
                    self._rows = [each for each in self._rows if each is not row]
                    cause = error if isinstance(error, Misfit) else f"episode {row['id'][1]} was not stored: {error}"
                    self._reports.append(StorageError(str(cause)))
            self._chunks = [each for each in self._chunks if each.id not in lost]
            self._ids.forget()
            self._due = 0
