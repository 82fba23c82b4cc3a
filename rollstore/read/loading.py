"""Turning selected rows of a version into a `Snapshot`."""

from collections.abc import Collection
from typing import Any

import numpy as np

from rollstore.read.columns import Column, ScalarColumn
from rollstore.read.fetching import mapped_column, pages_of
from rollstore.read.frames import FrameColumn
from rollstore.read.snapshot import Snapshot
from rollstore.schema.arrow import is_present, list_counts, list_values, one_array, scalar_values
from rollstore.schema.field import ID, TEXT, Spec
from rollstore.schema.layout import COUNT, PAGE, Layout, starts_of
from rollstore.storage.rows import Index, Rows, by_fragment
from rollstore.storage.version import Version

Source = tuple[Rows, np.ndarray]  # a table, and the address in it of each selected episode


def build_snapshot(version: Version, index: Index, origin: Any, only: Collection[str] | None = None) -> Snapshot:
    specs, episodes = version.specs, version.episodes
    fragments = list(by_fragment(index.addresses))
    sources: dict[str, list[Source]] = {name: [] for name in specs if name != "id" and (only is None or name in only)}
    for name in sources.keys() & episodes.specs.keys():
        if name == "length" or episodes.written(name, fragments):
            sources[name].append((episodes, index.addresses))
    for name, rows in version.annotations.items():
        if name in sources:
            sources[name].append((rows, rows.lookup(index.ids)))

    columns: dict[str, Column] = {"id": ScalarColumn(ID, index.ids.copy(), np.ones(len(index.ids), bool))}
    for name, layers in sources.items():
        column = _column(version, specs[name], layers) if layers else None
        if column and (name == "length" or (column.counts >= 0).any()):
            columns[name] = column
    return Snapshot(columns, specs, episodes.facts, origin, version.origin.lease)


def _column(version: Version, spec: Spec, layers: list[Source]) -> Column:
    """Later layers overlay earlier ones."""
    if spec.is_image:
        return _frames(version.media, spec, *layers[0])
    if spec.is_scalar and spec.codec != TEXT:
        arrays = [one_array(rows.take(addresses, [spec.name]).column(0)) for rows, addresses in layers]
        values, present = scalar_values(spec, arrays[0]), is_present(arrays[0])
        for array in arrays[1:]:
            values = np.where(is_present(array), scalar_values(spec, array), values)
            present = present | is_present(array)
        return ScalarColumn(spec, values, present)
    layout, *overlays = (rows.layout(spec.name, addresses) for rows, addresses in layers)
    for overlay in overlays:
        layout = layout.overlay(overlay)
    return mapped_column(spec, layout)


def _frames(media: Rows, spec: Spec, episodes: Rows, addresses: np.ndarray) -> FrameColumn:
    array = one_array(episodes.take(addresses, [spec.name]).column(0))
    references, clip_counts = list_values(spec, array), list_counts(array)
    starts = starts_of(references[:, 2])
    bases = starts[starts_of(np.maximum(clip_counts, 0))]
    chunks: Layout = media.layout("data", media.lookup(references[:, 0]))
    clips = chunks.rows
    clips[clips[:, COUNT] < 0, PAGE] = -1
    clips[:, 2] = references[:, 1]
    lengths = np.where(clip_counts < 0, -1, np.diff(bases))
    return FrameColumn(spec, bases[:-1], lengths, starts[:-1], clips, pages_of(chunks))
