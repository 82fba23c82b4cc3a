"""Checking a run of a field's entries, and taking it apart into the values that exist and their sizes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, Spec
from rollstore.schema.sparse import MISSING, SIZE, Sparse, is_missing, lengths_in, spans_of
from rollstore.schema.values import as_array, as_sequence
from rollstore.write.blocks import joined
from rollstore.write.catalog import Catalog, Values, check_sequence


class Run(NamedTuple):
    """values: None if there are none, and their type is unknown. sizes: as in spans; None if all entries are plain."""

    values: Values | None
    sizes: np.ndarray | None = None

    @property
    def length(self) -> int:
        return len(self.sizes) if self.sizes is not None else len(self.values.entries) if self.values else 0

    def columns(self) -> dict[str, Values]:
        """As a whole field."""
        if self.values is None:
            return {}
        spec = self.values.spec
        if spec.is_clock:
            check_clock(self.values.entries)
        spans = {} if self.sizes is None else {spec.spans.name: Values(spec.spans, spans_of(spec, self.sizes))}
        return {spec.name: self.values} | spans


def to_run(
    catalog: Catalog, name: str, entries: Any, axis: str, spec: Spec | None = None, takes_none: bool = True
) -> Run:
    """takes_none: whether None stands for a missing entry, as a masked one always does."""
    if isinstance(entries, Sparse):
        return _as_stored(catalog, name, entries, axis)
    if spec.ragged if spec else catalog.is_ragged(name):
        return _ragged(catalog, name, entries, axis, spec or catalog.known.get(name))
    known = spec or catalog.known.get(name)
    # Asking the catalog would look at the store, at every step of a field that is always None.
    if known is None and takes_none and axis != EPISODE and _is_all_none(entries):
        _refuse_for_a_clock(catalog.field(name).clock)
        return Run(None, np.full(len(entries), MISSING))
    try:
        return Run(catalog.convert(name, entries, axis, spec))
    except InputError:
        if axis == EPISODE or not (present := present_entries(entries, takes_none)):
            raise
    _refuse_for_a_clock(known.is_clock if known else catalog.field(name).clock)
    return Run(catalog.convert(name, present[0], axis, spec), np.where(present[1], 1, MISSING))


def _is_all_none(entries: Any) -> bool:
    return type(entries) is list and bool(entries) and all(entry is None for entry in entries)


def _refuse_for_a_clock(is_clock: bool) -> None:
    if is_clock:
        raise InputError("a clock needs a time for every entry, got a missing one")


def check_clock(times: np.ndarray, before: float = -math.inf, first: int = 0) -> None:
    earlier = np.concatenate([[before], times[:-1]])
    if len(wrong := np.flatnonzero(~np.isfinite(times) | (times < earlier[: len(times)]))):
        time, place = times[wrong[0]], f" at entry {first + wrong[0]}" if len(times) > 1 else ""
        if not np.isfinite(time):
            raise InputError(f"a clock needs a time for every entry, got {time}{place}")
        raise InputError(f"the clock runs backwards, from {earlier[wrong[0]]} to {time}{place}")


def _as_stored(catalog: Catalog, name: str, given: Sparse, axis: str) -> Run:
    values, sizes = catalog.convert(name, given.values, axis), given.spans[:, SIZE]
    if values and (lengths_in(values.spec, sizes).sum() != len(values.entries)):
        raise InputError(f"its entries do not fit {values.spec.describe()}")
    return Run(values, sizes)


def present_entries(entries: Any, takes_none: bool) -> tuple[Any, np.ndarray] | None:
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


def _ragged(catalog: Catalog, name: str, entries: Any, axis: str, spec: Spec | None) -> Run:
    check_sequence(entries, axis)
    parts, sizes = [], []
    for at, entry in enumerate(entries := as_sequence(entries)):
        try:
            sizes.append(MISSING if is_missing(entry) else ragged_size(entry))
            if sizes[-1] != MISSING:
                values = catalog.convert_rows(name, entry, axis, spec)
                spec = values.spec if values else None
                parts.append(values.entries if values else [])
        except InputError as error:
            raise InputError(f"{error} in entry {at} of those given" if len(entries) > 1 else str(error)) from None
    return Run(Values(spec, _joined(spec, parts)) if spec else None, np.array(sizes, np.int64))


def ragged_size(entry: Any) -> int:
    if isinstance(entry, str | bytes) or not hasattr(entry, "__len__") or getattr(entry, "ndim", 1) == 0:
        got = "text" if isinstance(entry, str | bytes) else f"one {as_array(entry)[0].dtype.name}"
        raise InputError(f"a ragged entry is an array or a list, got {got}")
    return len(entry)


def _joined(spec: Spec, parts: Sequence[Any]) -> Any:
    """Entries that were converted one by one, in the last one's dtype."""
    if spec.is_image:
        return [np.array(part, spec.numpy).reshape(-1, *spec.shape) for part in parts]
    return joined(spec, [part for part in parts if len(part)])
