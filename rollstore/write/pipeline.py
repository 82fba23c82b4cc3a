"""The writer's threads: one takes episodes and their frames in order, one commits in groups, and one tidies."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from rollstore.schema.errors import InputError, RollstoreError, StorageError
from rollstore.schema.field import Row, Spec
from rollstore.storage import journals
from rollstore.storage.appender import Appender, ChunkRow
from rollstore.storage.records import Body, DamagedJournal
from rollstore.storage.widening import Misfit
from rollstore.write.blocks import Chunk, Clip, Clips, Spilled, weight
from rollstore.write.chunks import ChunkIds, Frames, chunks_of, cut, encode, resolved
from rollstore.write.encoder import BlockEncoder
from rollstore.write.reports import Reports
from rollstore.write.sharing import Repeats, SharedValue, taken_out

ENCODE_BACKLOG = 48 << 20
LIVE_BACKLOG = 256 << 20  # for the episodes of a control loop, which should never wait
COMMIT_BYTES = 32 << 20
_IN_TIME = 0.8  # The commit of steps that no journal has begins after this part of `flush_seconds`.


class _Job(NamedTuple):
    number: int
    work: Frames | list[Row]
    size: int  # in memory
    due: float


class Pipeline:
    """Work passes through the first two threads in order, so an episode is never committed before its frames.

    One whose own blocks are still being encoded stands aside meanwhile, and holds up no other.

    What a failed commit held stays pending and is tried again.
    """

    def __init__(self, appender: Appender, flush_seconds: float, hints: bool = False) -> None:
        self._appender = appender
        self.flush_seconds, self.commits_itself = flush_seconds, appender.commits_itself
        self.on_commit: Callable[[Iterable[int]], None] = lambda ids: None
        self.shared: Collection[str] = ()  # the columns whose equal values are stored once
        self._state = threading.Condition()
        self._jobs: deque[_Job] = deque()
        self._aside: deque[_Job] = deque()
        self._chunks: list[ChunkRow] = []
        self._values: list[SharedValue] = []
        self._rows: list[Row] = []
        self._queued_bytes = self._pending_bytes = 0
        self._due = self._latest_due = math.inf  # when to commit, and the latest that the newer rows allow
        # Jobs are numbered as they arrive. These count how many have reached each stage.
        self.given = self._last_rows = self._taken = self._encoded = self._wanted = self.committed = 0
        self._attempts_begun = self._last_failed = 0
        self._failure: RollstoreError | None = None
        self._death: StorageError | None = None  # why a thread that episodes pass through has ended
        self._can_commit = True
        self._reported_failure: RollstoreError | None = None
        self.reports = Reports()
        self._repeats = Repeats(self.reports) if hints else None
        self.blocks = BlockEncoder(self.reports, self.start, self._wake)
        self._ids = ChunkIds(appender.first_chunk)
        self._stopping = False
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
                    self.reports.add(death)
                self._state.notify_all()

    def _wake(self) -> None:
        with self._state:
            if self._aside:
                self._state.notify_all()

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
        self._give(Frames(chunk, frames, spec, quality), weight(frames), ENCODE_BACKLOG)
        return Clip(chunk, 0, len(frames))

    def file(self, content: bytes, frames: int = 1) -> Chunk:
        """Store a chunk that is already encoded."""
        chunk = Chunk(frames)
        self._give(Frames(chunk, content, None, None), len(content), ENCODE_BACKLOG)
        return chunk

    def episodes(self, rows: list[Row], unsafe_since: float | None = None) -> None:
        """These episodes are committed together. unsafe_since: when their oldest step came, if they came by steps."""
        size = weight([entries for row in rows for _, entries in row.values()])
        if unsafe_since is None:
            self._give(rows, size, ENCODE_BACKLOG)
        else:
            self._give(rows, size, LIVE_BACKLOG, unsafe_since + _IN_TIME * self.flush_seconds)

    def _give(self, work: Frames | list[Row], size: int, backlog: int, due: float = math.inf) -> None:
        with self._state:
            self._state.wait_for(lambda: self._queued_bytes < backlog or self._stopping or self._death)
            if self._death:
                raise self._death
            if self._stopping:
                raise InputError("the writer is closed")
            self._jobs.append(_Job(self.given + 1, work, size, due))
            self._queued_bytes += size
            self.given += 1
            if isinstance(work, list):
                self._last_rows = self.given
            self._state.notify_all()

    def check(self) -> None:
        """Pass on what happened in the background. While commits fail, a full backlog refuses more."""
        if self.reports.waiting:
            self.reports.deliver()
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

    def tidy_soon(self) -> None:
        """Count a commit that was made beside the pipeline."""
        with self._state:
            self.commits += 1
            self._state.notify_all()

    def stop(self) -> None:
        with self._state:
            self._stopping = True
            self._state.notify_all()
        for thread in self._threads:
            thread.join()
        self.blocks.stop()
        self._appender.close()

    def _encode_jobs(self) -> None:
        while True:
            with self._state:
                self._state.wait_for(lambda: self._stopping or self._jobs or self._may_go_on())
                self._state.wait_for(lambda: self._pending_bytes < 2 * COMMIT_BYTES or self._failure or self._stopping)
                if self._stopping:
                    return
                job = (self._aside if self._may_go_on() else self._jobs).popleft()
                self._taken = max(self._taken, job.number)
                if self._awaits_blocks(job):
                    self._aside.append(job)
                    continue
            self._work_on(job)
            with self._state:
                self._queued_bytes -= job.size
                self._encoded = self._aside[0].number - 1 if self._aside else self._taken
                if self._pending_bytes >= COMMIT_BYTES and not self._failure:
                    self._due = 0
                self._state.notify_all()
            del job

    def _may_go_on(self) -> bool:
        return bool(self._aside) and not self._awaits_blocks(self._aside[0])

    def _awaits_blocks(self, job: _Job) -> bool:
        rows = job.work if isinstance(job.work, list) else ()
        return self.blocks.has_any(chunk for row in rows for _, chunk in chunks_of(row))

    def _work_on(self, job: _Job) -> None:
        if isinstance(job.work, list):
            try:
                self._accept(job.work, job.size, job.due)
            except StorageError as error:
                self.reports.add(error)
        elif (content := encode(job.work, self.reports)) is not None:
            with self._state:
                self._number(job.work.chunk, content)

    def _number(self, chunk: Chunk, content: bytes | Body) -> None:
        if self._ids.assign(chunk):
            self._chunks.append(ChunkRow(chunk.id, chunk.frames, content))
            self._pending_bytes += weight(content)

    def _accept(self, rows: list[Row], size: int, due: float) -> None:
        chunks = [(row, name, chunk) for row in rows for name, chunk in chunks_of(row) if chunk.id < 0]
        for row, name, chunk in chunks:
            if chunk.content is None:
                raise StorageError(f"episode {row['id'][1]} was not stored: {name!r} could not be encoded")
        values: list[SharedValue] = []
        if self.shared:
            taken = [taken_out(row, self.shared) for row in rows]
            rows, values = [row for row, _ in taken], [each for _, some in taken for each in some]
            size -= sum(weight(each.value) for each in values)
        if self._repeats:
            self._repeats.watch(rows, size)
        spilled = [entries.size for row in rows for _, entries in row.values() if type(entries) is Spilled]
        with self._state:
            for _, _, chunk in chunks:
                self._number(chunk, chunk.content or b"")
            for each in values:
                if self._ids.assign(each.chunk):
                    self._values.append(each)
                    size += each.value.size if isinstance(each.value, Spilled) else weight(each.value)
            self._rows.extend(rows)
            self._pending_bytes += size + sum(spilled)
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
                    self.reports.add(f"{error}; nothing is lost, but small files pile up until that works")
                resting_until = time.monotonic() + 60

    def _commit_pending(self) -> None:
        with self._state:
            chunks, values, rows = list(self._chunks), list(self._values), list(self._rows)
            upto, size = self._encoded, self._pending_bytes
            self._due = self._latest_due = math.inf
            self._attempts_begun += 1
        try:
            is_retry = self._failure is not None
            self._appender.append(chunks, list(map(resolved, rows)), is_retry, [resolved(each.row) for each in values])
        except (Misfit, DamagedJournal) as error:
            return self._give_up(error)
        except Exception as error:
            failure = StorageError(f"{error}. {len(rows)} episodes are kept in memory; flush() tries again")
            failure.__cause__ = error
            with self._state:
                if not self._failure and self._wanted <= self.committed:  # else `flush` reports it
                    self.reports.add(failure)
                    self._reported_failure = failure
                self._failure, self._last_failed = failure, self._attempts_begun
                self._due = min(self._due, time.monotonic() + max(self.flush_seconds, 1))
                self._state.notify_all()
            return
        self.on_commit([row["id"][1] for row in rows])
        with self._state:
            del self._chunks[: len(chunks)], self._values[: len(values)], self._rows[: len(rows)], rows, values
            self.reports.withdraw(self._reported_failure)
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
            for each in self._values:
                is_in_journal = each.episode == id and isinstance(each.value, Spilled)
                if each.chunk.id == id or (is_in_journal and not isinstance(error, Misfit)):
                    lost.add(each.chunk.id)
            for row in list(self._rows):  # Another episode may have the same frames or values.
                if row["id"][1] == id or any(chunk.id in lost for _, chunk in chunks_of(row)):
                    self._rows = [each for each in self._rows if each is not row]
                    own = row["id"][1]
                    cause = (
                        Misfit(own, error.problem)
                        if isinstance(error, Misfit)
                        else f"episode {own} was not stored: {error}"
                    )
                    self.reports.add(StorageError(str(cause)))
            self._chunks = [each for each in self._chunks if each.id not in lost]
            self._values = [each for each in self._values if each.chunk.id not in lost]
            self._ids.forget()
            self._due = 0
