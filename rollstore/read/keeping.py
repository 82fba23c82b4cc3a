"""Filling a batch from the files of `decoded`, after decoding into them what they lack."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from rollstore.read import threads
from rollstore.read.decoded import FRAMES, MARKERS, OWNER, START, STOP, Frames, FrameWindow, has, put
from rollstore.read.sharing import SharedFile
from rollstore.schema.errors import StorageError

_TASK_BYTES = 2 << 20  # Copies are shared among threads in parts of about this size.


class Stretch(NamedTuple):
    """Consecutive frames that are best decoded together."""

    start: int
    stop: int
    decode: Callable[[], np.ndarray]


class Decodable(Frames, Protocol):
    def stretches(self, numbers: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> dict[int, Stretch]: ...

    def is_heavy(self, frames: int, tasks: int) -> bool: ...


def fill(window: FrameWindow, column: Decodable, numbers: np.ndarray, slots: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Put the frames with these numbers into these slots of `out`. Returns the slots that are left to the caller."""
    from rollstore.read.kernels import copy_each  # numba takes a second to load

    is_kept, rows = window.find(column, numbers)
    files, size = window.open(set(rows[:, OWNER].tolist())), column.frame_bytes
    bases = np.array([files[owner].base if owner in files else 0 for owner in range(len(window.addresses))], np.int64)
    is_kept[is_kept] = is_open = bases[rows[:, OWNER]] != 0
    rows, numbers, kept = rows[is_open], numbers[is_kept], slots[is_kept]
    base, within = bases[rows[:, OWNER]], numbers - rows[:, START]
    markers, sources = base + rows[:, MARKERS] + within, base + rows[:, FRAMES] + within * size
    targets = out.ctypes.data + kept * size

    def marked() -> np.ndarray:
        is_marked = np.empty(len(markers), bool)
        copy_each(is_marked.ctypes.data + np.arange(len(markers)), markers, 1)
        return is_marked

    def copies(is_chosen: np.ndarray) -> list[Callable[[], object]]:
        chosen, step = np.flatnonzero(is_chosen), max(1, _TASK_BYTES // size)
        parts = (chosen[at : at + step] for at in range(0, len(chosen), step))
        return [partial(copy_each, targets[part], sources[part], size) for part in parts]

    was_there = is_there = marked()
    ready = copies(was_there)
    if not was_there.all():
        tasks, frames = _decodings(column, numbers[~was_there], rows[~was_there], files)
        if column.is_heavy(frames, len(tasks)):
            threads.run_all(tasks + ready, True)
        else:  # Light tasks hold the GIL, so they are one thread's, while the others copy.
            threads.run_all([partial(threads.run_all, tasks, False), *ready], len(ready) > 1)
        is_there = marked()
        ready = copies(is_there & ~was_there)
    threads.run_all(ready, True)
    return np.concatenate([slots[~is_kept], kept[~is_there]])


def _decodings(
    column: Decodable, numbers: np.ndarray, rows: np.ndarray, files: dict[int, SharedFile]
) -> tuple[list[Callable[[], object]], int]:
    """The tasks that put these frames and their neighbours into the files, and how many frames those are."""
    tasks, frames = list[Callable[[], object]](), 0
    for at, stretch in column.stretches(numbers, rows[:, START], rows[:, STOP]).items():
        owner, start, _, marker, position = rows[at].tolist()
        skipped, frames = stretch.start - start, frames + stretch.stop - stretch.start
        tasks.append(partial(_keep, stretch, files[owner], marker + skipped, position + skipped * column.frame_bytes))
    return tasks, frames


def _keep(stretch: Stretch, file: SharedFile, marker: int, position: int) -> None:
    """What fails here is decoded frame by frame, so damage stops only the batches that ask for it."""
    with suppress(StorageError, OSError):
        if not has(file, marker, stretch.stop - stretch.start):  # Another worker may have done it by now.
            put(file, marker, position, stretch.decode())
