"""Another store, whose episodes are copied with their frames as they are and their annotations apart."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rollstore.formats.copied_steps import CopiedSteps
from rollstore.formats.driver import run_import
from rollstore.formats.frames import Encoded, group_id
from rollstore.formats.interface import WHOLE, Episode, Export, Record, Records, Request, Source
from rollstore.formats.large import through_file
from rollstore.formats.rows import Rows
from rollstore.read import groups
from rollstore.read.columns import Column
from rollstore.read.frames import FrameColumn
from rollstore.read.loading import load
from rollstore.read.selection import Selection, plain
from rollstore.read.sparse import SparseColumn
from rollstore.schema import documents
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, STEP, TEXT, Spec, is_interrupted
from rollstore.schema.layout import spans
from rollstore.schema.messages import STEP_MESSAGES
from rollstore.schema.sparse import Sparse
from rollstore.storage import annotations
from rollstore.storage.database import Database
from rollstore.storage.index import Index
from rollstore.storage.version import Version
from rollstore.store import Store, database_of, open
from rollstore.write.annotations import annotate
from rollstore.write.facts import DEFAULT_RATES

_HELD_BYTES = 16 << 20  # of one field of an episode


class Copy(NamedTuple):
    """An episode of another store."""

    place: str
    key: str
    group: int | str | None


def read(store: Store, request: Request) -> Source:
    if request.existing and store.path == request.existing.path:
        raise InputError(f"{store.path} cannot be merged into itself")
    return _read_version(database_of(store).version(), request)


def write(export: Export) -> None:
    """Copy from the version that the selection was made of, whatever has happened to its store since."""
    origin, target = export.selection.origin, open(export.out, create=True)
    version = Database(origin.folder).bound(origin.identity).version(origin.versions)
    request = Request(target, export.progress, only=set(export.selection.ids.tolist()))
    with export.progress.stopped_by_signals():
        run_import([partial(_read_version, version)], request)


def _read_version(version: Version, request: Request) -> Source:
    version = version.checked()  # Copies get new checksums, under which damage would pass for data.
    ids = request.asked_for(version.episodes.index.ids.tolist(), version.origin.folder.uri)
    index, recorded = version.find(np.array(ids, np.int64)), version.recorded()
    if request.shard != WHOLE:
        index = _shard(recorded, index, *request.shard)
    selection = load(recorded, index)
    keys = _keys(selection)
    specs = [column.spec for name, column in selection.columns.items() if name not in BUILTIN]
    finish = partial(_copy_annotations, version, index, selection, keys, request)
    facts = version.facts | {DEFAULT_RATES: version.default_rates} if version.facts else {}
    return Source(_records(selection, keys, request), facts, specs, finish)


def _records(selection: Selection, keys: list[str], request: Request) -> Records:
    def values(position: int) -> dict[str, Any]:
        selection.check(position)
        return {name: _value(selection, name, position) for name in selection.columns if name not in ("id", "length")}

    places = (f"{selection.origin.folder.uri}, episode {id}" for id in selection.ids.tolist())
    copies = [Copy(place, keys[at], _value(selection, "group_id", at)) for at, place in enumerate(places)]
    specs = {name: selection.specs[name] for name in (*BUILTIN, *selection.columns)}
    yield from copied(specs, copies, values, request)


def copied(
    specs: Mapping[str, Spec], copies: list[Copy], values_of: Callable[[int], dict[str, Any]], request: Request
) -> Records:
    """A numbered group gets another number if the target already uses its own. Named groups are meant to meet."""
    target = database_of(request.target).version()
    is_text = target.specs["group_id"].codec == TEXT
    stored = by_key(target, "group_id")
    # The values alone would not tell: the rows of ragged entries look like plain entries, and a field like a list.
    shared = [name for name in specs if name in target.specs]
    clashes = [name for name in shared if _clash(specs[name], target.specs[name])]
    mixed = [name for name in shared if is_interrupted(specs[name]) != is_interrupted(target.specs[name])]
    taken = set(map(str, target.read(target.episodes.index, ["group_id"])["group_id"].drop_null().unique().to_pylist()))
    new_groups: dict[int | str, int | str] = {}
    for _, key, group in copies:  # An interrupted merge must go on with the groups that it began.
        if key in stored and group is not None:
            new_groups.setdefault(group, stored[key])

    def episode(position: int, key: str) -> list[Episode]:
        values = values_of(position)
        if clash := next((name for name in clashes if values.get(name) is not None), None):
            raise InputError(f"{clash!r} is stored as {target.specs[clash].describe()}, not {specs[clash].describe()}")
        group = values.get("group_id")
        if group is not None and group not in new_groups:
            is_numbered = isinstance(groups.as_given(specs["group_id"], group), int)
            is_taken = str(group) in taken
            if is_numbered and (is_taken or is_text):
                new_groups[group] = group_id(key)
                request.progress.note("group got a new group_id, since its own was taken")
            elif is_taken:
                new_groups[group] = group
                request.progress.note("group joined one of the same name")
        values |= {"source_key": key, "group_id": None if group is None else new_groups.get(group, group)}
        fields = {name: values.pop(name) for name in list(values) if _is_field(specs[name])}
        notes = [
            f"episode has {name!r}, which one store has from a user and the other from recovery; they are now one"
            for name in mixed
            if values.get(name) is not None
        ]
        copy = Episode(fields, values, notes=notes)
        if "messages" in shared and specs["messages"].codec == target.specs["messages"].codec == TEXT:
            _fit_messages(copy, specs, target.specs["messages"].axis)
        return [copy]

    for position, (place, key, _) in enumerate(copies):
        yield Record(place, partial(episode, position, key), (position + 1) / len(copies), key)


def _clash(one: Spec, other: Spec) -> bool:
    are_messages = (
        one.name == "messages" and one.codec == other.codec == TEXT and {one.axis, other.axis} <= {STEP, EPISODE}
    )
    return one.ragged != other.ragged or ((one.axis == EPISODE) != (other.axis == EPISODE) and not are_messages)


def _fit_messages(copy: Episode, specs: Mapping[str, Spec], axis: str) -> None:
    """One store may have `messages` for each step, and the other as an attribute. axis: the target's."""
    if axis == EPISODE and specs["messages"].axis == STEP and copy.fields.get("messages") is not None:
        if copy.fields.get(STEP_MESSAGES) is not None:
            raise InputError(f"it has 'messages' and {STEP_MESSAGES!r} for each step, and the store has room for one")
        copy.fields[STEP_MESSAGES] = copy.fields.pop("messages")
        copy.specs.append(replace(specs["messages"], name=STEP_MESSAGES))
        copy.notes.append(f"episode's 'messages' are stored as {STEP_MESSAGES!r}, since the store has that attribute")
    elif axis == STEP and copy.attributes.get("messages") is not None:
        raise InputError(
            "it has the attribute 'messages', and the store has 'messages' for each step; "
            "merge both into a new store, and the one with the attribute first"
        )


def by_key(version: Version, name: str) -> dict[str, Any]:
    """An attribute of every episode that has a `source_key`."""
    columns = version.read(version.episodes.index, ["source_key", name])
    return dict(zip(columns["source_key"].to_pylist(), columns[name].to_pylist(), strict=True))


def _shard(version: Version, index: Index, part: int, parts: int) -> Index:
    """Shards take whole groups, since one may be renumbered. Of episodes that share a key, only the first counts."""
    selection = load(version, index, ["group_id", "source_key", "created_at"])
    firsts = np.sort(np.unique(np.array(_keys(selection), object), return_index=True)[1])
    lots = groups.lots(index.ids, selection.column("group_id"), 0)[firsts]
    return index.take(firsts[(lots * parts).astype(int) == part])


def _is_field(spec: Spec) -> bool:
    return spec.axis != EPISODE or spec.is_image


def key_of(episode: int, created_at: int) -> str:
    """For an episode without a `source_key`. created_at: in microseconds."""
    return f"rollstore:{episode}:{created_at}"


def _keys(selection: Selection) -> list[str]:
    moments = selection.scalars("created_at").view(np.int64).tolist()
    return [
        _value(selection, "source_key", position) or key_of(episode, moment)
        for position, (episode, moment) in enumerate(zip(selection.ids.tolist(), moments, strict=True))
    ]


def _value(selection: Selection, name: str, position: int) -> Any:
    column = selection.columns.get(name)
    return None if column is None or column.counts[position] < 0 else _as_stored(column, position)


def _as_stored(column: Column, position: int) -> Any:
    count = max(int(column.counts[position]), 0)
    if isinstance(column, SparseColumn):
        values = _as_stored(column.values, position)
        return values if column.spans.counts[position] < 0 else Sparse(values, column.spans_between(position, 0, count))
    if isinstance(column, FrameColumn):
        spec = column.spec
        return Encoded(spec.codec, spec.shape, partial(column.parts, position), spec.dtype, spec.ragged)
    if column.spec.axis != EPISODE and column.spec.codec != TEXT and count * column.spec.itemsize > _HELD_BYTES:
        spec = column.spec
        values = through_file(Rows(partial(column.run, position), count, spec.shape, spec.numpy, spec.label))
        column.check()
        return values
    entries = column.run(position, 0, count)
    column.check()
    if column.spec.name in BUILTIN or entries.dtype == object:
        value = plain(column.spec, entries)
        return documents.as_stored(value) if documents.may_hold(column.spec) else value
    return entries[0] if column.spec.axis == EPISODE else entries


def _copy_annotations(version: Version, index: Index, recorded: Selection, keys: list[str], request: Request) -> None:
    """keys: the `source_key` of each episode of `index`. What the target has already annotated stays."""
    if not version.annotations:
        return
    target, stored = request.target, database_of(request.target).version()
    copies = by_key(stored, "id")
    ids = np.array([copies.get(key, -1) for key in keys], np.int64)
    steps = CopiedSteps(stored, ids, recorded.lengths, recorded.specs, partial(_value, recorded), version.has_trims)
    for name, rows in version.annotations.items():
        wanted = (ids >= 0) & (rows.lookup(index.ids) >= 0) & ~annotations.is_annotated(stored, name, ids)
        wanted = steps.fitting(rows.specs[name], wanted, request.progress)
        selection = load(version, index.take(wanted), [name])
        if version.specs[name].ragged and wanted.any():  # Only a ragged field makes the annotation over it ragged.
            database_of(target).register([version.specs[name]])
        read = selection.value if isinstance(selection.column(name), SparseColumn) else partial(_value, selection)
        for span in spans(selection.lengths + 64, 1 << 20):
            values = {new: read(name, at) for at, new in enumerate(ids[wanted][span].tolist(), span.start)}
            annotate(database_of(target), name, values, rows.specs[name].axis, like=rows.specs[name])
