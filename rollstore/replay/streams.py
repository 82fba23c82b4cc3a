"""Which episode follows which, so that a window can run on from one into the next."""

import numpy as np

from rollstore.read.pooled import grown
from rollstore.replay.pool import Pool
from rollstore.schema.compiled import kernel

BEFORE, AFTER, NONE = 0, 1, -1


@kernel
def _walk(
    links: np.ndarray,
    transitions: np.ndarray,
    held: np.ndarray,
    rows: np.ndarray,
    steps: np.ndarray,
    offsets: np.ndarray,
    found_rows: np.ndarray,
    found_steps: np.ndarray,
) -> None:
    for i in range(len(rows)):
        row, step, offset = rows[i], steps[i], 0
        for j in range(len(offsets)):
            step, offset = step + offsets[j] - offset, offsets[j]
            while step < 0 and links[row, BEFORE] != NONE and held[links[row, BEFORE]]:
                row = links[row, BEFORE]
                step += transitions[row]
            while step >= transitions[row] and links[row, AFTER] != NONE:
                step -= transitions[row]
                row = links[row, AFTER]
            found_rows[i, j], found_steps[i, j] = row, step if 0 <= step < transitions[row] else NONE


class Streams:
    """Each environment's episodes form a list. Those that came from the store form one too, in the order of arrival."""

    def __init__(self, pool: Pool) -> None:
        self.shifts = 0  # how often steps have moved within a stream
        self._pool = pool
        self._links, self._is_listed = np.zeros((0, 2), np.int64), np.zeros(0, bool)
        self._last_stored = NONE

    def begin(self, row: int, follows: int | None) -> None:
        """List one of the buffer's own episodes. follows: the id of its environment's last one, if there is any."""
        before = NONE if follows is None else self._pool.row_of.get(follows, NONE)
        if before == NONE or not self._is_listed[before] or self._links[before, AFTER] != NONE:
            before = self._last_stored  # That stream may be too short for a window by itself.
        self._append(before, row)

    def arrive(self, rows: np.ndarray) -> None:
        for row in rows.tolist():
            self._append(self._last_stored, row)
            self._last_stored = row

    def _append(self, before: int, row: int) -> None:
        if row >= len(self._links):
            size = len(self._pool.ids)
            self._links, self._is_listed = grown(self._links, size, NONE), grown(self._is_listed, size)
        self._links[row], self._is_listed[row] = (before, NONE), True
        if before != NONE:
            self._links[before, AFTER] = row
            self._last_stored = NONE if before == self._last_stored else self._last_stored

    def sweep(self) -> None:
        """Close the gaps of the episodes that have been deleted or have left the pool."""
        links = self._links
        for row in np.flatnonzero(self._is_listed & (self._pool.transitions[: len(links)] == 0)).tolist():
            before, after = links[row].tolist()
            if before != NONE:
                links[before, AFTER] = after
            if after != NONE:
                links[after, BEFORE] = before
            self._is_listed[row] = False
            self._last_stored = before if row == self._last_stored else self._last_stored

    def places(self, rows: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[B, T]`: the row and the step at each offset. The step is -1 beyond the ends of a stream."""
        shape, pool = (len(rows), len(offsets)), self._pool
        found = np.empty(shape, np.int64), np.empty(shape, np.int64)
        _walk(self._links, pool.transitions, pool.held, rows, steps, offsets, *found)
        return found
