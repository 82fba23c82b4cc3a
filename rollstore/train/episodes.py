"""`Episodes`: whole episodes, padded or packed."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from rollstore.read import threads
from rollstore.read.arrays import ArrayColumn
from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, RAW, STEP, TEXT, Spec
from rollstore.schema.layout import ramps, starts_of
from rollstore.schema.values import as_array, cast
from rollstore.snapshot import Snapshot, selection_of
from rollstore.train.dataset import Dataset, Transform
from rollstore.train.fields import BatchField, Gathered, is_unasked
from rollstore.train.images import Resize
from rollstore.train.items import Items
from rollstore.train.padding import Pad, packing_keys
from rollstore.train.reader import Reader

_UNASKED = ("id", "source", "created_at", "source_key", "metadata")
_THREAD_BYTES = 3 << 20  # A smaller batch is filled before another thread is of use.


class Episodes(Dataset):
    """A dataset whose item is a whole episode. A field is `[B, longest, ...]`, with a bool `<field>_mask`.

    Args:
        snapshot: The episodes to read, from `Store.select` without `steps`.
        pad: A dict with a `Pad` or a number for each field, or one `Pad` for all. The default is 0 on the right, or on
            the left where another field of the same axis is padded there.
        packed: Concatenate the episodes instead of padding them, and add `cu_seqlens` and `position_ids`.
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
        pad: Mapping[str, Pad | float] | Pad | None = None,
        packed: bool = False,
        *,
        fields: Iterable[str] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        selection = selection_of(snapshot, may_be_empty=True)
        selection.refuse_steps("Episodes", "select without it, and read the condition as an annotation of the steps")
        reader = EpisodeReader(pad, bool(packed)).over(selection, fields, resize, channels_first)
        super().__init__(snapshot, reader, transform)


class EpisodeReader(Reader):
    def __init__(self, pad: Mapping[str, Pad | float] | Pad | None, packed: bool) -> None:
        self._pad, self.packed = pad, packed

    def choose(self, fields: Iterable[str] | None) -> dict[str, str]:
        if fields is None:
            specs = (column.spec for column in self.episodes.columns.values())
            return {spec.name: spec.name for spec in specs if spec.name not in _UNASKED and not is_unasked(spec)}
        return super().choose(fields)

    def step_tasks(self) -> Column | None:
        return None  # An item has all of its steps.

    def plan(self) -> None:
        self.sequences = sequences = [field for field in self.fields if field.axis != EPISODE]
        self._pads = _pads(self._pad, {field.name: field.column.spec for field in sequences}, self.meant_by)
        self._lengths: dict[str, np.ndarray] = {}  # of each axis in each episode
        for field in sequences:
            self._lengths[field.axis] = np.maximum(self._lengths.get(field.axis, 0), field.column.counts)
        self._leaders = {field.name: self._first_alike(field) for field in sequences}
        self._are_mapped = all(isinstance(each.column, ArrayColumn) and not each.column.is_remote for each in sequences)
        self._has_gaps = {each.name for each in sequences if (each.column.counts < self._lengths[each.axis]).any()}
        masked = {field.name for field in self.fields if field.masked} | self._has_gaps
        masks = {
            each.name: each.mask
            for each in self.fields
            if each.name in masked or (each.name in self._pads and not self.packed)
        }
        axes = self._lengths if self.packed else {}
        self._packing_keys = {axis: packing_keys(axis if len(axes) > 1 else STEP) for axis in axes}
        self.check_keys([*masks.values(), *(key for keys in self._packing_keys.values() for key in keys)])
        cuts = {positions: cut for cut, positions in self._packing_keys.values()}
        for field in sequences if self.packed else ():
            cuts |= dict.fromkeys((field.name, masks.get(field.name, field.name)), self._packing_keys[field.axis][0])
        self.joining = replace(self.joining, pads=self._pads, cuts=cuts)

    def _first_alike(self, field: BatchField) -> str:
        """The first field that is laid out just like this one in every batch, and so shares its placement."""
        side = self._pads[field.name].side
        others = (each for each in self.sequences if (each.axis, self._pads[each.name].side) == (field.axis, side))
        return next(each.name for each in others if np.array_equal(each.column.counts, field.column.counts))

    def offsets_of(self, field: BatchField) -> None:
        return None

    def items(self, selection: Selection) -> Items:
        return Items(np.ones(len(selection), np.int64))

    def gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        out: Gathered = {}
        lengths = {axis: counts[episodes] for axis, counts in self._lengths.items()}
        padded = {} if self.packed else self._padded(episodes, lengths)
        for field in self.fields:
            if field.axis == EPISODE:
                field.gather_one(out, episodes, steps)
            elif self.packed:
                self._gather_packed(out, field, episodes, lengths[field.axis])
            else:
                out[field.name], out[field.mask] = padded[field.name], padded[field.mask]
        for axis, (cut, positions) in self._packing_keys.items():
            out[cut], out[positions] = starts_of(lengths[axis]).astype(np.int32), ramps(lengths[axis])
        return out

    def _padded(self, episodes: np.ndarray, lengths: dict[str, np.ndarray]) -> Gathered:
        """One core cannot fill memory as fast as two, so the fields of a large batch are shared among threads."""
        out: Gathered = {}
        placed: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        tasks, size = [], 0
        for field in self.sequences:
            if (leader := self._leaders[field.name]) not in placed:
                side = self._pads[field.name].side
                placed[leader] = _placement(field.column.counts[episodes], lengths[field.axis], side)
            places, mask = placed[leader]
            tasks.append(partial(self._gather_padded, out, field, episodes, places, mask))
            size += mask.size * field.column.spec.itemsize if self._are_mapped else 0
        threads.run_all(tasks, size >= _THREAD_BYTES)
        return out

    def _gather_packed(self, out: Gathered, field: BatchField, episodes: np.ndarray, lengths: np.ndarray) -> None:
        (name, column, masked, _), starts = field, starts_of(lengths)
        out[name], exists = self._spread(field, episodes, starts[:-1], int(starts[-1]))
        if exists is not None:
            out[field.mask] = exists
        elif masked or name in self._has_gaps:
            out[field.mask] = ramps(lengths) < np.repeat(column.counts[episodes], lengths)

    def _gather_padded(
        self, out: Gathered, field: BatchField, episodes: np.ndarray, places: np.ndarray, mask: np.ndarray
    ) -> None:
        name, (batch, width) = field.name, mask.shape
        flat, exists = self._spread(field, episodes, places, batch * width)
        if flat.dtype == object:  # lists need no padding
            out[name] = np.empty(batch, object)
            for row, (values, real) in enumerate(zip(flat.reshape(batch, width), mask, strict=True)):
                out[name][row] = values[real].tolist()
        else:
            out[name] = flat.reshape(batch, width, *flat.shape[1:])
        if exists is not None:
            out[field.mask] = exists.reshape(batch, width)
        else:
            out[field.mask] = mask if self._leaders[name] == name else mask.copy()

    def _spread(
        self, field: BatchField, episodes: np.ndarray, places: np.ndarray, total: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The entries and, if the episodes' lengths do not tell it, which of them exist."""
        column, fill = field.column, self._pads[field.name].value
        if isinstance(column, SparseColumn):
            return column.spread_masked(episodes, places, total, fill)
        return column.spread(episodes, places, total, fill), None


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
    given: Mapping[str, Pad | float] | Pad | None, read: dict[str, Spec], meant_by: Callable[[str], dict[str, Spec]]
) -> dict[str, Pad]:
    if not isinstance(given, Mapping | Pad | None):
        raise InputError(f"pad takes a Pad, or a dict of them by field, got {given!r}")
    told: dict[str, Pad | float] = dict.fromkeys(read, given) if isinstance(given, Pad) else {}
    specs = dict(read)
    for name, pad in given.items() if isinstance(given, Mapping) else ():
        for found, spec in meant_by(name).items():
            if spec.axis == EPISODE:
                raise InputError(f"{spec.label} is one value an episode, so it is never padded")
            told[found], specs[found] = pad, spec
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
            advice = f". {_pad_ids_alone(given, read)}" if isinstance(given, Pad) else ""
            raise InputError(f"cannot pad {spec.label} with {pads[name].value!r}: {error}{advice}") from None
    if isinstance(given, Pad) and given.value != 0:
        ids, numbers = _ids_among(read), [name for name, spec in read.items() if spec.codec != TEXT]
        if ids and (others := [name for name in numbers if name not in ids]):
            warnings.warn(
                f"one Pad is for every field, so it also puts {given.value!r} in {', '.join(others)}. "
                + _pad_ids_alone(given, read),
                stacklevel=6,
            )
    return pads


def _ids_among(read: dict[str, Spec]) -> list[str]:
    """The fields that could be token ids."""
    integers = (name for name, spec in read.items() if spec.codec == RAW and spec.numpy.kind in "iu")
    return [name for name in integers if not name.endswith(("mask", "masks", "labels"))]


def _pad_ids_alone(pad: Pad, read: dict[str, Spec]) -> str:
    side = ", side='left'" if pad.side == "left" else ""
    pads = ", ".join(f"{name!r}: rs.Pad({pad.value!r}{side})" for name in _ids_among(read) or ["input_ids"])
    return f"To pad only some fields with it, name them: pad={{{pads}}}"
