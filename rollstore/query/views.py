"""The `episodes` and `steps` views, as Arrow datasets that read only the columns a query names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from rollstore.read.loading import load
from rollstore.read.selection import Selection, plain
from rollstore.schema.arrow import build_column, leaves, list_counts, list_values
from rollstore.schema.field import BUILTIN, CHECKSUM, EPISODE, RAW, TEXT, Spec, is_float
from rollstore.schema.layout import find, ramps, spans, starts_of
from rollstore.storage.version import Version

_BATCH_BYTES = 16 << 20
_ROW_BYTES = 32  # of `steps`, for its numbers and offsets
_PICTURE_BYTES, _PICTURES = 128 << 10, 4  # what a picture file is taken to weigh, and how many lie on another axis
# A run of frames as it is stored. As a list of numbers it would pass for pixels.
_CLIP = pa.struct({"chunk": pa.int64(), "first_frame": pa.int64(), "frames": pa.int64()})
_FILES = pa.large_list(pa.large_binary())


def entry_type(spec: Spec) -> pa.DataType:
    """An entry's type in SQL, which has no 16-bit floats. A vector is a list."""
    if spec.is_image:
        return _CLIP
    if spec.codec == TEXT or (spec.is_scalar and spec.dtype not in ("float16", "bfloat16")):
        return spec.entry_type
    dtype = spec.numpy
    leaf = pa.float32() if is_float(dtype) and dtype.itemsize == 2 else pa.from_numpy_dtype(dtype)
    return pa.large_list(leaf) if spec.shape else leaf


def _entries(spec: Spec, array: pa.Array, nan_is_null: bool = False) -> pa.Array:
    """Stored entries in their SQL type."""
    kind = entry_type(spec)
    if array.type == kind and not nan_is_null:
        return array
    leaf = leaves(array)
    if spec.is_image:
        return pa.StructArray.from_arrays(list(leaf.to_numpy().reshape(-1, 3).T), fields=list(_CLIP))
    if spec.dtype == "bfloat16":
        leaf = pc.shift_left(leaf.cast(pa.uint32()), pa.scalar(16, pa.uint32())).view(pa.float32())
    leaf = leaf.cast(kind.value_type if pa.types.is_large_list(kind) else kind)
    if nan_is_null and pa.types.is_floating(leaf.type):
        leaf = pc.if_else(pc.is_nan(leaf), None, leaf)
    if not pa.types.is_large_list(kind):
        return leaf
    return pa.LargeListArray.from_arrays(np.arange(len(array) + 1) * array.type.list_size, leaf)


class Scan:
    """What the views of one query share. Episodes are named by their position in id order."""

    def __init__(self, version: Version, query: str = "") -> None:
        self.version = version
        self.specs = version.specs
        self.annotations = version.annotations
        self.recorded = {field.name: field for field in version.episodes.schema if field.name != CHECKSUM.name}
        # Picture files are read only for a query that names their column, so that `select *` stays quick.
        pictures = (name for name, spec in self.specs.items() if spec.codec == "encoded")
        self.as_files = {name for name in pictures if _mentions(query.lower(), name.lower().replace('"', '""'))}
        self.with_nan: defaultdict[str, set[int]] = defaultdict(set)  # by column, the ids of episodes seen to have one

    @property
    def ids(self) -> np.ndarray:
        return self.version.episodes.index.ids

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.version.lengths(self.version.episodes.index)

    @cached_property
    def starts(self) -> np.ndarray:
        return starts_of(self.lengths)

    def read(self, episodes: np.ndarray, names: list[str]) -> dict[str, pa.Array]:
        index = self.version.episodes.index.take(episodes)
        if self.version.is_checked:
            self.version.check_now(index, names)
        return self.version.read(index, names)

    def mapped(self, episodes: np.ndarray, names: list[str]) -> Selection:
        """For reading a part of a row, or its frames."""
        selection = load(self.version, self.version.episodes.index.take(episodes), names)
        selection.check()
        return selection

    def note_nan(self, table: pa.Table, ids: pa.ChunkedArray) -> None:
        for name, values in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_floating(values.type) and pc.any(is_nan := pc.is_nan(values)).as_py():
                self.with_nan[name].update(pc.unique(ids.filter(is_nan)).to_pylist())

    def step_bytes(self, episodes: np.ndarray, names: list[str]) -> int:
        """About what a step of these columns takes."""
        specs = [self.specs[name] for name in names if name in self.specs and self.specs[name].is_timed]
        size = sum(spec.itemsize for spec in specs if spec.codec == RAW)
        for name in (spec.name for spec in specs if spec.codec == TEXT):
            pages = self.version.layout(self.version.episodes.index.take(episodes), name).pages
            size += 8 + sum(page.size for page in pages) // max(sum(page.entries for page in pages), 1)
        return size + _PICTURE_BYTES * sum(spec.name in self.as_files for spec in specs)

    def is_light(self, name: str) -> bool:
        """Whether a column is one number an episode."""
        spec = self.specs.get(name)
        return name in ("start", "stop") or (spec is not None and spec.is_scalar and spec.codec != TEXT)

    def groups(self, episodes: np.ndarray, names: list[str]) -> list[np.ndarray]:
        """Episodes in groups whose columns `names` take a few MB."""
        specs = [self.specs[name] for name in names if name in self.specs and not self.is_light(name)]
        sizes = np.full(len(episodes), 64)
        if specs:
            untimed = [spec.name for spec in specs if not spec.is_timed]
            sizes += self.lengths[episodes] * self.step_bytes(episodes, names)
            sizes += sum(_PICTURES * _PICTURE_BYTES if name in self.as_files else 2048 for name in untimed)
        return [episodes[span] for span in spans(sizes, _BATCH_BYTES)]


class _View(pyarrow.dataset.Dataset):
    """DuckDB calls `scanner` with the columns and the filter of each scan."""

    def __init__(self, scan: Scan, fields: dict[str, pa.DataType]) -> None:
        self._scan = scan
        self._schema = pa.schema(fields)
        self.failure: Exception | None = None

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def scanner(self, columns: list[str] | None = None, filter: Any = None, **_: Any) -> Any:
        names = list(self._schema.names if columns is None else columns)
        schema = pa.schema([self._schema.field(name) for name in names])
        # DuckDB only asks a scanner for its reader. Arrow's own would read dozens of batches ahead, whatever the limit.
        return SimpleNamespace(
            to_reader=lambda: pa.RecordBatchReader.from_batches(schema, self._batches(names, filter))
        )

    def _batches(self, names: list[str], condition: Any) -> Iterator[pa.RecordBatch]:
        try:
            episodes = np.arange(len(self._scan.ids))
            # An expression does not list its columns, but it prints their names.
            tested = (
                [] if condition is None else [name for name in self._schema.names if _mentions(str(condition), name)]
            )
            if condition is not None and (keys := self._episode_keys(episodes, tested)) is not None:
                self._scan.note_nan(keys, pa.chunked_array([self._scan.ids]))
                kept = keys.append_column("`row`", pa.array(episodes)).filter(condition)
                episodes, condition, tested = kept["`row`"].to_numpy(), None, []
            needed = list(dict.fromkeys([*names, *tested, self._schema.names[0]]))
            for table in self._tables(episodes, needed):
                self._scan.note_nan(table, table[self._schema.names[0]])
                yield from (table if condition is None else table.filter(condition)).select(names).to_batches()
        except Exception as error:
            self.failure = error  # DuckDB would hand it on as text, with a traceback inside
            raise

    def _episode_keys(self, episodes: np.ndarray, names: list[str]) -> pa.Table | None:
        """A row for each episode, if a filter on `names` can pick episodes before their arrays are read."""
        raise NotImplementedError

    def _tables(self, episodes: np.ndarray, names: list[str]) -> Iterator[pa.Table]:
        """The rows of these episodes, a few MB at a time."""
        raise NotImplementedError


def _mentions(text: str, name: str) -> bool:
    return re.search(rf"(?<![^\W\d])(?<!/){re.escape(name)}(?!\w)", text) is not None


class EpisodesView(_View):
    def __init__(self, scan: Scan) -> None:
        specs = scan.specs
        added = (specs[name] for name in scan.annotations if name not in scan.recorded)
        self._means = {spec.name for spec in added if spec.is_timed and spec.codec != TEXT and not spec.shape}
        fields = {name: entry_type(specs[name]) for name in BUILTIN} | {"start": pa.int64(), "stop": pa.int64()}
        for name, spec in sorted(specs.items(), key=lambda item: item[1].axis != EPISODE):
            is_list = spec.axis != EPISODE or spec.is_image
            fields[name] = pa.large_list(entry_type(spec)) if is_list else entry_type(spec)
        fields |= dict.fromkeys(self._means, pa.float64()) | dict.fromkeys(scan.as_files, _FILES)
        fields |= {name: field.type for name, field in scan.recorded.items() if name not in specs}
        super().__init__(scan, fields)

    def _episode_keys(self, episodes: np.ndarray, names: list[str]) -> pa.Table | None:
        return pa.table(self.read(episodes, names or ["id"])) if all(map(self._scan.is_light, names)) else None

    def _tables(self, episodes: np.ndarray, names: list[str]) -> Iterator[pa.Table]:
        return (pa.table(self.read(group, names)) for group in self._scan.groups(episodes, names))

    def read(self, episodes: np.ndarray, names: list[str]) -> dict[str, pa.Array]:
        scan = self._scan
        columns = scan.read(episodes, [name for name in names if name not in ("start", "stop")])
        for name, array in columns.items():
            if name in scan.as_files:
                columns[name] = _files(scan.mapped(episodes, [name]), name)
            elif spec := scan.specs.get(name):
                columns[name] = _mean(spec, array) if name in self._means else _whole(spec, array)
        for name, shift in (("start", 0), ("stop", 1)):
            if name in names:
                columns[name] = pa.array(scan.starts[episodes + shift])
        return columns


def _whole(spec: Spec, array: pa.Array) -> pa.Array:
    if spec.is_scalar:
        return _entries(spec, array)
    starts = starts_of(np.maximum(list_counts(array), 0))
    entries = _entries(spec, array.flatten())
    if spec.axis == EPISODE and not spec.is_image:
        return entries.take(pa.array(starts[:-1], mask=np.diff(starts) == 0))
    return pa.LargeListArray.from_arrays(starts, entries, mask=array.is_null())


def _files(selection: Selection, name: str) -> pa.Array:
    return pa.array([selection.value(name, at, as_files=True) for at in range(len(selection))], _FILES)


def _mean(spec: Spec, array: pa.Array) -> pa.Array:
    """The mean of the steps that have a value. NaN stands for none."""
    values = list_values(spec, array).astype(np.float64)
    owners = np.repeat(np.arange(len(array)), np.maximum(list_counts(array), 0))[~np.isnan(values)]
    counts = np.bincount(owners, minlength=len(array))
    sums = np.bincount(owners, values[~np.isnan(values)], len(array))
    return pa.array(sums / np.maximum(counts, 1), mask=counts == 0)


class StepsView(_View):
    def __init__(self, scan: Scan) -> None:
        timed = {name: entry_type(spec) for name, spec in scan.specs.items() if spec.is_timed and not spec.is_image}
        super().__init__(scan, {"episode_id": pa.int64(), "step": pa.int64()} | timed)

    def _episode_keys(self, episodes: np.ndarray, names: list[str]) -> pa.Table | None:
        return pa.table({"episode_id": self._scan.ids}) if names == ["episode_id"] else None

    def _tables(self, episodes: np.ndarray, names: list[str]) -> Iterator[pa.Table]:
        scan, fields = self._scan, [name for name in names if name not in ("episode_id", "step")]
        most = max(_BATCH_BYTES // (scan.step_bytes(episodes, fields) + _ROW_BYTES), 1)  # steps at a time
        for span in spans(scan.lengths[episodes] + 1, most):
            group = episodes[span]
            is_long = bool(scan.lengths[group[-1]] > most)  # Only the last one of a span can be.
            if len(whole := group[: len(group) - is_long]):
                yield self._rows(whole, scan.lengths[whole], scan.read(whole, fields))
            if is_long:
                yield from self._in_parts(group[-1:], fields, most)

    def _in_parts(self, episode: np.ndarray, names: list[str], most: int) -> Iterator[pa.Table]:
        """One long episode, through its maps, since Lance reads a row only whole."""
        selection = self._scan.mapped(episode, names)
        length = int(selection.lengths[0])
        for start in range(0, length, most):
            stop, arrays = min(start + most, length), {}
            for name in names:
                column = selection.column(name)
                end = min(stop, int(column.counts[0]))
                entries = plain(column.spec, column.run(0, start, end)) if end > start else None
                arrays[name] = build_column(column.spec, [entries])
                column.check()
            yield self._rows(episode, np.array([stop - start]), arrays, start)

    def _rows(self, episodes: np.ndarray, lengths: np.ndarray, arrays: dict[str, pa.Array], start: int = 0) -> pa.Table:
        """`lengths` steps of each episode from `start` on. arrays: a list of each one's entries from there."""
        scan, steps = self._scan, ramps(lengths)
        columns = {"episode_id": pa.array(np.repeat(scan.ids[episodes], lengths)), "step": pa.array(steps + start)}
        for name, array in arrays.items():
            counts = np.maximum(list_counts(array), 0)
            entries = array.flatten()
            values = _entries(scan.specs[name], entries, nan_is_null=name not in scan.recorded)
            if not np.array_equal(counts, lengths):  # a final observation, or an episode without the field
                picks = np.repeat(starts_of(counts)[:-1], lengths) + steps
                values = values.take(pa.array(picks, mask=steps >= np.repeat(counts, lengths)))
            columns[name] = values
        return pa.table(columns)


def episode_rows(version: Version, ids: np.ndarray) -> pa.Table:
    """The columns of `episodes` that are one plain value a row, for those of `ids` that exist, in their order."""
    scan = Scan(version)
    view, found = EpisodesView(scan), find(scan.ids, ids)
    return pa.table(view.read(found[found >= 0], [field.name for field in view.schema if not field.type.num_fields]))
