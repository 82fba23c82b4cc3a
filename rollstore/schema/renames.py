"""The renames that a store has had, and what its columns are called because of them.

A drop is a rename to a private name. Only `episodes` is changed by a rename, so that one commit makes it. The other
tables keep their **stored** names, and these follow from the list of renames.
"""

import json
import re
from dataclasses import dataclass, replace

import pyarrow as pa

from rollstore.schema.field import DICTS, OBSERVATION, PRIVATE, REFERENCES, SPANS, STEP, Spec, is_described
from rollstore.schema.names import is_observation

RENAMES_KEY = b"rollstore.renames"  # in the schema's metadata, which changes in one commit with the names
_SUMMED_KEY = b"rollstore.summed_as"
DROPPED = f"{PRIVATE}dropped/"
_SINCE = f"{PRIVATE}since/"  # and a rename's number, before a name that was used again after that rename had freed it
_USED_AGAIN = re.compile(rf"{_SINCE}(\d+)/(.+)")


def parted(column: str) -> tuple[str, str]:
    """What marks a column as the spans, references or dicts of another, if anything does, and the other's name."""
    prefix = next((prefix for prefix in (SPANS, REFERENCES, DICTS) if column.startswith(prefix)), "")
    return prefix, column.removeprefix(prefix)


def is_dropped(column: str) -> bool:
    return column.startswith(PRIVATE) and parted(column)[1].startswith(DROPPED)


def summed_name(field: pa.Field) -> bytes:
    """The name under which a column counts in checksums: the first that it had."""
    return bytes((field.metadata or {}).get(_SUMMED_KEY, field.name.encode()))


def summed_like(field: pa.Field, other: pa.Field) -> pa.Field:
    """`field`, counting in checksums as `other` does."""
    if summed_name(field) == summed_name(other):
        return field
    return field.with_metadata({**(field.metadata or {}), _SUMMED_KEY: summed_name(other)})


@dataclass(frozen=True)
class Renames:
    """edits: oldest first, each with new names by old name. `since` is how many of them a name already reflects."""

    edits: tuple[dict[str, str], ...] = ()

    @staticmethod
    def of(schema: pa.Schema) -> "Renames":
        return Renames(tuple(map(dict, json.loads((schema.metadata or {}).get(RENAMES_KEY, b"[]")))))

    def __len__(self) -> int:
        return len(self.edits)

    @property
    def format_version(self) -> int:
        return 2 if self.edits else 1

    def plus(self, edit: dict[str, str]) -> "Renames":
        return Renames((*self.edits, edit))

    def followed(self, column: str, since: int) -> str:
        """What a column is called now."""
        prefix, name = parted(column)
        for edit in self.edits[since:]:
            name = edit.get(name, name)
        return prefix + name

    def successor(self, name: str) -> str | None:
        """What the column that was last renamed from this name is called now, unless it has been dropped."""
        numbers = [number for number, edit in enumerate(self.edits) if name in edit]
        now = self.followed(name, numbers[-1]) if numbers else name
        return None if now == name or is_dropped(now) else now

    def followed_spec(self, spec: Spec, since: int) -> Spec:
        """A step field that is renamed to an observation moves to that axis, where it may have a final entry too."""
        (prefix, name), axis = parted(spec.name), spec.axis
        for edit in self.edits[since:]:
            was_observation, name = is_observation(name), edit.get(name, name)
            if axis == STEP and is_observation(name) and not was_observation:
                axis = OBSERVATION
        return replace(spec, name=prefix + name, axis=axis)

    def followed_field(self, field: pa.Field, since: int) -> pa.Field:
        spec = Spec.from_arrow(field) if is_described(field) else None
        if spec is None:
            name = self.followed(field.name, since)  # Another tool made it. Files may lack it once it is dropped.
            return field.with_name(name).with_nullable(field.nullable or is_dropped(name))
        followed = self.followed_spec(spec, since)
        return field if followed == spec else summed_like(followed.to_arrow(), field)

    def shown(self, stored: pa.Field) -> pa.Field:
        """A column of `shared` or of an annotation's table, as readers see it."""
        prefix, name = parted(stored.name)
        if not (match := _USED_AGAIN.fullmatch(name)):
            return self.followed_field(stored, 0)
        if int(match[1]) > len(self):  # It was made after the episodes were read, so its name stays private.
            return stored
        return self.followed_field(summed_like(stored.with_name(prefix + match[2]), stored), int(match[1]))

    def stored(self, name: str) -> str:
        """What a field or annotation is called in `shared` and in an annotation's table, or would be."""
        for number, edit in reversed(list(enumerate(self.edits, 1))):
            if name in edit.values():
                name = next(old for old, new in edit.items() if new == name)
            elif name.lower() in map(str.lower, edit):  # Some file systems ignore case in the names of tables.
                return f"{_SINCE}{number}/{name}"
        return name

    def stored_spec(self, spec: Spec) -> Spec:
        return replace(spec, name=self.stored(spec.name)) if self else spec
