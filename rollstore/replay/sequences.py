"""A buffer's windows: which steps have one, and which steps it is made of."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollstore.replay.contents import Contents
from rollstore.replay.ring import ID, ROW, STEP
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, Spec
from rollstore.train.items import Items
from rollstore.train.reader import Reader
from rollstore.train.windows import WindowReader

Uniform = Callable[[int, int], np.ndarray]  # So many numbers below a limit.
Places = tuple[np.ndarray, np.ndarray]  # `[B, T]` rows and entries. An entry below 0 is padding.
_LENGTH = 2  # in a note of a draw, after its key


@kernel
def _around(
    slots: np.ndarray,
    drawn: np.ndarray,
    chosen: np.ndarray,
    offsets: np.ndarray,
    extra: int,
    rows: np.ndarray,
    entries: np.ndarray,
) -> None:
    """drawn: the ring's notes, which may be empty. extra: how many more entries than steps the field has."""
    for i in range(len(chosen)):
        slot = max(chosen[i], 0)
        id, step, stop = slots[slot, ID], slots[slot, STEP], 2**62 if chosen[i] >= 0 else 0
        if stop and len(drawn) and drawn[slot, _LENGTH] and drawn[slot, ID] == id and drawn[slot, STEP] == step:
            stop = drawn[slot, _LENGTH] + extra
        for j in range(len(offsets)):
            rows[i, j], entries[i, j] = slots[slot, ROW], step + offsets[j] if step + offsets[j] < stop else -1


class Layout:
    """Items of one step each. Every step can be drawn."""

    is_choosy = False  # whether `fits` can be false
    flags: tuple[str, ...] = ()  # those that every batch has

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def fits(self, reader: Reader, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def none_fits(self) -> InputError:
        raise NotImplementedError

    def batch(self, reader: Reader, slots: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        return reader.batch(*self._contents.ring.read(slots), weights)

    def shown(self, reader: Reader, items: Items, uniform: Uniform, count: int, weights: Any) -> dict[str, Any]:
        """A batch of demonstrations."""
        return reader.batch(*items.locate(uniform(items.total, count)), weights)

    def has_time(self, reader: Reader, name: str) -> bool:
        """Whether this entry of the reader's batches is `[B, T, ...]`."""
        return isinstance(reader, WindowReader) and name in reader.asked

    def offsets(self, name: str) -> np.ndarray | None:
        """Those in steps of an entry of the batch, if it has any."""
        return None

    def places(self, spec: Spec, slots: np.ndarray, offsets: np.ndarray) -> Places:
        """The entries of a field that these slots' windows had when they were drawn. Slot -1 has none."""
        raise NotImplementedError


class Within(Layout):
    """Windows within an episode."""

    def __init__(self, contents: Contents, reader: WindowReader, pad: bool) -> None:
        super().__init__(contents)
        self._reader, self.is_choosy = reader, not pad
        if pad:  # What was padding at a draw may since have been played.
            contents.ring.keep_notes()

    def fits(self, reader: Reader, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        assert isinstance(reader, WindowReader)
        return reader.fits(rows, steps)

    def none_fits(self) -> InputError:
        pool = self._contents.pool
        return InputError(
            f"no window fits yet: the longest episode in the replay buffer has {pool.lengths[pool.held > 0].max()} "
            "steps. Add more steps first, or make the buffer with pad=True or across_episodes=True"
        )

    def batch(self, reader: Reader, slots: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        if not self.is_choosy:
            self._contents.ring.note(slots, self._contents.pool.lengths)
        return super().batch(reader, slots, weights)

    def offsets(self, name: str) -> np.ndarray | None:
        return self._reader.steps_of(name)

    def places(self, spec: Spec, slots: np.ndarray, offsets: np.ndarray) -> Places:
        rows, entries = np.empty((2, len(slots), len(offsets)), np.int64)
        ring = self._contents.ring
        _around(ring.slots, ring.notes, slots, offsets, int(spec.axis == OBSERVATION), rows, entries)
        return rows, entries
