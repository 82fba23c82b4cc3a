"""A write-ahead log, for episodes that must be durable at once and come faster than commits can be made.

A call writes one record and syncs it. A thread commits a segment of records at a time, as one data file.
Episodes come as columns, so only those whose columns exist and need no checking can take this way.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollstore.schema.errors import StorageError
from rollstore.schema.field import BUILTIN, Spec
from rollstore.schema.layout import starts_of
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.shared import shared_names
from rollstore.write import segments
from rollstore.write.pipeline import COMMIT_BYTES
from rollstore.write.segments import Encoded, Mark, Segment
from rollstore.write.sink import Sink

QUIET_SECONDS = 0.03  # A segment is committed once nothing has come for this long,
LAG_SECONDS = 0.4  # and at the latest at this age.
BACKLOG_BYTES = 2 * COMMIT_BYTES
_REST = 4  # Within that age, the thread rests this many times as long as its last commit took.
_RETRY_SECONDS = 1.0
_log = logging.getLogger("rollstore.serve")


class Episodes(NamedTuple):
    """columns: a list with a value for each episode, or for a step field one array with their entries end to end."""

    lengths: list[int]
    columns: dict[str, Any]


class WriteAheadLog:
    def __init__(self, database: Database, home: Path, sink: Sink, specs: Sequence[Spec]) -> None:
        """sink: it gives the ids, and merges small files. specs: the columns that episodes may bring."""
        self._database, self._home, self._sink = database, home, sink
        self._specs = BUILTIN | {spec.name: spec for spec in specs}
        self._fields = {name: spec.to_arrow() for name, spec in self._specs.items()}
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

    def encoded(self, episodes: Sequence[Episodes]) -> Encoded:
        """What `write` takes. This part never waits."""
        alike: dict[frozenset[str], tuple[list[Episodes], list[int]]] = {}
        count = 0
        for each in episodes:
            parts, places = alike.setdefault(frozenset(each.columns), ([], []))
            parts.append(each)
            places += range(count, count := count + len(each.lengths))
        tables = [_table(parts, self._fields) for parts, _ in alike.values()]
        table = segments.joined(tables) if len(tables) > 1 else tables[0]
        return Encoded.of(table, [at for _, places in alike.values() for at in places])

    def write(self, episodes: Encoded | None = None, marks: Sequence[Mark] = ()) -> list[int]:
        """Make all or none durable, and return the episodes' ids. While commits fail, a full backlog refuses more."""
        with self._state:
            self._state.wait_for(lambda: self._failure or not self._is_full())
            if self._is_full():
                raise StorageError(str(self._failure))
        with self._writing, reported(f"write to {self._home}"):
            if self._is_closed:
                raise StorageError("the server is shutting down")
            order = episodes.order if episodes else []
            ids = [self._sink.next_id() for _ in order]
            segment = self._open_segment()
            try:
                segment.write(episodes, [ids[at] for at in order], marks)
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
        segment = Segment(self._home)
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
                due = min(max(segment.written + QUIET_SECONDS, self._rested), segment.began + LAG_SECONDS)
                if due <= time.monotonic():
                    break
                self._state.wait(due - time.monotonic())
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
                    self._failure, self._rested = None, time.monotonic() + _REST * (time.monotonic() - began)
                    self._state.notify_all()
            del segment

    def _commit(self, segment: Segment) -> None:
        segments.commit(self._database, segment.tables, segment.ids, segment.marks, retry=self._failure is not None)
        if segment.tables:
            self.committed_id = max(segment.ids)
            self._sink.pipeline.tidy_soon()
        self.refresh()
        segment.remove()


def _table(parts: Sequence[Episodes], fields: Mapping[str, pa.Field]) -> pa.Table:
    """Episodes that have the same columns, with those that every episode has."""
    lengths = np.array([length for part in parts for length in part.lengths], np.int64)
    offsets, unset = pa.array(starts_of(lengths)), pa.array(np.zeros(len(lengths), bool))
    now = pa.array(np.full(len(lengths), time.time_ns() // 1000), fields["created_at"].type)
    arrays = {"length": pa.array(lengths), "terminated": unset, "truncated": unset, "created_at": now}
    for name, first in parts[0].columns.items():
        values = [part.columns[name] for part in parts]
        if isinstance(first, np.ndarray):
            entries = np.concatenate(values).view(np.uint8 if first.dtype == bool else first.dtype)
            arrays[name] = pa.LargeListArray.from_arrays(offsets, pa.array(entries))
        else:
            arrays[name] = pa.array(list(itertools.chain.from_iterable(values)), fields[name].type, from_pandas=False)
    return pa.Table.from_arrays(list(arrays.values()), schema=pa.schema([fields[name] for name in arrays]))
