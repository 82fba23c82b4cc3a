"""Whether the columns of intact rows agree with each other: in their lengths, their spans and their clocks."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import list_counts, list_values, one_array
from rollstore.schema.errors import StorageError
from rollstore.schema.field import EPISODE, OBSERVATION, STEP, Spec
from rollstore.schema.layout import COUNT, find, starts_of
from rollstore.schema.sparse import SIZE, lengths_in, misplaced
from rollstore.storage.checks import pieces
from rollstore.storage.rows import Index, Rows
from rollstore.storage.version import Version

Problems = Iterator[tuple[str, np.ndarray]]  # what is wrong, and for each row whether it is so


class Part(NamedTuple):
    """Some rows of one fragment. One that is too large to hold comes alone, and its table lacks its arrays."""

    rows: Index
    table: pa.Table


class Agreement:
    """Give it the episodes first, since annotations are measured against their axes."""

    def __init__(self, version: Version, chunk_ids: np.ndarray, chunk_frames: np.ndarray) -> None:
        """chunk_ids, chunk_frames: the sound chunks in order, and how many frames each has."""
        self._version, self._chunk_ids, self._chunk_frames = version, chunk_ids, np.append(chunk_frames, -1)
        self._axes: defaultdict[str, list[np.ndarray]] = defaultdict(list)  # `[2, n]`: ids, and their entries

    def of_episodes(self, part: Part) -> Problems:
        rows, ids = self._version.episodes, part.rows.ids
        axes = {STEP: part.table["length"].to_numpy()}
        for spec in _lists(rows):
            entries = yield from self._of_column(rows, part, spec)
            if spec.is_timed:
                yield f"{spec.label} does not fit the episode's length", _misfits(spec, entries, axes[STEP])
            elif spec.axis != EPISODE:
                others = axes.setdefault(spec.axis, entries)
                problem = f"{spec.label} and another field on the {spec.axis} axis differ in length"
                yield problem, _misfits(spec, entries, others)
                axes[spec.axis] = np.where(others < 0, entries, others)
        for axis, counts in axes.items() if self._version.with_private().annotations else ():
            self._axes[axis].append(np.stack([ids, counts]))

    def of_annotation(self, rows: Rows, part: Part) -> Problems:
        for spec in _lists(rows):
            entries = yield from self._of_column(rows, part, spec)
            counts = self._recorded(STEP if spec.is_timed else spec.axis, part.rows.ids)
            yield f"{spec.label} does not fit the {spec.axis} axis", _misfits(spec, entries, counts)

    def of_clocks(self, rows: Rows, part: Part) -> Problems:
        """Times that run backwards are as they were recorded, perhaps before their field was made a clock."""
        for spec in (spec for spec in _lists(rows) if spec.is_clock):
            wrong = _runs_backwards(rows, part, spec, _counts(rows, part, spec.name))
            if wrong.any() and (overlay := self._version.annotations.get(spec.name, rows)) is not rows:
                with suppress(StorageError):  # An annotation that cannot be read is named by itself.
                    wrong &= overlay.lookup(part.rows.ids) < 0
            advice = "no repair changes that, so annotate it with the right times or delete the episode"
            yield f"{spec.label} is a clock, and runs backwards; {advice}", wrong

    def _recorded(self, axis: str, ids: np.ndarray) -> np.ndarray:
        """The length of an axis in some episodes, and -1 where it is not known."""
        if len(parts := self._axes[axis]) != 1 or (np.diff(parts[0][0]) < 0).any():
            joined = np.hstack([np.zeros((2, 0), np.int64), *parts])
            parts[:] = [joined[:, np.argsort(joined[0])]]
        return np.append(parts[0][1], -1)[find(parts[0][0], ids)]

    def _of_column(self, rows: Rows, part: Part, spec: Spec) -> Generator[tuple[str, np.ndarray], None, np.ndarray]:
        """Returns each row's number of entries, which is -1 if it lacks the column."""
        counts = _counts(rows, part, spec.name)
        if spec.is_image:
            counts, wrong = self._frames(spec, one_array(part.table[spec.name]), counts)
            yield f"{spec.label} refers to frames that are damaged or missing", wrong
        if spec.spans.name not in rows.specs and not spec.ragged:
            return counts
        entries = _counts(rows, part, spec.spans.name)
        yield f"{spec.label} has spans that do not fit its values", _misplaced(rows, part, spec, entries, counts)
        return np.where(entries < 0, counts, entries)

    def _frames(self, spec: Spec, array: pa.Array, clips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's number of frames, and whether any of them is not in a sound chunk."""
        chunk, first, count = list_values(spec, array).T
        available = self._chunk_frames[find(self._chunk_ids, chunk)]
        edges = starts_of(np.maximum(clips, 0))
        wrong = np.diff(starts_of((first < 0) | (first + count > available))[edges]) > 0
        return np.where(clips < 0, -1, np.diff(starts_of(count)[edges])), wrong


def _lists(rows: Rows) -> list[Spec]:
    return [spec for spec in rows.specs.values() if not (spec.is_scalar or spec.is_spans)]


def _misfits(spec: Spec, entries: np.ndarray, counts: np.ndarray) -> np.ndarray:
    fits = (entries == counts) | (entries == counts + (spec.axis == OBSERVATION))
    return ~fits & (entries >= 0) & (counts != -1)


def _counts(rows: Rows, part: Part, name: str) -> np.ndarray:
    if name in part.table.column_names:
        return list_counts(one_array(part.table[name]))
    if name in rows.specs:
        return rows.layout(name, part.rows.addresses).rows[:, COUNT].astype(np.int64)
    return np.full(len(part.table), -1)


def _pieces(rows: Rows, part: Part, spec: Spec) -> Iterator[np.ndarray]:
    """The values of a large row, a few MB at a time."""
    for content in pieces(rows.layout(spec.name, part.rows.addresses), spec.itemsize, True, 0):
        yield np.frombuffer(content, spec.numpy).reshape(-1, *spec.shape)


def _runs_backwards(rows: Rows, part: Part, spec: Spec, counts: np.ndarray) -> np.ndarray:
    if spec.name in part.table.column_names:
        owners = np.repeat(np.arange(len(counts)), np.maximum(counts, 0))
        times = list_values(spec, one_array(part.table[spec.name]))
        is_back = (times[1:] < times[:-1]) & (owners[1:] == owners[:-1])
        return np.bincount(owners[1:][is_back], minlength=len(counts)) > 0
    last = -np.inf
    for times in _pieces(rows, part, spec):
        if times[0] < last or (times[1:] < times[:-1]).any():
            return np.array([True])
        last = times[-1]
    return np.array([False])


def _misplaced(rows: Rows, part: Part, spec: Spec, entries: np.ndarray, counts: np.ndarray) -> np.ndarray:
    if spec.spans.name in part.table.column_names:
        return misplaced(spec, list_values(spec.spans, one_array(part.table[spec.spans.name])), entries, counts)
    if (entries <= 0).all():
        return misplaced(spec, np.zeros((0, 2), np.int64), entries, counts)
    total = 0
    for spans in _pieces(rows, part, spec.spans):
        size = lengths_in(spec, spans[:, SIZE]).sum(keepdims=True)
        if misplaced(spec, spans - [total, 0], np.array([len(spans)]), size)[0]:
            return np.array([True])
        total += int(size[0])
    return np.asarray(counts != total)
