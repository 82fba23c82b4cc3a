"""What a buffer can draw, kept in step with its own new steps and with the store."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from rollstore.read.loading import build_snapshot
from rollstore.replay.columns import grown
from rollstore.replay.lanes import Run
from rollstore.replay.ring import ID, ROW, STEP, Ring
from rollstore.replay.shelf import IN_MEMORY, Shelf
from rollstore.schema.field import OBSERVATION, Spec
from rollstore.schema.layout import ramps
from rollstore.storage.rows import Index
from rollstore.storage.version import Version
from rollstore.store import Store
from rollstore.train.priorities import Priorities, stored_priorities

PRIORITY = "priority"


class Contents:
    def __init__(
        self, store: Store, capacity: int, priorities: Priorities | None, fields: Collection[str] | None
    ) -> None:
        self.ring, self.shelf, self.priorities = Ring(capacity), Shelf(), priorities
        self._store, self._fields = store, fields
        self._known = np.zeros(0, bool)  # by id: whether the episode has ever been offered to the ring
        self._fragments: dict[int, Any] = {}
        self._updates = 0

    def wants(self, spec: Spec) -> bool:
        if self._fields is None:
            return spec.is_timed
        return any(spec.name == name or spec.name.startswith(f"{name}/") for name in self._fields)

    def shelve(self, runs: Iterable[Run]) -> None:
        """Make the buffer's own latest steps drawable."""
        shelf, pushes, count = self.shelf, [], 0
        for run in runs:
            if run.row < 0:
                shelf.add_columns(track.spec for track in run.draft.tracks.values() if self.wants(track.spec))
                (run.row,) = shelf.take_rows([run.id])
                self._know(run.id)
                self._known[run.id] = True
            shelf.put_live(run.row, run.draft, run.terminated)
            pushes.append((run.id, run.row, run.shelved, run.draft.steps))
            count, run.shelved = count + run.draft.steps - run.shelved, run.draft.steps
        slots = self.ring.push(np.array(pushes, np.int64), count, shelf.held)
        if self.priorities:
            self.priorities.admit_unseen(slots)

    def _know(self, episode: int) -> None:
        if episode >= len(self._known):
            self._known = grown(self._known, 2 * episode + 64)

    def refresh(self, committed: list[int]) -> int:
        """Read the fragments that are new or have changed: other writers' episodes, the buffer's own now that they
        are committed, and those that a compaction has moved. Returns how many episodes have arrived.

        committed: the buffer's own episodes that were committed since the last call.
        """
        version, shelf = self._store._version(), self.shelf
        episodes = version.episodes
        if episodes.keys == self._fragments and not committed:
            return 0
        index = episodes.index_of(
            [number for number, key in episodes.keys.items() if self._fragments.get(number) != key]
        )
        stale = [number for number, key in self._fragments.items() if episodes.keys.get(number) != key]
        self._know(int(index.ids.max(initial=0)))
        is_new = ~self._known[index.ids]
        arrivals = self._newest(version, index.take(is_new))
        is_shelved = np.isin(index.ids, shelf.ids[shelf.part >= IN_MEMORY])
        wanted = index.take(is_shelved | np.isin(index.ids, arrivals))
        specs = version.specs
        shelf.add_columns(
            specs[name] for name in (specs if self._fields else episodes.specs) if self.wants(specs[name])
        )
        observed = [name for name, spec in specs.items() if spec.axis == OBSERVATION]
        only = {"length", "terminated", *shelf.columns, *observed, *([PRIORITY] if self.priorities else [])}
        snapshot = build_snapshot(version, wanted, None, only)

        # Whatever could fail has been read. An episode of a stale fragment that turned up nowhere was deleted.
        gone = np.isin(shelf.fragment, stale) & ~np.isin(shelf.ids, index.ids)
        if len(in_memory := np.flatnonzero(shelf.part == IN_MEMORY)):
            deleted = in_memory[np.isin(shelf.ids[in_memory], committed) & ~np.isin(shelf.ids[in_memory], index.ids)]
            gone[deleted], shelf.part[deleted] = True, 0
        if shelf.held[gone].any():
            kept = self.ring.remove(np.flatnonzero(gone), shelf.held)
            if self.priorities:
                self.priorities.rearrange(kept)
        new_rows = np.array(shelf.take_rows(arrivals.tolist()), np.int64)
        rows = np.array([shelf.row_of[episode] for episode in wanted.ids.tolist()], np.int64)
        shelf.put_stored(
            rows, snapshot, wanted.addresses >> 32, None if episodes.folder.maps_outlive_files else version.origin.lease
        )
        counts = np.abs(shelf.reach[new_rows]).astype(np.int64)
        runs = np.stack([arrivals, new_rows, counts * 0, counts], 1)
        slots = self.ring.push(runs, int(counts.sum()), shelf.held)[-self.ring.capacity :]
        if self.priorities and len(slots):
            column, raw = snapshot._columns.get(PRIORITY), np.full(len(slots), np.nan)
            if column:
                positions = np.repeat(np.searchsorted(wanted.ids, arrivals), counts)
                raw = stored_priorities(column, positions[-len(slots) :], ramps(counts)[-len(slots) :])
            self.priorities.admit(slots, raw)
        self._known[index.ids], self._fragments = True, episodes.keys
        shelf.sweep()
        return int(is_new.sum())

    def _newest(self, version: Version, index: Index) -> np.ndarray:
        """The ids of as many of the last episodes as the ring can hold steps of."""
        lengths = version.episodes.take(index.addresses, ["length"]).column(0).to_numpy()
        sure = np.maximum(lengths - 1, 0)  # a last step is not always a transition
        return index.ids[(lengths > 0) & (sure[::-1].cumsum()[::-1] - sure < self.ring.capacity)]

    def displaced(self) -> np.ndarray:
        """The ids of stored episodes with steps that have all made way for newer ones."""
        episodes = self._store._version().episodes
        index = episodes.index.take(episodes.index.ids < len(self._known))
        index = index.take(self._known[index.ids] & ~np.isin(index.ids, self.shelf.ids[self.shelf.held > 0]))
        if self.ring.pushed < self.ring.capacity:
            return index.ids[:0]
        return index.ids[episodes.take(index.addresses, ["length"]).column(0).to_numpy() > 0]

    def update(self, keys: np.ndarray, values: np.ndarray) -> None:
        assert self.priorities
        self.priorities.update(self.ring.find(keys), values)
        self._updates += len(keys)
        if self._updates > len(self.ring):  # often enough to follow a falling maximum, and seldom enough to be free
            self._updates = 0
            self.priorities.largest = float(np.fmax.reduce(self.priorities.raw[: len(self.ring)], initial=-1))

    def save_priorities(self) -> None:
        """Those of episodes that are not committed yet wait for a later save."""
        if self.priorities:
            slots = np.flatnonzero(self.priorities.unsaved)
            slots = slots[self.shelf.part[self.ring.slots[slots, ROW]] >= 0]
            if len(slots):
                keys = self.ring.slots[slots]
                self._store._save_priorities(PRIORITY, keys[:, ID], keys[:, STEP], self.priorities.raw[slots])
                self.priorities.unsaved[slots] = False
