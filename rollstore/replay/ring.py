"""The steps that can be drawn: a ring of slots, in which a new step takes the place of the oldest."""

import numpy as np

from rollstore.schema.compiled import kernel

ID, STEP, ROW, EARLIER = range(4)


@kernel
def _bucket(episode: int, step: int, buckets: int) -> int:
    return (((episode * 0x5851F42D4C957F2D) >> 24) + step) & (buckets - 1)


@kernel
def _push(
    slots: np.ndarray, heads: np.ndarray, held: np.ndarray, pushed: int, runs: np.ndarray, out: np.ndarray
) -> None:
    done = 0
    for run in range(len(runs)):
        episode, row = runs[run, 0], runs[run, 1]
        for step in range(runs[run, 2], runs[run, 3]):
            slot = out[done] = (pushed + done) % len(slots)
            if pushed + done >= len(slots):
                held[slots[slot, ROW]] -= 1
            held[row] += 1
            bucket = _bucket(episode, step, len(heads))
            slots[slot, ID], slots[slot, STEP], slots[slot, ROW] = episode, step, row
            done += 1
            slots[slot, EARLIER], heads[bucket] = heads[bucket], pushed + done


@kernel
def _find(slots: np.ndarray, heads: np.ndarray, pushed: int, keys: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(keys)):
        out[i] = heads[_bucket(keys[i, 0], keys[i, 1], len(heads))]
    for i in range(len(keys)):
        number, out[i] = out[i], -1
        while number > max(pushed - len(slots), 0):
            slot = (number - 1) % len(slots)
            if slots[slot, ID] == keys[i, 0] and slots[slot, STEP] == keys[i, 1]:
                out[i] = slot
                break
            number = slots[slot, EARLIER]


@kernel
def _read(slots: np.ndarray, chosen: np.ndarray, rows: np.ndarray, steps: np.ndarray) -> None:
    for i in range(len(chosen)):
        rows[i], steps[i] = slots[chosen[i], ROW], slots[chosen[i], STEP]


@kernel
def _note(slots: np.ndarray, chosen: np.ndarray, by_row: np.ndarray, notes: np.ndarray) -> None:
    for slot in chosen:
        notes[slot, ID], notes[slot, STEP] = slots[slot, ID], slots[slot, STEP]
        notes[slot, 2] = by_row[slots[slot, ROW]]


class Ring:
    """A slot holds an episode id, a step, and the episode's row in the pool.

    To find a key, the steps that hash alike are chained from newest to oldest by their numbers, which count from 1.
    A number tells whether its slot has been taken over, so a chain ends by itself and nothing is ever unlinked.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.pushed = capacity, 0
        self.slots = np.zeros((capacity, 4), np.int64)
        self.notes = np.zeros((0, 3), np.int64)  # by slot, if kept: the key at its last draw, and a number from then
        self._heads = np.zeros(1 << (capacity - 1).bit_length(), np.int64)

    def __len__(self) -> int:
        return min(self.pushed, self.capacity)

    def push(self, runs: np.ndarray, count: int, held: np.ndarray) -> np.ndarray:
        """Add `count` steps, and return their slots.

        runs: `[n, 4]`: episode id, row, first step, last step + 1. held: how many slots each row has; kept up to date.
        """
        out = np.empty(count, np.int64)
        _push(self.slots, self._heads, held, self.pushed, runs, out)
        self.pushed += count
        return out

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The slot of each key, and -1 for one that has left."""
        out = np.empty(len(keys), np.int64)
        _find(self.slots, self._heads, self.pushed, keys, out)
        return out

    def read(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, steps = np.empty(len(chosen), np.int64), np.empty(len(chosen), np.int64)
        _read(self.slots, chosen, rows, steps)
        return rows, steps

    def keep_notes(self) -> None:
        self.notes = np.zeros((self.capacity, 3), np.int64)

    def note(self, chosen: np.ndarray, by_row: np.ndarray) -> None:
        """Set these slots' notes to their key and their row's number."""
        _note(self.slots, chosen, by_row, self.notes)

    def shorten(self, moved: np.ndarray, limits: np.ndarray, held: np.ndarray) -> np.ndarray:
        """Number each row's steps from its step `moved`, and remove those before it and those from its limit on.

        Returns the slot that each remaining step had, by its new slot.
        """
        kept = np.arange(self.pushed - len(self), self.pushed) % self.capacity
        rows = self.slots[kept, ROW]
        steps = self.slots[kept, STEP] = self.slots[kept, STEP] - moved[rows]
        kept = kept[(steps >= 0) & (steps < limits[rows])]
        runs = self.slots[kept][:, [ID, ROW, STEP, STEP]] + [0, 0, 0, 1]
        if len(self.notes):
            self.notes[: len(kept)] = self.notes[kept]
        self.pushed = self._heads[:] = held[:] = 0
        self.push(np.ascontiguousarray(runs), len(kept), held)
        return kept
