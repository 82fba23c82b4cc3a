"""An attribute that is a dict is stored twice: whole, as a document, and as a column for each leaf."""

from collections.abc import Callable, Container
from typing import Any

from rollstore.schema import documents, names
from rollstore.schema.documents import Stored
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE
from rollstore.write.catalog import Catalog, Values


def as_document(catalog: Catalog, name: str, value: Any, *fields: Container[str]) -> Stored | None:
    """A dict as one value. None if it can only have its leaves as columns."""
    known = catalog.known.get(name)
    if name in BUILTIN or any(name in each for each in fields) or catalog.axis(name, EPISODE) != EPISODE:
        return None
    try:
        if known and not documents.may_hold(known):
            raise InputError(f"it is stored as {known.describe()}")
        if not known:
            names.check_new(name, [*catalog.known, *BUILTIN])
        return catalog.documents.dumps(value)
    except InputError as error:
        if known:
            message = f"attribute {name!r} is stored only as its leaves, such as '{name}/...', and not whole: {error}"
            catalog.documents.warn(name, message)
        return None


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
    return is_dict and any(other.startswith(f"{name}/") for other in columns)
