"""The keywords of `add` that describe the episode, and not the step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, STEP
from rollstore.schema.values import as_array
from rollstore.write.catalog import Catalog, Values
from rollstore.write.registration import register
from rollstore.write.tracks import Leaves, new_track
from rollstore.write.whole import whole_values

_GIVEN = ("policy_version", "group_id", "source", "metadata")  # The store's other attributes follow from the steps.
_PLAIN = (int, float, str, np.generic)


def take(catalog: Catalog, fields: dict[str, Any], keeps_metadata_whole: bool) -> dict[str, Any]:
    """Take the attributes out of `fields`."""
    taken = {}
    for name, value in list(fields.items()):
        is_nested = isinstance(value, Mapping) or (name == "metadata" and isinstance(value, tuple))
        if name in BUILTIN and is_nested and not (name == "metadata" and keeps_metadata_whole):
            continue  # Its parts are fields of the step, such as "metadata/phase".
        if name in BUILTIN and name not in _GIVEN:
            raise InputError(f"the attribute {name!r} is the store's own, so add cannot take it: use another name")
        if name in BUILTIN or catalog.axis(name, STEP) == EPISODE:
            taken[name] = fields.pop(name)
    return {name: value for name, value in taken.items() if value is not None}


def by_environment(attributes: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """A list or an array has a value for each environment, and anything else is for them all."""
    each: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, value in attributes.items():
        value = as_array(value)[0] if hasattr(value, "detach") else value
        is_many = isinstance(value, list | tuple) or (not isinstance(value, Mapping) and np.ndim(value))
        if is_many and len(value) != count:
            raise InputError(f"attribute {name!r}: expected one value, or one for each of {count} environments")
        for own, given in zip(each, value if is_many else [value] * count, strict=True):
            if given is not None:
                own[name] = given
    return each


def changed(attributes: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """Without the numbers and texts that the episode was given last time, since most steps repeat them."""
    return {
        name: value
        for name, value in attributes.items()
        if not (isinstance(value, _PLAIN) and type(value) is type(before.get(name)) and value == before[name])
    }


def remembered(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those that cannot be changed in place."""
    return {name: value for name, value in attributes.items() if isinstance(value, _PLAIN)}


def admit(catalog: Catalog, attributes: dict[str, Any], id: int | None) -> None:
    """Raise unless they can be stored. Their types are fixed now, since they are drawn before the episode ends."""
    register(catalog, whole_values(catalog, {}, attributes, True, (), id)[0])


def as_leaves(catalog: Catalog, whole: dict[str, Values]) -> Leaves:
    """Each as a track, which is what the pool draws from."""
    leaves: Leaves = {}
    for name, (spec, entries) in whole.items():
        track = new_track(spec, catalog, None)
        track.append(0, entries)
        leaves[name] = track, len(entries)
    return leaves
