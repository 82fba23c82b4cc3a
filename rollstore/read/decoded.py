"""Decoded frames, kept in memory files that a sampler's process shares with its DataLoader's workers.

Each cohort of blocks has a `SharedFile`: a table of ranges of frames, a marker for each frame, and the frames.
Whoever first needs a frame writes it, and then its marker. Readers look at the marker first. All writers write the
same bytes, so they need not take turns, and one may be killed at any moment.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from rollstore.read.sharing import HEAD, Address, SharedFile, SharedFiles, keep_only, reach
from rollstore.schema.layout import merged, starts_of

OPEN_FILES = 64  # for when nobody reads what is drawn
# A table's row: the frames' column, the first one's number and the last one's plus one, and where the first one's
# marker and bytes lie. In a window's table the file's place in the window stands for the column.
OWNER, START, STOP, MARKERS, FRAMES = range(5)
_ROW_BYTES = 5 * 8
_IS_WRITTEN, _TABLE = HEAD, HEAD + 8  # the positions of a marker for any frame at all, and of the table


class Frames(Protocol):
    """A column whose frames are numbered end to end over its episodes."""

    bases: np.ndarray

    @property
    def identity(self) -> int: ...

    @property
    def frame_bytes(self) -> int: ...


def has(file: SharedFile, marker: int, count: int) -> bool:
    return file.read(marker, count) == b"\1" * count


def put(file: SharedFile, marker: int, position: int, frames: np.ndarray) -> None:
    file.write(position, frames.reshape(-1).view(np.uint8).data)
    file.write(marker, b"\1" * len(frames))
    file.write(_IS_WRITTEN, b"\1")


@dataclass(frozen=True)
class FrameWindow:
    """The files of the cohorts that a batch draws from. It holds none of them open."""

    addresses: tuple[Address, ...] = ()
    rows: tuple[int, ...] = ()  # of each file's table

    @contextmanager
    def in_use(self) -> Iterator[None]:
        keep_only(self.addresses)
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

    def open(self, owners: Iterable[int]) -> dict[int, SharedFile]:
        """Those of the files at these places that are still there."""
        return {owner: file for owner in owners if (file := reach(self.addresses[owner]))}


current: ContextVar[FrameWindow | None] = ContextVar("frame_window", default=None)


@lru_cache(4)
def _tables(window: FrameWindow) -> dict[int, np.ndarray]:
    """For each column, its ranges in all files, in order, without those that lie within another."""
    parts, owners = [np.zeros((0, 5), np.int64)], [np.zeros(0, np.int64)]
    for owner, file in window.open(range(len(window.addresses))).items():
        content = file.read(_TABLE, window.rows[owner] * _ROW_BYTES)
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
    file: SharedFile
    rows: int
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
        self._files = SharedFiles()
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
            self._window = FrameWindow(
                tuple(each.file.address for each in members), tuple(each.rows for each in members)
            )
        return self._window

    def _begin(self, plan: _Plan) -> _Cohort:
        content = (bytes(_TABLE - HEAD) + plan.table.tobytes()).ljust(plan.table[0, FRAMES] - HEAD, b"\0")
        return _Cohort(self._files.take(plan.size, content), len(plan.table), self._windows, self._windows)

    def _retire(self) -> None:
        """Batches are read long after they are drawn, and a little out of order.

        So a file stays until a reader has written to one that entered a whole window after it left.
        """
        for number, cohort in list(self._cohorts.items()):
            if cohort.last < self._windows:
                later = (other.file for other in self._cohorts.values() if other.first > cohort.last + 1)
                if len(self._cohorts) <= OPEN_FILES and not any(has(file, _IS_WRITTEN, 1) for file in later):
                    break
                del self._cohorts[number]

    def close(self) -> None:
        self._plans, self._cohorts, self._files = {}, {}, SharedFiles()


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
