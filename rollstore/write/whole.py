"""Fields that are given whole, and attributes: checking them, and taking copies."""

import datetime
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from rollstore.schema import documents, names
from rollstore.schema.documents import Whole
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, DICTS, EPISODE, SPANS, STEP, Spec
from rollstore.schema.sparse import Sparse
from rollstore.schema.values import as_array, to_json
from rollstore.write.blocks import Clips
from rollstore.write.catalog import Catalog, Values, default_axis
from rollstore.write.dicts import add_leaves, as_document, gives_way, has_leaves
from rollstore.write.documents import merged
from rollstore.write.entries import to_run
from rollstore.write.fields import advice, check_field_name


def whole_values(
    catalog: Catalog,
    fields: Mapping[str, Any],
    attributes: Mapping[str, Any],
    takes_none: bool,
    taken: Container[str],
    id: int | None,
) -> tuple[dict[str, Values], dict[str, str]]:
    """Their columns, and the axis of each field that is an empty list. taken: the episode's fields that grow."""
    fields = names.flatten(fields, catalog.document_fields)
    attributes = dict(_with_json(attributes))
    dicts = {name: attributes.pop(name) for name in list(attributes) if gives_way(catalog, name, attributes[name])}
    texts = {name: as_document(catalog, names.clean(name), value) for name, value in dicts.items()}
    attributes = names.flatten(attributes | {name: value for name, value in dicts.items() if not texts[name]})
    columns = {values.spec.name: values for values in texts.values() if values}
    empty = {}

    def add(name: str, value: Any, is_attribute: bool) -> None:
        if name in names.RESERVED:
            names.check_new(name, ())
        if name in taken:
            raise InputError(f"the name {name!r} clashes: it is a field of this episode's steps{advice(name)}")
        if is_attribute and name in fields:
            raise InputError(f"the name {name!r} clashes: it is given as a field and as an attribute{advice(name)}")
        axis = catalog.axis(name, EPISODE if is_attribute else default_axis(name))
        is_empty = type(value) is list and not value
        if value is None or (is_empty and axis == EPISODE and not _holds_lists(catalog, name)):
            return
        _check_axis(name, value, axis, is_attribute)
        try:
            columns.update(_columns(catalog, name, value, axis, is_attribute, takes_none))
        except InputError as error:
            place = "" if id is None else f" in episode {id}"
            raise InputError(f"{Spec(name, axis).label}: {error}{place}") from None
        if is_empty and axis != EPISODE:
            empty[name] = axis

    for name, value in fields.items():
        check_field_name(name)
        if name not in attributes:
            add(name, value, False)
    for name, value in attributes.items():
        add(name, value, True)
    for name, value in dicts.items():
        if value and texts[name]:
            add_leaves(catalog, names.clean(name), value, columns, add)
    return columns, empty


def _holds_lists(catalog: Catalog, name: str) -> bool:
    return name in catalog.known and catalog.known[name].is_document


def _check_axis(name: str, value: Any, axis: str, is_attribute: bool) -> None:
    """A conversation must not be taken for a message a step, nor a list for each step for one conversation."""
    first = value[0] if name == "messages" and isinstance(value, list) and value else None
    if is_attribute and axis == STEP and isinstance(first, Mapping):
        raise InputError(
            "this store has 'messages' for each step, so it is no attribute; "
            "give the conversation as prompt= or completion=, or as one step: {'messages': [conversation]}"
        )
    if not is_attribute and axis == EPISODE and isinstance(first, list):
        raise InputError(f"the name {name!r} clashes: it is an attribute in this store{advice(name)}")


def overlaid(earlier: dict[str, Values], later: dict[str, Values]) -> dict[str, Values]:
    """A later value replaces an earlier one and its spans, but the oldest `policy_version` stays."""
    if not earlier:
        return later
    replaced = {SPANS + name for name in later}
    replaced |= {name for name, values in earlier.items() if values.spec.is_document and DICTS + name in later}
    columns = {name: values for name, values in earlier.items() if name not in replaced} | later
    for name in earlier.keys() & later.keys():
        texts = [each.entries[0] for each in (earlier[name], later[name]) if each.spec.is_scalar]
        if len(texts) == 2 and all(map(documents.is_dict, texts)) and has_leaves(name, earlier):
            columns[name] = Values(later[name].spec, [documents.dumps(merged(*map(documents.loads, texts)))])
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
    if is_one and isinstance(value, list) and value:
        known = catalog.known.get(name)
        if type(value) is list and not catalog.field(name).dtype:
            catalog.documents.listed.add(name)
            if known and documents.is_vector(known) and _vector_shape(value) != known.shape:
                return {name: Values(documents.widened(known), [catalog.documents.dumps(value)])}
        value = Whole(value) if not known and _vector_shape(value) is None else value
    columns = to_run(catalog, name, [value] if is_one else value, axis, None, takes_none).columns()
    # Nobody else can change an importer's map, and a field's frames are copied as they are shipped.
    is_own = not takes_none and isinstance(value.values if isinstance(value, Sparse) else value, np.memmap)
    values = None if is_own else columns.get(name)
    if values and isinstance(values.entries, np.ndarray) and (is_attribute or not values.spec.is_image):
        columns[name] = Values(values.spec, values.entries.copy())
    return columns


def _vector_shape(value: list[Any]) -> tuple[int, ...] | None:
    try:
        return None if documents.is_document(value) or not (array := as_array(value)[0]).size else array.shape
    except InputError:
        return None


def _timestamp(value: Any) -> np.datetime64:
    if not isinstance(value, datetime.datetime):
        raise InputError(f"expected a datetime, got {type(value).__name__}")
    return np.datetime64(value.astimezone(datetime.UTC).replace(tzinfo=None), "us")
