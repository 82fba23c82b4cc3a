"""Fields that are given whole, and attributes: checking them, and taking copies."""

import datetime
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, SPANS, Spec
from rollstore.schema.sparse import Sparse
from rollstore.schema.values import to_json
from rollstore.write.blocks import Clips
from rollstore.write.catalog import Catalog, Values, default_axis
from rollstore.write.entries import to_run
from rollstore.write.fields import check_field_name


def whole_values(
    catalog: Catalog,
    fields: Mapping[str, Any],
    attributes: Mapping[str, Any],
    takes_none: bool,
    taken: Container[str],
    id: int | None,
) -> tuple[dict[str, Values], dict[str, str]]:
    """Their columns, and the axis of each field that is an empty list. taken: the episode's fields that grow."""
    fields, attributes = names.flatten(fields), names.flatten(_with_json(attributes))
    for name in fields:
        check_field_name(name)
        if name in attributes:
            raise InputError(f"the name {name!r} clashes: it is given as a field and as an attribute")
    columns: dict[str, Values] = {}
    empty = {}
    for name, value in (fields | attributes).items():
        if name in names.RESERVED:
            names.check_new(name, ())
        if name in taken:
            raise InputError(f"the name {name!r} clashes: it is a field of this episode's steps")
        axis = catalog.axis(name, EPISODE if name in attributes else default_axis(name))
        is_empty = type(value) is list and not value
        if value is None or (is_empty and axis == EPISODE):
            continue
        if is_empty:
            empty[name] = axis
        try:
            columns |= _columns(catalog, name, value, axis, name in attributes, takes_none)
        except InputError as error:
            place = "" if id is None else f" in episode {id}"
            raise InputError(f"{Spec(name, axis).label}: {error}{place}") from None
    return columns, empty


def overlaid(earlier: dict[str, Values], later: dict[str, Values]) -> dict[str, Values]:
    """A later value replaces an earlier one and its spans, but the oldest `policy_version` stays."""
    if not earlier:
        return later
    replaced = {SPANS + name for name in later}
    columns = {name: values for name, values in earlier.items() if name not in replaced} | later
    if "policy_version" in earlier and "policy_version" in later:
        versions = later["policy_version"], earlier["policy_version"]
        columns["policy_version"] = min(versions, key=lambda values: values.entries[0])
    return columns


def _with_json(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    if (metadata := attributes.get("metadata")) is None:
        return attributes
    try:
        return {**attributes, "metadata": to_json(metadata)}
    except InputError as error:
        raise InputError(f"metadata {error}") from None


def _columns(
    catalog: Catalog, name: str, value: Any, axis: str, is_attribute: bool, takes_none: bool
) -> dict[str, Values]:
    if name == "created_at":
        return {name: Values(BUILTIN[name], [_timestamp(value)])}
    is_one = axis == EPISODE and type(value) is not Clips
    columns = to_run(catalog, name, [value] if is_one else value, axis, None, takes_none).columns()
    # Nobody else can change an importer's map, and a field's frames are copied as they are shipped.
    is_own = not takes_none and isinstance(value.values if isinstance(value, Sparse) else value, np.memmap)
    values = None if is_own else columns.get(name)
    if values and isinstance(values.entries, np.ndarray) and (is_attribute or not values.spec.is_image):
        columns[name] = Values(values.spec, values.entries.copy())
    return columns


def _timestamp(value: Any) -> np.datetime64:
    if not isinstance(value, datetime.datetime):
        raise InputError(f"expected a datetime, got {type(value).__name__}")
    return np.datetime64(value.astimezone(datetime.UTC).replace(tzinfo=None), "us")
