"""Turning rows of a store's version into a `Selection`."""

from collections.abc import Collection
from functools import partial

import numpy as np

from rollstore.read.columns import Column, ScalarColumn
from rollstore.read.counts import check_counts, checked_clips
from rollstore.read.fetching import RemoteFrames, mapped_column, pages_of
from rollstore.read.frames import FrameColumn
from rollstore.read.remote_pages import RemotePages
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.arrow import is_present, list_counts, list_values, scalar_values
from rollstore.schema.field import EPISODE, ID, TEXT, Spec
from rollstore.schema.layout import COUNT, PAGE, starts_of
from rollstore.storage.index import Index
from rollstore.storage.shared import locate
from rollstore.storage.version import Version


def load(version: Version, index: Index | None = None, only: Collection[str] | None = None) -> Selection:
    """index: the episodes, or else all. only: the columns besides `id` and `length`, or else all."""
    index = version.episodes.index if index is None else index
    stored = [name for name in version.stored(index) if only is None or name in only]
    specs = [version.specs[name] for name in dict.fromkeys(["length", *stored]) if name != "id"]
    # In a bucket the columns wait side by side. The first that is mapped fetches the footers for the others.
    later, loaded = [spec for spec in specs if not _is_scalar(spec) and not spec.is_image][1:], dict[Spec, Column]()
    waiting = set(later)
    for some in ([spec for spec in specs if spec not in waiting], later):
        loaded.update(zip(some, version.origin.folder.each(partial(_column, version, index), some), strict=True))
    columns: dict[str, Column] = {"id": ScalarColumn(ID, index.ids.copy(), np.ones(len(index.ids), bool))}
    columns |= {spec.name: loaded[spec] for spec in specs if spec.name == "length" or (loaded[spec].counts >= 0).any()}
    check_counts(columns, index.ids, version.annotations)
    checks = version.checks(index, only) if version.is_checked else None
    annotated, rates = frozenset(version.annotations), version.default_rates
    trimmed = version.trimmed(index) if version.has_trims else None
    return Selection(columns, version.specs, annotated, version.facts, version.origin, checks, rates, trimmed)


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


def _is_scalar(spec: Spec) -> bool:
    return spec.is_scalar and spec.codec != TEXT


def _values(version: Version, index: Index, spec: Spec) -> Column:
    if spec.is_image:
        return _frames(version, index, spec)
    if _is_scalar(spec):
        array = version.read(index, [spec.name])[spec.name]
        return ScalarColumn(spec, scalar_values(spec, array), is_present(array))
    return mapped_column(spec, version.layout(index, spec.name))


def _frames(version: Version, index: Index, spec: Spec) -> FrameColumn:
    array = version.read(index, [spec.name])[spec.name]
    chunk_ids, firsts, counts = checked_clips(spec, list_values(spec, array), version.media).T
    clip_counts, starts = list_counts(array), starts_of(counts)
    bases = starts[starts_of(np.maximum(clip_counts, 0))]
    chunks = version.media.layout("data", locate(version.media, chunk_ids))
    clips = chunks.rows
    clips[clips[:, COUNT] < 0, PAGE] = -1
    clips[:, 2] = firsts
    lengths = np.where(clip_counts < 0, -1, np.diff(bases))
    kind = RemoteFrames if isinstance(pages := pages_of(chunks), RemotePages) else FrameColumn
    return kind(spec, bases[:-1], lengths, starts[:-1], clips, pages)
