"""LeRobot has one value of one shape for every step. What is otherwise is left out, and never filled in."""

from dataclasses import replace

import numpy as np

from rollstore.formats.interface import Export
from rollstore.read.sparse import SparseColumn
from rollstore.schema.sparse import MISSING, SIZE


def without_gaps(export: Export) -> Export:
    """The export without its ragged fields and those that miss an entry at some step. Each gets a note."""
    columns = dict(export.selection.columns)
    for name, column in export.selection.columns.items():
        if not isinstance(column, SparseColumn) or not column.spec.is_timed:
            continue
        if column.spec.ragged:
            reason = "it is ragged"
        elif (episode := _first_with_gap(export, column)) is not None:
            reason = f"entries are missing, first in episode {episode}"
        else:  # At most final observations are missing, and those are not written anyway.
            columns[name] = column.values
            continue
        del columns[name]
        said = f"episode has {name!r}, which this format cannot hold, since {reason}"
        export.progress.note(said, (column.counts >= 0).sum())
    return replace(export, selection=replace(export.selection, columns=columns))


def _first_with_gap(export: Export, column: SparseColumn) -> int | None:
    selection = export.selection
    for position in np.flatnonzero(column.values.counts != column.counts).tolist():
        if (column.spans_between(position, 0, int(selection.lengths[position]))[:, SIZE] == MISSING).any():
            return int(selection.ids[position])
    return None
