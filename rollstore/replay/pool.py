"""The episodes that have steps in the ring, a row each. Readers gather from it as from a selection."""

from collections.abc import Iterable, Sequence

import numpy as np

from rollstore.read import faults
from rollstore.read.columns import Column
from rollstore.read.pooled import PooledArrays, PooledColumn, grown, pooled_column
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.replay.episode import LiveEpisode
from rollstore.replay.overlays import Overlays
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, Spec
from rollstore.schema.rates import only_rate
from rollstore.write.journal import Leaves
from rollstore.write.tracks import ArrayTrack, Track

FREE, IN_MEMORY, DELETED = -2, -1, 0  # in place of a part, which are numbered from 1


class Pool:
    """By row: an episode's id, transitions and termination, how many of its steps the ring has `held`, the `part`
    (selection) that it is read from, and the `fragment` of the store that it lies in. `trimmed` has the steps that
    were hidden at each end when it was read.
    """

    def __init__(self) -> None:
        self.ids, self.held, self.part, self.fragment = (np.zeros(0, np.int64) for _ in range(4))
        self.transitions, self.terminated = np.zeros(0, np.int32), np.zeros(0, bool)
        self.lengths, self.is_open = np.zeros(0, np.int64), np.zeros(0, bool)
        self.default_rates: tuple[float, ...] = ()
        self.rates, self.trimmed = np.zeros(0), np.zeros((0, 2), np.int64)
        self.specs: dict[str, Spec] = {}
        self.columns: dict[str, Column] = {}
        self._pooled: dict[str, PooledArrays | PooledColumn] = {}  # by stored name, so with the fields' spans
        self.written: dict[str, Overlays] = {}  # by field
        self.row_of: dict[int, int] = {}
        self._lacking: set[str] = set()
        self._lacking_final: set[str] = set()
        self._free: list[int] = []
        self._leases: dict[int, object] = {}  # by part
        self._last_part = self._retypings = 0
        self._in_memory: dict[int, LiveEpisode] = {}  # by row
        self.misfits: dict[int, str] = {}  # Rows in memory that cannot be drawn until a column is wider, and which.

    @property
    def revision(self) -> int:
        """It grows whenever a batch's entries change, so that readers must be made again."""
        return len(self._pooled) + len(self._lacking) + len(self._lacking_final) + self._retypings

    def column(self, name: str) -> Column:
        return self.columns[name]

    def check(self, positions: np.ndarray) -> None:
        """Checksums were checked as the episodes came in."""
        faults.rearm()

    def lacks(self, name: str) -> bool:
        return name in self._lacking

    def lacks_final(self, name: str) -> bool:
        return name in self._lacking_final

    def add_columns(self, specs: Iterable[Spec]) -> None:
        for spec in specs:
            if spec.name not in self.columns:
                self._begin_column(spec)
                if self.row_of:
                    self._lacking.add(spec.name)

    def add_spans(self, name: str) -> None:
        """From now on a column may have ragged or missing entries."""
        spec = self.specs[name]
        if spec.spans.name not in self._pooled:
            self.columns[name] = SparseColumn(spec, self._pooled[name], self._new_pooled(spec.spans))
            self._lacking.add(name)

    def _begin_column(self, spec: Spec) -> None:
        values, spans = self._new_pooled(spec), self._pooled.get(spec.spans.name)
        self.specs[spec.name], self.columns[spec.name] = spec, SparseColumn(spec, values, spans) if spans else values
        if spec.ragged:
            self.add_spans(spec.name)

    def _new_pooled(self, spec: Spec) -> Column:
        column = self._pooled[spec.name] = pooled_column(spec)
        column.grow(len(self.ids))
        return column

    def retype(self, specs: Sequence[Spec]) -> None:
        """Begin columns again in the types that the store has now. Every stored episode must be put again."""
        for spec in specs:
            self._begin_column(spec)
            self._retypings += 1
            if spec.name in self.written:
                self.written[spec.name].retype(spec)
        self.put_memory_again()

    def put_memory_again(self) -> None:
        for row, episode in self._in_memory.items():
            leaves = episode.drawable()
            for name in [name for name, spec in self.specs.items() if spec.spans.name in leaves]:
                self.add_spans(name)
            self._put_tracks(row, leaves)

    def set_default_rates(self, rates: tuple[float, ...]) -> None:
        self.default_rates = rates
        self.rates[self.part == IN_MEMORY] = only_rate(rates)

    def add_rows(self, ids: list[int]) -> list[int]:
        if len(self._free) < len(ids):
            size = max(2 * len(self.ids), len(self.ids) + len(ids), 64)
            self._free += range(size - 1, len(self.ids) - 1, -1)
            self.ids, self.held = grown(self.ids, size), grown(self.held, size)
            self.transitions, self.terminated = grown(self.transitions, size), grown(self.terminated, size)
            self.lengths, self.is_open = grown(self.lengths, size), grown(self.is_open, size)
            self.rates, self.trimmed = grown(self.rates, size, np.nan), grown(self.trimmed, size)
            self.part, self.fragment = grown(self.part, size, FREE), grown(self.fragment, size, -1)
            for column in (*self._pooled.values(), *self.written.values()):
                column.grow(size)
        rows = [self._free.pop() for _ in ids]
        self.ids[rows], self.part[rows], self.rates[rows] = ids, IN_MEMORY, only_rate(self.default_rates)
        self.trimmed[rows] = 0
        self.row_of.update(zip(ids, rows, strict=True))
        return rows

    def put_memory(self, row: int, episode: LiveEpisode, leaves: Leaves, terminated: bool) -> None:
        self.transitions[row], self.terminated[row] = episode.steps, terminated
        self.lengths[row], self.is_open[row] = episode.steps, episode.is_open
        self._in_memory[row] = episode
        self._put_tracks(row, leaves)

    def _put_tracks(self, row: int, leaves: Leaves) -> None:
        self.misfits.pop(row, None)
        for name, column in self._pooled.items():
            track, count = leaves.get(name, (None, 0))
            if track is None:
                if not column.spec.is_spans:
                    self._lacking.add(name)
            elif track.spec.dtype == column.spec.dtype or _take_dtype(track, column.spec, count):
                column.put_memory(row, track.buffer, count)
            else:
                column.clear(np.array([row]))
                self.misfits[row] = name
        for written in self.written.values():
            if row in written.by_row and row not in self.misfits:
                written.follow(row, leaves, self._entries(written.spec, row))
                self._lay(written, row)

    def make_writable(self, name: str, rows: np.ndarray, entries: np.ndarray) -> None:
        """Give rows overlays of a field, but for those whose entry is below 0."""
        if (written := self.written.get(name)) is None:
            written = self.written[name] = Overlays(self.specs[name])
            written.grow(len(self.ids))
        for row in written.lacking(rows, entries):
            self._copy(written, row)

    def _copy(self, written: Overlays, row: int, moved: int = 0) -> None:
        column = self.columns[written.spec.name]
        count = column.counts_of(np.array([row]))[0] if isinstance(column, SparseColumn) else column.counts[row]
        written.copy(row, column, int(count), self._entries(written.spec, row), moved)
        self._lay(written, row)

    def _entries(self, spec: Spec, row: int) -> int:
        """How many a row has on a field's axis."""
        return int(self.transitions[row] + 1 if spec.axis == OBSERVATION else self.lengths[row])

    def _lay(self, written: Overlays, row: int) -> None:
        spec = written.spec
        if written.by_row[row].spans is not None:
            self.add_spans(spec.name)
        values, spans = self._pooled[spec.name], self._pooled.get(spec.spans.name)
        assert isinstance(values, PooledArrays) and not isinstance(spans, PooledColumn)
        written.lay(row, values, spans)

    def put_stored(self, rows: np.ndarray, selection: Selection, fragments: np.ndarray) -> None:
        part = self._last_part = self._last_part + 1
        origin, selection = selection.origin, selection.with_defaults(self.specs.keys() & selection.specs.keys())
        self._leases[part] = None if origin.folder.maps_outlive_files else origin.lease
        for name, spec in self.specs.items():
            column = selection.columns.get(name)
            values, spans = (column.values, column.spans) if isinstance(column, SparseColumn) else (column, None)
            if spans:
                self.add_spans(name)
            self._pooled[name].put_stored(part, rows, values)
            if spec.spans.name in self._pooled:
                self._pooled[spec.spans.name].put_stored(part, rows, spans)
            if name not in selection.specs:  # It was written on a tag, which saves nothing.
                self._lacking.add(name)
                continue
            if selection.lacks(name):
                self._lacking.add(name)
            if spec.axis == OBSERVATION and selection.lacks_final(name):
                self._lacking_final.add(name)
        self.transitions[rows], self.terminated[rows] = selection.transitions, selection.terminated
        self.lengths[rows], self.is_open[rows] = selection.lengths, False
        self.part[rows], self.fragment[rows], self.rates[rows] = part, fragments, selection.rates
        firsts = self.trimmed[:, 0].copy()
        self.trimmed[rows] = 0 if selection.trimmed is None else selection.trimmed
        for written in self.written.values():
            # What is not saved yet goes over the values that the store has now. The rest is in the store.
            moved = written.by_row.keys() & rows.tolist()
            written.drop([row for row in moved if not written.by_row[row].unsaved.any()])
            for row in moved & written.by_row.keys():
                self._copy(written, row, int(self.trimmed[row, 0] - firsts[row]))

    def sweep(self) -> None:
        """Free the stored episodes that have left the ring, and the maps that only they needed."""
        self._in_memory = {row: episode for row, episode in self._in_memory.items() if self.part[row] == IN_MEMORY}
        self.misfits = {row: name for row, name in self.misfits.items() if row in self._in_memory}
        rows = np.flatnonzero((self.held == 0) & (self.part > IN_MEMORY))
        self.part[rows], self.fragment[rows], self.transitions[rows] = FREE, -1, 0
        self._free += rows.tolist()
        for episode in self.ids[rows].tolist():
            del self.row_of[episode]
        for written in self.written.values():
            written.drop(rows.tolist())
        unused = set(self._leases).difference(np.unique(self.part).tolist())
        self._leases = {part: lease for part, lease in self._leases.items() if part not in unused}
        for column in self._pooled.values():
            column.clear(rows)
            for part in unused:
                column.drop(part)


def _take_dtype(track: Track, spec: Spec, count: int) -> bool:
    """Give a track a column's dtype, if that holds its entries."""
    if not isinstance(track, ArrayTrack) or track.spec.codec != spec.codec:
        return False
    try:
        track.retype(spec, count)
    except InputError:
        return False
    return True
