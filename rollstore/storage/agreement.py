"""Whether the columns of intact rows agree with each other: in their lengths, their spans and their clocks."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import is_present, list_counts, list_values, one_array
from rollstore.schema.errors import StorageError
from rollstore.schema.field import CHECKSUM, EPISODE, ID, OBSERVATION, STEP, Spec
from rollstore.schema.layout import COUNT, find, starts_of
from rollstore.schema.renames import is_dropped
from rollstore.schema.sparse import SIZE, lengths_in, misplaced
from rollstore.storage.checks import pieces
from rollstore.storage.index import Index
from rollstore.storage.rows import Rows
from rollstore.storage.shared import SAME_AS, ids_in, shared_names
from rollstore.storage.trims import RECORDED, START, STOP
from rollstore.storage.version import Version

Problems = Iterator[tuple[str, np.ndarray]]  # what is wrong, and for each row whether it is so


class Part(NamedTuple):
    """Some rows of one fragment. One that is too large to hold comes alone, and its table lacks its arrays."""

    rows: Index
    table: pa.Table


class Sound(NamedTuple):
    """The intact chunks, or shared values of one column, in id order: how many frames or entries each has."""

    ids: np.ndarray
    counts: np.ndarray
    runs_backwards: np.ndarray  # if it is a clock

    def of(self, ids: np.ndarray) -> "Sound":
        """The count is -1 for an id that is not among them."""
        at = find(self.ids, ids)
        return Sound(ids, np.append(self.counts, -1)[at], np.append(self.runs_backwards, False)[at].astype(bool))


_NONE = Sound(*np.zeros((3, 0), np.int64))


def sound_rows(rows: Rows, parts: Iterable[Part]) -> dict[str, Sound]:
    """By column, what the intact rows of `media` or `shared` hold. An alias holds what its original does."""
    specs = [spec for spec in rows.specs.values() if spec not in (ID, CHECKSUM, SAME_AS) and not spec.is_image]
    found = {spec.name: [np.stack(_NONE)] for spec in specs}
    aliases = [np.zeros((2, 0), np.int64)]
    for part in parts:
        same_as = ids_in(part.table, SAME_AS.name)
        aliases.append(np.stack([part.rows.ids, same_as])[:, same_as >= 0])
        for spec in specs:
            if not spec.is_scalar:
                counts = _counts(rows, part, spec.name)
            elif spec.dtype == "int64":  # a chunk's number of frames
                counts = ids_in(part.table, spec.name)
            else:
                counts = np.where(is_present(one_array(part.table[spec.name])), 1, -1)
            is_wrong = _runs_backwards(rows, part, spec, counts) if spec.is_clock else np.zeros(len(counts), bool)
            found[spec.name].append(np.stack([part.rows.ids, counts, is_wrong])[:, counts >= 0])
    ids, same_as = np.hstack(aliases)
    sound = {}
    for name, columns in found.items():
        whole = _in_order(columns)
        sound[name] = _in_order([np.stack(whole), np.stack(whole.of(same_as)._replace(ids=ids))])
    return sound


def _in_order(parts: list[np.ndarray]) -> Sound:
    joined = np.hstack(parts)
    return Sound(*joined[:, np.argsort(joined[0])])


class Agreement:
    """Give it the episodes first, since annotations are measured against their axes."""

    def __init__(self, version: Version, media: dict[str, Sound], shared: dict[str, Sound]) -> None:
        self._version, self._chunks, self._shared = version, media["frames"], shared
        self._axes: defaultdict[str, list[np.ndarray]] = defaultdict(list)  # `[2, n]`: ids, and their entries

    def of_episodes(self, part: Part) -> Problems:
        rows, ids = self._version.episodes, part.rows.ids
        axes = {STEP: part.table["length"].to_numpy()}
        for spec in (rows.specs[name] for name in shared_names(rows) if name in rows.specs):
            values = self._shared_values(part, spec)
            is_lost = (values.ids >= 0) & (values.counts < 0)
            yield f"{spec.label} refers to a shared value that is damaged or missing", is_lost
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
        if RECORDED.name in rows.specs:
            recorded, start, stop = (ids_in(part.table, spec.name) for spec in (RECORDED, START, STOP))
            lengths = self._recorded(STEP, part.rows.ids)
            fits = (recorded == lengths) & (start >= 0) & (start < stop) & (stop <= lengths)
            yield "the range does not fit the episode's length", ~fits & (lengths != -1)
        for spec in _lists(rows):
            entries = yield from self._of_column(rows, part, spec)
            counts = self._recorded(STEP if spec.is_timed else spec.axis, part.rows.ids)
            yield f"{spec.label} does not fit the {spec.axis} axis", _misfits(spec, entries, counts)

    def of_clocks(self, rows: Rows, part: Part) -> Problems:
        """Times that run backwards are as they were recorded, perhaps before their field was made a clock."""
        for spec in (spec for spec in _lists(rows) if spec.is_clock):
            wrong = _runs_backwards(rows, part, spec, _counts(rows, part, spec.name))
            wrong = wrong | self._shared_values(part, spec).runs_backwards
            if wrong.any() and (overlay := self._version.annotations.get(spec.name, rows)) is not rows:
                with suppress(StorageError):  # An annotation that cannot be read is named by itself.
                    wrong &= overlay.lookup(part.rows.ids) < 0
            advice = "no repair changes that, so annotate it with the right times or delete the episode"
            yield f"{spec.label} is a clock, and runs backwards; {advice}", wrong

    def _shared_values(self, part: Part, spec: Spec) -> Sound:
        return self._shared.get(spec.name, _NONE).of(ids_in(part.table, spec.references.name))

    def _recorded(self, axis: str, ids: np.ndarray) -> np.ndarray:
        """The length of an axis in some episodes, and -1 where it is not known."""
        if len(parts := self._axes[axis]) != 1 or (np.diff(parts[0][0]) < 0).any():
            joined = np.hstack([np.zeros((2, 0), np.int64), *parts])
            parts[:] = [joined[:, np.argsort(joined[0])]]
        return np.append(parts[0][1], -1)[find(parts[0][0], ids)]

    def _of_column(self, rows: Rows, part: Part, spec: Spec) -> Generator[tuple[str, np.ndarray], None, np.ndarray]:
        """Returns each row's number of entries, which is -1 if it lacks the column."""
        counts = _counts(rows, part, spec.name)
        if spec.references.name in rows.specs:
            counts = np.maximum(counts, self._shared_values(part, spec).counts)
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
        available = self._chunks.of(chunk).counts
        edges = starts_of(np.maximum(clips, 0))
        wrong = np.diff(starts_of((first < 0) | (first + count > available))[edges]) > 0
        return np.where(clips < 0, -1, np.diff(starts_of(count)[edges])), wrong


def _lists(rows: Rows) -> list[Spec]:
    return [spec for spec in rows.specs.values() if not (spec.is_scalar or spec.is_spans or is_dropped(spec.name))]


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
