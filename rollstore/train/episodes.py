"""`Episodes`: whole episodes, padded or packed."""

from collections.abc import Iterable, Mapping

import numpy as np

from rollstore.read.snapshot import Snapshot
from rollstore.schema import names
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, STEP, TEXT, Spec
from rollstore.schema.layout import ramps, starts_of
from rollstore.schema.values import as_array, cast
from rollstore.train.dataset import Dataset, Transform, check_snapshot
from rollstore.train.fields import BatchField, Gathered, Resize, check_keys, gather_one, pick
from rollstore.train.items import Items
from rollstore.train.padding import Joining, Packed, Pad, packing_keys

_UNASKED = ("id", "source", "created_at", "source_key", "metadata")


class Episodes(Dataset):
    """An item is an episode. A field is `[B, longest, ...]`, with a bool `<field>_mask`.

    pad: a `Pad` or a number for each field, or one `Pad` for all. The default is 0, on the right; or on the left
    where another field on the same axis is padded there.
    packed: concatenate the episodes instead, and add `cu_seqlens` and `position_ids`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        pad: Mapping[str, Pad | float] | Pad | None = None,
        packed: bool = False,
        *,
        fields: Iterable[str] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        check_snapshot(snapshot)
        specs = snapshot._specs
        chosen = (
            [name for name in snapshot._columns if name not in _UNASKED]
            if fields is None
            else names.named(fields, specs)
        )
        picks = pick(snapshot, chosen, resize, channels_first)
        super().__init__(snapshot, picks, Items(np.ones(len(snapshot), np.int64)), transform)
        self._packed = packed
        self._lists = [each for each in picks if each.axis != EPISODE]
        self._pads = _pads(pad, {each.name: each.column.spec for each in self._lists}, specs)
        # The length of each axis in each episode, which a field that is missing there is padded to when packed.
        self._axes: dict[str, np.ndarray] = {}
        for each in self._lists:
            self._axes[each.axis] = np.maximum(self._axes.get(each.axis, 0), each.column.counts)
        self._twins = _twins(self._lists, self._pads)
        self._keys = {axis: packing_keys(axis if len(self._axes) > 1 else STEP) for axis in self._axes}
        made = [f"{each.name}_mask" for each in picks if each.masked or (each.axis != EPISODE and not packed)]
        check_keys(picks, [*made, *(key for keys in self._keys.values() for key in keys if packed)])
        cuts = {positions: cut for cut, positions in self._keys.values()}
        for each in self._lists:
            cuts |= dict.fromkeys((each.name, f"{each.name}_mask"), self._keys[each.axis][0])
        self._joining = Joining(self._pads, cuts if packed else {})

    def _gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        out: Gathered = {}
        if self._packed:
            out = Packed()
            out.cuts = dict(self._joining.cuts)
        lengths = {axis: counts[episodes] for axis, counts in self._axes.items()}
        frames: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for each in self._picks:
            if each.axis == EPISODE:
                gather_one(out, each, episodes, steps)
            elif self._packed:
                self._pack(out, each, episodes, lengths[each.axis])
            elif (twin := self._twins[each.name]) in frames:
                self._pad(out, each, episodes, frames[twin][0], frames[twin][1].copy())
            else:
                frames[twin] = _frame(each.column.counts[episodes], lengths[each.axis], self._pads[each.name].side)
                self._pad(out, each, episodes, *frames[twin])
        for axis, (cut, positions) in self._keys.items() if self._packed else ():
            out[cut], out[positions] = starts_of(lengths[axis]).astype(np.int32), ramps(lengths[axis])
        return out

    def _pack(self, out: Gathered, each: BatchField, episodes: np.ndarray, lengths: np.ndarray) -> None:
        starts = starts_of(lengths)
        out[each.name] = each.column.spread(
            episodes, starts[:-1], int(starts[-1]), self._pads[each.name].value, each.look
        )
        if each.masked:
            out[f"{each.name}_mask"] = np.repeat(each.column.counts[episodes] >= 0, lengths)

    def _pad(self, out: Gathered, each: BatchField, episodes: np.ndarray, places: np.ndarray, mask: np.ndarray) -> None:
        (name, column, look, _), (batch, width) = each, mask.shape
        flat = column.spread(episodes, places, batch * width, self._pads[name].value, look)
        if flat.dtype == object:  # lists need no padding
            out[name] = np.empty(batch, object)
            for row, (values, real) in enumerate(zip(flat.reshape(batch, width), mask, strict=True)):
                out[name][row] = values[real].tolist()
        else:
            out[name] = flat.reshape(batch, width, *flat.shape[1:])
        out[f"{name}_mask"] = mask


def _twins(lists: list[BatchField], pads: dict[str, Pad]) -> dict[str, str]:
    """For each field, the first one that is laid out just like it in every batch."""

    def is_alike(one: BatchField, other: BatchField) -> bool:
        same = (one.axis, pads[one.name].side) == (other.axis, pads[other.name].side)
        return same and np.array_equal(one.column.counts, other.column.counts)

    return {each.name: next(other.name for other in lists if is_alike(each, other)) for each in lists}


def _frame(counts: np.ndarray, lengths: np.ndarray, side: str) -> tuple[np.ndarray, np.ndarray]:
    """Where each episode's `counts` entries begin in the flattened batch, and the mask."""
    places, mask = np.empty(len(counts), np.int64), np.empty((len(counts), lengths.max()), np.bool_)
    _lay_out(counts.astype(np.int64), side == "left", places, mask)
    return places, mask


@kernel
def _lay_out(counts: np.ndarray, is_left: bool, places: np.ndarray, mask: np.ndarray) -> None:
    width = mask.shape[1]
    for i in range(len(counts)):
        count = min(max(counts[i], 0), width)
        start = width - count if is_left else 0
        places[i] = i * width + start
        row = mask[i]
        for j in range(width):
            row[j] = False
        row = row[start : start + count]
        for j in range(count):
            row[j] = True


def _pads(
    given: Mapping[str, Pad | float] | Pad | None, read: dict[str, Spec], specs: Mapping[str, Spec]
) -> dict[str, Pad]:
    if not isinstance(given, Mapping | Pad | None):
        raise InputError(f"pad takes a Pad, or a dict of them by field, got {given!r}")
    told: dict[str, Pad | float] = dict.fromkeys(read, given) if isinstance(given, Pad) else {}
    for name, pad in given.items() if isinstance(given, Mapping) else ():
        for found in names.expand(name, specs):
            if specs[found].axis == EPISODE:
                raise InputError(f"{specs[found].label} is one value an episode, so it is never padded")
            told[found] = pad
    # The fields on an axis stay in step, unless each is given a side of its own.
    left = {specs[name].axis for name, pad in told.items() if isinstance(pad, Pad) and pad.side == "left"}
    pads = {}
    for name, spec in read.items():
        pad = told.get(name, 0)
        pads[name] = pad if isinstance(pad, Pad) else Pad(pad, "left" if spec.axis in left else "right")
        try:
            if spec.codec != TEXT:
                cast(*as_array(pads[name].value), spec.numpy)
        except InputError as error:
            raise InputError(f"cannot pad {spec.label} with {pads[name].value!r}: {error}") from None
    return pads
