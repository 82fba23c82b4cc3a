"""`Windows`: fields at offsets around each step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.read.arrays import WindowGather
from rollstore.read.clocks import Rule
from rollstore.read.columns import HERE, Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema import names
from rollstore.schema.clocks import clocks_of
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError, number, one_of
from rollstore.schema.field import EPISODE, OBSERVATION, STEP
from rollstore.snapshot import Snapshot, selection_of
from rollstore.train.dataset import Dataset, Transform
from rollstore.train.fields import BatchField, Gathered, readable
from rollstore.train.images import Resize
from rollstore.train.items import Items
from rollstore.train.reader import Reader

Offsets = Sequence[float] | Mapping[str, Sequence[float]]


@kernel
def _are_inside(
    lengths: np.ndarray, episodes: np.ndarray, steps: np.ndarray, first: int, after: int, out: np.ndarray
) -> None:
    for i in range(len(steps)):
        out[i] = first <= steps[i] < lengths[episodes[i]] - after


class WindowReader(Reader):
    """Offsets in steps are kept as integers, and those in seconds as floats."""

    def __init__(
        self, offsets: Offsets, pad: bool = True, unit: str = "steps", match: str = "nearest", tolerance: Any = None
    ) -> None:
        in_seconds = one_of("unit", unit, ("steps", "seconds")) == "seconds"
        is_before = one_of("match", match, ("nearest", "before")) == "before"
        if tolerance is not None and not (isinstance(tolerance, float | np.floating) and tolerance == np.inf):
            tolerance = number("tolerance", tolerance)
        self._pad, self._rule = pad, Rule(is_before, None if tolerance is None else float(tolerance))
        self._given: np.ndarray | dict[str, np.ndarray]
        if isinstance(offsets, Mapping):
            self._given = {name: checked_offsets(each, in_seconds) for name, each in offsets.items()}
        else:
            self._given = checked_offsets(offsets, in_seconds)

    def choose(self, fields: Iterable[str] | None) -> dict[str, str]:
        """It also fixes the offsets of the columns that get a time dimension. They go by names in the batch."""
        specs, given = readable(self.episodes), self._given
        if not isinstance(given, dict):
            chosen = super().choose(fields)
            self._offsets = {name: given for name, stored in chosen.items() if specs[stored].axis != EPISODE}
            return chosen
        chosen = super().choose(() if fields is None else fields)
        known = {name: name for name in specs} | chosen
        self._offsets = {found: each for name, each in given.items() for found in names.expand(name, known)}
        for name in self._offsets:
            if (spec := specs[known[name]]).axis == EPISODE:
                raise InputError(f"{spec.label} has no steps, so it takes no offsets; name it in fields=")
        return {name: known[name] for name in self._offsets} | chosen

    def plan(self) -> None:
        self.asked = dict(self._offsets)  # in the unit that they were given in
        self._count_in_steps()
        fields = self.plan_by_time(self._offsets, self._rule)
        is_trimmed = not self._pad and isinstance(self.episodes, Selection)  # A replay buffer asks `fits` instead.
        self._whole = self.by_time.keep_whole_windows() if self.by_time and is_trimmed else None
        self.check_keys([*(field.mask for field in fields if self._is_masked(field)), *self.masks_by_time()])
        self._margins = self._find_margins()
        self._others = [field for field in fields if not field.is_array]
        arrays = [field for field in fields if field.is_array]
        self._arrays = WindowGather(
            [each.window(self._offsets.get(each.name), self._is_masked(each)) for each in arrays]
        )

    def _count_in_steps(self) -> None:
        """Where one frame rate is all the clock there is, seconds are steps. A fraction of one is likely a mistake."""
        episodes = self.episodes
        if not isinstance(episodes, Selection) or self._rule != Rule():
            return
        timed = [field.name for field in self.fields if field.column.spec.is_timed and field.name in self._offsets]
        in_seconds = [name for name in timed if self._offsets[name].dtype.kind == "f"]
        has_clock = any(name in episodes.columns for name in clocks_of(STEP, episodes.specs))
        if in_seconds and not has_clock and (episodes.rates == (fps := episodes.rates[0])).all():
            hint = f"at {fps:g} fps (for the nearest step, pass tolerance={1 / fps / 2:.3g})"
            self._offsets |= {name: _in_steps(self._offsets[name], fps, 0.01, hint) for name in in_seconds}

    def _is_masked(self, field: BatchField) -> bool:
        return field.masked or (self._pad and field.name in self._offsets)

    def has_rows(self) -> bool:
        return True

    def offsets_of(self, field: BatchField) -> np.ndarray:
        return self._offsets.get(field.name, HERE)

    def items(self, selection: Selection) -> Items:
        lengths = selection.lengths
        firsts, stops = self._whole or (np.zeros(1, np.int64), lengths)
        for field in self.fields:
            if self._pad or (offsets := self._offsets.get(field.name)) is None or offsets.dtype.kind == "f":
                continue
            counts = field.column.counts if field.column.spec.is_timed else lengths
            firsts = np.maximum(firsts, -offsets.min())
            stops = np.minimum(stops, np.where(counts < 0, lengths, counts) - offsets.max())
        if (stops <= firsts).all():
            advice = ", and none has every entry of one within the tolerance" if self._whole else ""
            raise InputError(f"no episode is long enough for a window: the longest has {lengths.max()} steps{advice}")
        return Items(stops - firsts, firsts).among(selection.steps)

    def _find_margins(self) -> tuple[int, int, list[tuple[Column, int]]]:
        """A window's first step, and how far it reaches ahead: in steps, and in the observations that reach further."""
        stepped = [(field, self._offsets[field.name]) for field in self.fields if field.name in self._offsets]
        stepped = [(field, offsets) for field, offsets in stepped if offsets.dtype.kind == "i"]
        first = max((-int(offsets.min()) for _, offsets in stepped), default=0)
        lasts = [(field, int(offsets.max())) for field, offsets in stepped]
        after = max([0, *(last for field, last in lasts if field.axis != OBSERVATION)])
        return first, after, [(field.column, last) for field, last in lasts if last > after]

    def fits(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Whether each of these steps' windows needs no padding. As `items`, for episodes that still change."""
        first, after, observed = self._margins
        lengths, fits = self.episodes.lengths, np.empty(len(steps), np.bool_)
        _are_inside(lengths, episodes, steps, first, after, fits)
        for column, last in observed:
            counts = column.counts_of(episodes) if isinstance(column, SparseColumn) else column.counts[episodes]
            fits &= steps + last < np.where(counts < 0, lengths[episodes], counts)
        return fits & self.by_time.are_whole(episodes, steps) if self.by_time else fits

    def steps_of(self, name: str) -> np.ndarray | None:
        """The offsets that an entry of this name has or would have, if they are in steps."""
        found = self._given
        if isinstance(found, dict):
            own = (each for key, each in found.items() if f"{name}/".startswith(f"{names.clean(key)}/"))
            found = [np.zeros(0), *own][-1]
        return found if found.dtype.kind == "i" else None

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


def checked_offsets(offsets: Any, in_seconds: bool) -> np.ndarray:
    given = np.asarray(offsets)
    if given.ndim != 1 or not len(given) or given.dtype.kind not in "iuf" or not (np.abs(given) < 2**31).all():
        raise InputError(f"offsets must be a list of one or more numbers, got {offsets!r}")
    if not in_seconds:
        return _in_steps(given, 1, 0, "(for seconds, pass unit='seconds')")
    # A float32 stands for its shortest decimal: 0.1 and not 0.10000000149.
    return given.astype(str).astype(np.float64)


def _in_steps(offsets: np.ndarray, rate: float, leeway: float, hint: str) -> np.ndarray:
    steps = np.rint(offsets * rate)
    if (off := np.abs(offsets * rate - steps) > leeway).any():
        raise InputError(f"the offset {offsets[off][0]} is not a whole number of steps {hint}")
    return steps.astype(np.int64)


class Windows(Dataset):
    """A dataset whose item is a step, with each field at some offsets from it: `[B, len(offsets), ...]`.

    Args:
        snapshot: The episodes to read, from `Store.select`.
        offsets: One list for all fields, or a dict with a list for each. Negative offsets lie in the past. A dict reads
            only the fields that it or `fields` names.
        pad: If true, places outside the episode repeat its first or last entry, and are false in `<field>_mask`. If
            false, only the steps whose window fits are items.
        unit: What the offsets count: "steps" or "seconds". Seconds, and fields on another axis, go by clocks.
        match: Which entry stands for a time: the "nearest", or the latest at or "before" it.
        tolerance: An entry that is more seconds off than this is masked. The default is about half a period of its
            axis, or a whole one for "before".
        fields: What to read: a list of names, or `{name in the batch: stored name}`, which also renames.
        resize: `(height, width)` for all frames, or a dict with a size for each camera.
        channels_first: Give frames as `[..., channels, height, width]`.
        transform: A function that gets each whole batch, and returns what is handed out in its place.

    Attributes:
        snapshot: The snapshot that it reads.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        offsets: Offsets,
        pad: bool = True,
        *,
        unit: str = "steps",
        match: str = "nearest",
        tolerance: float | None = None,
        fields: Iterable[str] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        selection = selection_of(snapshot, may_be_empty=True)
        if not isinstance(pad, bool | np.bool_):
            raise InputError(f"pad is True or False here, since a window repeats the episode's ends; got {pad!r}")
        reader = WindowReader(offsets, pad, unit, match, tolerance).over(selection, fields, resize, channels_first)
        super().__init__(snapshot, reader, transform)
