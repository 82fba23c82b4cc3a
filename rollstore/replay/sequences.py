"""A buffer's windows: which steps have one, and which steps it is made of."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollstore.replay.contents import Contents
from rollstore.replay.ring import ID, ROW, STEP
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, Spec
from rollstore.train.fields import FLAGS
from rollstore.train.items import Items
from rollstore.train.padding import Batch, joining_of, tasks_of
from rollstore.train.reader import Reader, to_tensor
from rollstore.train.windows import Offsets, WindowReader, checked_offsets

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
    """drawn: see `Within`; it may be empty. extra: how many more entries than steps the field has."""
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
        # By slot: the key at its last draw, and its episode's length then. What was padding may since have been played.
        self._drawn = np.zeros((contents.ring.capacity if pad else 0, 3), np.int64)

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
            self._contents.ring.note(slots, self._contents.pool.lengths, self._drawn)
        return super().batch(reader, slots, weights)

    def offsets(self, name: str) -> np.ndarray | None:
        return self._reader.steps_of(name)

    def places(self, spec: Spec, slots: np.ndarray, offsets: np.ndarray) -> Places:
        rows, entries = np.empty((2, len(slots), len(offsets)), np.int64)
        _around(self._contents.ring.slots, self._drawn, slots, offsets, int(spec.axis == OBSERVATION), rows, entries)
        return rows, entries


class Across(Layout):
    """Windows that run on into the next episode. Each place is read as a transition."""

    is_choosy = True
    flags = tuple(name for name, spec in FLAGS.items() if spec.is_timed)

    def __init__(self, contents: Contents, offsets: Offsets) -> None:
        super().__init__(contents)
        assert contents.streams and not isinstance(offsets, Mapping)
        self._streams, self._offsets = contents.streams, checked_offsets(offsets, in_seconds=False)
        self._ends = np.array([min(self._offsets.min(), 0), max(self._offsets.max(), 0)])

    def fits(self, reader: Reader, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        first, last = self._streams.places(rows, steps, self._ends)[1].T
        return (first >= 0) & (last >= 0)

    def none_fits(self) -> InputError:
        return InputError(
            f"no window fits yet: one spans {np.ptp(self._ends) + 1} steps, and no environment has that many in the "
            "replay buffer. Add more steps first"
        )

    def batch(self, reader: Reader, slots: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        ring, self._streams.has_shifted = self._contents.ring, False
        rows, steps = self._streams.places(*ring.read(slots), self._offsets)
        return self._folded(reader, rows.ravel(), steps.ravel(), ring.slots[slots][:, [ID, STEP]], weights)

    def shown(self, reader: Reader, items: Items, uniform: Uniform, count: int, weights: Any) -> dict[str, Any]:
        if (choices := items.total - np.ptp(self._ends)) <= 0:
            raise InputError(f"a window spans {np.ptp(self._ends) + 1} steps, and the demos have {items.total}")
        chosen = uniform(choices, count) - self._ends[0]
        episodes, steps = items.locate(chosen)
        keys = np.stack([reader.episodes.ids[episodes], steps], 1)
        return self._folded(reader, *items.locate((chosen[:, None] + self._offsets).ravel()), keys, weights)

    def _folded(self, reader: Reader, rows: np.ndarray, steps: np.ndarray, keys: np.ndarray, weights: Any) -> Any:
        batch, width = reader.batch(rows, steps), len(self._offsets)
        for name, values in batch.items():
            if isinstance(values, list):
                batch[name] = [values[start : start + width] for start in range(0, len(values), width)]
            else:
                batch[name] = values.view(len(keys), width, *values.shape[1:])
        batch["key"] = to_tensor(np.ascontiguousarray(keys))
        if weights is not None:
            if "weight" in batch:
                reader.check_keys(["weight"])
            batch["weight"] = to_tensor(weights)
        if tasks := tasks_of(batch):
            return Batch.of(batch, joining_of(batch), tasks[int(np.abs(self._offsets).argmin()) :: width])
        return batch

    def has_time(self, reader: Reader, name: str) -> bool:
        return True

    def offsets(self, name: str) -> np.ndarray | None:
        return self._offsets

    def places(self, spec: Spec, slots: np.ndarray, offsets: np.ndarray) -> Places:
        own = self._contents.ring.read(np.maximum(slots, 0))
        rows, entries = self._streams.places(*own, offsets)
        entries[slots < 0] = -1
        if self._streams.has_shifted:  # Only the places in the key's own episode are sure to be those that were drawn.
            entries[rows != own[0][:, None]] = -1
        return rows, entries


def check_options(offsets: Offsets | None, pad: Any, across_episodes: Any, is_by_time: bool) -> None:
    for name, value in (("pad", pad), ("across_episodes", across_episodes)):
        if not isinstance(value, bool | np.bool_):
            raise InputError(f"{name} is True or False, got {value!r}")
    if offsets is None and (across_episodes or not pad):
        raise InputError("pad and across_episodes are for windows, so they need offsets")
    if across_episodes and (is_by_time or isinstance(offsets, Mapping)):
        raise InputError("across_episodes takes one list of offsets, in steps, and no unit, match or tolerance")


def layout_for(contents: Contents, reader: Reader, offsets: Offsets | None, pad: bool) -> Layout:
    if isinstance(reader, WindowReader):
        return Within(contents, reader, pad)
    return Layout(contents) if offsets is None else Across(contents, offsets)
