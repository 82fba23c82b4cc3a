"""`Episodes`: whole episodes, padded or packed."""

from collections.abc import Iterable, Mapping

import numpy as np

from rollstore.read.selection import Selection
from rollstore.schema import names
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, STEP, TEXT, Spec
from rollstore.schema.layout import ramps, starts_of
from rollstore.schema.values import as_array, cast
from rollstore.snapshot import Snapshot, selection_of
from rollstore.train.dataset import Dataset, Transform
from rollstore.train.items import Items
from rollstore.train.padding import Joining, Packed, Pad, packing_keys
from rollstore.train.reader import BatchField, EpisodeSet, Gathered, Reader, Resize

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
        reader = EpisodeReader(pad, bool(packed)).over(selection_of(snapshot), fields, resize, channels_first)
        super().__init__(snapshot, reader, transform)


class EpisodeReader(Reader):
    def __init__(self, pad: Mapping[str, Pad | float] | Pad | None, packed: bool) -> None:
        self._pad, self.packed = pad, packed

    def choose(self, episodes: EpisodeSet, fields: Iterable[str] | None) -> list[str]:
        if fields is None:
            return [name for name in episodes.columns if name not in _UNASKED]
        return super().choose(episodes, fields)

    def plan(self) -> None:
        self.sequences = sequences = [field for field in self.fields if field.axis != EPISODE]
        self._pads = _pads(self._pad, {field.name: field.column.spec for field in sequences}, self.episodes.specs)
        self._lengths: dict[str, np.ndarray] = {}  # of each axis in each episode
        for field in sequences:
            self._lengths[field.axis] = np.maximum(self._lengths.get(field.axis, 0), field.column.counts)
        self._leaders = {field.name: self._first_alike(field) for field in sequences}
        self._has_gaps = {each.name for each in sequences if (each.column.counts < self._lengths[each.axis]).any()}
        masked = {field.name for field in self.fields if field.masked} | self._has_gaps
        masks = [f"{name}_mask" for name in (masked if self.packed else masked | self._pads.keys())]
        axes = self._lengths if self.packed else {}
        self._packing_keys = {axis: packing_keys(axis if len(axes) > 1 else STEP) for axis in axes}
        self.check_keys([*masks, *(key for keys in self._packing_keys.values() for key in keys)])
        cuts = {positions: cut for cut, positions in self._packing_keys.values()}
        for field in sequences if self.packed else ():
            cuts |= dict.fromkeys((field.name, f"{field.name}_mask"), self._packing_keys[field.axis][0])
        self.joining = Joining(self._pads, cuts)

    def _first_alike(self, field: BatchField) -> str:
        """The first field that is laid out just like this one in every batch, and so shares its placement."""
        side = self._pads[field.name].side
        others = (each for each in self.sequences if (each.axis, self._pads[each.name].side) == (field.axis, side))
        return next(each.name for each in others if np.array_equal(each.column.counts, field.column.counts))

    def items(self, selection: Selection) -> Items:
        return Items(np.ones(len(selection), np.int64))

    def gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        out: Gathered = Packed.cut_by(self.joining.cuts) if self.packed else {}
        lengths = {axis: counts[episodes] for axis, counts in self._lengths.items()}
        placed: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for field in self.fields:
            if field.axis == EPISODE:
                field.gather_one(out, episodes, steps)
            elif self.packed:
                self._gather_packed(out, field, episodes, lengths[field.axis])
            elif (leader := self._leaders[field.name]) in placed:
                places, mask = placed[leader]
                self._gather_padded(out, field, episodes, places, mask.copy())
            else:
                side = self._pads[field.name].side
                placed[leader] = _placement(field.column.counts[episodes], lengths[field.axis], side)
                self._gather_padded(out, field, episodes, *placed[leader])
        for axis, (cut, positions) in self._packing_keys.items():
            out[cut], out[positions] = starts_of(lengths[axis]).astype(np.int32), ramps(lengths[axis])
        return out

    def _gather_packed(self, out: Gathered, field: BatchField, episodes: np.ndarray, lengths: np.ndarray) -> None:
        (name, column, masked), starts = field, starts_of(lengths)
        out[name] = column.spread(episodes, starts[:-1], int(starts[-1]), self._pads[name].value)
        if masked or name in self._has_gaps:
            out[f"{name}_mask"] = ramps(lengths) < np.repeat(column.counts[episodes], lengths)

    def _gather_padded(
        self, out: Gathered, field: BatchField, episodes: np.ndarray, places: np.ndarray, mask: np.ndarray
    ) -> None:
        (name, column, _), (batch, width) = field, mask.shape
        flat = column.spread(episodes, places, batch * width, self._pads[name].value)
        if flat.dtype == object:  # lists need no padding
            out[name] = np.empty(batch, object)
            for row, (values, real) in enumerate(zip(flat.reshape(batch, width), mask, strict=True)):
                out[name][row] = values[real].tolist()
        else:
            out[name] = flat.reshape(batch, width, *flat.shape[1:])
        out[f"{name}_mask"] = mask


def _placement(counts: np.ndarray, lengths: np.ndarray, side: str) -> tuple[np.ndarray, np.ndarray]:
    """Where each episode's `counts` entries begin in the flattened batch, and the mask. lengths: of their axis."""
    places, mask = np.empty(len(counts), np.int64), np.empty((len(counts), lengths.max()), np.bool_)
    _lay_out(counts.astype(np.int64), lengths.astype(np.int64), side == "left", places, mask)
    return places, mask


@kernel
def _lay_out(counts: np.ndarray, lengths: np.ndarray, is_left: bool, places: np.ndarray, mask: np.ndarray) -> None:
    width = mask.shape[1]
    for i in range(len(counts)):
        count = min(max(counts[i], 0), lengths[i])
        start = width - lengths[i] if is_left else 0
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
