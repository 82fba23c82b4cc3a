"""Turning rows of a store's version into a `Selection`."""

from collections.abc import Collection

import numpy as np

from rollstore.read.columns import Column, ScalarColumn
from rollstore.read.counts import check_counts, checked_clips
from rollstore.read.fetching import mapped_column, pages_of
from rollstore.read.frames import FrameColumn
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.arrow import is_present, list_counts, list_values, scalar_values
from rollstore.schema.field import EPISODE, ID, TEXT, Spec
from rollstore.schema.layout import COUNT, PAGE, starts_of
from rollstore.storage.rows import Index
from rollstore.storage.version import Version


def load(version: Version, index: Index | None = None, only: Collection[str] | None = None) -> Selection:
    """index: the episodes, or else all. only: the columns besides `id` and `length`, or else all."""
    index = version.episodes.index if index is None else index
    columns: dict[str, Column] = {
        "id": ScalarColumn(ID, index.ids.copy(), np.ones(len(index.ids), bool)),
        "length": _column(version, index, version.specs["length"]),
    }
    for name in version.stored(index):
        if name not in columns and (only is None or name in only):
            column = _column(version, index, version.specs[name])
            if (column.counts >= 0).any():
                columns[name] = column
    check_counts(columns, index.ids, version.annotations)
    checks = version.checks(index, only) if version.is_checked else None
    annotated, rates = frozenset(version.annotations), version.default_rates
    return Selection(columns, version.specs, annotated, version.facts, version.origin, checks, rates)


def axis_counts(version: Version, index: Index, axis: str) -> np.ndarray:
    """How many entries each episode has on an axis, and -1 where it has no field there."""
    counts = np.full(len(index.ids), -1)
    for spec in version.specs.values():
        if spec.axis == axis:
            counts = np.maximum(counts, _column(version, index, spec).counts)
    return counts


def _column(version: Version, index: Index, spec: Spec) -> Column:
    values = _values(version, index, spec)
    spans = None if spec.axis == EPISODE else version.spans(index, spec.name)
    return SparseColumn(spec, values, mapped_column(spec.spans, spans)) if spans else values


def _values(version: Version, index: Index, spec: Spec) -> Column:
    if spec.is_image:
        return _frames(version, index, spec)
    if spec.is_scalar and spec.codec != TEXT:
        array = version.read(index, [spec.name])[spec.name]
        return ScalarColumn(spec, scalar_values(spec, array), is_present(array))
    return mapped_column(spec, version.layout(index, spec.name))


def _frames(version: Version, index: Index, spec: Spec) -> FrameColumn:
    array = version.read(index, [spec.name])[spec.name]
    chunk_ids, firsts, counts = checked_clips(spec, list_values(spec, array), version.media).T
    clip_counts, starts = list_counts(array), starts_of(counts)
    bases = starts[starts_of(np.maximum(clip_counts, 0))]
    chunks = version.media.layout("data", version.media.lookup(chunk_ids))
    clips = chunks.rows
    clips[clips[:, COUNT] < 0, PAGE] = -1
    clips[:, 2] = firsts
    lengths = np.where(clip_counts < 0, -1, np.diff(bases))
    return FrameColumn(spec, bases[:-1], lengths, starts[:-1], clips, pages_of(chunks))
