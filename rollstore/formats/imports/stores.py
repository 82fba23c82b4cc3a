"""Copying episodes from one store into another, with their frames as they are and their annotations."""

from functools import partial
from typing import Any

import numpy as np

from rollstore.formats.imports.intake import WHOLE, Encoded, Intake
from rollstore.read import groups
from rollstore.read.frames import FrameColumn
from rollstore.read.loading import load
from rollstore.read.selection import Selection, plain
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE
from rollstore.schema.layout import find, spans
from rollstore.storage import annotations
from rollstore.storage.rows import Index
from rollstore.storage.version import Version
from rollstore.store import Store, database_of


def copy(intake: Intake, source: Store, target: Store) -> None:
    if source.path == target.path:
        raise InputError(f"{source.path} cannot be merged into itself")
    version = database_of(source).version()
    index = version.episodes.index
    index = index.take(find(index.ids, np.array(intake.asked_for(index.ids.tolist(), source.path), np.int64)))
    recorded = version.recorded()
    if intake.share != WHOLE:
        index = _share(recorded, index, *intake.share)
    snapshot = load(recorded, index)
    intake.sink.facts |= version.episodes.facts
    for name, column in snapshot.columns.items():
        if name not in BUILTIN:
            intake.sink.catalog.expect(column.spec)
    keys, numbering = _keys(snapshot), _Groups(intake, target)
    for position, key in enumerate(keys):  # first, so that an interrupted merge goes on with the same groups
        numbering.remember(_value(snapshot, "group_id", position), intake.sink.find(key))
    for position, key in enumerate(keys):
        with intake.record(f"{source.path}, episode {snapshot.ids[position]}"):
            if not intake.has(key):
                values = {name: _value(snapshot, name, position) for name in snapshot.columns}
                del values["id"], values["length"]
                values |= {"source_key": key, "group_id": numbering.here(values.get("group_id"), key)}
                fields = {name: values.pop(name) for name in list(values) if _is_field(snapshot, name)}
                draft = intake.draft(fields)
                draft.set({}, values)
                intake.add([draft])
        intake.tally.report(position + 1, len(keys))
    if intake.share != WHOLE:
        return
    intake.sink.pipeline.flush()
    ids = np.array([-1 if (found := intake.sink.find(key)) is None else found for key in keys], np.int64)
    _copy_annotations(version, index, ids, target)


def _share(version: Version, index: Index, part: int, parts: int) -> Index:
    """By group, since one may get a new number. Of episodes with one key only the first, as in a single process."""
    snapshot = load(version, index, ["group_id", "source_key", "created_at"])
    firsts = np.sort(np.unique(np.array(_keys(snapshot), object), return_index=True)[1])
    lots = groups.lots(index.ids, snapshot.column("group_id"), 0)[firsts]
    return index.take(firsts[(lots * parts).astype(int) == part])


def _is_field(snapshot: Selection, name: str) -> bool:
    return snapshot.specs[name].axis != EPISODE or snapshot.specs[name].is_image


def _keys(snapshot: Selection) -> list[str]:
    moments = snapshot.scalars("created_at").view(np.int64).tolist()
    return [
        _value(snapshot, "source_key", position) or f"rollstore:{episode}:{moment}"
        for position, (episode, moment) in enumerate(zip(snapshot.ids.tolist(), moments, strict=True))
    ]


def _value(snapshot: Selection, name: str, position: int) -> Any:
    column = snapshot.columns.get(name)
    if column is None or (count := int(column.counts[position])) < 0:
        return None
    if isinstance(column, FrameColumn):
        return Encoded(column.spec.codec, column.spec.shape, partial(column.parts, position))
    entries = column.run(position, 0, count)
    column.check()
    if name in BUILTIN or entries.dtype == object:
        return plain(column.spec, entries)
    return entries[0] if column.spec.axis == EPISODE else entries


class _Groups:
    """A numbered group gets another number if the target already uses its own. Named groups are meant to meet."""

    def __init__(self, intake: Intake, target: Store) -> None:
        self._intake = intake
        version = database_of(target).version()
        self._theirs = load(version, version.episodes.index, ["group_id"])
        values, present = groups.attribute(self._theirs.column("group_id"))
        self._taken = set(values[present].tolist())
        self._mapped: dict[Any, Any] = {}

    def remember(self, group: Any, copied: int | None) -> None:
        if group is not None and copied is not None and (at := find(self._theirs.ids, np.array([copied]))[0]) >= 0:
            self._mapped.setdefault(group, _value(self._theirs, "group_id", at))

    def here(self, group: Any, key: str) -> Any:
        if isinstance(group, int) and group not in self._mapped:
            is_text = isinstance(self._intake.group_id(key), str)
            self._mapped[group] = self._intake.group_id(key) if group in self._taken or is_text else group
            self._intake.note("group got a new group_id, since its own was taken", self._mapped[group] != group)
        return self._mapped.get(group, group)


def _copy_annotations(version: Version, index: Index, ids: np.ndarray, target: Store) -> None:
    """ids: each copied episode's id in the target, or -1. What the target has already annotated stays."""
    for name, rows in version.annotations.items():
        theirs = annotations.stored(database_of(target), name)
        wanted = (ids >= 0) & (rows.lookup(index.ids) >= 0) & (theirs.lookup(ids) < 0 if theirs else True)
        snapshot = load(version, index.take(wanted), [name])
        for span in spans(snapshot.lengths + 64, 1 << 20):
            values = {new: _value(snapshot, name, at) for at, new in enumerate(ids[wanted][span].tolist(), span.start)}
            target.annotate(name, values, axis=rows.specs[name].axis)
