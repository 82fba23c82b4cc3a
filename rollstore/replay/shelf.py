"""The episodes that have steps in the ring, a row each."""

from collections.abc import Iterable

import numpy as np

from rollstore.read.snapshot import Snapshot
from rollstore.replay.columns import ShelfArrays, ShelfOthers, grown, shelf_column
from rollstore.schema.field import OBSERVATION, Spec
from rollstore.train.transitions import reach_of
from rollstore.write.builder import EpisodeBuilder

FREE, IN_MEMORY = -2, -1


class Shelf:
    """By row: the episode's id, its `reach` (as in `Transitions`), how many of its steps the ring has `held`,
    the `part` (snapshot) that it is read from, and the `fragment` of the store that it lies in.
    """

    def __init__(self) -> None:
        self.ids, self.held, self.part, self.fragment = (np.zeros(0, np.int64) for _ in range(4))
        self.reach = np.zeros(0, np.int32)
        self.columns: dict[str, ShelfArrays | ShelfOthers] = {}
        self.row_of: dict[int, int] = {}
        self.lacking: set[str] = set()  # columns that some episode was without
        self.ends_unseen = False  # as in `Transitions`
        self.changes = 0  # to `columns`, `lacking` and `ends_unseen`
        self._free: list[int] = []
        self._parts: dict[int, object] = {}  # each one's lease, if it needs one
        self._next_part = 0

    def add_columns(self, specs: Iterable[Spec]) -> None:
        for spec in specs:
            if spec.name not in self.columns:
                self.columns[spec.name] = shelf_column(spec)
                self.columns[spec.name].grow(len(self.ids))
                self.changes += 1
                if self.row_of:
                    self.lacking.add(spec.name)

    def _lacks(self, name: str) -> None:
        self.changes += name not in self.lacking
        self.lacking.add(name)

    def take_rows(self, ids: list[int]) -> list[int]:
        if len(self._free) < len(ids):
            size = max(2 * len(self.ids), len(self.ids) + len(ids), 64)
            self._free += range(size - 1, len(self.ids) - 1, -1)
            self.ids, self.held, self.reach = (grown(each, size) for each in (self.ids, self.held, self.reach))
            self.part, self.fragment = grown(self.part, size, FREE), grown(self.fragment, size, -1)
            for column in self.columns.values():
                column.grow(size)
        rows = [self._free.pop() for _ in ids]
        self.ids[rows], self.part[rows] = ids, IN_MEMORY
        self.row_of.update(zip(ids, rows, strict=True))
        return rows

    def put_live(self, row: int, draft: EpisodeBuilder, terminated: bool) -> None:
        steps = draft.steps
        self.reach[row] = -steps if terminated else steps
        for name, column in self.columns.items():
            if track := draft.tracks.get(name):
                column.put_live(row, track, steps + (track.spec.axis == OBSERVATION))
            else:
                self._lacks(name)

    def put_stored(self, rows: np.ndarray, snapshot: Snapshot, fragments: np.ndarray, lease: object) -> None:
        part = self._next_part = self._next_part + 1
        self._parts[part] = lease
        was_unseen = self.ends_unseen
        for name, column in self.columns.items():
            stored = snapshot._columns.get(name)
            column.put_stored(part, rows, stored)
            if len(rows) and (stored is None or (stored.counts < 0).any()):
                self._lacks(name)
            if stored and stored.spec.axis == OBSERVATION:
                self.ends_unseen |= bool((snapshot._scalars("terminated") & (stored.counts == snapshot.lengths)).any())
        # A transition that is in the ring stays one, even if an annotation has changed `terminated` since.
        reach = reach_of(snapshot)
        self.reach[rows] = np.where(np.abs(reach) < np.abs(self.reach[rows]), self.reach[rows], reach)
        self.part[rows], self.fragment[rows] = part, fragments
        self.changes += self.ends_unseen != was_unseen

    def sweep(self) -> None:
        """Free the stored episodes that have left the ring, and the maps that only they needed."""
        rows = np.flatnonzero((self.held == 0) & (self.part >= 0))
        self.part[rows], self.fragment[rows], self.reach[rows] = FREE, -1, 0
        self._free += rows.tolist()
        for episode in self.ids[rows].tolist():
            del self.row_of[episode]
        unused = set(self._parts).difference(np.unique(self.part).tolist())
        self._parts = {part: lease for part, lease in self._parts.items() if part not in unused}
        for column in self.columns.values():
            column.clear(rows)
            for part in unused:
                column.drop(part)
