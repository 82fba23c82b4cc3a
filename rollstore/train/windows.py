"""`Windows`: fields at offsets around each step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.read.bundle import Bundle
from rollstore.read.snapshot import Snapshot, frame_rate
from rollstore.schema import names
from rollstore.schema.errors import InputError, one_of
from rollstore.schema.field import Spec
from rollstore.train.dataset import Dataset, Transform, check_snapshot
from rollstore.train.fields import (
    BatchField,
    Gathered,
    Resize,
    check_keys,
    check_timed,
    gather_one,
    is_default,
    is_plain,
    pick,
    window_of,
)
from rollstore.train.items import Items

Offsets = Sequence[float] | Mapping[str, Sequence[float]]


class WindowRule:
    """What a window is. The dataset and the replay buffer share it."""

    def __init__(self, offsets: Offsets, fps: float | None = None, pad: bool = True) -> None:
        self._pad = pad
        self._all = None if isinstance(offsets, Mapping) else _in_steps(offsets, fps)
        self._given = (
            {name: _in_steps(each, fps) for name, each in offsets.items()} if isinstance(offsets, Mapping) else {}
        )
        self.offsets: dict[str, np.ndarray] = {}

    def choose(self, specs: Mapping[str, Spec], present: Iterable[str], fields: Iterable[str] | None) -> list[str]:
        """The columns to read. Fixes `offsets` for those that get a time dimension."""
        chosen = names.named(() if fields is None else fields, specs)
        if self._all is not None:
            chosen = [name for name in present if is_default(specs[name])] if fields is None else chosen
            self.offsets = {name: self._all for name in chosen if specs[name].is_timed}
            return chosen
        self.offsets = {found: each for name, each in self._given.items() for found in names.expand(name, specs)}
        for name in self.offsets:
            if not specs[name].is_timed:
                raise InputError(f"{specs[name].label} has no steps, so it takes no offsets; name it in fields=")
        return list(dict.fromkeys([*self.offsets, *chosen]))

    def read(self, picks: list[BatchField]) -> None:
        """Fix what `gather` reads."""
        check_timed(picks)
        check_keys(picks, [f"{each.name}_mask" for each in picks if self._is_masked(each)])
        self._others = [each for each in picks if not is_plain(each)]
        self._bundle = Bundle(
            [window_of(each, self.offsets.get(each.name), self._is_masked(each)) for each in picks if is_plain(each)]
        )

    def _is_masked(self, each: BatchField) -> bool:
        return each.masked or (self._pad and each.name in self.offsets)

    def gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        out: Gathered = {}
        self._bundle.gather(out, episodes, steps, steps)
        for each in self._others:
            if (offsets := self.offsets.get(each.name)) is None:
                gather_one(out, each, episodes, steps)
                continue
            out[each.name], mask = each.column.window(episodes, steps, offsets, each.look)
            if self._is_masked(each):
                out[f"{each.name}_mask"] = mask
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
        check_snapshot(snapshot)
        if not isinstance(pad, bool | np.bool_):
            raise InputError(f"pad is True or False here, since a window repeats the episode's ends; got {pad!r}")
        in_seconds = one_of("unit", unit, ("steps", "seconds")) == "seconds"
        fps = frame_rate(snapshot, "give the offsets in steps") if in_seconds else None
        self._rule = rule = WindowRule(offsets, fps, pad)
        picks = pick(snapshot, rule.choose(snapshot._specs, snapshot._columns, fields), resize, channels_first)
        rule.read(picks)
        first, stops = 0, snapshot.lengths
        for name, column, _, _ in () if pad else picks:
            if name in rule.offsets:
                first = max(first, -int(rule.offsets[name].min()))
                counts = np.where(column.counts < 0, snapshot.lengths, column.counts)
                stops = np.minimum(stops, counts - rule.offsets[name].max())
        super().__init__(snapshot, picks, Items(stops - first, first), transform)
        if not len(self):
            longest = int(snapshot.lengths.max())
            raise InputError(f"no episode is long enough for a window: the longest has {longest} steps")

    def _gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        return self._rule.gather(episodes, steps)
