"""One Parquet file with a row for each step. Attributes repeat in each row, and frames are picture files."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.codecs import pixels
from rollstore.formats.arrow import nested
from rollstore.formats.interface import Export
from rollstore.schema.field import EPISODE, OBSERVATION, TEXT, Spec

_GROUP_BYTES = 32 << 20


def _is_files(spec: Spec) -> bool:
    return spec.is_image and (not spec.shape or pixels.is_picture(spec.shape) or spec.codec == "encoded")


def _entries(export: Export, spec: Spec, position: int) -> pa.Array:
    """An episode's entries. None if it has no such column."""
    column = export.selection.columns[spec.name]
    count = max(int(column.counts[position]), 0)
    if _is_files(spec):
        return pa.array(export.selection.value(spec.name, position, as_files=True) or [], pa.large_binary())
    values: Any = column.run(position, 0, count)
    column.check()
    if spec.codec == TEXT:
        return pa.array(values.tolist(), pa.large_string())
    return pa.array(values, spec.entry_type) if values.dtype.kind == "M" else nested(values, fixed=False)


def _final_name(export: Export, name: str) -> str:
    usual = column = f"final_{name}"
    while column in export.specs:
        column = f"_{column}"
    export.progress.note(
        f"column {usual!r} is the store's own, so the final {name!r} is in {column!r}", column != usual
    )
    return column


def write(export: Export) -> None:
    selection = export.selection
    specs = [spec for name, spec in export.specs.items() if name != "id"]
    observations = [spec.name for spec in specs if spec.axis == OBSERVATION]
    ended = [name for name in observations if (selection.columns[name].counts > selection.lengths).any()]
    finals = {name: _final_name(export, name) for name in ended}
    export.progress.note("episode has no steps, so it is one row whose step is NULL", (selection.lengths == 0).sum())
    writer, pending = None, []
    for position in export.positions():
        length = int(selection.lengths[position])
        steps = np.arange(max(length, 1))
        columns = {"episode_id": pa.array(np.full_like(steps, selection.ids[position]))}
        columns["step"] = pa.array(steps, mask=steps >= length)
        for spec in specs:
            entries = _entries(export, spec, position)
            if spec.is_timed:
                rows, absent = steps, steps >= min(len(entries), length)
            elif spec.axis == EPISODE:
                rows, absent = np.zeros_like(steps), np.full(len(steps), not len(entries))
            else:  # A field on another axis, such as a prompt, goes whole into the episode's first row.
                entries = pa.LargeListArray.from_arrays([0, len(entries)], entries)
                rows, absent = steps, (steps > 0) | (selection.columns[spec.name].counts[position] < 0)
            columns[spec.name] = entries.take(pa.array(rows, mask=absent))
            if spec.name in finals:
                is_last = (steps == steps[-1]) & (len(entries) > length)
                columns[finals[spec.name]] = entries.take(pa.array(np.full_like(steps, length), mask=~is_last))
        pending.append(pa.table(columns))
        writer = writer or pq.ParquetWriter(export.out, pending[0].schema, compression="zstd")
        if position == len(selection) - 1 or len(pending) >= 1024 or (len(pending) * pending[-1].nbytes > _GROUP_BYTES):
            writer.write_table(pa.concat_tables(pending))
            pending = []
    assert writer
    writer.close()
