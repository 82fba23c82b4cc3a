"""Taking a whole field apart into the values that exist and their spans."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, Spec
from rollstore.schema.sparse import MISSING, SIZE, Sparse, is_missing, lengths_in, spans_of
from rollstore.schema.values import as_array, as_sequence
from rollstore.write.catalog import Catalog, Values, check_sequence


def to_columns(catalog: Catalog, name: str, entries: Any, axis: str, takes_none: bool = True) -> dict[str, Values]:
    """A field's column and, if it needs them, its spans. Empty if there are no values, and none of a known type.

    takes_none: whether None stands for a missing entry, as a masked one always does.
    """
    if isinstance(entries, Sparse):
        return _as_stored(catalog, name, entries, axis)
    if catalog.is_ragged(name):
        return _ragged(catalog, name, entries, axis)
    try:
        values = catalog.convert(name, entries, axis)
    except InputError:
        if axis == EPISODE or not (present := _present(entries, takes_none)):
            raise
        values = catalog.convert(name, present[0], axis)
        return _with_spans(values, np.where(present[1], 1, MISSING))
    return {name: values} if values else {}


def _with_spans(values: Values | None, sizes: np.ndarray) -> dict[str, Values]:
    if values is None:
        return {}
    spec = values.spec
    return {spec.name: values, spec.spans.name: Values(spec.spans, spans_of(spec, sizes))}


def _as_stored(catalog: Catalog, name: str, given: Sparse, axis: str) -> dict[str, Values]:
    values, sizes = catalog.convert(name, given.values, axis), given.spans[:, SIZE]
    if values and (lengths_in(values.spec, sizes).sum() != len(values.entries)):
        raise InputError(f"its entries do not fit {values.spec.describe()}")
    return _with_spans(values, sizes)


def _present(entries: Any, takes_none: bool) -> tuple[Any, np.ndarray] | None:
    """The entries that exist and which they are, if some are missing."""
    if isinstance(entries, np.ma.MaskedArray) and entries.ndim and entries.size:
        is_present = ~np.asarray(np.ma.getmaskarray(entries).reshape(len(entries), -1).all(1))
        return None if is_present.all() else (entries[is_present], is_present)
    entries = as_sequence(entries)
    if not takes_none or not (isinstance(entries, list) or (isinstance(entries, np.ndarray) and entries.ndim)):
        return None
    is_present = np.array([not is_missing(entry) for entry in entries], bool)
    kept = [entry for entry, exists in zip(entries, is_present, strict=True) if exists]
    return None if is_present.all() else (kept, is_present)


def _ragged(catalog: Catalog, name: str, entries: Any, axis: str) -> dict[str, Values]:
    check_sequence(entries, axis)
    spec, parts, sizes = catalog.known.get(name), [], []
    for at, entry in enumerate(as_sequence(entries)):
        try:
            sizes.append(MISSING if is_missing(entry) else ragged_size(entry))
            if sizes[-1] != MISSING:
                values = catalog.convert_rows(name, entry, axis, spec)
                spec = values.spec if values else None
                parts.append(values.entries if values else None)
        except InputError as error:
            raise InputError(f"{error} at entry {at}") from None
    if spec is None:
        return {}
    return _with_spans(Values(spec, _joined(catalog, spec, parts)), np.array(sizes, np.int64))


def ragged_size(entry: Any) -> int:
    if isinstance(entry, str | bytes) or not hasattr(entry, "__len__") or getattr(entry, "ndim", 1) == 0:
        got = "text" if isinstance(entry, str | bytes) else f"one {as_array(entry)[0].dtype.name}"
        raise InputError(f"a ragged entry is an array or a list, got {got}")
    return len(entry)


def _joined(catalog: Catalog, spec: Spec, parts: Sequence[Any]) -> Any:
    """Entries that were converted one by one, in the last one's dtype. None is an empty one that came before any."""
    converted = (catalog.convert_rows(spec.name, [] if part is None else part, spec.axis, spec) for part in parts)
    rows = [values.entries for values in converted if values]
    if spec.is_image:
        return [each.copy() for each in rows]
    return np.concatenate([np.empty((0, *spec.shape), spec.numpy), *rows]) if spec.dtype else list(chain(*rows))
