"""`Windows`: fields at offsets around each step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.read.arrays import WindowGather
from rollstore.read.selection import Selection
from rollstore.schema import names
from rollstore.schema.errors import InputError, one_of
from rollstore.schema.field import EPISODE
from rollstore.snapshot import Snapshot, selection_of
from rollstore.train.dataset import Dataset, Transform
from rollstore.train.fields import BatchField, Gathered, readable
from rollstore.train.images import Resize
from rollstore.train.items import Items
from rollstore.train.reader import Reader

Offsets = Sequence[float] | Mapping[str, Sequence[float]]


class WindowReader(Reader):
    def __init__(self, offsets: Offsets, fps: float | None = None, pad: bool = True) -> None:
        self._pad = pad
        self._given: np.ndarray | dict[str, np.ndarray]
        if isinstance(offsets, Mapping):
            self._given = {name: _in_steps(each, fps) for name, each in offsets.items()}
        else:
            self._given = _in_steps(offsets, fps)

    def choose(self, fields: Iterable[str] | None) -> dict[str, str]:
        """It also fixes the offsets of the columns that get a time dimension. They go by names in the batch."""
        specs, given = readable(self.episodes), self._given
        if not isinstance(given, dict):
            chosen = super().choose(fields)
            self._offsets = {name: given for name, stored in chosen.items() if specs[stored].is_timed}
            return chosen
        chosen = super().choose(() if fields is None else fields)
        known = {name: name for name in specs} | chosen
        self._offsets = {found: each for name, each in given.items() for found in names.expand(name, known)}
        for name in self._offsets:
            if (spec := specs[known[name]]).axis == EPISODE:
                raise InputError(f"{spec.label} has no steps, so it takes no offsets; name it in fields=")
        return {name: known[name] for name in self._offsets} | chosen

    def plan(self) -> None:
        self.check_timed()
        self.check_keys(field.mask for field in self.fields if self._is_masked(field))
        self._others = [field for field in self.fields if not field.is_array]
        arrays = [field for field in self.fields if field.is_array]
        self._arrays = WindowGather(
            [each.window(self._offsets.get(each.name), self._is_masked(each)) for each in arrays]
        )

    def _is_masked(self, field: BatchField) -> bool:
        return field.masked or (self._pad and field.name in self._offsets)

    def items(self, selection: Selection) -> Items:
        first, stops = 0, selection.lengths
        for field in self.fields:
            if self._pad or (offsets := self._offsets.get(field.name)) is None:
                continue
            counts = field.column.counts
            first = max(first, -int(offsets.min()))
            stops = np.minimum(stops, np.where(counts < 0, selection.lengths, counts) - offsets.max())
        if stops.max() <= first:
            raise InputError(f"no episode is long enough for a window: the longest has {selection.lengths.max()} steps")
        return Items(stops - first, first)

    def gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        out: Gathered = {}
        self._arrays.gather(out, episodes, steps, steps)
        for field in self._others:
            if (offsets := self._offsets.get(field.name)) is None:
                field.gather_one(out, episodes, steps)
                continue
            out[field.name], mask = field.column.window(episodes, steps, offsets)
            if self._is_masked(field):
                out[field.mask] = mask
        return out


def _in_steps(offsets: Any, fps: float | None) -> np.ndarray:
    given = np.asarray(offsets)
    if given.ndim != 1 or not len(given) or given.dtype.kind not in "iuf" or not (np.abs(given) < 2**31).all():
        raise InputError(f"offsets must be a list of one or more numbers, got {offsets!r}")
    exact = given * (fps or 1)
    steps = np.rint(exact)
    if (off := np.abs(exact - steps) > (0.01 if fps else 0)).any():
        hint = f"at {fps:g} fps" if fps else "(for seconds, pass unit='seconds')"
        raise InputError(f"the offset {given[off][0]} is not a whole number of steps {hint}")
    return steps.astype(np.int64)


class Windows(Dataset):
    """An item is a step, and each field at its offsets from there: `[B, len(offsets), ...]`.

    offsets: a list for every field, or a dict of lists, which reads only the fields it names and those in `fields`.
    pad: clamp and mask what lies outside the episode; if false, keep only the windows that fit.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        offsets: Offsets,
        pad: bool = True,
        *,
        unit: str = "steps",
        fields: Iterable[str] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        selection = selection_of(snapshot)
        if not isinstance(pad, bool | np.bool_):
            raise InputError(f"pad is True or False here, since a window repeats the episode's ends; got {pad!r}")
        in_seconds = one_of("unit", unit, ("steps", "seconds")) == "seconds"
        fps = selection.frame_rate("give the offsets in steps") if in_seconds else None
        reader = WindowReader(offsets, fps, pad).over(selection, fields, resize, channels_first)
        super().__init__(snapshot, reader, transform)
