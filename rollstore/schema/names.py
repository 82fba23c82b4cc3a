"""Names of fields and attributes: flattening, checking and looking up."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from rollstore.schema.errors import InputError, suggest
from rollstore.schema.field import Spec

# Columns that the store, its SQL views or every batch fill in themselves.
RESERVED = frozenset({"id", "length", "checksum", "start", "stop", "step", "episode_id", "key"})
LANCE_RESERVED = ("_rowid", "_rowaddr", "_rowoffset", "_row_", "_distance", "_score")
MAX_DEPTH = 32
_LEAVES = frozenset({np.ndarray, float, int, bool, str, list})  # The usual ones, which spares a step the slower tests.


def clean(name: Any) -> str:
    """The stored form of a name. Lance forbids dots, so they become slashes."""
    if not isinstance(name, str):
        raise InputError(f"names must be text, got {name!r}")
    return name.replace(".", "/")


def check_new(name: str, taken: Iterable[str]) -> None:
    """Refuse a name that cannot become a column beside `taken`."""
    if name.lower() in RESERVED or name.startswith(LANCE_RESERVED):
        raise InputError(f"the name {name!r} is reserved for the store's own use; choose another")
    if "`" in name or not name.isprintable() or name != name.strip() or "" in name.split("/") or len(name) > 200:
        raise InputError(
            f"{name!r} cannot be a name: it needs 1 to 200 printable characters, without backticks, "
            "outer spaces or empty parts"
        )
    for other in taken:
        if other != name and other.lower() == name.lower():
            raise InputError(f"the name {name!r} clashes with {other!r}: SQL ignores case")


def flatten(data: Mapping[Any, Any], whole: Collection[str] = ()) -> dict[str, Any]:
    """Nested dicts and tuples as one dict, with names such as `observation/wrist` and `observation/0`.

    whole: the names whose values are not taken apart.
    """
    if type(data) is not dict and not isinstance(data, Mapping):
        if not dataclasses.is_dataclass(data):
            raise InputError(f"expected a dict of fields, got {type(data).__name__}")
        data = {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if type(value) in _LEAVES and type(key) is str and "." not in key and key not in flat:
            flat[key] = value
        else:
            _flatten_into(flat, clean(key), value, whole)
    return flat


def _flatten_into(flat: dict[str, Any], name: str, value: Any, whole: Collection[str]) -> None:
    is_leaf = not isinstance(value, dict | tuple) and (hasattr(value, "dtype") or not isinstance(value, Mapping))
    if is_leaf or name in whole:
        if name in flat:
            raise InputError(f"two values clash: both flatten to the name {name!r}")
        flat[name] = value
    elif name.count("/") > MAX_DEPTH:
        raise InputError(f"{name!r} is nested more than {MAX_DEPTH} levels deep")
    else:
        for key, part in enumerate(value) if isinstance(value, tuple) else value.items():
            _flatten_into(flat, f"{name}/{clean(str(key))}", part, whole)


def listed(given: str | Iterable[str]) -> list[str]:
    return [clean(name) for name in ([given] if isinstance(given, str) else given)]


def is_observation(name: str) -> bool:
    return name == "observation" or name.startswith("observation/")


def expand(name: str, known: Collection[str]) -> list[str]:
    """The column called `name`, or else all that are nested under it. A dict's leaves come before its document."""
    stored = clean(name)
    for spelling in (name, stored):  # A name in a batch may have dots.
        is_document = isinstance(known, Mapping) and getattr(known.get(spelling), "is_document", False)
        if spelling in known and not is_document:
            return [spelling]
        if found := [each for each in known if each.startswith(spelling + "/")] or [spelling] * is_document:
            return found
    raise InputError(f"no field or attribute {stored!r}{suggest(stored, known)}")


def named(fields: str | Iterable[str], known: Collection[str]) -> list[str]:
    """Column names, with `observation` standing for all that is nested under it, and a dict for itself too."""
    found = (each for name in listed(fields) for each in (name, *expand(name, known)))
    return list(dict.fromkeys(each for each in found if each in known))


def each_once(names: Collection[str], specs: Mapping[str, Spec]) -> list[str]:
    """Without the documents of dicts whose leaves are among the names."""
    wholes = {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}
    return [name for name in names if name not in wholes or not specs[name].is_document]


def renames(fields: str | Iterable[str]) -> dict[str, str]:
    """`fields=` as a dict from the name in a batch to the stored name. A key without one stands for itself."""
    if not isinstance(fields, Iterable):
        raise InputError(f"fields takes a list of names, or a dict of stored names by new name, got {fields!r}")
    if not isinstance(fields, Mapping):
        return {name: name for name in listed(fields)}
    found: dict[str, str] = {}
    for (name, value), own in zip(fields.items(), listed(fields), strict=True):
        found |= {name: clean(value)} if isinstance(value, str) else {own: own}
    return found


def renamed(fields: str | Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Columns by their name in a batch. What is nested under a renamed name keeps the rest of its own."""
    sources: dict[str, str] = {}
    for name, stored in renames(fields).items():
        for column in expand(stored, known):
            new = name + column.removeprefix(stored)
            if sources.setdefault(new, column) != column:
                raise InputError(f"fields gives the name {new!r} to both {sources[new]!r} and {column!r}")
    return sources


def lerobot_name(name: str, is_image: bool) -> str:
    """What LeRobot calls a field."""
    usual = {"reward": "next.reward", "observation": "observation.image" if is_image else "observation.state"}
    return usual.get(name) or name.removeprefix("lerobot/").replace("/", ".")
