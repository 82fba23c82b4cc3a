"""The `episodes` and `steps` views, as Arrow datasets that read only the columns a query names."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from rollstore.schema.arrow import leaves, list_counts, list_values
from rollstore.schema.field import BUILTIN, CHECKSUM, EPISODE, TEXT, Spec, is_float
from rollstore.schema.layout import find, ramps, spans, starts_of
from rollstore.storage.version import Version

_BATCH_BYTES = 16 << 20


def entry_type(spec: Spec) -> pa.DataType:
    """An entry's type in SQL, which has no 16-bit floats. A vector is a list."""
    if spec.codec == TEXT or (spec.is_scalar and spec.dtype not in ("float16", "bfloat16")):
        return spec.entry_type
    dtype = np.dtype(np.int64) if spec.is_image else spec.numpy
    leaf = pa.float32() if is_float(dtype) and dtype.itemsize == 2 else pa.from_numpy_dtype(dtype)
    return pa.large_list(leaf) if spec.shape or spec.is_image else leaf


def _entries(spec: Spec, array: pa.Array, nan_is_null: bool = False) -> pa.Array:
    """Stored entries in their SQL type."""
    kind = entry_type(spec)
    if array.type == kind and not nan_is_null:
        return array
    leaf = leaves(array)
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

    def __init__(self, version: Version) -> None:
        self.version = version
        self.specs = version.specs
        self.annotations = version.annotations
        self.recorded = {field.name: field for field in version.episodes.schema if field.name != CHECKSUM.name}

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

    def is_light(self, name: str) -> bool:
        """Whether a column is one number an episode."""
        spec = self.specs.get(name)
        return name in ("start", "stop") or (spec is not None and spec.is_scalar and spec.codec != TEXT)

    def groups(self, episodes: np.ndarray, names: list[str]) -> list[np.ndarray]:
        """Episodes in groups whose columns `names` take a few MB."""
        specs = [self.specs[name] for name in names if name in self.specs and not self.is_light(name)]
        sizes = np.full(len(episodes), 64)
        if specs:
            timed = [spec for spec in specs if spec.is_timed and not spec.is_image]
            step_bytes = sum(64 if spec.codec == TEXT else spec.itemsize for spec in timed)
            sizes += self.lengths[episodes] * step_bytes + 2048 * sum(not spec.is_timed for spec in specs)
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
        return pyarrow.dataset.Scanner.from_batches(self._batches(names, filter), schema=schema)

    def _batches(self, names: list[str], condition: Any) -> Iterator[pa.RecordBatch]:
        try:
            episodes = np.arange(len(self._scan.ids))
            # An expression does not list its columns, but it prints their names.
            tested = [] if condition is None else [name for name in self._schema.names if _mentions(condition, name)]
            if condition is not None and (keys := self._episode_keys(episodes, tested)) is not None:
                kept = keys.append_column("`row`", pa.array(episodes)).filter(condition)
                episodes, condition, tested = kept["`row`"].to_numpy(), None, []
            needed = list(dict.fromkeys([*names, *tested, self._schema.names[0]]))
            for group in self._scan.groups(episodes, needed):
                table = pa.table(self.read(group, needed))
                yield from (table if condition is None else table.filter(condition)).select(names).to_batches()
        except Exception as error:
            self.failure = error  # DuckDB would hand it on as text, with a traceback inside
            raise

    def _episode_keys(self, episodes: np.ndarray, names: list[str]) -> pa.Table | None:
        """A row for each episode, if a filter on `names` can pick episodes before their arrays are read."""
        raise NotImplementedError

    def read(self, episodes: np.ndarray, names: list[str]) -> dict[str, pa.Array]:
        raise NotImplementedError


def _mentions(condition: pc.Expression, name: str) -> bool:
    return re.search(rf"(?<![^\W\d])(?<!/){re.escape(name)}(?!\w)", str(condition)) is not None


class EpisodesView(_View):
    def __init__(self, scan: Scan) -> None:
        specs = scan.specs
        added = (specs[name] for name in scan.annotations if name not in scan.recorded)
        self._means = {spec.name for spec in added if spec.is_timed and spec.codec != TEXT and not spec.shape}
        fields = {name: entry_type(specs[name]) for name in BUILTIN} | {"start": pa.int64(), "stop": pa.int64()}
        for name, spec in sorted(specs.items(), key=lambda item: item[1].axis != EPISODE):
            is_list = spec.axis != EPISODE or spec.is_image
            fields[name] = pa.large_list(entry_type(spec)) if is_list else entry_type(spec)
        fields |= dict.fromkeys(self._means, pa.float64())
        fields |= {name: field.type for name, field in scan.recorded.items() if name not in specs}
        super().__init__(scan, fields)

    def _episode_keys(self, episodes: np.ndarray, names: list[str]) -> pa.Table | None:
        return pa.table(self.read(episodes, names or ["id"])) if all(map(self._scan.is_light, names)) else None

    def read(self, episodes: np.ndarray, names: list[str]) -> dict[str, pa.Array]:
        scan = self._scan
        columns = scan.read(episodes, [name for name in names if name not in ("start", "stop")])
        for name, array in columns.items():
            if spec := scan.specs.get(name):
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

    def read(self, episodes: np.ndarray, names: list[str]) -> dict[str, pa.Array]:
        scan = self._scan
        lengths = scan.lengths[episodes]
        steps = ramps(lengths)
        columns = {"episode_id": pa.array(np.repeat(scan.ids[episodes], lengths)), "step": pa.array(steps)}
        for name, array in scan.read(episodes, [name for name in names if name not in columns]).items():
            counts = np.maximum(list_counts(array), 0)
            entries = array.flatten()
            values = _entries(scan.specs[name], entries, nan_is_null=name not in scan.recorded)
            if not np.array_equal(counts, lengths):  # a final observation, or an episode without the field
                picks = np.repeat(starts_of(counts)[:-1], lengths) + steps
                values = values.take(pa.array(picks, mask=steps >= np.repeat(counts, lengths)))
            columns[name] = values
        return columns


def episode_rows(version: Version, ids: np.ndarray) -> pa.Table:
    """The columns of `episodes` that are one plain value a row, for those of `ids` that exist, in their order."""
    scan = Scan(version)
    view, found = EpisodesView(scan), find(scan.ids, ids)
    return pa.table(view.read(found[found >= 0], [field.name for field in view.schema if not field.type.num_fields]))
