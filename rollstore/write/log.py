"""A write-ahead log, for episodes that must be durable at once and come faster than commits can be made.

A call writes one record and syncs it. A thread commits a segment of records at a time, as one data file.
Episodes come as columns, so only those whose columns exist and need no checking can take this way.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from rollstore.schema.errors import StorageError
from rollstore.schema.field import BUILTIN, Spec
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.shared import shared_names
from rollstore.write import segments
from rollstore.write.logged import Episodes, stamped
from rollstore.write.pipeline import COMMIT_BYTES
from rollstore.write.segments import Mark, Segment
from rollstore.write.sink import Sink

QUIET_SECONDS = 0.2  # A segment is committed once nothing has come for this long, or a reader waits,
LAG_SECONDS = 2.0  # and at the latest at this age.
BACKLOG_BYTES = 2 * COMMIT_BYTES
_REST = 4  # Before that age, the thread rests this many times as long as its last commit took,
_LONGEST_REST = 0.3  # up to this many seconds.
_POLL_SECONDS = 0.02  # between looks for a reader
_RETRY_SECONDS = 1.0
_log = logging.getLogger("rollstore.serve")


class WriteAheadLog:
    def __init__(self, database: Database, home: Path, sink: Sink, specs: Sequence[Spec]) -> None:
        """sink: it gives the ids, and merges small files. specs: the columns that episodes may bring."""
        self._database, self._home, self._sink = database, home, sink
        self._specs = BUILTIN | {spec.name: spec for spec in specs}
        self._schema = pa.schema([spec.to_arrow() for spec in self._specs.values()])
        self._state = threading.Condition()
        self._writing = threading.Lock()  # held while a record is added, so that no segment is sealed meanwhile
        self._segments: deque[Segment] = deque()
        self._failure: StorageError | None = None  # of the last commit
        self._failures = 0
        self._is_closed = False
        self._rested = 0.0
        self.committed_id = -1  # The log's ids only rise, and those up to this one are committed.
        self.refresh()
        self._thread = threading.Thread(target=self._commit_segments, name="rollstore_commit_segments", daemon=True)
        self._thread.start()

    def refresh(self) -> None:
        """Learn which of the columns the store has, in just the type that they come in, and does not share."""
        rows = self._database.episodes.latest()
        stored = rows.specs
        fitting = (name for name, spec in self._specs.items() if name in stored and stored[name].same_type(spec))
        self._usable = {name for name in fitting if not stored[name].is_clock}.difference(shared_names(rows))

    def takes(self, episodes: Episodes) -> bool:
        return episodes.columns.keys() <= self._usable

    def write(self, episodes: Sequence[Episodes] = (), marks: Sequence[Mark] = ()) -> list[int]:
        """Make all or none durable, and return the episodes' ids. While commits fail, a full backlog refuses more."""
        with self._state:
            self._state.wait_for(lambda: self._failure or not self._is_full())
            if self._is_full():
                raise StorageError(str(self._failure))
        with self._writing, reported(f"write to {self._home}"):
            if self._is_closed:
                raise StorageError("the server is shutting down")
            ids = [self._sink.next_id() for each in episodes for _ in each.lengths]
            segment = self._open_segment()
            try:
                segment.write(list(map(stamped, episodes)), ids, marks)
            except BaseException:
                self._seal(segment)  # A record that follows one that may be torn could not be read.
                raise
            if segment.size >= COMMIT_BYTES:
                self._seal(segment)
            return ids

    def flush(self) -> None:
        """Return once all that is durable now is committed."""
        with self._state:
            if not self._segments:
                return
            failures, last = self._failures, self._segments[-1]
            self._seal(last)
            self._state.wait_for(lambda: last not in self._segments or self._failures > failures)
            if last in self._segments:
                raise StorageError(str(self._failure))

    def close(self) -> None:
        """What cannot be committed now is left for the next process that opens the store."""
        with self._writing, self._state:
            self._is_closed = True
            self._state.notify_all()
        self._thread.join()
        for segment in self._segments:
            segment.abandon()

    def _is_full(self) -> bool:
        return sum(segment.size for segment in self._segments) >= BACKLOG_BYTES

    def _seal(self, segment: Segment) -> None:
        with self._state:
            segment.is_sealed = True
            self._state.notify_all()

    def _open_segment(self) -> Segment:
        with self._state:
            if self._segments and not self._segments[-1].is_sealed:
                return self._segments[-1]
        self._database.confirm_identity()
        segment = Segment(self._home, self._schema)
        with self._state:
            self._segments.append(segment)
            self._state.notify_all()
        return segment

    def _next_due(self) -> Segment | None:
        """Wait for it. None once the log is closed and empty."""
        with self._state:
            self._state.wait_for(lambda: self._segments or self._is_closed)
            if not self._segments:
                return None
            segment = self._segments[0]
            while not (segment.is_sealed or self._is_closed):
                now = time.monotonic()
                if now >= segment.began + LAG_SECONDS:
                    break
                if now >= self._rested and (now >= segment.written + QUIET_SECONDS or segment.is_awaited):
                    break
                self._state.wait(_POLL_SECONDS)
            segment.is_sealed = True
        with self._writing:  # A record may be on its way into it.
            return segment

    def _commit_segments(self) -> None:
        while segment := self._next_due():
            began = time.monotonic()
            try:
                with reported(f"commit to {self._database.folder.uri}"):
                    self._commit(segment)
            except Exception as error:
                if not self._failure:
                    _log.error(f"{error}. The rollouts are safe in {self._home}, and wait there")
                with self._state:
                    self._failure, self._failures = StorageError(str(error)), self._failures + 1
                    self._state.notify_all()
                    if self._is_closed:
                        return
                    self._state.wait_for(lambda: self._is_closed, _RETRY_SECONDS)
            else:
                with self._state:
                    self._segments.popleft()
                    rest = min(_REST * (time.monotonic() - began), _LONGEST_REST)
                    self._failure, self._rested = None, time.monotonic() + rest
                    self._state.notify_all()
            del segment

    def _commit(self, segment: Segment) -> None:
        segments.commit(self._database, segment.contents, retry=self._failure is not None)
        if ids := segment.contents.ids:
            self.committed_id = ids[-1]
            self._sink.pipeline.tidy_soon()
        self.refresh()
        segment.remove()
