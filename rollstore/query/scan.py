"""Reading a store for one query, a few MB at a time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema.field import CHECKSUM, EPISODE, PRIVATE, RAW, TEXT, Spec
from rollstore.schema.layout import COUNT, find, spans, starts_of
from rollstore.storage.index import Index
from rollstore.storage.version import Version

_BATCH_BYTES = 16 << 20
_PICTURE_BYTES, _PICTURES = 128 << 10, 4  # what a picture file is taken to weigh, and how many lie on another axis
_ATTRIBUTE_BYTES = 2048
_ANNOUNCED = 64  # episodes


def mentions(text: str, name: str) -> bool:
    return re.search(rf"(?<![^\W\d])(?<!/){re.escape(name)}(?!\w)", text) is not None


class Scan:
    """What the views of one query share. Episodes are named by their position in id order."""

    def __init__(self, version: Version, query: str = "", among: np.ndarray | None = None) -> None:
        """among: the ids of the only episodes that the views show."""
        self.version = version
        self.visible = np.arange(len(self.ids)) if among is None else find(self.ids, among)
        self.is_stopped = False  # whether the query has run out of time
        self.specs = version.specs
        self.annotations = version.annotations
        hidden = {CHECKSUM.name, *(name for name in version.episodes.schema.names if name.startswith(PRIVATE))}
        self.recorded = {field.name: field for field in version.episodes.schema if field.name not in hidden}
        # Picture files are read only for a query that names their column, so that `select *` stays quick.
        pictures = (name for name, spec in self.specs.items() if spec.codec == "encoded")
        self.as_files = {name for name in pictures if mentions(query.lower(), name.lower().replace('"', '""'))}
        self.with_nan: defaultdict[str, set[int]] = defaultdict(set)  # by column, the ids of episodes seen to have one

    @property
    def ids(self) -> np.ndarray:
        return self.version.episodes.index.ids

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.version.lengths(self.version.episodes.index)

    @cached_property
    def _recorded_lengths(self) -> np.ndarray:
        return self.version.untrimmed().lengths(self.version.episodes.index) if self.version.has_trims else self.lengths

    @cached_property
    def starts(self) -> np.ndarray:
        return starts_of(self.lengths)

    def check_time(self) -> None:
        """For a view that may work long for few rows, since DuckDB can stop only between batches."""
        if self.is_stopped:
            raise TimeoutError

    def index(self, episodes: np.ndarray) -> Index:
        return self.version.episodes.index.take(episodes)

    def spans(self, episodes: np.ndarray, name: str) -> pa.Array | None:
        return self.version.read_spans(self.index(episodes), name)

    def read(self, episodes: np.ndarray, names: list[str]) -> dict[str, pa.Array]:
        index = self.index(episodes)
        if self.version.is_checked:
            self.version.check_now(index, names)
        return self.version.read(index, names)

    def mapped(self, episodes: np.ndarray, names: list[str]) -> Selection:
        """For reading a part of a row, or its frames."""
        selection = load(self.version, self.index(episodes), names)
        selection.check()
        return selection

    def note_nan(self, table: pa.Table, ids: pa.ChunkedArray) -> None:
        for name, values in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_floating(values.type) and pc.any(is_nan := pc.is_nan(values)).as_py():
                self.with_nan[name].update(pc.unique(ids.filter(is_nan)).to_pylist())

    def is_light(self, name: str) -> bool:
        """Whether a column is one number an episode."""
        spec = self.specs.get(name)
        return spec.is_scalar and spec.codec != TEXT if spec else name not in self.recorded

    def value_bytes(self, episodes: np.ndarray, spec: Spec) -> int:
        """About what an entry takes, or a row of a ragged one."""
        if spec.codec != TEXT:
            return spec.itemsize if spec.codec == RAW else _PICTURE_BYTES * (spec.name in self.as_files)
        pages = self.version.untrimmed().layout(self.index(episodes), spec.name).pages
        return 8 + sum(page.size for page in pages) // max(sum(page.entries for page in pages), 1)

    def _attribute_bytes(self, spec: Spec) -> int:
        """A guess, but no more than a whole row takes on average, if the values lie in the rows."""
        is_apart = spec.is_shared or spec.name in self.annotations
        return _ATTRIBUTE_BYTES if is_apart else min(_ATTRIBUTE_BYTES, self._row_bytes or _ATTRIBUTE_BYTES)

    @cached_property
    def _row_bytes(self) -> int:
        rows = self.version.episodes
        return sum(map(rows.size, rows.fragments)) // max(len(self.ids), 1)

    def sizes(self, episodes: np.ndarray, names: list[str]) -> np.ndarray:
        """About how many bytes these columns take in each episode. A trimmed one is read whole, and then cut."""
        sizes = np.full(len(episodes), 64)
        for spec in (self.specs[name] for name in names if name in self.specs and not self.is_light(name)):
            if spec.is_timed and not spec.has_rows:
                sizes += self._recorded_lengths[episodes] * self.value_bytes(episodes, spec)
            elif spec.axis == EPISODE or spec.is_image:
                sizes += _PICTURES * _PICTURE_BYTES if spec.name in self.as_files else self._attribute_bytes(spec)
            else:
                counts = self.version.untrimmed().layout(self.index(episodes), spec.name).rows[:, COUNT]
                sizes += np.maximum(counts, 0).astype(np.int64) * self.value_bytes(episodes, spec)
        return sizes


def batches(sizes: np.ndarray) -> list[slice]:
    """Consecutive items that take a few MB together. Only the last one of a batch can take more."""
    return spans(sizes, _BATCH_BYTES)


def in_order(selection: Selection, positions: np.ndarray) -> Iterator[int]:
    """These positions, for reading their texts one by one. A bucket is asked for many at once."""
    columns = [column for column in selection.columns.values() if column.spec.codec == TEXT]
    for start in range(0, len(positions), _ANNOUNCED):
        block = positions[start : start + _ANNOUNCED]
        for column in columns:
            if len(having := block[column.counts[block] > 0]):
                column.announce(having, np.zeros(len(having), np.int64), column.counts[having].astype(np.int64))
        yield from block.tolist()


def per_batch(size: int) -> int:
    """How many items of a size a batch has room for."""
    return _BATCH_BYTES // size
