"""Checking annotations against the episodes that they describe."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.codecs.pixels import has_pixels
from rollstore.schema import names
from rollstore.schema.errors import InputError, suggest
from rollstore.schema.field import BUILTIN, EPISODE, OBSERVATION, STEP, TEXT, Field, Spec
from rollstore.schema.sparse import Sparse, is_missing, spans_of
from rollstore.schema.values import cast
from rollstore.storage import annotations, widening
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.index import Index
from rollstore.storage.version import Version
from rollstore.write import labels
from rollstore.write.catalog import Catalog, default_axis
from rollstore.write.entries import check_clock, present_entries, to_run
from rollstore.write.labels import Span
from rollstore.write.selected import check_same_steps, checked_ids, from_rows

_FIXED = ("created_at", "source_key", "metadata")


def checked_name(name: str) -> str:
    name = names.clean(name)
    names.check_new(name, ())
    if name in _FIXED:
        raise InputError(f"{name!r} is part of the recording and cannot be annotated")
    return name


def annotate(
    database: Database,
    name: str,
    values: Mapping[int, Any] | pa.Table,
    axis: str | None,
    steps: Any = None,
    seen: Version | None = None,
    *,
    check: Callable[[], None] = lambda: None,
    like: Spec | None = None,
) -> int:
    """seen: the version whose steps a SELECT has numbered.

    check: it runs under the commit lock, and raises if the store is no longer as the caller saw it.
    like: the column that the values are copied from. It gives their type if all of their entries are missing.
    """
    name, axis, span = checked_name(name), Field(axis=axis).axis, None if steps is None else labels.checked_span(steps)
    if span and isinstance(values, pa.Table) and values.num_columns == 3:
        raise InputError("a SELECT of episode_id, step and value names its own steps, so it does not go with steps=")
    while True:
        with reported(f"annotate {database.folder.uri}"), database.folder.lock():
            check()
            outcome = _put(database, name, values, axis, span, seen, like)
        if isinstance(outcome, int):
            annotations.tidy(database, name)
            return outcome
        widening.widen(database, *outcome)


def _put(
    database: Database,
    name: str,
    values: Mapping[int, Any] | pa.Table,
    axis: str | None,
    span: Span | None,
    seen: Version | None,
    like: Spec | None,
) -> int | tuple[Spec, Spec]:
    """Store the values and count them. If their column is too narrow, return it and the one that they need."""
    version, catalog = annotations.latest(database), Catalog(database)
    old = version.annotations.get(name)
    is_unused = old is not None and not len(old.index.ids) and name not in version.episodes.specs
    if is_unused:  # every value was removed, which frees the name for another type
        del catalog.known[name]
    if isinstance(values, pa.Table):
        values = from_rows(values, version, name, axis)
    if not isinstance(values, Mapping):
        raise InputError(f"expected a dict from episode id to value, or a SELECT, got {type(values).__name__}")
    index, rows, spec = checked_ids(list(values), version), list(values.values()), catalog.known.get(name)
    check_same_steps(seen, version, index)
    if like and like.axis != EPISODE and not spec and all(is_missing(entry) for row in rows for entry in row):
        catalog.expect(like)
    present = np.flatnonzero([value is not None for value in rows])
    try:
        sizes = None
        if span:
            axis = _span_axis(name, spec, axis, {each.axis for each in version.specs.values()})
            sizes = labels.span_sizes(span, index.ids, labels.extent_of(version, index, axis).counts)
        if len(present):
            given, wanted = [rows[at] for at in present], None if sizes is None else sizes[present]
            spec, converted = _converted(catalog, version, name, axis, index.take(present), given, wanted)
            if (known := catalog.known.get(name, spec)).dtype != spec.dtype:
                return known, spec
            for at, row in zip(present.tolist(), converted, strict=True):
                rows[at] = row
        elif not (old and spec and rows):
            return len(rows)
        if span:
            rows = labels.in_span(version, index, spec, span, rows)
        elif version.has_trims and spec.axis != EPISODE:
            rows = labels.with_hidden(version, index, spec, rows)
    except InputError as error:
        raise InputError(f"annotation {name!r}: {error}") from None
    annotations.put(database, spec, index.ids, rows, replace=is_unused)
    return len(rows)


def _span_axis(name: str, spec: Spec | None, axis: str | None, axes: set[str]) -> str:
    """A step's number means nothing on a named axis, so a span counts its entries only if the caller names it."""
    if spec and axis not in (None, spec.axis):
        raise InputError(f"it is stored as {spec.describe()}; its axis cannot change")
    found = spec.axis if spec else axis or default_axis(name)
    if found == EPISODE:
        raise InputError("it has one value an episode, so the label of a span of steps needs another name")
    if not spec and found not in (STEP, OBSERVATION, *axes):
        raise InputError(f"there is no axis {found!r}{suggest(found, (axes | {STEP}) - {EPISODE})}")
    if found not in (STEP, OBSERVATION, axis):
        raise InputError(f"it lies on the {found} axis; to label a span of that axis's entries, pass axis={found!r}")
    return found


def _is_one_document(value: Any) -> bool:
    """A list of text, or of lists, has an entry for each step. A dict, or a list of dicts, is one value."""
    return isinstance(value, Mapping) or (isinstance(value, list) and any(isinstance(part, Mapping) for part in value))


def _check_has_no_leaves(catalog: Catalog, name: str) -> None:
    if leaf := next((other for other in catalog.known if other.startswith(f"{name}/")), None):
        raise InputError(f"a dict would not agree with columns such as {leaf!r}; annotate those, or use another name")


def _is_one(value: Any) -> bool:
    return isinstance(value, str | Mapping) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def _has_several(value: Any) -> bool:
    return not _is_one(value) and not isinstance(value, bytes) and len(value) > 1


def _converted(
    catalog: Catalog,
    version: Version,
    name: str,
    axis: str | None,
    index: Index,
    given: list[Any],
    sizes: np.ndarray | None,
) -> tuple[Spec, list[Any]]:
    """sizes: how many entries each value is for, unless that is all of its episode's."""
    spec, catalog.documents.extractor = catalog.known.get(name), None  # An annotation has no pictures of its own.
    if any(isinstance(value, Mapping) for value in given):
        _check_has_no_leaves(catalog, name)
    if not spec and not axis and any(map(_is_one_document, given)):
        axis = EPISODE
    if spec and axis not in (None, spec.axis):
        raise InputError(f"it is stored as {spec.describe()}; its axis cannot change")
    axis = spec.axis if spec else axis or (EPISODE if _is_one(given[0]) else default_axis(name))
    if axis == EPISODE:
        if spec and spec.is_scalar and spec.codec != TEXT and any(map(_has_several, given)):
            raise InputError(
                "expected shape (), since it has one number an episode; a vector or values by step need another name"
            )
        spec, entries = _typed(catalog, name, given, axis, spec)
        return spec, list(entries) if spec.is_scalar else [entry[None] for entry in entries]
    counts = (labels.extent_of(version, index, axis).counts if sizes is None else sizes).tolist()
    if axis == OBSERVATION and name not in version.episodes.specs and sizes is None:
        # As in a recording, the final one may be left out.
        for at, length in enumerate(version.lengths(index).tolist()):
            if not _is_one(given[at]) and len(given[at]) == length:
                counts[at] = length
    given = [[value] * max(count, 0) if _is_one(value) else value for value, count in zip(given, counts, strict=True)]
    if spec:
        _check_kind(spec)
    spec, runs = spec or _inferred(catalog, name, axis, given), []
    for episode, value, count in zip(index.ids.tolist(), given, counts, strict=True):
        try:
            run = to_run(catalog, name, value, axis, spec)
            assert run.values
            spec = run.values.spec
            runs.append((run.values.entries, run.sizes))
            if spec.is_clock:
                check_clock(run.values.entries)
            if sizes is not None and len(value) != count:
                raise InputError(f"expected one value, or one for each of the span's {count} steps, got {len(value)}")
            if count >= 0 and len(value) != count:
                raise InputError(
                    f"expected {count} entries on the {axis} axis, got {len(value)} "
                    "(for one vector an episode, pass axis='episode')"
                )
        except InputError as error:
            raise InputError(f"{error} in episode {episode}") from None
    return spec, [_stored(spec, *run) for run in runs]


def _stored(spec: Spec, entries: Any, sizes: np.ndarray | None) -> Any:
    values = entries if spec.codec == TEXT else cast(entries, False, spec.numpy)
    return values if sizes is None else Sparse(values, spans_of(spec, sizes))


def _inferred(catalog: Catalog, name: str, axis: str, given: list[Any]) -> Spec:
    """From all values, so that [1, 0] and [0.5] make a float annotation."""
    given = [(present_entries(value, takes_none=True) or [value])[0] for value in given]
    first = next((value for value in given if len(value)), given[0])
    are_lists = all(type(value) is list for value in given)
    sample = [entry for value in given for entry in value] if are_lists else first
    try:
        return _typed(catalog, name, sample, axis, None)[0]
    except InputError as error:
        if isinstance(sample, list) and len({len(entry) for entry in sample if not _is_one(entry)}) > 1:
            raise InputError(f"{error}; an annotation is ragged only if it overlays a ragged field") from None
        raise


def _check_kind(spec: Spec) -> None:
    if has_pixels(spec):
        raise InputError("images cannot be annotations")
    if spec.is_image:
        raise InputError(
            f"it is stored as {spec.codec}, and an annotation cannot overlay such a field; "
            "read it with store.episode or a dataset, and annotate what you derive under another name"
        )
    if spec.name in BUILTIN and not (spec.is_scalar and (spec.codec == TEXT or spec.same_type(BUILTIN[spec.name]))):
        raise InputError(f"expected {BUILTIN[spec.name].describe()}, got {spec.describe()}")


def _typed(catalog: Catalog, name: str, entries: Any, axis: str, spec: Spec | None) -> tuple[Spec, Any]:
    catalog.pictures.unhinted.add(name)
    spec = spec or catalog.infer(name, entries, axis)
    if spec is None:
        raise InputError("an empty list has no type, nor has one whose entries are all missing")
    _check_kind(spec)
    converted = catalog.convert(name, entries, axis, spec)
    assert converted
    return converted
