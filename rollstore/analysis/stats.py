"""Statistics of a column, in memory that does not grow with it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollstore.codecs import pixels
from rollstore.read.arrays import ArrayColumn
from rollstore.read.columns import Column, ImageOptions
from rollstore.read.frames import has_channels_last, is_layout_guessed
from rollstore.read.selection import Selection
from rollstore.read.sparse import existing
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, TEXT, TIMESTAMP, Spec
from rollstore.schema.layout import spans, starts_of

BLOCK_VALUES = 1 << 21
_BINS = 1 << 20  # counters that a radix select holds at a time
_SIGN = np.uint64(1 << 63)


def blocks(column: Column) -> Iterator[np.ndarray]:
    """All entries in order, a few million values at a time."""
    counts = np.maximum(column.counts, 0).astype(np.int64)
    varying = column.spec.is_image and (column.spec.ragged or not column.spec.shape)
    limit = 1 if varying else max(BLOCK_VALUES // int(np.prod(column.spec.shape)), 1)
    for span in spans(counts, limit):
        episodes, last = np.arange(span.start, span.stop - 1), span.stop - 1  # only the last one can be long
        if total := int(counts[episodes].sum()):
            yield column.spread(episodes, starts_of(counts[episodes])[:-1], total)
        for start in range(0, counts[last], limit):
            yield column.run(last, start, min(start + limit, counts[last]))
    column.check()


def _strips(column: ArrayColumn, dimensions: slice) -> Iterator[np.ndarray]:
    """`[n, dimensions]` of all entries in order, as views of the maps, so that the other dimensions are not read."""
    spec, limit = column.spec, max(BLOCK_VALUES // (dimensions.stop - dimensions.start), 1)
    for episode, count in enumerate(column.counts.tolist()):
        for start in range(0, count, limit):
            for piece in column.pages.slices(column.pieces(episode, start, min(start + limit, count))):
                yield piece.view(spec.numpy).reshape(-1, math.prod(spec.shape))[:, dimensions]
    column.check()


def selected_values(selection: Selection, name: str) -> Column:
    """The values that exist: at the selected steps, where a condition chose some. Attributes have no steps."""
    column = selection.column(name)
    if not selection.steps or column.spec.axis == EPISODE:
        return existing(column)
    if not column.spec.is_timed:
        raise InputError(
            f"the snapshot was selected with steps=, but {column.spec.label} lies on the {column.spec.axis} axis, "
            "which has no steps; take its statistics from a snapshot without steps="
        )
    return existing(column).cut(*selection.steps.of_values(column))


class Stats:
    """The statistics of a field, from `Snapshot.stats`.

    Each figure has the shape of one entry, or for frames a value for each channel. Missing entries and NaN do not
    count. The figures of a ragged field are over all of its rows, in the shape of one.

    Attributes:
        count: How many values each figure covers.
        nan_count: How many more were NaN.
        mean: The mean, in float64.
        std: The standard deviation of the population.
        min: The smallest value.
        max: The largest value.
    """

    def __init__(self, selection: Selection, name: str) -> None:
        selection.check()
        column = selected_values(selection, name)
        spec = column.spec
        if spec.codec == TEXT or spec.dtype == TIMESTAMP:
            raise InputError(f"{spec.label} holds no numbers, so it has no statistics")
        if not (column.counts > 0).any():
            unit = "step" if selection.steps and spec.is_timed else "episode"
            raise InputError(f"no selected {unit} has a value of {spec.label}")
        self._column, self._lease = column, selection.origin.lease
        if _is_by_channel(spec) and is_layout_guessed(spec, ImageOptions()):
            pixels.warn_of_guess(spec.label, spec.shape, "Field(names=) declares that they are last")
        self._shape, levels = _figure_shape(spec), _levels(spec)
        self._counted = None if levels is None else (_histogram(column, levels), levels)
        with np.errstate(all="ignore"):
            figures = self._moments() if self._counted is None else _from_histogram(*self._counted)
        self.count, self.nan_count, self.mean, self.std, self.min, self.max = (
            figure.reshape(self._shape)[()] for figure in figures
        )

    def _values(self, dimensions: slice | None = None) -> Iterator[np.ndarray]:
        """float64 `[n, dimensions]`, of all dimensions or of a range of them."""
        is_part = dimensions and dimensions.stop - dimensions.start < math.prod(self._shape)
        if dimensions and is_part and isinstance(self._column, ArrayColumn):
            return (strip.astype(np.float64) for strip in _strips(self._column, dimensions))
        return (table[:, dimensions or slice(None)].astype(np.float64) for table in _tables(self._column))

    def _moments(self) -> tuple[np.ndarray, ...]:
        width = int(np.prod(self._shape))
        count, rows, mean, squares = np.zeros(width, np.int64), 0, np.zeros(width), np.zeros(width)
        low, high = np.full(width, np.nan), np.full(width, np.nan)
        for values in self._values():  # each block's own moments are merged, since sums of squares would cancel
            real = ~np.isnan(values)
            more = real.sum(0)
            centre = values.sum(0, where=real) / np.maximum(more, 1)
            share = more / np.maximum(count + more, 1)
            squares += ((values - centre) ** 2).sum(0, where=real) + (centre - mean) ** 2 * count * share
            mean += (centre - mean) * share
            count, rows = count + more, rows + len(values)
            low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
        constant = low == high
        mean, squares = np.where(constant, low, np.where(count, mean, np.nan)), np.where(constant, 0, squares)
        return count, rows - count, mean, np.sqrt(squares / count), low, high

    def quantile(self, q: float | Sequence[float]) -> Any:
        """Give exact quantiles, interpolated as by `numpy.quantile`.

        Args:
            q: A number from 0 to 1, or a list of them. Ask for several at once, since each call reads the data.
        """
        levels = np.asarray(q)
        if levels.dtype.kind not in "iuf" or not levels.size or not ((levels >= 0) & (levels <= 1)).all():
            raise InputError(f"a quantile is a number from 0 to 1, got {q!r}")
        count = np.ravel(self.count)
        places = levels.reshape(-1, 1) * np.maximum(count - 1.0, 0)
        ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
        below, above = np.split(self._ranked(ranks), 2)
        with np.errstate(all="ignore"):
            result = np.where(below == above, below, below + (above - below) * (places % 1))
        return np.where(count, result, np.nan).reshape(levels.shape + self._shape)[()]

    def _ranked(self, ranks: np.ndarray) -> np.ndarray:
        """`[R, dimensions]`: the value that sorting would put at each rank."""
        if self._counted is not None:
            counts, levels = self._counted
            return levels[
                np.stack([each.cumsum().searchsorted(ranks[:, at], "right") for at, each in enumerate(counts)], 1)
            ]
        # Wide entries are taken some dimensions at a time, by the method that needs fewer passes over them.
        width, rows = ranks.shape[1], int(np.ravel(self.count + self.nan_count)[0])
        if not rows:  # Every entry of a ragged field is empty.
            return np.full(ranks.shape, np.nan)
        sortable, countable = BLOCK_VALUES // rows, max(_BINS // (len(ranks) << 8), 1)
        is_sorted = 8 * sortable >= min(countable, 8 * width)
        step, select = (sortable, self._by_sorting) if is_sorted else (countable, self._by_radix)
        parts = (slice(start, min(start + step, width)) for start in range(0, width, step))
        return np.concatenate([select(ranks[:, part], part) for part in parts], 1)

    def _by_sorting(self, ranks: np.ndarray, dimensions: slice) -> np.ndarray:
        values = np.concatenate(list(self._values(dimensions)))
        values.sort(0)
        return np.take_along_axis(values, ranks, 0)

    def _by_radix(self, ranks: np.ndarray, dimensions: slice) -> np.ndarray:
        """Each pass over the data fixes the next bits of every wanted value."""
        width = ranks.shape[1]
        bits = 16 if ranks.size << 16 <= _BINS else 8
        found = np.zeros(ranks.shape, np.uint64)
        for shift in range(64 - bits, -1, -bits):
            bins = np.zeros((len(ranks), width << bits), np.int64)
            for values in self._values(dimensions):
                keys = _sortable(values) >> np.uint64(shift)
                known, real = keys >> np.uint64(bits), ~np.isnan(values)
                digits = (keys & np.uint64((1 << bits) - 1)).view(np.int64) + (np.arange(width) << bits)
                for prefix, counts in zip(found, bins, strict=True):
                    counts += np.bincount(digits[(known == prefix) & real], minlength=len(counts))
            running = bins.reshape(*ranks.shape, -1).cumsum(-1)
            passed = running <= ranks[..., None]
            ranks = ranks - running.max(-1, where=passed, initial=0)
            found = found << np.uint64(bits) | passed.sum(-1).astype(np.uint64)
        return np.where(found & _SIGN, found ^ _SIGN, ~found).view(np.float64)

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=12):
            figures = (f"{name}={np.asarray(getattr(self, name))}" for name in ("mean", "std", "min", "max"))
            return f"Stats({self._column.spec.name!r}, {', '.join(figures)})"


def _sortable(values: np.ndarray) -> np.ndarray:
    """Integers in the same order as the floats."""
    bits = values.view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _is_by_channel(spec: Spec) -> bool:
    """Frames have a figure for each channel. Other encoded entries have one for each number, as raw ones do."""
    return spec.is_image and not spec.ragged and (len(spec.shape) > 1 or spec.codec == "encoded")


def _channel_axis(spec: Spec) -> int | None:
    """Of one frame. Pictures of varying size count as RGB, and the coordinates of points as channels."""
    if not spec.shape:
        return 0
    if len(spec.shape) == 2 and not pixels.has_pixels(spec):
        return int(bool(spec.names) or spec.shape[1] <= spec.shape[0])
    return pixels.channel_axis(spec.shape, has_channels_last(spec, ImageOptions()))


def _figure_shape(spec: Spec) -> tuple[int, ...]:
    if not _is_by_channel(spec):
        return spec.shape
    axis = _channel_axis(spec)
    return (1 if axis is None else (spec.shape or (3,))[axis],)


def _tables(column: Column) -> Iterator[np.ndarray]:
    """All values, as `[n, dimensions]` with a column for each figure."""
    spec = column.spec
    width, axis = math.prod(_figure_shape(spec)), _channel_axis(spec) if _is_by_channel(spec) else None
    for block in blocks(column):
        if block.dtype == object:
            block = np.concatenate([entry if spec.ragged else _as_rgb(entry) for entry in block])
        if block.size:
            yield (block if axis is None else np.moveaxis(block, axis + 1, -1)).reshape(-1, width)


def _levels(spec: Spec) -> np.ndarray | None:
    """Every value that a frame can hold, if they are few enough to be counted one by one."""
    if not _is_by_channel(spec) or spec.numpy.kind not in "iu":
        return None
    bounds = np.iinfo(spec.numpy)
    if bounds.bits > 8 and _figure_shape(spec)[0] << bounds.bits > _BINS:
        return None
    return np.arange(bounds.min, bounds.max + 1.0)


def _histogram(column: Column, levels: np.ndarray) -> np.ndarray:
    """`[channels, levels]`"""
    total: Any = 0
    for table in _tables(column):
        channels = (table.astype(np.int32) - int(levels[0]) if levels[0] else table).T
        total = total + np.array([np.bincount(channel, minlength=len(levels)) for channel in channels])
    return np.asarray(total)


def _as_rgb(picture: np.ndarray) -> np.ndarray:
    return (picture[..., :3] if picture.ndim == 3 else np.repeat(picture[..., None], 3, -1)).reshape(-1, 3)


def _from_histogram(counts: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, ...]:
    count = counts.sum(1)
    mean = counts @ levels / count
    std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(1) / count)
    return count, count * 0, mean, std, levels[(counts > 0).argmax(1)], levels[::-1][(counts[:, ::-1] > 0).argmax(1)]
