"""Matching given values to columns: inferring new ones, and checking against those that exist."""

import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rollstore import codecs
from rollstore.codecs import encoded, planes
from rollstore.schema import names
from rollstore.schema.errors import InputError, RollstoreError
from rollstore.schema.field import BUILTIN, DICTS, EPISODE, IMAGE_CODECS, OBSERVATION, STEP, TEXT, Field, Spec
from rollstore.schema.renames import is_dropped
from rollstore.schema.values import as_array, as_sequence, as_text, cast
from rollstore.storage.database import Database
from rollstore.write import clocks
from rollstore.write.blocks import Clips
from rollstore.write.documents import Documents
from rollstore.write.fitting import Fitting
from rollstore.write.inference import typed
from rollstore.write.pictures import Pictures
from rollstore.write.sharing import can_be_shared

_UNDECLARED = Field()
_GROUP = "group_id"
_TEXT_GROUP = Spec(_GROUP, EPISODE, TEXT)


class Values(NamedTuple):
    """One episode's entries in one column: an array `[n, *shape]`, clips, or a list of text, files or arrays."""

    spec: Spec
    entries: Any


def default_axis(name: str) -> str:
    return OBSERVATION if names.is_observation(name) else STEP


def declarations(fields: Mapping[str, Field] | None) -> dict[str, Field]:
    if not isinstance(fields, Mapping | None):
        raise InputError(f"fields must be a dict from name to rollstore.Field, got {type(fields).__name__}")
    return dict(fields or {})


class Catalog:
    def __init__(
        self,
        database: Database,
        fields: Mapping[str, Field] | None = None,
        image_codec: str | None = None,
        flush: Callable[[], None] = lambda: None,
    ) -> None:
        """flush: commits the episodes that have been accepted, before a column is widened."""
        self.database = database
        self.declared: dict[str, Field] = {}
        self.image_codec = image_codec  # for new image fields that are not declared
        self.fitting, self.pictures = Fitting(database, flush), Pictures()
        self.documents = Documents()
        self._has_warned_of_groups = False
        self._suggested: dict[str, tuple[str, Sequence[str] | None]] = {}
        self._expected: dict[str, Spec] = {}
        self._to_share: set[str] = set()  # the names that a declaration or an importer wants shared
        self.refresh()
        for name, field in declarations(fields).items():
            self.declare(names.clean(name), field)
        if clocks.adopt(database, self.known, self.declared):
            self.refresh()

    def refresh(self) -> None:
        self.known = self.database.specs()
        self.document_fields = [name for name, spec in self.known.items() if spec.is_document and spec.axis != EPISODE]
        rows = self.database.episodes.latest()
        self.recorded = recorded = {name: spec for name, spec in rows.specs.items() if not is_dropped(name)}
        self.renames = rows.renames
        self.shared = frozenset(name for name, spec in self.known.items() if spec.is_shared)
        # A widening was cut off between an annotation's commit and that of the episodes.
        self.half_widened = {name for name, spec in recorded.items() if self.known.get(name, spec).dtype != spec.dtype}

    def declare(self, name: str, field: Field) -> None:
        if not isinstance(field, Field):
            raise InputError(f"fields[{name!r}] must be a rollstore.Field, got {type(field).__name__}")
        names.check_new(name, [*self.known, *self.declared])
        if name in BUILTIN:
            raise InputError(f"the name {name!r} is reserved for the store's own use; choose another")
        if spec := self.known.get(name):
            for key in ("axis", "codec", "dtype"):
                if getattr(field, key) not in (None, getattr(spec, key)):
                    raise InputError(f"{spec.label} is stored as {spec.describe()}; its {key} cannot change")
            if field.ragged and not spec.ragged:
                raise InputError(f"{spec.label} is stored as {spec.describe()}; it cannot become ragged")
        if field.codec in IMAGE_CODECS:
            with suppress(RollstoreError):  # A missing extra is reported when the codec is used.
                codecs.codec(field.codec)  # Its library is loaded now, and not in the first step.
        self.declared[name] = field
        if field.shared:
            self._to_share.add(name)

    def suggest_sharing(self, name: str) -> None:
        """An importer's wish, for a name and all that is nested under it, unless the user has declared them."""
        self._to_share.add(names.clean(name))

    def suggest(self, name: str, axis: str, labels: Sequence[str] | None = None) -> None:
        """An importer's axis and dimension names for a field, where neither the store nor the user says otherwise."""
        self._suggested.setdefault(name, (axis, labels))

    def expect(self, spec: Spec) -> None:
        """Another store's column, which is not to be inferred again from its values."""
        self.suggest(spec.name, spec.axis, spec.names)
        if spec.is_shared:
            self.suggest_sharing(spec.name)
        if not spec.is_image or spec.format_version > 1:
            self._expected[spec.name] = spec

    def field(self, name: str) -> Field:
        """What was declared for a name, or for the dict or tuple that it is part of."""
        while name and name not in self.declared:
            name = name.rpartition("/")[0]
        return self.declared.get(name, _UNDECLARED)

    def unused(self) -> list[str]:
        """Declared names that cover no column."""
        columns = [f"{name.removeprefix(DICTS)}/" for name in self.recorded]
        return [name for name in self.declared if not any(each.startswith(f"{name}/") for each in columns)]

    def misspelt(self) -> list[tuple[str, str]]:
        """Declared names that cover no column, each with a like column that no declaration covers."""
        loose = [name for name in self.recorded if self.field(name) is _UNDECLARED and name not in BUILTIN]
        return [(name, near) for name in self.unused() for near in difflib.get_close_matches(name, loose, 1, 0.85)]

    def axis(self, name: str, default: str) -> str:
        if name in self.known:
            return self.known[name].axis
        whole = name  # A declaration that names no axis leaves that of the dict that it is part of.
        while whole and not self.declared.get(whole, _UNDECLARED).axis:
            whole = whole.rpartition("/")[0]
        return self.declared.get(whole, _UNDECLARED).axis or self._suggested.get(name, (default,))[0]

    def is_ragged(self, name: str) -> bool:
        spec = self.known.get(name) or self._expected.get(name)
        return spec.ragged if spec else self.field(name).ragged

    def is_strict(self, spec: Spec) -> bool:
        """Whether a column's dtype is settled for good."""
        return spec.is_declared or spec.is_image or spec.name in BUILTIN or self.field(spec.name).dtype is not None

    def convert(self, name: str, entries: Any, axis: str, spec: Spec | None = None) -> Values | None:
        """Check a sequence of entries. Arrays may still be the caller's. None: empty, and of no known type.

        If they need a wider column, they come with its spec, and `register` widens it.
        """
        check_sequence(entries, axis)
        spec = spec or self.known.get(name)
        if spec is None:
            self.refresh()  # another writer may have added it
            spec = self.known.get(name) or self.infer(name, entries, axis)
        if spec and spec.names and sorted(_column_names(entries) or ()) == sorted(spec.names):
            entries = entries[list(spec.names)]
        return None if spec is None else self.conform(spec, as_sequence(entries))

    def convert_rows(self, name: str, entry: Any, axis: str, spec: Spec | None = None) -> Values | None:
        """Check the rows of one ragged entry."""
        spec = spec or self.infer(name, entry, axis)
        if spec is None:
            return None
        if spec.shape and len(entry) and (shape := as_array(entry)[0].shape)[1:] != spec.shape:
            raise InputError(f"expected shape {('n', *spec.shape)}, got {shape}".replace("'", ""))
        if not spec.is_image:
            return self.conform(spec, as_sequence(entry))
        values = self._numbers(spec, as_sequence(entry))
        if values.entries.nbytes > planes.MAX_RAGGED_BYTES:
            raise InputError(f"a ragged entry as 'lossless' takes at most {planes.MAX_RAGGED_BYTES >> 20} MB")
        return values

    def conform(self, spec: Spec, entries: Any, may_round: bool = True) -> Values:
        if spec.name == _GROUP:
            return self._groups(spec, entries)
        if spec.codec == TEXT and not isinstance(entries, Clips):
            return Values(spec, [self.documents.text(spec, entry) for entry in entries])
        if isinstance(entries, Clips) or spec.codec == "encoded":
            return Values(spec, _checked(spec, entries))
        if spec.ragged and spec.is_image:  # a list with an array for each entry
            return Values(spec, [self._numbers(spec, entry).entries.copy() for entry in entries])
        return self._numbers(spec, entries, may_round)

    def _numbers(self, spec: Spec, entries: Any, may_round: bool = True) -> Values:
        array, is_plain = as_array(entries)
        if not len(array):
            return Values(spec, np.empty((0, *spec.shape), spec.numpy))
        if array.shape[1:] != spec.shape:
            raise InputError(f"expected shape {spec.shape}, got {array.shape[1:]}")
        if spec.is_clock and self.is_strict(spec):
            clocks.check_rounding(spec, array)
        if array.dtype == spec.numpy or self.is_strict(spec):
            return Values(spec, cast(array, is_plain, spec.numpy))
        may_round = may_round and not spec.is_clock
        return Values(*self.fitting.fit(spec, array, is_plain, spec.name in self.known, may_round))

    def _groups(self, spec: Spec, entries: Any) -> Values:
        """Integers, until a group is named by text. From then on all are text."""
        groups = [as_text(entry) if isinstance(entry, str) else _group_number(entry) for entry in entries]
        are_text = {spec.codec == TEXT, *(isinstance(group, str) for group in groups)}
        if are_text == {False}:
            return Values(spec, np.array(groups, np.int64))
        if len(are_text) > 1 and not self._has_warned_of_groups:
            self._has_warned_of_groups = True
            warnings.warn("group_id is given both as integers and as text, so all are text: 7 is '7'", stacklevel=2)
        return Values(_TEXT_GROUP, list(map(str, groups)))

    def infer(self, name: str, entries: Any, axis: str) -> Spec | None:
        check_sequence(entries, axis)
        if name == _GROUP and axis == EPISODE:
            return _TEXT_GROUP if any(isinstance(entry, str) for entry in entries) else BUILTIN[name]
        names.check_new(name, [*self.known, *BUILTIN])
        field = self.field(name)
        if name in self._expected and field is _UNDECLARED:
            return self._expected[name]
        given = self._suggested.get(name, (axis, None))[1] if field.names is None else field.names
        labels = _column_names(entries) if given is None else tuple(map(as_text, given))
        entries = as_sequence(entries)
        if isinstance(entries, Clips):
            return Spec(name, axis, entries.codec, entries.dtype, entries.shape, ragged=entries.ragged)
        if field.clock:
            clocks.check_new(name, self.declared, entries[0] if len(entries) else None)
        column = Spec(name, axis, names=labels, ragged=field.ragged, is_clock=field.clock)
        return typed(column, entries, field, self.fitting.preferred.get(name), self.pictures, self.image_codec)

    def newly_shared(self, specs: dict[str, Spec]) -> list[str]:
        """Those of these columns that are meant to be shared, and are not yet."""
        candidates = specs if self._to_share else ()
        return [name for name in candidates if name not in self.shared and self.wants_shared(specs[name])]

    def wants_shared(self, spec: Spec) -> bool:
        if not can_be_shared(spec):
            return False
        if (field := self.field(spec.name)) is not _UNDECLARED:
            return field.shared
        return any(f"{spec.name}/".startswith(f"{name}/") for name in self._to_share)


def check_sequence(value: Any, axis: str) -> None:
    try:
        is_sequence = (isinstance(value, Sequence | Clips) or len(value.shape) > 0) and len(value) >= 0
    except (AttributeError, TypeError):
        is_sequence = False
    if not is_sequence or isinstance(value, str | bytes | Image.Image):
        raise InputError(
            f"expected a sequence along the {axis} axis, got one {type(value).__name__}; "
            "give one value for the whole episode as a keyword argument"
        )


def _column_names(entries: Any) -> tuple[str, ...] | None:
    """Those of a DataFrame, if each is text and its own."""
    found = tuple(entries.columns) if hasattr(entries, "iloc") and entries.ndim == 2 else ()
    return found if found and len({name for name in found if isinstance(name, str)}) == len(found) else None


def _group_number(value: Any) -> int:
    with suppress(InputError):
        if not (array := as_array(value)[0]).ndim:
            return int(cast(array, False, np.dtype(np.int64)))
    raise InputError(f"expected int64 or str (an integer or text), got {value!r}")


def _checked(spec: Spec, entries: Any) -> Any:
    """Picture files or clips."""
    if isinstance(entries, Clips):
        if not spec.same_type(Spec("", spec.axis, entries.codec, entries.dtype, entries.shape, ragged=entries.ragged)):
            raise InputError(f"expected {spec.describe()}, got {entries.dtype} {entries.shape} as {entries.codec}")
        return entries
    files = [encoded.to_bytes(entry) for entry in entries]
    for shape in map(encoded.check, files):
        if spec.shape and shape[:2] != spec.shape[:2]:
            raise InputError(f"expected shape {spec.shape}, got {shape}")
    return files
