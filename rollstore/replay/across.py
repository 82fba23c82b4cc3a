"""Windows that run on into the next episode. Each place is read as a transition."""

from functools import partial
from typing import Any

import numpy as np

from rollstore.replay.contents import Contents
from rollstore.replay.ring import ID, STEP
from rollstore.replay.sequences import Layout, Places, Uniform, Within
from rollstore.replay.streams import Streams
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError
from rollstore.schema.field import Spec
from rollstore.train.fields import FlagColumn, Gathered
from rollstore.train.items import Items
from rollstore.train.padding import Batch, joining_of, tasks_of
from rollstore.train.reader import Reader, to_tensor
from rollstore.train.transitions import TransitionReader
from rollstore.train.windows import Offsets, WindowReader, checked_offsets

_FLAGS = ("is_first", "is_last", "is_terminal")


@kernel
def _mark(
    episodes: np.ndarray,
    steps: np.ndarray,
    transitions: np.ndarray,
    is_open: np.ndarray,
    terminated: np.ndarray,
    flags: np.ndarray,
) -> None:
    for i in range(len(episodes)):
        is_last = steps[i] == transitions[episodes[i]] - 1 and not is_open[episodes[i]]
        flags[0, i], flags[1, i], flags[2, i] = steps[i] == 0, is_last, is_last and terminated[episodes[i]]


def _fold(width: int, values: np.ndarray) -> Any:
    """Lists stay flat, since documents are yet to be decoded in them."""
    return to_tensor(
        values if values.dtype.hasobject else values.reshape(len(values) // width, width, *values.shape[1:])
    )


class StepReader(TransitionReader):
    """Reads the places of windows end to end, and hands arrays out as `[B, T, ...]`.

    `is_last` is at an episode's last transition, since a step whose outcome is unknown has no place in a window.
    """

    def __init__(self, gamma: float, offsets: Offsets) -> None:
        super().__init__(1, gamma, 1)
        self.offsets = checked_offsets(offsets, in_seconds=False)
        self.as_entry = partial(_fold, len(self.offsets))

    def plan(self) -> None:
        super().plan()
        flags = [each for each in self._others if isinstance(each.column, FlagColumn) and each.column.spec.is_timed]
        self._flags = {each.name: _FLAGS.index(each.column.spec.name) for each in flags}
        self._others = [each for each in self._others if each.name not in self._flags]

    def gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        out, source = super().gather(episodes, steps), self.episodes
        flags = np.empty((len(_FLAGS), len(steps)), np.bool_)
        _mark(episodes, steps, source.transitions, source.is_open, source.terminated, flags)
        for name, at in self._flags.items():
            out[name] = flags[at]
        return out


class Across(Layout):
    is_choosy = True
    flags = _FLAGS

    def __init__(self, contents: Contents, offsets: np.ndarray) -> None:
        super().__init__(contents)
        self._streams = contents.streams = Streams(contents.pool)
        self._offsets, self._ends = offsets, np.array([min(offsets.min(), 0), max(offsets.max(), 0)])
        self._drawn_after = np.zeros(contents.ring.capacity, np.int32)  # by slot: the shifts before its last draw

    def fits(self, reader: Reader, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        found = self._streams.places(rows, steps, self._ends)[1]
        return (found[:, 0] | found[:, 1]) >= 0

    def none_fits(self) -> InputError:
        return InputError(
            f"no window fits yet: one spans {np.ptp(self._ends) + 1} steps, and no environment has that many in the "
            "replay buffer. Add more steps first"
        )

    def batch(self, reader: Reader, slots: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        ring = self._contents.ring
        if self._streams.shifts:
            self._drawn_after[slots] = self._streams.shifts
        rows, steps = self._streams.places(*ring.read(slots), self._offsets)
        return self._folded(reader, rows.ravel(), steps.ravel(), ring.slots[slots, ID : STEP + 1], weights)

    def shown(self, reader: Reader, items: Items, uniform: Uniform, count: int, weights: Any) -> dict[str, Any]:
        """A window's key is one of the items, and its other places are any of the demos' transitions."""
        whole = items.whole
        if whole.total <= np.ptp(self._ends):
            raise InputError(f"a window spans {np.ptp(self._ends) + 1} steps, and the demos have {whole.total}")
        episodes, steps = whole.locate(np.array([0, whole.total - 1]) - self._ends)  # the first and last that fit
        first, stop = (items.starts[episodes] + items.before(episodes, steps + np.arange(2))).tolist()
        if stop <= first:
            raise InputError("no step of the demos that steps= selects has room for a window around it")
        episodes, steps = items.locate(uniform(stop - first, count) + first)
        keys = np.stack([reader.episodes.ids[episodes], steps], 1)
        places = (whole.starts[episodes] + steps)[:, None] + self._offsets
        return self._folded(reader, *whole.locate(places.ravel()), keys, weights)

    def _folded(self, reader: Reader, rows: np.ndarray, steps: np.ndarray, keys: np.ndarray, weights: Any) -> Any:
        batch, width = reader.batch(rows, steps), len(self._offsets)
        for name, values in batch.items():
            if type(values) is list:
                batch[name] = [values[start : start + width] for start in range(0, len(values), width)]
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
        if self._streams.shifts:  # Of an earlier window, only the places in its key's episode are sure to be the same.
            is_earlier = self._drawn_after[slots] < self._streams.shifts
            entries[is_earlier[:, None] & (rows != own[0][:, None])] = -1
        return rows, entries


def layout_for(contents: Contents, reader: Reader, pad: bool) -> Layout:
    if isinstance(reader, WindowReader):
        return Within(contents, reader, pad)
    return Across(contents, reader.offsets) if isinstance(reader, StepReader) else Layout(contents)
