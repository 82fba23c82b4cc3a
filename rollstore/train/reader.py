"""`Reader`: from episodes and steps to a batch of tensors, over a snapshot or over a replay buffer's episodes."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from rollstore import posix
from rollstore.read import advice, decoded, faults
from rollstore.read.arrays import ArrayColumn
from rollstore.read.clocks import Rule
from rollstore.read.columns import HERE, Column, ImageOptions, Runs, ScalarColumn
from rollstore.read.documents import Decoder
from rollstore.read.episode_set import EpisodeSet
from rollstore.read.remote_pages import advice_only
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema import documents, names
from rollstore.schema.clocks import clocks_of
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, TEXT, Spec
from rollstore.train.by_time import ByTime
from rollstore.train.fields import (
    FLAGS,
    BatchField,
    FlagColumn,
    Gathered,
    is_interrupted,
    is_unasked,
    readable,
)
from rollstore.train.images import Resize, hidden_layouts, image_options
from rollstore.train.items import Items, make_keys
from rollstore.train.needs import Need, around, within
from rollstore.train.padding import Batch, Joining, Pad, mask_name
from rollstore.train.pressure import Pressure
from rollstore.train.ragged import RaggedPlaces

_KEY_BYTES = 16
_SHARED = frozenset({torch.float16, torch.float32, torch.float64, torch.int64})  # the usual dtypes that numpy has too


class Reader:
    """A subclass says what an item is. It is made from its settings, and `over` then binds it to episodes."""

    episodes: EpisodeSet
    sources: dict[str, str]  # the stored name, by the name in the batch
    fields: list[BatchField]
    joining: Joining
    by_time: ByTime | None = None
    as_entry: Callable[[np.ndarray], Any] | None = None  # in place of `to_tensor`
    row_bytes = 0  # about those of an item, if batches may be read together and split
    _tasks: Column | None
    _ragged: list[BatchField]
    _texts: list[str]  # the entries that may hold documents
    _is_plain: bool

    def over(self, episodes: EpisodeSet, fields: Iterable[str] | None, resize: Resize, channels_first: bool) -> Self:
        bound = copy.copy(self)
        if isinstance(episodes, Selection) and not len(episodes):
            # An empty epoch reads nothing, and the fields that it names may not have been written yet.
            bound.episodes, bound.sources, bound.fields, bound.joining = episodes, {}, [], Joining(frozenset())
        else:
            bound.bind(episodes, fields, resize, channels_first)
        return bound

    def bind(self, episodes: EpisodeSet, fields: Iterable[str] | None, resize: Resize, channels_first: bool) -> None:
        self.episodes, self.fields = episodes, []
        self.sources = self.choose(fields)
        specs = readable(episodes)
        read = {name: specs[stored] for name, stored in self.sources.items()}
        images = image_options(read, resize, channels_first, self.meant_by)
        for name, stored in self.sources.items():
            is_flag = stored not in episodes.specs
            column = FlagColumn(FLAGS[stored], episodes) if is_flag else episodes.column(stored)
            column = column.viewed(images.get(name, ImageOptions()))
            if isinstance(column, SparseColumn) and column.spec.ragged and column.spec.codec != TEXT:
                column = RaggedPlaces(column.spec, column.values, column.spans)
            is_masked = not (is_flag or is_interrupted(column.spec)) and episodes.lacks(stored)
            self.fields.append(BatchField(name, column, is_masked, mask_name(name, read)))
        self.joining = Joining(frozenset(read), channels_last=hidden_layouts(read, images))
        self.check_keys(["key"])
        self.plan()
        self._ragged = [field for field in self.outputs() if isinstance(field.column, RaggedPlaces)]
        self.joining = replace(self.joining, ragged=frozenset(field.name for field in self._ragged))
        self._texts = [field.name for field in self.outputs() if documents.may_hold(field.column.spec)]
        self._tasks = self.step_tasks()
        self._is_plain = self.joining.is_evident and self._tasks is None
        self._pressure = Pressure()
        self.row_bytes = self._row_bytes() if self._is_plain and self.has_rows() else 0

    def has_rows(self) -> bool:
        """Whether an item has the same values and shapes in every batch."""
        return False

    def _row_bytes(self) -> int:
        """Frames and text are slow to read anyway, and a bucket's cache judges each batch. So they make it 0."""
        size = _KEY_BYTES
        for field in self.fields:
            if not isinstance(field.column, ScalarColumn | FlagColumn) and type(field.column) is not ArrayColumn:
                return 0
            offsets = self.offsets_of(field)
            size += field.column.spec.itemsize * (1 if offsets is None else len(offsets))
        return size

    def choose(self, fields: Iterable[str] | None) -> dict[str, str]:
        """The `sources`. Unasked, the columns that go by steps, and the user's own attributes."""
        if fields is not None:
            return names.renamed(fields, readable(self.episodes))
        specs = (column.spec for column in self.episodes.columns.values() if not is_unasked(column.spec))
        chosen = (spec.name for spec in specs if spec.is_timed or (spec.axis == EPISODE and spec.name not in BUILTIN))
        return {name: name for name in chosen}

    def meant_by(self, name: str) -> dict[str, Spec]:
        """The fields that an option's key stands for. It is their name in the batch, or else their stored name."""
        specs = readable(self.episodes)
        specs |= {new: specs[stored] for new, stored in self.sources.items()}
        found = names.expand(name, specs)
        renamed = [new for new, stored in self.sources.items() if stored in found and stored not in self.sources]
        return {each: specs[each] for each in (*found, *renamed)}

    def step_tasks(self) -> Column | None:
        """The column with each step's own task, if the batch has a task and it can change within an episode."""
        read = {field.name: field.column for field in self.fields}
        unread = self.episodes.columns.get("step_task") if self.sources.get("task") == "task" else None
        columns = filter(None, (read.get("step_task"), unread, read.get("task")))
        return next((column for column in columns if column.spec.is_timed and column.spec.codec == TEXT), None)

    def plan(self) -> None:
        """Check `fields`, and work out whatever is the same for every batch."""
        raise NotImplementedError

    def outputs(self) -> list[BatchField]:
        """The entries of a batch that hold the store's values."""
        return self.fields

    def items(self, selection: Selection) -> Items:
        raise NotImplementedError

    def gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        """episodes: by position."""
        raise NotImplementedError

    def offsets_of(self, field: BatchField) -> np.ndarray | None:
        """Where an item reads a field, from its own step. None stands for the whole episode."""
        raise NotImplementedError

    def needs(self, steps: Runs) -> list[Need]:
        """What the items at these runs of steps read. It may have to wait for clocks."""
        needs, episodes = self.by_time.needs(steps) if self.by_time else [], steps[0]
        for field in self.fields:
            column, offsets = field.column, self.offsets_of(field)
            if offsets is None or field.axis == EPISODE:
                starts = np.zeros((len(episodes), 1), np.int64)
                needs.append(Need(column, within(column, episodes, starts, column.counts[episodes, None]), 0))
            elif not (self.by_time and self.by_time.has(field)):
                needs.append(Need(column, around(column, steps, offsets), len(offsets)))
        return needs

    def has_room_ahead(self) -> bool:
        """Where memory is short, the scattered pages of many batches would be evicted before they are copied."""
        return bool(decoded.current.get()) or not self._pressure.is_short_of_memory()

    def batch(self, episodes: np.ndarray, steps: np.ndarray, weights: np.ndarray | None = None) -> dict[str, Any]:
        pressure = self._pressure
        if pressure.unwatched > 0 or decoded.current.get():  # With a window, the sampler has announced the reads.
            pressure.unwatched -= 1
            return self._batch(episodes, steps, weights)
        before = posix.disk_reads()
        if is_announced := pressure.is_worth_announcing(episodes, steps):
            self.episodes.check(episodes)
            with advice_only(), advice.noting() as ranges:
                for need in self.needs((episodes, steps, steps + 1)):
                    need.announce()
            advice.load(ranges)
        batch = self._batch(episodes, steps, weights)
        pressure.note(posix.disk_reads() - before, is_announced)
        return batch

    def _batch(self, episodes: np.ndarray, steps: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        self.episodes.check(episodes)
        batch: dict[str, Any] = self.gather(episodes, steps)
        if self.by_time:
            self.by_time.gather(batch, episodes, steps)
        for name, column, _, mask in self._ragged:
            assert isinstance(column, RaggedPlaces)
            batch[name], batch[mask] = column.padded(batch[name], batch[mask], self.joining.pads.get(name, Pad()).value)
        if faults.happened:
            for column in (*(field.column for field in self.fields), *(self.by_time.clocks if self.by_time else ())):
                column.check()
        batch["key"] = np.empty((len(episodes), 2), np.int64)
        make_keys(self.episodes.ids, episodes, steps, batch["key"])
        if weights is not None:
            if "weight" in batch:
                self.check_keys(["weight"])
            batch["weight"] = weights
        as_entry = self.as_entry or to_tensor
        for name, values in batch.items():
            batch[name] = as_entry(values)
        if self._texts:
            decoder = Decoder(self.episodes.columns.get(documents.PICTURES.name), map(int, episodes))
            batch |= {name: decoder.decode(batch[name]) for name in self._texts if name in batch}
        if self._is_plain:
            return batch
        tasks = self._tasks.window(episodes, steps, HERE)[0][:, 0].tolist() if self._tasks else None
        return Batch.of(batch, self.joining, tasks)

    def plan_by_time(self, offsets: Mapping[str, np.ndarray], rule: Rule) -> list[BatchField]:
        """Take on the fields of other axes and those whose offsets are seconds, as floats. Returns the rest."""
        by_time, by_step = list[BatchField](), list[BatchField]()
        for field in self.fields:
            is_apart = field.axis != EPISODE and not (spec := field.column.spec).is_timed
            if is_apart and not clocks_of(field.axis, self.episodes.specs):
                raise InputError(
                    f"{spec.label} lies on the {spec.axis} axis, which has no steps; read it with rollstore.Episodes. "
                    "If a field has the axis's times, declare it once: store.writer(fields={name: Field(clock=True)})"
                )
            is_in_seconds = field.name in offsets and offsets[field.name].dtype.kind == "f"
            (by_time if is_apart or is_in_seconds else by_step).append(field)
        self.by_time = ByTime(self.episodes, by_time, offsets, rule) if by_time else None
        return by_step

    def masks_by_time(self) -> list[str]:
        return self.by_time.masks() if self.by_time else []

    def check_keys(self, made: Iterable[str]) -> None:
        """Refuse a column that an entry made for the batch would hide, or whose mask it would."""
        clashes = {name for name, count in Counter([*self.sources, *made]).items() if count > 1}
        owners = [field for field in self.fields if field.name in clashes]
        for field in owners or [field for field in self.fields if field.mask in clashes]:
            what = repr(field.name) if owners else f"the mask of {field.name!r}"
            stored = self.sources[field.name]
            raise InputError(
                f"{what} clashes with an entry that this dataset makes; leave it out of fields=, or read it under "
                f"another name with fields={{{'stored_' + stored!r}: {stored!r}, ...}}"
            )
        if clashes:
            raise InputError(
                f"this dataset makes two entries named {min(clashes)!r}; rename a field with fields={{...}}"
            )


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


def from_tensor(given: Any) -> Any:
    """A plain tensor as an array, by the shortest way. `as_array` sees to everything else."""
    if type(given) is torch.Tensor and given.dtype in _SHARED:
        try:
            return given.numpy(force=True)
        except (TypeError, RuntimeError):
            return given
    return given


def _listed(values: Any) -> Any:
    if isinstance(values, list):
        return values if values and isinstance(values[0], str) else [_listed(value) for value in values]
    return to_tensor(values) if isinstance(values, np.ndarray) else values
