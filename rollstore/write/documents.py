"""Lists and dicts on their way into text columns, and the pictures that come out of them."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from rollstore.codecs import encoded, inline
from rollstore.schema import documents
from rollstore.schema.documents import Stored, Whole
from rollstore.schema.field import EPISODE, Spec
from rollstore.schema.values import as_text


class Documents:
    """A writer's part in them."""

    def __init__(self) -> None:
        self.extractor: inline.Extractor | None = inline.Extractor()  # Without one, pictures are not taken out.
        self.listed: set[str] = set()  # The attributes that were given as Python lists, which need not be vectors.
        self._warned: set[str] = set()

    def text(self, spec: Spec, entry: Any) -> str:
        """An entry as a text column holds it."""
        if not documents.may_hold(spec):
            return as_text(entry)
        if isinstance(entry, str):
            return entry if type(entry) is Stored else documents.escaped(as_text(entry))
        is_any = spec.is_document and entry is not None
        is_list = isinstance(entry, list) and (spec.axis == EPISODE or not entry)
        return self.dumps(entry) if is_any or is_list or is_document(entry) else as_text(entry)

    def dumps(self, value: Any) -> Stored:
        value, found = value.value if isinstance(value, Whole) else value, list[bytes]()
        text = documents.dumps(value, lambda leaf: self.extractor.take(leaf, found) if self.extractor else leaf)
        text.pictures = tuple(found)
        return text

    def are_lists(self, column: Spec, given: Spec) -> bool:
        """Whether only a column of documents can hold an attribute's values of both types."""
        if column.shape == given.shape or not (column.is_document or column.name in self.listed):
            return False
        return all(documents.is_vector(spec) or (spec.is_document and spec.is_scalar) for spec in (column, given))

    def warn_of_widening(self, old: Spec) -> None:
        self.warn(
            old.name,
            f"{old.label} held vectors of shape {old.shape}, and is given a list that is none. All of its values "
            "are lists from now on, and JSON in SQL. Declare its dtype, or give arrays, to have such a value refused",
        )

    def warn(self, name: str, message: str) -> None:
        """Once for each attribute."""
        if name not in self._warned:
            self._warned.add(name)
            warnings.warn(message, stacklevel=2)

    def only_leaves(self, name: str, problem: object) -> None:
        self.warn(name, f"attribute {name!r} comes back only as its leaves, '{name}/...', and not whole: {problem}")

    def leave_out(self, whole: str, leaf: str, problem: object) -> None:
        self.warn(
            whole,
            f"attribute {whole!r} is stored whole, but not every leaf of it has a column ({problem}). In SQL, such a "
            f"column is NULL or missing, so read the dict itself, as in {whole}->>'{leaf[len(whole) + 1 :] or 'key'}'",
        )


def is_document(value: Any) -> bool:
    """A list of pictures is one too."""
    is_pictures = isinstance(value, list) and bool(value) and encoded.looks_like_picture(value[0])
    return is_pictures or documents.is_document(value)


def pictures_in(entries: Iterable[Any]) -> list[bytes]:
    """Hand over the pictures that were taken out of these entries."""
    found: list[bytes] = []
    for entry in entries:
        if type(entry) is Stored and entry.pictures:
            found += entry.pictures
            entry.pictures = ()
    return found


def merged(earlier: Any, later: Any) -> Any:
    """A dict that is given again keeps its other leaves, as their columns do."""
    if not (isinstance(earlier, Mapping) and isinstance(later, Mapping)):
        return later
    return {**earlier, **{key: merged(earlier.get(key), part) for key, part in later.items()}}
