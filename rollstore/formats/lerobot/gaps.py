"""LeRobot has one value of one shape for every step. What is otherwise is left out, and never filled in."""

from dataclasses import replace

from rollstore.formats.interface import Export
from rollstore.read.sparse import SparseColumn
from rollstore.schema.field import Spec
from rollstore.schema.spelling import selecting


def without_gaps(export: Export) -> Export:
    """The export without its ragged fields and those that miss an entry at some step. Each gets a note."""
    columns = dict(export.selection.columns)
    for name, column in export.selection.columns.items():
        if not isinstance(column, SparseColumn) or not column.spec.is_timed:
            continue
        if reason := export.unevenness(name, has_final=False):
            del columns[name]
            spec = column.spec
            can_hold = not spec.ragged and (spec.shape or not spec.is_image)
            remedy = export.filling(name) or f"export the others, by {selecting(_whole(spec))}"
            advice = f"; to keep it, {remedy}" if can_hold else ""
            export.progress.note(f"field was left out of every episode, since {reason}{advice}")
        else:  # At most final observations are missing, and those are not written anyway.
            columns[name] = column.values
    return replace(export, selection=replace(export.selection, columns=columns))


def _whole(spec: Spec) -> str:
    """SQL for the episodes that have all entries of a field. A list of their ids could be very long."""
    name = '"' + spec.name.replace('"', '""') + '"'
    if not spec.is_image:
        return f"id not in (select episode_id from steps where {name} is null)"
    entries = name if spec.codec == "encoded" else f"[clip.chunk for clip in {name}]"
    return f"list_count({entries}) = len({name})"
