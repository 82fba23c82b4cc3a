"""`Reader`: from episodes and steps to a batch of tensors, over a snapshot or over a replay buffer's episodes."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from rollstore.read import faults
from rollstore.read.arrays import ArrayColumn, Window
from rollstore.read.columns import HERE, Column, ImageOptions
from rollstore.read.selection import Selection
from rollstore.schema import names
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import BUILTIN, EPISODE, Spec
from rollstore.train.items import Items, make_keys
from rollstore.train.padding import Joining

Size = Sequence[int]
Resize = Size | Mapping[str, Size] | None
Gathered = dict[str, np.ndarray]


class EpisodeSet(Protocol):
    """A `Selection`, which describes these, or a replay buffer's pool, whose arrays change as episodes come and go."""

    @property
    def ids(self) -> np.ndarray: ...
    @property
    def transitions(self) -> np.ndarray: ...
    @property
    def terminated(self) -> np.ndarray: ...
    @property
    def specs(self) -> Mapping[str, Spec]: ...
    @property
    def columns(self) -> Mapping[str, Column]: ...
    def column(self, name: str) -> Column: ...
    def check(self, positions: np.ndarray) -> None: ...
    def lacks(self, name: str) -> bool: ...
    def lacks_final(self, name: str) -> bool: ...


class BatchField(NamedTuple):
    name: str
    column: Column
    masked: bool  # some episode lacks it

    @property
    def axis(self) -> str:
        return self.column.spec.axis

    @property
    def is_array(self) -> bool:
        """Whether a `WindowGather` can read it."""
        return isinstance(self.column, ArrayColumn) and self.column.spec.is_timed

    def window(self, offsets: np.ndarray | None, masked: bool, prefix: str = "") -> Window:
        """Without offsets, the entry at the step itself. With a prefix, around the later step."""
        assert isinstance(self.column, ArrayColumn)
        mask = f"{prefix}{self.name}_mask" if masked else None
        at = HERE if offsets is None else offsets
        return Window(prefix + self.name, self.column, at, mask, is_later=bool(prefix), is_flat=offsets is None)

    def gather_one(self, out: Gathered, episodes: np.ndarray, steps: np.ndarray) -> None:
        """One entry an item: a field at its step, or an attribute."""
        at = np.zeros(len(steps), np.int64) if self.axis == EPISODE else steps
        values, mask = self.column.window(episodes, at, HERE)
        out[self.name] = values[:, 0]
        if self.masked:
            out[f"{self.name}_mask"] = mask[:, 0]


class Reader:
    """A subclass says what an item is. It is made from its settings, and `over` then binds it to episodes."""

    episodes: EpisodeSet
    fields: list[BatchField]
    joining = Joining()

    def over(self, episodes: EpisodeSet, fields: Iterable[str] | None, resize: Resize, channels_first: bool) -> Self:
        bound = copy.copy(self)
        chosen = bound.choose(episodes, fields)
        sizes = _sizes(episodes.specs, resize)
        bound.episodes, bound.fields = episodes, []
        for name in chosen:
            column = episodes.column(name).viewed(ImageOptions(sizes.get(name), bool(channels_first)))
            bound.fields.append(BatchField(name, column, episodes.lacks(name)))
        bound.plan()
        return bound

    def choose(self, episodes: EpisodeSet, fields: Iterable[str] | None) -> list[str]:
        """The columns to read. Unasked, those that go by steps, and the user's own attributes."""
        if fields is not None:
            return names.named(fields, episodes.specs)
        specs = (column.spec for column in episodes.columns.values())
        return [spec.name for spec in specs if spec.is_timed or (spec.axis == EPISODE and spec.name not in BUILTIN)]

    def plan(self) -> None:
        """Check `fields`, and work out whatever is the same for every batch."""
        raise NotImplementedError

    def items(self, selection: Selection) -> Items:
        raise NotImplementedError

    def gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        """episodes: by position."""
        raise NotImplementedError

    def batch(self, episodes: np.ndarray, steps: np.ndarray, weights: np.ndarray | None = None) -> dict[str, Any]:
        self.episodes.check(episodes)
        batch: dict[str, Any] = self.gather(episodes, steps)
        if faults.happened:
            for field in self.fields:
                field.column.check()
        batch["key"] = np.empty((len(episodes), 2), np.int64)
        make_keys(self.episodes.ids, episodes, steps, batch["key"])
        if weights is not None:
            batch["weight"] = weights
        for name, values in batch.items():
            batch[name] = to_tensor(values)
        return batch

    def check_timed(self) -> None:
        for name, column, _ in self.fields:
            if (axis := column.spec.axis) != EPISODE and not column.spec.is_timed:
                raise InputError(f"field {name!r} lies on the {axis} axis, which has no steps; read it with Episodes")

    def check_keys(self, made: Iterable[str]) -> None:
        """Refuse a column that an entry made for the batch would hide."""
        if clashes := {field.name for field in self.fields}.intersection(made):
            name = min(clashes)
            raise InputError(f"{name!r} clashes with an entry that this dataset makes; leave it out with fields=")


def _sizes(specs: Mapping[str, Spec], resize: Resize) -> dict[str, tuple[int, int] | None]:
    images = [name for name, spec in specs.items() if spec.is_image]
    if not isinstance(resize, Mapping):
        return {name: _size(resize) for name in images}
    sizes: dict[str, tuple[int, int] | None] = {}
    for name, size in resize.items():
        found = [each for each in names.expand(name, specs) if each in images]
        if not found:
            raise InputError(f"cannot resize {name!r}: it is not an image field")
        sizes |= dict.fromkeys(found, _size(size))
    return sizes


def _size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, Sequence) or len(size) != 2:
        raise InputError(f"resize takes (height, width), got {size!r}")
    return whole_number("the height", size[0], 1), whole_number("the width", size[1], 1)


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
