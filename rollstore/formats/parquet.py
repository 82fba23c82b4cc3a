"""One Parquet file with a row for each step. Attributes repeat in each row, and frames are picture files."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.formats.arrow import nested
from rollstore.formats.interface import Export
from rollstore.read.columns import Column
from rollstore.read.frames import FrameColumn, is_files
from rollstore.read.sparse import SparseColumn, existing
from rollstore.schema.field import EPISODE, OBSERVATION, TEXT, Spec
from rollstore.schema.layout import starts_of
from rollstore.schema.sparse import FIRST, MISSING, SIZE
from rollstore.storage.database import Database

KEY, VERSION = b"rollstore", 1  # of the description in the file's footer
MAX_ENTRY_BYTES = 1 << 30
_GROUP_BYTES = 32 << 20


def _to_arrow(spec: Spec, values: np.ndarray) -> pa.Array:
    if spec.codec == TEXT:
        return pa.array(values.tolist(), pa.large_string())
    return pa.array(values, spec.entry_type) if values.dtype.kind == "M" else nested(values, fixed=False)


class _Entries:
    """One episode's entries of a column, read in order. A missing one is NULL, and a ragged one a list of its rows."""

    def __init__(self, column: Column, position: int) -> None:
        self.spec, self.count = column.spec, int(column.counts[position])
        self._column, self._position, self._done = column, position, 0
        values = existing(column)
        self._files = values.files(position) if isinstance(values, FrameColumn) and is_files(self.spec) else None

    def decoded_bytes(self) -> int:
        """Of all of them. Text and pictures of varying size are not counted."""
        column, spec = self._column, self.spec
        if spec.ragged and isinstance(column, SparseColumn) and spec.codec != TEXT:
            return (
                int(column.spans_between(self._position, 0, max(self.count, 0))[:, SIZE].clip(0).sum()) * spec.itemsize
            )
        return 0 if spec.codec == TEXT else max(self.count, 0) * spec.itemsize

    def until(self, stop: int) -> pa.Array:
        """Those that follow the ones already read, up to `stop` or the end."""
        column, start = self._column, self._done
        self._done = stop = min(stop, max(self.count, 0))
        if not isinstance(column, SparseColumn):
            return self._values(start, stop)
        spans = column.spans_between(self._position, start, stop)
        is_missing = spans[:, SIZE] == MISSING
        if self.spec.ragged:
            starts = starts_of(spans[:, SIZE].clip(0))
            return pa.LargeListArray.from_arrays(starts, self._rows(start, stop), mask=pa.array(is_missing))
        first, places = int(spans[0, FIRST]) if len(spans) else 0, starts_of(~is_missing)
        return self._values(first, first + int(places[-1])).take(pa.array(places[:-1], mask=is_missing))

    def _values(self, start: int, stop: int) -> pa.Array:
        if self._files is not None:
            return pa.array(list(islice(self._files, stop - start)), pa.large_binary())
        values = existing(self._column).run(self._position, start, stop)
        self._column.check()
        return _to_arrow(self.spec, values)

    def _rows(self, start: int, stop: int) -> pa.Array:
        spec, entries = self.spec, [each for each in self._column.run(self._position, start, stop) if each is not None]
        self._column.check()
        if spec.codec == TEXT:
            return pa.array(list(chain(*entries)), pa.large_string())
        return _to_arrow(spec, np.concatenate([np.empty((0, *spec.shape), spec.numpy), *entries]))


def _final_name(export: Export, name: str) -> str:
    usual = column = f"final_{name}"
    while column in export.specs:
        column = f"_{column}"
    export.progress.note(
        f"column {usual!r} is the store's own, so the final {name!r} is in {column!r}", column != usual
    )
    return column


def _tables(export: Export, position: int, finals: dict[str, str]) -> Iterator[pa.Table]:
    """An episode's rows, a part at a time if it is long. finals: the column of each final observation."""
    selection = export.selection
    length = int(selection.lengths[position])
    fields = [_Entries(column, position) for name, column in selection.columns.items() if name != "id"]
    attributes = {each.spec.name: each.until(1) for each in fields if each.spec.axis == EPISODE}
    size, rows = sum(each.decoded_bytes() for each in fields if each.spec.is_timed), max(length, 1)
    most = max(rows * _GROUP_BYTES // max(size, 1), 1)
    for start in range(0, rows, most):
        steps = np.arange(start, stop := min(start + most, rows))
        columns = {"episode_id": pa.array(np.full_like(steps, selection.ids[position]))}
        columns["step"] = pa.array(steps, mask=steps >= length)
        for field in fields:
            name = field.spec.name
            if field.spec.is_timed:
                entries = field.until(stop + (stop == rows))
                picks, absent = steps - start, steps >= min(field.count, length)
            elif name in attributes:
                entries, picks, absent = attributes[name], np.zeros_like(steps), np.full(len(steps), field.count < 1)
            else:  # A field on another axis, such as a prompt, goes whole into the episode's first row.
                whole = field.until(max(field.count, 0))
                entries = pa.LargeListArray.from_arrays([0, len(whole)], whole)
                picks, absent = steps, (steps > 0) | (field.count < 0)
            columns[name] = entries.take(pa.array(picks, mask=absent))
            if name in finals:
                is_last = (steps == rows - 1) & (field.count > length)
                columns[finals[name]] = entries.take(pa.array(np.full_like(steps, length - start), mask=~is_last))
        table = pa.table(columns)
        yield table.filter(selection.steps.hold(np.full_like(steps, position), steps)) if selection.steps else table


def _for_steps(export: Export) -> Export:
    """Only the episodes that have a selected step, and the columns that do not depend on an episode's first row."""
    selection = export.selection
    if not selection.steps:
        return export
    kept = [name for name, spec in export.specs.items() if spec.is_timed or spec.axis == EPISODE]
    positions = np.unique(selection.steps.episodes)
    replace(export, selection=selection.take(positions)).leave_out(kept)
    return replace(export, selection=selection.take(positions, kept))


def seeming_count(present: np.ndarray) -> int:
    """How many entries a field seems to have, and -1 for none. present: in each step's row, and then as the final."""
    return len(present) - (not present[-1]) if present.any() else -1


def _hidden_counts(export: Export, column: Column) -> dict[int, int]:
    """By episode id, the number of entries where NULL leaves it open whether they are missing or were never there."""
    selection, hidden = export.selection, {}
    is_sparse = isinstance(column, SparseColumn)
    for position in np.flatnonzero(column.counts >= 0 if is_sparse else column.counts == 0).tolist():
        count, present = int(column.counts[position]), np.zeros(selection.lengths[position] + 1, bool)
        if isinstance(column, SparseColumn):
            present[:count] = column.spans_between(position, 0, count)[:, SIZE] != MISSING
        if seeming_count(present) != count:
            hidden[int(selection.ids[position])] = count
    return hidden


def _description(export: Export, finals: dict[str, str]) -> str:
    """What the rows do not tell, and an import needs."""
    selection, origin = export.selection, export.selection.origin
    recorded = Database(origin.folder).bound(origin.identity).version(origin.versions).recorded().specs
    timed = {name: column for name, column in selection.columns.items() if column.spec.is_timed}
    return json.dumps(
        {
            "version": VERSION,
            "columns": [asdict(spec) for spec in export.specs.values()],
            "finals": finals,
            "counts": {name: found for name, column in timed.items() if (found := _hidden_counts(export, column))},
            "annotations": [name for name in export.specs if name not in recorded],
            "facts": selection.facts,
            "rates": selection.default_rates,
            **({"is_partial": True} if selection.steps else {}),
            **({} if selection.trimmed is None else {"trimmed": True}),
        }
    )


def write(export: Export) -> None:
    export = _for_steps(export)
    export = replace(export, selection=export.selection.with_defaults(export.selection.columns))
    selection = export.selection
    observations = [name for name, spec in export.specs.items() if spec.axis == OBSERVATION]
    ended = [name for name in observations if (selection.columns[name].counts > selection.lengths).any()]
    finals = {name: _final_name(export, name) for name in ended}
    export.progress.note("episode has no steps, so it is one row whose step is NULL", (selection.lengths == 0).sum())
    writer, pending, size = None, [], 0
    for table in chain.from_iterable(_tables(export, position, finals) for position in export.positions()):
        writer = writer or pq.ParquetWriter(export.out, table.schema, compression="zstd")
        pending.append(table)
        if (size := size + table.nbytes) > _GROUP_BYTES or len(pending) >= 1024:
            writer.write_table(pa.concat_tables(pending))
            pending, size = [], 0
    assert writer
    if pending:
        writer.write_table(pa.concat_tables(pending))
    writer.add_key_value_metadata({KEY: _description(export, finals)})
    writer.close()
