"""Decoded frames, kept in memory files that a sampler's process shares with its DataLoader's workers.

Each cohort of blocks has a sparse file: a table of ranges of frames, a marker for each frame, and the frames.
Whoever first needs a frame writes it, and then its marker. Readers look at the marker first. All writers write the
same bytes and nothing is ever changed, so there is no lock, and a writer may be killed at any moment.
"""

import os
import secrets
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from rollstore import posix
from rollstore.schema.layout import starts_of

OPEN_FILES = 64  # for when nobody reads what is drawn
# A table's row: the frames' column, the first one's number and the last one's plus one, and where the first one's
# marker and bytes lie. In a window's table the file's place in the window stands for the column.
OWNER, START, STOP, MARKERS, FRAMES = range(5)
_ROW_BYTES = 5 * 8


class Frames(Protocol):
    """A column whose frames are numbered end to end over its episodes."""

    bases: np.ndarray

    @property
    def identity(self) -> int: ...

    @property
    def frame_bytes(self) -> int: ...


class Address(NamedTuple):
    """How to reach a cohort's file. The numbers can be used again, and the token cannot."""

    token: int
    process: int
    descriptor: int
    inode: int
    rows: int


class FrameFile:
    """It is closed when the last reference goes, and so never under a thread that reads it."""

    def __init__(self, file: BinaryIO) -> None:
        self.descriptor, self.close = file.fileno(), weakref.finalize(self, file.close)
        self.close.atexit = False
        _open.add(self)

    def has(self, marker: int, count: int) -> bool:
        return posix.read_at(self.descriptor, count, marker) == b"\1" * count

    def read(self, position: int, out: memoryview) -> bool:
        return posix.read_into(self.descriptor, [out], position) == len(out)

    def write(self, marker: int, position: int, frames: np.ndarray) -> None:
        posix.write_at(self.descriptor, frames.reshape(-1).view(np.uint8).data, position)
        posix.write_at(self.descriptor, b"\1" * len(frames), marker)


_open: weakref.WeakSet[FrameFile] = weakref.WeakSet()
_own: weakref.WeakValueDictionary[int, FrameFile] = weakref.WeakValueDictionary()  # those made here, by token


def _close_inherited() -> None:
    """A worker would else hold on to the memory of every cohort that was open when it began."""
    _own.clear()
    for file in list(_open):
        file.close()


posix.after_fork(_close_inherited)


def _reach(address: Address) -> FrameFile | None:
    if address.process == os.getpid():
        return _own.get(address.token)
    try:
        return FrameFile(posix.file_of(address.process, address.descriptor, address.inode))
    except OSError:
        return None


@dataclass(frozen=True)
class FrameWindow:
    """The files of the cohorts that a batch draws from. It holds none of them open."""

    addresses: tuple[Address, ...] = ()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        previous = current.set(self)
        try:
            yield
        finally:
            current.reset(previous)

    def find(self, column: Frames, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these frames lie in a range, and for each of those its row of the table."""
        table = _tables(self).get(column.identity)
        if table is None:
            return np.zeros(len(numbers), bool), np.zeros((0, 5), np.int64)
        rows = table[np.searchsorted(table[:, START], numbers, "right") - 1]
        is_inside = (rows[:, START] <= numbers) & (numbers < rows[:, STOP])
        return is_inside, rows[is_inside]

    def open(self, owners: Iterable[int]) -> dict[int, FrameFile]:
        """Those of the files at these places that are still there."""
        return {owner: file for owner in owners if (file := _reach(self.addresses[owner]))}


current: ContextVar[FrameWindow | None] = ContextVar("frame_window", default=None)


@lru_cache(4)
def _tables(window: FrameWindow) -> dict[int, np.ndarray]:
    """For each column, its ranges in all files, in order, without those that lie within another."""
    parts, owners = [np.zeros((0, 5), np.int64)], [np.zeros(0, np.int64)]
    for owner, file in window.open(range(len(window.addresses))).items():
        content = posix.read_at(file.descriptor, window.addresses[owner].rows * _ROW_BYTES, 0)
        parts.append(np.frombuffer(content, np.int64).reshape(-1, 5))
        owners.append(np.full(len(parts[-1]), owner))
    rows, tables = np.concatenate(parts), {}
    columns, rows[:, OWNER] = rows[:, OWNER].copy(), np.concatenate(owners)
    for column in np.unique(columns).tolist():
        table = rows[columns == column]
        table = table[np.argsort(table[:, START], kind="stable")]
        tables[column] = np.asfortranarray(table[np.diff(np.maximum.accumulate(table[:, STOP]), prepend=0) > 0])
    return tables


@dataclass
class _Cohort:
    file: FrameFile
    address: Address
    first: int | None = None  # the numbers of the first and the last window that it was in
    last: int | None = None

    def is_written(self) -> bool:
        return self.file.close.alive and os.fstat(self.file.descriptor).st_size > self.address.rows * _ROW_BYTES


class FrameFiles:
    """The files of one pass of a sampler."""

    def __init__(self) -> None:
        self._cohorts: dict[int, _Cohort] = {}
        self._members: tuple[int, ...] = ()
        self._window, self._windows = FrameWindow(), 0

    def add(self, cohort: int, needs: Iterable[tuple[Frames, np.ndarray, np.ndarray, np.ndarray]]) -> None:
        """needs: columns, each with episodes and the starts and stops of runs of their entries, which may overlap."""
        table = _table(needs)
        with suppress(OSError):  # Without a file, frames are decoded for each batch.
            if len(table):
                file = FrameFile(posix.memory_file())
                posix.write_at(file.descriptor, table.tobytes(), 0)
                inode = os.fstat(file.descriptor).st_ino
                address = Address(secrets.randbits(63), os.getpid(), file.descriptor, inode, len(table))
                _own[address.token], self._cohorts[cohort] = file, _Cohort(file, address)

    def window(self, cohorts: Sequence[int]) -> FrameWindow:
        """Call it for each draw, since it also closes the files that are done with."""
        if tuple(cohorts) != self._members:
            self._members, self._windows = tuple(cohorts), self._windows + 1
            members = [self._cohorts[cohort] for cohort in cohorts if cohort in self._cohorts]
            for member in members:
                member.first, member.last = member.first or self._windows, self._windows
            self._window = FrameWindow(tuple(member.address for member in members))
        self._close_finished()
        return self._window

    def _close_finished(self) -> None:
        """Batches are read long after they are drawn, and a little out of order.

        So a file stays until a reader has written to one that entered a whole window after it left.
        """
        for number, cohort in list(self._cohorts.items()):
            if cohort.last and cohort.last < self._windows:
                later = (other for other in self._cohorts.values() if (other.first or 0) > cohort.last + 1)
                if len(self._cohorts) <= OPEN_FILES and not any(other.is_written() for other in later):
                    break
                del self._cohorts[number]

    def close(self) -> None:
        self._cohorts.clear()


def _table(needs: Iterable[tuple[Frames, np.ndarray, np.ndarray, np.ndarray]]) -> np.ndarray:
    runs: dict[tuple[int, int], list[np.ndarray]] = {}
    for column, episodes, starts, stops in needs:
        numbers = np.stack([starts, stops], 1).astype(np.int64) + column.bases[episodes, None]
        runs.setdefault((column.identity, column.frame_bytes), []).append(numbers)
    rows = [(*key, *run) for key, parts in runs.items() for run in merged(np.concatenate(parts)).tolist()]
    identities, sizes, starts, stops = np.array(rows, np.int64).reshape(-1, 4).T
    markers = len(rows) * _ROW_BYTES + starts_of(stops - starts)
    frames = markers[-1] + starts_of((stops - starts) * sizes)
    return np.stack([identities, starts, stops, markers[:-1], frames[:-1]], 1)


def merged(runs: np.ndarray) -> np.ndarray:
    """`[n, 2]` starts and stops, in order, with those that overlap or touch made one, and none empty."""
    runs = runs[runs[:, 0] < runs[:, 1]]
    starts, stops = np.sort(runs[:, 0]), np.sort(runs[:, 1])
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    return np.stack([np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])], 1)
