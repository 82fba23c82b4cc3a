"""A group that holds one episode, as a `Rollout`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import numpy as np

from rollstore.formats.files import blaming
from rollstore.formats.flat import read_ahead
from rollstore.formats.frames import from_files
from rollstore.formats.hdf5.file import Node, plain
from rollstore.formats.interface import Episode, Records, Request
from rollstore.formats.mapping import FieldMap
from rollstore.formats.rollout import Rollout, to_episode, usual_name
from rollstore.formats.rows import Rows
from rollstore.schema.errors import InputError
from rollstore.schema.spelling import argument

_PICTURES = (b"\xff\xd8\xff", b"\x89PNG")
_SMALLEST_PICTURE = 64  # bytes


@dataclass
class Layout:
    """What was recognised in a file. notes: the guesses that hold for all of its episodes."""

    name: str
    records: Records
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Skipped(list[str]):
    """The members that cannot be read, which is no error if the user has left them out."""

    def __init__(self, field_map: FieldMap) -> None:
        self._field_map = field_map

    def accepts(self, column: str) -> bool:
        if is_unwanted := self._field_map.leaves_out(column, usual_name(column)):
            self.extend([column, usual_name(column)])
        return is_unwanted


class _Files(Sequence[bytes]):
    """Picture files that are read when they are asked for. No file ends in a zero, so those are padding."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, at: int) -> bytes: ...
    @overload
    def __getitem__(self, at: slice) -> "_Files": ...
    def __getitem__(self, at: int | slice) -> "bytes | _Files":
        chosen = range(len(self))[at]
        if isinstance(chosen, range):
            return _Files(self._rows.part(chosen.start, chosen.stop))
        return bytes(self._rows.between(chosen, chosen + 1)[0]).rstrip(b"\0")


def _values(array: Node) -> Any:
    """An array's entries: pictures as they are encoded, text as a list, and numbers unread."""
    rows = array.rows(decodes_text=False)
    is_padded = rows.dtype == np.uint8 and len(rows.shape) == 1 and rows.shape[0] >= _SMALLEST_PICTURE
    if is_padded or (rows.dtype.kind in "OS" and not rows.shape):
        first = rows.between(0, 1)[0]
        if isinstance(first, bytes | np.ndarray) and bytes(first).startswith(_PICTURES):
            with blaming(array.place):
                return from_files(_Files(rows if rows.dtype.hasobject else read_ahead(rows)))
    if array.is_text:
        return array.whole()
    if rows.dtype.kind not in "biuf":
        raise InputError(
            f"{array.place} holds neither numbers of one shape, text nor pictures; {argument('without')} leaves it out"
        )
    return rows


def rollout_of(group: Node, number: int, source: str, field_map: FieldMap) -> Rollout:
    """Arrays become columns. Single values, and the attributes of all that is in the group, become extras."""
    skipped = Skipped(field_map)
    rollout = Rollout("hdf5", number, {}, attributes={"source": source, "episode_index": number}, unread=skipped)
    extras = group.attributes()
    for name, member in group.walk(skipped.accepts).items():
        extras |= {f"{name}/{key}": value for key, value in member.attributes().items()}
        if member.is_group:
            continue
        try:
            rollout.notes += member.unwritten(name)
            if 0 in member.shape:
                rollout.notes.append(f"episode's {name!r} is empty, and is left out")
                skipped.append(name)
            elif member.shape:
                rollout.columns[name] = _values(member)
            else:
                extras[name] = member.whole()
        except InputError:
            if not skipped.accepts(name):
                raise
    if not rollout.columns:
        raise InputError(f"{group.place or 'it'} holds no steps")
    rollout.extras = {name: plain(value) for name, value in extras.items()}
    return rollout


def finished(rollout: Rollout, field_map: FieldMap) -> Episode:
    """`without` also applies to the extras."""
    unwanted = [name for name in rollout.extras if field_map.leaves_out(name)]
    rollout.extras = {name: value for name, value in rollout.extras.items() if name not in unwanted}
    rollout.unread = [*rollout.unread, *unwanted]
    return to_episode(rollout, field_map)


def numbered_records(
    path: Path, parent: Node, keys: Mapping[int, str], request: Request, amend: Callable[[Rollout, str], None]
) -> Records:
    """A record for each numbered group. amend: adds what the layout knows, and is given the group's name."""

    def load(number: int) -> Episode:
        rollout = rollout_of(parent.child(keys[number]), number, path.stem, request.field_map)
        amend(rollout, keys[number])
        return finished(rollout, request.field_map)

    return request.records(keys, path, load)


def left_out(parent: Node, used: Sequence[str]) -> list[str]:
    """A note for each member that is no part of the layout."""
    unused = sorted(set(parent.members()).difference(used))
    return [f"source has {f'{parent.place}/{key}'!r} beside its episodes, which is left out" for key in unused]


def found_in(value: Any, *keys: str) -> Any:
    """What nested JSON objects have under these keys, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
