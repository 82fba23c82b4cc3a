"""The writer's threads: one encodes frames, one commits in groups, and one tidies the tables."""

import hashlib
import threading
import time
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rollstore import codecs
from rollstore.schema.errors import InputError, RollstoreError, StorageError
from rollstore.schema.field import Spec
from rollstore.storage.appender import Appender, ChunkRow
from rollstore.storage.widening import Misfit

ENCODE_BACKLOG = 48 << 20
COMMIT_BYTES = 32 << 20
# A digest is forgotten after an hour, because its chunk cannot be collected until then.
DIGESTS_KEPT, DIGEST_SECONDS = 200_000, 3600


@dataclass(eq=False)
class Chunk:
    """A row of `media` to be. The encoder gives it its id."""

    frames: int
    id: int = -1


class Clip(NamedTuple):
    chunk: Chunk
    first: int
    frames: int


@dataclass
class Clips:
    """An image field's frames, already handed to the pipeline."""

    codec: str
    shape: tuple[int, ...]
    parts: list[Clip] = field(default_factory=list)
    dtype: str = "uint8"
    ragged: bool = False

    def __len__(self) -> int:
        return sum(clip.frames for clip in self.parts)


Row = dict[str, tuple[Spec, Any]]


class _Frames(NamedTuple):
    chunk: Chunk
    content: np.ndarray | list[np.ndarray] | bytes
    spec: Spec | None
    quality: int | None


class Pipeline:
    """Work passes through the first two threads in order, so an episode is never committed before its frames.

    What a failed commit held stays pending and is tried again.
    """

    def __init__(self, appender: Appender, flush_seconds: float) -> None:
        self._appender = appender
        self._flush_seconds = flush_seconds
        self._state = threading.Condition()
        self._jobs: deque[tuple[_Frames | list[Row], int]] = deque()
        self._chunks: list[ChunkRow] = []
        self._rows: list[Row] = []
        self._queued_bytes = self._pending_bytes = 0
        self._due = float("inf")
        # Jobs are numbered as they arrive. These count how many have reached each stage.
        self.given = self._encoded = self._wanted = self.committed = 0
        self._attempts_begun = self._last_failed = 0
        self._failure: RollstoreError | None = None
        self._death: StorageError | None = None  # why a thread that episodes pass through has ended
        self._can_commit = True
        self._reported_failure: RollstoreError | None = None
        self._reports: deque[RollstoreError | str] = deque()
        self._advised: set[str] = set()
        self._digests: OrderedDict[bytes, tuple[int, float]] = OrderedDict()
        self._live: weakref.WeakSet[Chunk] = weakref.WeakSet()
        self._next_chunk = self._appender.first_chunk
        self._stopping = False
        self.commits = 0
        self._threads = [
            threading.Thread(target=self._run, args=(work,), name=f"rollstore{work.__name__}", daemon=True)
            for work in (self._encode_jobs, self._commit_groups, self._tidy_tables)
        ]
        for thread in self._threads:
            thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        """Whoever waits for a thread must learn of its end."""
        try:
            work()
        except BaseException as error:
            death = StorageError(f"a background thread of the writer has died of {error!r}; open a new writer")
            death.__cause__ = error
            with self._state:
                if work == self._tidy_tables:  # Episodes are still committed.
                    self._reports.append(death)
                else:
                    self._death = self._death or death
                    self._can_commit &= work != self._commit_groups
                self._state.notify_all()

    def _report(self, report: RollstoreError | str) -> None:
        with self._state:
            self._reports.append(report)

    def frames(self, spec: Spec, frames: np.ndarray | list[np.ndarray], quality: int | None) -> Clip:
        """Take over `frames` and encode them as one chunk."""
        chunk = Chunk(len(frames))
        self._give(_Frames(chunk, frames, spec, quality), _weight(frames))
        return Clip(chunk, 0, len(frames))

    def file(self, content: bytes, frames: int = 1) -> Chunk:
        """Store a chunk that is already encoded."""
        chunk = Chunk(frames)
        self._give(_Frames(chunk, content, None, None), len(content))
        return chunk

    def episodes(self, rows: list[Row]) -> None:
        """These episodes are committed together."""
        self._give(rows, sum(_weight(entries) for row in rows for _, entries in row.values()))

    def _give(self, job: _Frames | list[Row], size: int) -> None:
        with self._state:
            self._state.wait_for(lambda: self._queued_bytes < ENCODE_BACKLOG or self._stopping or self._death)
            if self._death:
                raise self._death
            if self._stopping:
                raise InputError("the writer is closed")
            self._jobs.append((job, size))
            self._queued_bytes += size
            self.given += 1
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
        """Return once the first `upto` jobs, or all so far, are committed."""
        with self._state:
            wanted = self.given if upto is None else upto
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
            self._digests.clear()
            floor = self._floor()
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
                self._state.wait_for(lambda: self._jobs or self._stopping)
                self._state.wait_for(lambda: self._pending_bytes < 2 * COMMIT_BYTES or self._failure or self._stopping)
                if self._stopping:
                    return
                job, size = self._jobs.popleft()
            try:
                if isinstance(job, _Frames):
                    self._encode(job)
                else:
                    self._accept(job, size)
            except RollstoreError as error:
                self._report(error)
            except Exception as error:
                self._report(StorageError(f"cannot encode frames: {error}"))
            del job
            with self._state:
                self._queued_bytes -= size
                self._encoded += 1
                if self._pending_bytes >= COMMIT_BYTES and not self._failure:
                    self._due = 0
                self._state.notify_all()

    def _encode(self, job: _Frames) -> None:
        content = job.content
        if not isinstance(content, bytes):
            assert job.spec
            raw, content = content, codecs.codec(job.spec.codec).encode(content, job.quality)
            if isinstance(raw, np.ndarray) and job.spec.format_version == 1:
                self._advise(job.spec, raw, len(content))
        digest = hashlib.sha256(content).digest()
        with self._state:
            if digest not in self._digests:
                self._digests[digest] = self._next_chunk, time.monotonic()
                self._chunks.append(ChunkRow(self._next_chunk, job.chunk.frames, content))
                self._next_chunk += 1
                self._pending_bytes += len(content)
            job.chunk.id = self._digests[digest][0]
            self._live.add(job.chunk)

    def _advise(self, spec: Spec, raw: np.ndarray, size: int) -> None:
        is_large = size > max(raw.nbytes / 3, 20_000 * len(raw))
        if spec.codec == "lossless" and is_large and spec.name not in self._advised:
            self._advised.add(spec.name)
            self._report(
                f"{spec.label} takes {size // len(raw):,} bytes a frame without loss. For camera frames, "
                "Field(codec='jpeg') is about ten times smaller, and Field(codec='video') smaller still"
            )

    def _accept(self, rows: list[Row], size: int) -> None:
        for row in rows:
            for name, (_, entries) in row.items():
                if isinstance(entries, Clips) and any(clip.chunk.id < 0 for clip in entries.parts):
                    raise StorageError(f"episode {row['id'][1]} was not stored: {name!r} could not be encoded")
        with self._state:
            self._rows.extend(rows)
            self._pending_bytes += size
            self._due = min(self._due, time.monotonic() + self._flush_seconds)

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
                    self._report(f"{error}; nothing is lost, but small files pile up until that works")
                resting_until = time.monotonic() + 60

    def _commit_pending(self) -> None:
        with self._state:
            chunks, rows = list(self._chunks), list(self._rows)
            upto, size, self._due = self._encoded, self._pending_bytes, float("inf")
            self._attempts_begun += 1
        try:
            self._appender.append(chunks, [_resolved(row) for row in rows], retry=self._failure is not None)
        except Misfit as error:  # It would never fit, and must not hold up the other episodes.
            with self._state:
                self._rows = [row for row in self._rows if row["id"][1] != error.episode]
                self._reports.append(StorageError(str(error)))
                self._due = 0
            return
        except Exception as error:
            failure = StorageError(f"{error}. {len(rows)} episodes are kept in memory; flush() tries again")
            failure.__cause__ = error
            with self._state:
                if not self._failure and self._wanted <= self.committed:  # else `flush` reports it
                    self._reports.append(failure)
                    self._reported_failure = failure
                self._failure, self._last_failed = failure, self._attempts_begun
                self._due = min(self._due, time.monotonic() + max(self._flush_seconds, 1))
                self._state.notify_all()
            return
        with self._state:
            del self._chunks[: len(chunks)], self._rows[: len(rows)], rows
            if self._failure:  # made good, so no longer worth reporting
                self._reports = deque(each for each in self._reports if each is not self._reported_failure)
            self._reported_failure = None
            self._pending_bytes -= size
            self.committed, self._failure = upto, None
            self.commits += 1
            if self._pending_bytes < COMMIT_BYTES and self._wanted <= upto:
                self._due = time.monotonic() + self._flush_seconds if self._rows else float("inf")
            self._appender.next_floor = self._floor()
            self._state.notify_all()

    def _floor(self) -> int:
        """The first chunk that an episode of this writer may yet refer to."""
        digests, expired = self._digests, time.monotonic() - DIGEST_SECONDS
        while digests and (len(digests) > DIGESTS_KEPT or next(iter(digests.values()))[1] < expired):
            digests.popitem(last=False)
        oldest = next(iter(digests.values()))[0] if digests else self._next_chunk
        return min([oldest, *(chunk.id for chunk in self._live)])


def _weight(entries: Any) -> int:
    """Roughly the memory that a value takes while it waits."""
    if isinstance(entries, list):
        return sum(map(_weight, entries))
    return 100 + (len(entries) if isinstance(entries, str) else getattr(entries, "nbytes", 0))


def _resolved(row: Row) -> Row:
    """The row with its clips as references: chunk id, first frame, count."""
    clips = {name: value for name, value in row.items() if value[0].is_image}
    for name, (spec, entries) in clips.items():
        references = [(clip.chunk.id, clip.first, clip.frames) for clip in entries.parts]
        clips[name] = spec, np.array(references, np.int64).reshape(-1, 3)
    return row | clips if clips else row
