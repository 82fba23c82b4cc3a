"""Filling a batch from the files of `decoded`, after decoding into them what they lack."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from rollstore.read import threads
from rollstore.read.decoded import FRAMES, MARKERS, OWNER, START, STOP, FrameFile, Frames, FrameWindow
from rollstore.schema.errors import StorageError

_THREAD_BYTES = 256 << 10  # Below this much for each copy, handing them to threads costs more than it saves.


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
    is_inside, rows = window.find(column, numbers)
    if not len(rows):
        return slots
    numbers, inside, size = numbers[is_inside], slots[is_inside], column.frame_bytes
    files, within = window.open(set(rows[:, OWNER].tolist())), numbers - rows[:, START]
    owners, markers, positions = rows[:, OWNER], rows[:, MARKERS] + within, rows[:, FRAMES] + within * size
    # Frames that follow each other both in a file and in the batch are one copy.
    is_next = (inside[1:] - inside[:-1] == 1) & (markers[1:] - markers[:-1] == 1) & (owners[1:] == owners[:-1])
    edges = np.flatnonzero(np.concatenate([[True], ~is_next, [True]]))
    firsts, counts = edges[:-1], edges[1:] - edges[:-1]
    runs = np.stack([owners[firsts], markers[firsts], positions[firsts], inside[firsts], counts], 1).tolist()
    content, is_done = out.reshape(-1).view(np.uint8).data, [False] * len(runs)

    def copy(run: int) -> None:
        owner, marker, position, slot, count = runs[run]
        if (file := files.get(owner)) and file.has(marker, count):
            is_done[run] = file.read(position, content[slot * size : (slot + count) * size])

    is_large = len(rows) * size >= len(runs) * _THREAD_BYTES
    threads.run_all([partial(copy, run) for run in range(len(runs))], is_large)
    lacking = [run for run, done in enumerate(is_done) if not done and runs[run][0] in files]
    if lacking:
        missed = [at for run in lacking for at in range(edges[run], edges[run + 1])]
        missed = [at for at in missed if not files[owners[at]].has(markers[at], 1)]
        tasks, frames, some = [], 0, rows[missed]
        for at, stretch in column.stretches(numbers[missed], some[:, START], some[:, STOP]).items():
            owner, start, _, marker, position = some[at].tolist()
            skipped, frames = stretch.start - start, frames + stretch.stop - stretch.start
            tasks.append(partial(_keep, stretch, files[owner], marker + skipped, position + skipped * size))
        threads.run_all(tasks, column.is_heavy(frames, len(tasks)))
        threads.run_all([partial(copy, run) for run in lacking], is_large)
    return (
        slots[:0]
        if len(rows) == len(slots) and all(is_done)
        else np.setdiff1d(slots, inside[np.repeat(is_done, counts)])
    )


def _keep(stretch: Stretch, file: FrameFile, marker: int, position: int) -> None:
    """What fails here is decoded frame by frame, so damage stops only the batches that ask for it."""
    with suppress(StorageError, OSError):
        if not file.has(marker, stretch.stop - stretch.start):  # Another worker may have done it by now.
            file.write(marker, position, stretch.decode())
