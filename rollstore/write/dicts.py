"""An attribute that is a dict is stored twice: whole, as a document, and as a column for each leaf.

The document has a private column, so that the dict's name stays free for a field, a number or an annotation.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rollstore.schema import documents, names
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, DICTS, EPISODE, TEXT, Spec
from rollstore.write.catalog import Catalog, Values


def gives_way(catalog: Catalog, name: str, value: Any) -> bool:
    """Whether a value leaves its name free. An empty conversation does too, since it tells no column's type."""
    is_empty = type(value) is list and not value and name in documents.LISTS and name not in catalog.known
    return is_empty or isinstance(value, Mapping)


def as_document(catalog: Catalog, name: str, value: Any) -> Values | None:
    """A dict as one value. None if it can only have its leaves as columns."""
    known, column = catalog.known.get(name), DICTS + name
    if name in BUILTIN or catalog.axis(name, EPISODE) != EPISODE:
        return None
    try:
        if known and not (documents.may_hold(known) and known.is_scalar):
            raise InputError(f"it is stored as {known.describe()}")
        if column not in catalog.recorded:
            names.check_new(name, [*BUILTIN, *(other.removeprefix(DICTS) for other in catalog.recorded)])
        text = catalog.documents.dumps(value)
    except InputError as error:
        if known or column in catalog.recorded:
            catalog.documents.only_leaves(name, error)
        return None
    own = Spec(name, EPISODE, TEXT, is_document=True)
    if name in catalog.shared or catalog.wants_shared(own):  # Private columns are not shared.
        return Values(known or own, [text])
    return Values(catalog.recorded.get(column) or replace(own, name=column), [text])


def add_leaves(
    catalog: Catalog, whole: str, value: Any, columns: dict[str, Values], add: Callable[[str, Any, bool], None]
) -> None:
    """Each gets a column too, if it can. One that is declared must."""
    try:
        leaves = names.flatten({whole: value})
    except InputError as error:
        return catalog.documents.leave_out(whole, whole, error)
    spellings: dict[str, str] = {}
    for name, leaf in leaves.items():
        try:
            if (other := spellings.setdefault(name.lower(), name)) != name:
                names.check_new(name, [other])
            if name not in columns:
                add(name, Leaf(leaf) if isinstance(leaf, list) and leaf else leaf, True)
        except InputError as error:
            field, known = catalog.field(name), catalog.known.get(name)
            if field.dtype or field.codec or (known and known.is_declared):
                raise
            catalog.documents.leave_out(whole, name, error)
    return None


class Leaf(list[Any]):
    """A list inside a dict. The dict has it whole, so no column is changed for its sake."""


def has_leaves(name: str, columns: dict[str, Values]) -> bool:
    values = columns[name]
    is_dict = values.spec.is_scalar and documents.is_dict(values.entries[0])
    return is_dict and any(other.startswith(f"{name.removeprefix(DICTS)}/") for other in columns)
