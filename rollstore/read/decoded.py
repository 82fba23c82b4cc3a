"""Decoded frames, kept in memory files that a sampler's process shares with its DataLoader's workers.

Each cohort of blocks has a file: a token, a table of ranges of frames, a marker for each frame, and the frames.
Whoever first needs a frame writes it, and then its marker. Readers look at the marker first. All writers write the
same bytes, so they need not take turns, and one may be killed at any moment.

Fresh pages cost about as much as decoding, so a file that is done with serves a later cohort, under a new token.
Other processes hold a shared lock on a file during a batch, and it changes hands only when none is held.
"""

import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from rollstore import posix
from rollstore.schema.layout import merged, starts_of

OPEN_FILES = 64  # for when nobody reads what is drawn
# A table's row: the frames' column, the first one's number and the last one's plus one, and where the first one's
# marker and bytes lie. In a window's table the file's place in the window stands for the column.
OWNER, START, STOP, MARKERS, FRAMES = range(5)
_ROW_BYTES = 5 * 8
_TOKEN_BYTES = 15  # After it comes a byte that says whether any frame has been written.
_TABLE = _TOKEN_BYTES + 1


class Frames(Protocol):
    """A column whose frames are numbered end to end over its episodes."""

    bases: np.ndarray

    @property
    def identity(self) -> int: ...

    @property
    def frame_bytes(self) -> int: ...


class Address(NamedTuple):
    """How to reach a cohort's file. The numbers can be used again, and the token cannot."""

    token: bytes
    process: int
    descriptor: int
    inode: int
    rows: int
    size: int


class _Mapped:
    """It is closed when the last reference goes, and so never under a thread that reads it."""

    def __init__(self, file: BinaryIO, room: int) -> None:
        with ExitStack() as stack:
            self.descriptor, self.room = stack.enter_context(file).fileno(), room
            self.base = posix.map_shared(self.descriptor, room)
            stack.callback(posix.unmap, self.base, room)
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.close.atexit = False
        _open.add(self)


class FrameFile:
    """A file for as long as it is one cohort's. `base` is the address of its map."""

    def __init__(self, mapped: _Mapped) -> None:
        self._mapped, self.base = mapped, mapped.base

    def read(self, position: int, size: int) -> bytes:
        return posix.read_at(self._mapped.descriptor, size, position) if self._mapped.close.alive else b""

    def has(self, marker: int, count: int) -> bool:
        return self.read(marker, count) == b"\1" * count

    def write(self, marker: int, position: int, frames: np.ndarray) -> None:
        posix.write_at(self._mapped.descriptor, frames.reshape(-1).view(np.uint8).data, position)
        posix.write_at(self._mapped.descriptor, b"\1" * len(frames), marker)
        posix.write_at(self._mapped.descriptor, b"\1", _TOKEN_BYTES)


_open: weakref.WeakSet[_Mapped] = weakref.WeakSet()
_own: weakref.WeakValueDictionary[bytes, FrameFile] = weakref.WeakValueDictionary()  # those made here, by token


def _close_inherited() -> None:
    """A worker would else hold on to the memory of every cohort that was open when it began."""
    _own.clear()
    for mapped in list(_open):
        mapped.close()


posix.after_fork(_close_inherited)


def _reach(address: Address) -> FrameFile | None:
    if address.process == os.getpid():
        return _own.get(address.token)
    with suppress(OSError):
        mapped = _Mapped(posix.file_of(address.process, address.descriptor, address.inode), address.size)
        file = FrameFile(mapped)
        if posix.lock(mapped.descriptor, shared=True, wait=False) and file.read(0, _TOKEN_BYTES) == address.token:
            return file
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
        content = file.read(_TABLE, window.addresses[owner].rows * _ROW_BYTES)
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
    first: int  # the numbers of the first and the last window that it was in
    last: int


class _Plan(NamedTuple):
    table: np.ndarray
    size: int


Needs = Iterable[tuple[Frames, np.ndarray, np.ndarray, np.ndarray]]


class FrameFiles:
    """The files of one pass of a sampler."""

    def __init__(self) -> None:
        self._plans: dict[int, _Plan] = {}
        self._cohorts: dict[int, _Cohort] = {}
        self._spare: deque[_Mapped] = deque()
        self._members: tuple[int, ...] = ()
        self._window, self._windows = FrameWindow(), 0

    def add(self, cohort: int, needs: Needs) -> None:
        """needs: columns, each with episodes and the starts and stops of runs of their entries, which may overlap."""
        if len((plan := _plan(needs)).table):
            self._plans[cohort] = plan

    def window(self, cohorts: Sequence[int]) -> FrameWindow:
        """Call it for each draw, since it also lets go of the files that are done with."""
        self._retire()
        if tuple(cohorts) != self._members:
            self._members, self._windows = tuple(cohorts), self._windows + 1
            for cohort in self._plans.keys() & cohorts:
                with suppress(OSError):  # Without a file, frames are decoded for each batch.
                    self._cohorts[cohort] = self._begin(self._plans.pop(cohort))
            members = [self._cohorts[cohort] for cohort in cohorts if cohort in self._cohorts]
            for member in members:
                member.last = self._windows
            self._window = FrameWindow(tuple(member.address for member in members))
        return self._window

    def _begin(self, plan: _Plan) -> _Cohort:
        mapped, token = self._vacant(plan.size), os.urandom(_TOKEN_BYTES)
        head = token + b"\0" + plan.table.tobytes()
        posix.write_at(mapped.descriptor, head.ljust(plan.table[0, FRAMES], b"\0"), 0)
        os.ftruncate(mapped.descriptor, plan.size)
        posix.unlock(mapped.descriptor)
        file = _own[token] = FrameFile(mapped)
        weakref.finalize(file, self._spare.append, mapped).atexit = False
        inode = os.fstat(mapped.descriptor).st_ino
        address = Address(token, os.getpid(), mapped.descriptor, inode, len(plan.table), plan.size)
        return _Cohort(file, address, self._windows, self._windows)

    def _vacant(self, size: int) -> _Mapped:
        """A file that no other process uses, or can until it is unlocked."""
        while self._spare:
            mapped = self._spare.popleft()
            if mapped.close.alive and size <= mapped.room and posix.lock(mapped.descriptor, wait=False):
                return mapped
        return _Mapped(posix.memory_file(), 2 * size)

    def _retire(self) -> None:
        """Batches are read long after they are drawn, and a little out of order.

        So a file stays until a reader has written to one that entered a whole window after it left.
        """
        for number, cohort in list(self._cohorts.items()):
            if cohort.last < self._windows:
                later = (other.file for other in self._cohorts.values() if other.first > cohort.last + 1)
                if len(self._cohorts) <= OPEN_FILES and not any(file.has(_TOKEN_BYTES, 1) for file in later):
                    break
                del self._cohorts[number]

    def close(self) -> None:
        self._plans, self._cohorts, self._spare = {}, {}, deque()


def _plan(needs: Needs) -> _Plan:
    runs: dict[tuple[int, int], list[np.ndarray]] = {}
    for column, episodes, starts, stops in needs:
        numbers = np.stack([starts, stops], 1).astype(np.int64) + column.bases[episodes, None]
        runs.setdefault((column.identity, column.frame_bytes), []).append(numbers)
    rows = [(*key, *run) for key, parts in runs.items() for run in merged(np.concatenate(parts)).tolist()]
    identities, sizes, starts, stops = np.array(rows, np.int64).reshape(-1, 4).T
    markers = _TABLE + len(rows) * _ROW_BYTES + starts_of(stops - starts)
    frames = -(-markers[-1] // 64) * 64 + starts_of((stops - starts) * sizes)  # Aligned copies are faster.
    return _Plan(np.stack([identities, starts, stops, markers[:-1], frames[:-1]], 1), int(frames[-1]))
