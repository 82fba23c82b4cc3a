"""Which columns a dataset reads and how, and turning what was gathered into tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstore.read.bundle import Window
from rollstore.read.columns import AS_STORED, HERE, ArrayColumn, Column, ImageOptions
from rollstore.read.snapshot import Snapshot
from rollstore.schema import names
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import BUILTIN, EPISODE, Spec

Size = Sequence[int]
Resize = Size | Mapping[str, Size] | None
Gathered = dict[str, np.ndarray]


class BatchField(NamedTuple):
    name: str
    column: Column
    look: ImageOptions
    masked: bool  # some episode lacks it

    @property
    def axis(self) -> str:
        return self.column.spec.axis


def is_default(spec: Spec) -> bool:
    """Whether a dataset of steps gives this column unasked."""
    return spec.is_timed or (spec.axis == EPISODE and spec.name not in BUILTIN)


def looks(specs: Mapping[str, Spec], resize: Resize, channels_first: bool) -> dict[str, ImageOptions]:
    images = [name for name, spec in specs.items() if spec.is_image]
    sizes = dict.fromkeys(images, resize)
    if isinstance(resize, Mapping):
        sizes = dict.fromkeys(images)
        for name, size in resize.items():
            found = [each for each in names.expand(name, specs) if each in images]
            if not found:
                raise InputError(f"cannot resize {name!r}: it is not an image field")
            sizes |= dict.fromkeys(found, size)
    return {name: ImageOptions(_size(size), bool(channels_first)) for name, size in sizes.items()}


def _size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, Sequence) or len(size) != 2:
        raise InputError(f"resize takes (height, width), got {size!r}")
    return whole_number("the height", size[0], 1), whole_number("the width", size[1], 1)


def pick(snapshot: Snapshot, chosen: Iterable[str], resize: Resize, channels_first: bool) -> list[BatchField]:
    how = looks(snapshot._specs, resize, channels_first)
    columns = {name: snapshot._column(name) for name in chosen}
    return [
        BatchField(name, column, how.get(name, AS_STORED), bool((column.counts < 0).any()))
        for name, column in columns.items()
    ]


def check_timed(picks: Iterable[BatchField]) -> None:
    for each in picks:
        if each.axis != EPISODE and not each.column.spec.is_timed:
            raise InputError(
                f"field {each.name!r} lies on the {each.axis} axis, which has no steps; read it with Episodes"
            )


def check_keys(picks: Iterable[BatchField], made: Iterable[str]) -> None:
    """Refuse a column that an entry made for the batch would hide."""
    if clashes := {each.name for each in picks}.intersection(made):
        raise InputError(f"{min(clashes)!r} clashes with an entry that this dataset makes; leave it out with fields=")


def is_plain(each: BatchField) -> bool:
    """Whether it can be gathered in a `Bundle`."""
    return isinstance(each.column, ArrayColumn) and each.column.spec.is_timed


def window_of(each: BatchField, offsets: np.ndarray | None, masked: bool) -> Window:
    """Without offsets, the entry at the step itself."""
    assert isinstance(each.column, ArrayColumn)
    mask = f"{each.name}_mask" if masked else None
    return Window(each.name, each.column, HERE if offsets is None else offsets, mask, is_flat=offsets is None)


def gather_one(out: Gathered, each: BatchField, episodes: np.ndarray, steps: np.ndarray) -> None:
    """One entry an item: a field at its step, or an attribute."""
    at = np.zeros(len(steps), np.int64) if each.axis == EPISODE else steps
    values, mask = each.column.window(episodes, at, HERE, each.look)
    out[each.name] = values[:, 0]
    if each.masked:
        out[f"{each.name}_mask"] = mask[:, 0]


def to_tensor(array: np.ndarray) -> Any:
    """Without a copy. Objects (text, pictures of varying size) become lists."""
    kind = array.dtype.kind
    if kind in "fiub":
        return torch.from_numpy(array)
    if kind == "O":
        return _listed(array.tolist())
    if kind == "M":
        return torch.from_numpy(array.view(np.int64))
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def _listed(values: Any) -> Any:
    if isinstance(values, list):
        return values if values and isinstance(values[0], str) else [_listed(value) for value in values]
    return to_tensor(values) if isinstance(values, np.ndarray) else values
