"""Matching given values to columns: inferring new ones, and checking against those that exist."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rollstore import codecs
from rollstore.codecs import encoded, pixels
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, OBSERVATION, RAW, STEP, TEXT, Field, Spec, numpy_dtype
from rollstore.schema.values import as_array, as_text, cast
from rollstore.storage.database import Database
from rollstore.write.pipeline import Clips

_UNDECLARED = Field()


class Values(NamedTuple):
    """One episode's entries in one column: an array `[n, *shape]`, a list of text or of picture files, or clips."""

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
        self, database: Database, fields: Mapping[str, Field] | None = None, image_codec: str | None = None
    ) -> None:
        self._database = database
        self.declared: dict[str, Field] = {}
        self.image_codec = image_codec  # for new image fields that are not declared
        self._suggested: dict[str, tuple[str, Sequence[str] | None]] = {}
        self._expected: dict[str, Spec] = {}
        self.refresh()
        for name, field in declarations(fields).items():
            self.declare(names.clean(name), field)

    def refresh(self) -> None:
        self.known = self._database.specs()
        self._recorded = set(self._database.episodes.latest().specs)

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
        self.declared[name] = field

    def suggest(self, name: str, axis: str, labels: Sequence[str] | None = None) -> None:
        """An importer's axis and dimension names for a field, where neither the store nor the user says otherwise."""
        self._suggested.setdefault(name, (axis, labels))

    def expect(self, spec: Spec) -> None:
        """Another store's column, which is not to be inferred again from its values."""
        self.suggest(spec.name, spec.axis, spec.names)
        if not spec.is_image:
            self._expected[spec.name] = spec

    def field(self, name: str) -> Field:
        """What was declared for a name, or for the dict or tuple that it is part of."""
        while name and name not in self.declared:
            name = name.rpartition("/")[0]
        return self.declared.get(name, _UNDECLARED)

    def misspelt(self) -> list[tuple[str, str]]:
        """Declared names that cover no column, each with a like column that no declaration covers."""
        covered = {name: self.field(name) for name in self._recorded}
        loose = [name for name, field in covered.items() if field is _UNDECLARED and name not in BUILTIN]
        unused = (name for name in self.declared if not any(f"{each}/".startswith(f"{name}/") for each in covered))
        return [(name, near) for name in unused for near in difflib.get_close_matches(name, loose, 1, 0.85)]

    def axis(self, name: str, default: str) -> str:
        if name in self.known:
            return self.known[name].axis
        return self.field(name).axis or self._suggested.get(name, (default,))[0]

    def convert(self, name: str, entries: Any, axis: str, spec: Spec | None = None) -> Values | None:
        """Check a sequence of entries. Arrays may still be the caller's. None: empty, and of no known type."""
        if isinstance(entries, str | bytes | Image.Image) or not _has_length(entries):
            raise InputError(
                f"expected a sequence along the {axis} axis, got one {type(entries).__name__}; "
                "give one value for the whole episode as a keyword argument"
            )
        spec = spec or self.known.get(name)
        if spec is None:
            self.refresh()  # another writer may have added it
            spec = self.known.get(name) or self.infer(name, entries, axis)
        return None if spec is None else Values(spec, _conform(spec, entries))

    def infer(self, name: str, entries: Any, axis: str) -> Spec | None:
        names.check_new(name, [*self.known, *BUILTIN])
        field = self.field(name)
        if name in self._expected and field is _UNDECLARED:
            return self._expected[name]
        given = self._suggested.get(name, (axis, None))[1] if field.names is None else field.names
        labels = None if given is None else tuple(map(as_text, given))
        if isinstance(entries, Clips):
            return Spec(name, axis, entries.codec, "uint8", entries.shape)
        first = entries[0] if len(entries) else None
        if field.codec == "encoded" or (field.codec is None and encoded.looks_like_picture(first)):
            return Spec(name, axis, "encoded", "uint8")
        if isinstance(first, str):
            return Spec(name, axis, TEXT)
        if isinstance(first, Mapping) or (isinstance(first, list) and first and isinstance(first[0], Mapping)):
            raise InputError("dicts have no column; give them as text, by json.dumps, or in metadata=")
        array, plain = as_array(entries)
        if plain and not array.size and (field.dtype is None or array.ndim == 1):
            return None
        dtype, shape = array.dtype, array.shape[1:]
        if field.dtype is not None:
            dtype = numpy_dtype(field.dtype)
        elif plain and name == "reward":  # the first rewards are often the integer 0
            dtype = np.dtype(np.float64)
        codec = field.codec or RAW
        if field.codec is None and pixels.is_frame(dtype, shape):
            codec = self.image_codec if self.image_codec and pixels.is_picture(shape) else "lossless"
        if 0 in shape:
            raise InputError(f"entries of shape {shape} hold nothing")
        if codec != RAW and (dtype != np.uint8 or len(shape) < 2):
            raise InputError(f"codec {codec!r} takes uint8 frames, got {dtype.name} of shape {shape}")
        if codec in ("jpeg", "video") and not pixels.is_picture(shape):
            raise InputError(f"codec {codec!r} takes grey or RGB frames, got shape {shape}")
        if codec != RAW:
            codecs.codec(codec)  # a missing extra is reported now
        if labels is not None and len(labels) != (shape[-1] if shape else 1):
            raise InputError(f"{len(labels)} names were declared for entries of shape {shape}")
        return Spec(name, axis, codec, dtype.name, shape, labels)

    def register(self, columns: dict[str, Values]) -> None:
        """Give new names their columns. Values are cast if another episode has fixed their type meanwhile."""
        for name, (spec, entries) in columns.items():
            known = self.known.get(name, spec)
            if known is not spec and not known.same_type(spec):
                if not known.same_type(dataclasses.replace(spec, dtype=known.dtype)):
                    raise InputError(f"{spec.label} is stored as {known.describe()}, not {spec.describe()}")
                try:
                    columns[name] = Values(known, cast(entries, False, known.numpy))
                except InputError as error:
                    raise InputError(f"{spec.label}: {error}") from None
        if not self._recorded.issuperset(columns):
            self._database.register([spec for name, (spec, _) in columns.items() if name not in self._recorded])
            self.refresh()


def _has_length(value: Any) -> bool:
    return isinstance(value, Sequence | Clips) or len(getattr(value, "shape", ())) > 0


def _conform(spec: Spec, entries: Any) -> Any:
    if isinstance(entries, Clips):
        if (entries.codec, entries.shape) != (spec.codec, spec.shape):
            raise InputError(f"expected {spec.describe()}, got {entries.shape} as {entries.codec}")
        return entries
    if spec.codec == TEXT:
        return [as_text(entry) for entry in entries]
    if spec.codec == "encoded":
        files = [encoded.to_bytes(entry) for entry in entries]
        for shape in map(encoded.check, files):
            if spec.shape and shape[:2] != spec.shape[:2]:
                raise InputError(f"expected shape {spec.shape}, got {shape}")
        return files
    array, plain = as_array(entries)
    if not len(array):
        return np.empty((0, *spec.shape), spec.numpy)
    if array.shape[1:] != spec.shape:
        raise InputError(f"expected shape {spec.shape}, got {array.shape[1:]}")
    try:
        return cast(array, plain, spec.numpy)
    except InputError as error:
        if plain and array.dtype.kind == "f" and spec.numpy.kind in "iu":
            raise InputError(f"{error} (a column's first value fixes its type: begin with 1.0, not 1)") from None
        raise
