"""The views with a row for each entry of an axis: `steps`, and those behind `entries('imu')`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rollstore.query import cells
from rollstore.query.scan import Scan, batches, per_batch
from rollstore.query.views import View
from rollstore.read.columns import Column
from rollstore.read.loading import axis_counts
from rollstore.read.selection import plain
from rollstore.read.sparse import SparseColumn
from rollstore.schema.arrow import build_column
from rollstore.schema.field import EPISODE, STEP, Spec
from rollstore.schema.layout import ramps, starts_of
from rollstore.schema.sparse import FIRST, SIZE, lengths_in

_ROW_BYTES = 32  # for a row's numbers and offsets
Stored = tuple[pa.Array, pa.Array | None]  # a list of values for each episode, and one of spans if some have any


def steps_view(scan: Scan) -> "EntriesView":
    """It has the observations too, without the final one."""
    return EntriesView(scan, STEP, "step", [spec for spec in scan.specs.values() if spec.is_timed])


def axis_views(scan: Scan) -> dict[str, "EntriesView"]:
    axes = sorted({STEP, *(spec.axis for spec in scan.specs.values())} - {EPISODE})
    specs = scan.specs.values()
    return {axis: EntriesView(scan, axis, "entry", [spec for spec in specs if spec.axis == axis]) for axis in axes}


class EntriesView(View):
    def __init__(self, scan: Scan, axis: str, counter: str, specs: list[Spec]) -> None:
        """counter: the column that numbers an episode's entries. A field of that name gets `_` in front."""
        self._axis, self._counter, self._specs = axis, counter, dict[str, Spec]()
        taken = {counter, *(spec.name.lower() for spec in specs)}
        for spec in (spec for spec in specs if not spec.is_image):
            name = spec.name
            while spec.name.lower() == counter and name.lower() in taken:
                name = f"_{name}"
            self._specs[name] = spec
        fields = {name: cells.entry_type(spec) for name, spec in self._specs.items()}
        super().__init__(scan, {"episode_id": pa.int64(), counter: pa.int64()} | fields)

    def _tables(self, episodes: np.ndarray, names: list[str]) -> Iterator[pa.Table]:
        scan, specs = self._scan, {name: self._specs[name] for name in names if name in self._specs}
        fields = [spec.name for spec in specs.values()]
        is_steps = self._axis == STEP
        counts = scan.lengths[episodes] if is_steps else axis_counts(scan.version, scan.index(episodes), self._axis)
        episodes, counts = episodes[counts >= 0], counts[counts >= 0]
        sizes = scan.sizes(episodes, fields) + counts * _ROW_BYTES
        for batch in batches(sizes):
            last = batch.stop - 1
            is_long = not per_batch(int(sizes[last]))
            short = slice(batch.start, batch.stop - is_long)
            if len(group := episodes[short]):
                arrays = scan.read(group, fields)
                stored = {name: (arrays[spec.name], scan.spans(group, spec.name)) for name, spec in specs.items()}
                yield self._rows(group, counts[short], stored)
            if is_long:
                yield from self._in_parts(episodes[last : last + 1], int(counts[last]), specs)

    def _in_parts(self, episode: np.ndarray, count: int, specs: dict[str, Spec]) -> Iterator[pa.Table]:
        """One long episode, through its maps, since Lance reads a row only whole."""
        selection = self._scan.mapped(episode, [spec.name for spec in specs.values()])
        columns = {name: selection.column(spec.name) for name, spec in specs.items()}
        for start, stop in self._parts(episode, count, list(columns.values())):
            stored = {name: _between(column, start, stop) for name, column in columns.items()}
            yield self._rows(episode, np.array([stop - start]), stored, start)

    def _parts(self, episode: np.ndarray, count: int, columns: list[Column]) -> Iterator[tuple[int, int]]:
        """Ranges of entries that take a few MB. Ragged ones count by their rows, however unevenly those lie."""
        widths = {column: self._scan.value_bytes(episode, column.spec) for column in columns}
        ragged = [column for column in columns if isinstance(column, SparseColumn) and column.spec.has_rows]
        fixed = _ROW_BYTES + sum(width for column, width in widths.items() if column not in ragged)
        most = max(per_batch(fixed), 1)
        for start in range(0, count, most):
            sizes = np.full(min(most, count - start), fixed)
            for column in ragged:
                if (stop := min(start + len(sizes), int(column.counts[0]))) > start:
                    rows = np.maximum(column.spans_between(0, start, stop)[:, SIZE], 0)
                    sizes[: len(rows)] += rows * widths[column]
            yield from ((start + part.start, start + part.stop) for part in batches(sizes))

    def _rows(self, episodes: np.ndarray, lengths: np.ndarray, stored: dict[str, Stored], start: int = 0) -> pa.Table:
        """`lengths` entries of each episode from `start` on. stored: each one's entries from there."""
        scan, steps = self._scan, ramps(lengths)
        ids = np.repeat(scan.ids[episodes], lengths)
        columns = {"episode_id": pa.array(ids), self._counter: pa.array(steps + start)}
        for name, (array, spans) in stored.items():
            spec = self._specs[name]
            values, counts = cells.entries(spec, array, spans, nan_is_null=spec.name not in scan.recorded)
            counts = np.maximum(counts, 0)
            if not np.array_equal(counts, lengths):  # a final observation, or an episode without the field
                picks = np.repeat(starts_of(counts)[:-1], lengths) + steps
                values = values.take(pa.array(picks, mask=steps >= np.repeat(counts, lengths)))
            columns[name] = values
        return pa.table(columns)


def _between(column: Column, start: int, stop: int) -> Stored:
    """Some entries of a column's one episode, as if they were all of it."""
    spec, values, spans = column.spec, column, None
    stop = min(stop, int(column.counts[0]))
    if stop <= start:
        return build_column(spec, [None]), None
    if isinstance(column, SparseColumn):
        values, places = column.values, column.spans_between(0, start, stop)
        start = int(places[0, FIRST])
        stop = min(start + int(lengths_in(spec, places[:, SIZE]).sum()), max(int(values.counts[0]), 0))
        spans = build_column(spec.spans, [places - [start, 0]])
    array = build_column(spec, [plain(spec, values.run(0, start, stop))])
    column.check()
    return array, spans
