"""What a buffer can draw, kept in step with its own new steps and with the store."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from rollstore.read.loading import load
from rollstore.read.pooled import grown
from rollstore.read.selection import Selection
from rollstore.replay.episode import LiveEpisode
from rollstore.replay.keys import HandedKeys
from rollstore.replay.pool import DELETED, IN_MEMORY, Pool
from rollstore.replay.ring import ID, ROW, STEP, Ring
from rollstore.replay.streams import Streams
from rollstore.schema.clocks import may_be_clock
from rollstore.schema.errors import StorageError
from rollstore.schema.field import OBSERVATION, TRIM, Spec
from rollstore.schema.rates import FPS
from rollstore.schema.renames import Renames
from rollstore.storage.database import Database
from rollstore.storage.index import Index
from rollstore.storage.trims import TRIMS
from rollstore.storage.version import Version
from rollstore.train.priorities import Priorities, stored_priorities
from rollstore.write import patches
from rollstore.write import priorities as saved
from rollstore.write.journal import Leaves

PRIORITY = "priority"


class Contents:
    def __init__(
        self, database: Database, capacity: int, priorities: Priorities | None, fields: Collection[str] | None
    ) -> None:
        self.ring, self.pool, self.priorities = Ring(capacity), Pool(), priorities
        self._database, self._fields, self.handed = database, fields, HandedKeys()
        self._known = np.zeros(0, bool)  # by id: whether the episode has ever been offered to the ring
        self._is_idle = np.zeros(0, bool)  # by id: whether it had no transition, which an annotation may yet give it
        # What the last refresh saw: the key of each fragment of episodes, and the version of each annotation in use.
        self._fragments: dict[int, Any] = {}
        self._annotations: dict[str, int] = {}
        self._timing: tuple[tuple[float, ...], list[str]] = (), []  # the default frame rates, and the clocks
        self._renames: Renames | None = None
        self._updates = 0
        self.arrived = 0  # the steps of all episodes that came from the store, and not from the buffer's own `add`
        self.streams: Streams | None = None  # if windows run across episodes
        self._is_stale = False  # whether the pool has a column that it has not read the stored episodes of

    def _wants(self, spec: Spec) -> bool:
        if spec.name in self.pool.specs:
            return True
        if self._fields is None:
            return spec.is_timed
        if may_be_clock(spec):
            return True
        return any(spec.name == name or spec.name.startswith(f"{name}/") for name in self._fields)

    def take_in(self, episodes: Iterable[LiveEpisode]) -> None:
        """Make the buffer's own latest steps drawable."""
        pool, runs, count = self.pool, [], 0
        for episode in episodes:
            assert episode.id is not None
            leaves = episode.drawable()
            if len(leaves) != episode.columns_shown:
                episode.columns_shown = len(leaves)
                self._add_columns(leaves)
            if not episode.pushed:
                (episode.row,) = pool.add_rows([episode.id])
                self._make_room(episode.id)
                self._known[episode.id] = True
                if self.streams:
                    self.streams.begin(episode.row, episode.follows)
            pool.put_memory(episode.row, episode, leaves, episode.terminated)
            runs.append((episode.id, episode.row, episode.pushed, episode.steps))
            count += episode.steps - episode.pushed
            episode.pushed = episode.steps
        slots = self.ring.push(np.array(runs, np.int64), count, pool.held)
        if self.priorities:
            self.priorities.admit_unseen(slots)

    def _add_columns(self, leaves: Leaves) -> None:
        """An episode gains a column at its field's first value, and spans at the first missing entry."""
        specs = [track.spec for track, _ in leaves.values() if not track.spec.is_spans and self._wants(track.spec)]
        self.pool.add_columns(specs)
        for spec in specs:
            if spec.spans.name in leaves:
                self.pool.add_spans(spec.name)

    def _make_room(self, id: int) -> None:
        if id >= len(self._known):
            self._known, self._is_idle = grown(self._known, 2 * id + 64), grown(self._is_idle, 2 * id + 64)

    def refresh(self, committed: list[int]) -> int:
        """Read the fragments that are new or have changed: other writers' episodes, the buffer's own now that they
        are committed, and those that a compaction has moved. Returns how many episodes have arrived.

        committed: the buffer's own episodes that were committed since the last call.
        """
        version, pool = self._database.version(), self.pool
        if self._renames not in (None, version.episodes.renames):  # It is closed, or could not take a lease.
            raise StorageError(f"columns of {self._database.folder.uri} were renamed or dropped; make a new buffer")
        self._renames = version.episodes.renames
        specs, fragments = version.specs, version.episodes.keys
        # Annotations are drawn only if they are named, or if `write` made them.
        written = (name for name, spec in specs.items() if spec.is_written)
        offered = specs if self._fields else dict.fromkeys([*version.episodes.specs, *written])
        drawn = [specs[name] for name in offered if name in specs and self._wants(specs[name])]
        observed = [name for name, spec in specs.items() if spec.axis == OBSERVATION]
        needed = {"terminated", FPS.name, *pool.columns, *(spec.name for spec in drawn), *observed}
        annotations = {name: rows.version for name, rows in version.annotations.items() if name in needed}
        annotations |= {TRIM: version.tables[TRIMS].version} if version.has_trims else {}
        retyped = [specs[name] for name, spec in pool.specs.items() if not spec.same_type(specs.get(name, spec))]
        retyped += [specs[name] for name, spec in pool.specs.items() if specs.get(name, spec).is_clock > spec.is_clock]
        timing = version.default_rates, [name for name, spec in specs.items() if spec.is_clock]
        has_same_columns = annotations == self._annotations and not retyped and timing == self._timing
        has_same_columns &= not self._is_stale
        if fragments == self._fragments and has_same_columns and not committed:
            return 0
        unchanged = dict(self._fragments.items() & fragments.items()) if has_same_columns else {}
        index = version.episodes.index_of([number for number in fragments if number not in unchanged])
        self._make_room(int(index.ids.max(initial=0)))
        is_new = ~self._known[index.ids]
        may_wake = self._is_idle[index.ids] & (annotations != self._annotations)
        if len(self.ring) == self.ring.capacity:  # An episode that is older than all in the ring has had its turn.
            may_wake &= index.ids > pool.ids[pool.held > 0].min()
        arrivals = self._newest(version, index.take(is_new | may_wake))
        wanted = index.take(np.isin(index.ids, pool.ids[pool.part >= IN_MEMORY]) | np.isin(index.ids, arrivals))
        selection = load(version, wanted, needed | {PRIORITY} if self.priorities else needed)
        selection.check()
        self.arrived += int(version.lengths(index.take(is_new)).sum()) if is_new.any() else 0

        # Whatever could fail has been read. An episode that should be among these fragments' and is not was deleted.
        expected = np.isin(pool.fragment, list(self._fragments.keys() - unchanged.keys()))
        expected |= (pool.part == IN_MEMORY) & np.isin(pool.ids, committed)
        deleted = np.flatnonzero(expected & ~np.isin(pool.ids, index.ids))
        if retyped:
            pool.retype(retyped)
        self._timing = timing
        pool.set_default_rates(version.default_rates)
        pool.add_columns(drawn)
        new_rows = np.array(pool.add_rows(arrivals.tolist()), np.int64)
        rows = np.array([pool.row_of[id] for id in wanted.ids.tolist()], np.int64)
        before, trimmed = pool.transitions.copy(), pool.trimmed.copy()
        pool.put_stored(rows, selection, wanted.addresses >> 32)
        self._is_idle[wanted.ids] = selection.transitions == 0
        pool.part[deleted], pool.transitions[deleted] = DELETED, 0
        moved = np.zeros(len(before), np.int64)
        retrimmed = rows[(before[rows] > 0) & (pool.trimmed[rows] != trimmed[rows]).any(1)]
        moved[retrimmed] = pool.trimmed[retrimmed, 0] - trimmed[retrimmed, 0]
        self.handed.outdate(pool.ids[retrimmed])
        if self.streams and ((pool.held > 0) & (before > 0) & ((before != pool.transitions) | (moved != 0))).any():
            self.streams.shifts += 1
        self._follow(before, moved, rows, selection)
        self._known[index.ids], self._fragments, self._annotations = True, fragments, annotations
        self._is_stale = False
        pool.sweep()
        if self.streams:
            self.streams.arrive(new_rows[pool.transitions[new_rows] > 0])
            self.streams.sweep()
        return int(is_new.sum())

    def _follow(self, before: np.ndarray, moved: np.ndarray, rows: np.ndarray, selection: Selection) -> None:
        """Give the ring the transitions that episodes have gained since `before`, and take those that they have lost.

        They are all of a new or deleted episode's, its last if an annotation has changed `terminated`, or those at
        either end if it has been trimmed. moved: by row, which of its earlier steps is its first now.
        """
        pool, ring = self.pool, self.ring
        if pool.held[(pool.transitions < before) | (moved != 0)].any():
            kept = ring.shorten(moved, pool.transitions, pool.held)
            if self.priorities:
                self.priorities.rearrange(kept)
        stops = pool.transitions[rows]
        had = np.clip([-moved[rows], before[rows] - moved[rows]], 0, stops)
        ends = np.stack([np.zeros_like(stops), *had, stops], 1).reshape(-1, 2)  # a run before those, and one after
        runs = np.column_stack([pool.ids[rows].repeat(2), rows.repeat(2), ends])[ends[:, 0] < ends[:, 1]]
        slots = ring.push(runs, int((runs[:, 3] - runs[:, 2]).sum()), pool.held)[-ring.capacity :]
        if self.priorities and len(slots):
            column, raw = selection.columns.get(PRIORITY), np.full(len(slots), np.nan)
            if column:
                positions = np.searchsorted(selection.ids, ring.slots[slots, ID])
                raw = stored_priorities(column, positions, ring.slots[slots, STEP])
            self.priorities.admit(slots, raw)

    def _newest(self, version: Version, index: Index) -> np.ndarray:
        """The ids of as many of the last episodes as the ring can hold steps of."""
        lengths = version.lengths(index)
        sure = np.maximum(lengths - 1, 0)  # a last step is not always a transition
        after = sure[::-1].cumsum()[::-1] - sure
        return index.ids[(lengths > 0) & (after < self.ring.capacity)]

    def displaced(self) -> np.ndarray:
        """The ids of stored episodes with steps that have all made way for newer ones."""
        if self.ring.pushed < self.ring.capacity:
            return np.zeros(0, np.int64)
        version = self._database.version()
        index = version.find(np.setdiff1d(np.flatnonzero(self._known), self.pool.ids[self.pool.held > 0]))
        return index.ids[version.lengths(index) > 0]

    def update(self, keys: np.ndarray, values: np.ndarray) -> None:
        assert self.priorities
        self.priorities.update(self.ring.find(self.handed.current(keys)), values)
        self._updates += len(keys)
        if self._updates > len(self.ring):  # often enough to follow a falling maximum, and seldom enough to be free
            self._updates = 0
            self.priorities.largest = float(np.fmax.reduce(self.priorities.raw[: len(self.ring)], initial=-1))

    def spec_of(self, name: str) -> Spec | None:
        return self.pool.specs.get(name) or self._database.version().specs.get(name)

    def hold(self, specs: list[Spec]) -> None:
        """Give the pool the columns that are to be written."""
        new = [spec for spec in specs if spec.name not in self.pool.specs]
        if self._database.tag is None:
            patches.declare(self._database, new)
        self.pool.add_columns(new)
        self.pool.put_memory_again()
        self._is_stale = True
        self.refresh([])

    def save_written(self) -> None:
        """What was written to episodes that are not committed yet waits for a later save."""
        pool = self.pool
        for written in pool.written.values():
            for group in written.unsaved(pool.part > IN_MEMORY):
                by_id = {int(pool.ids[row]): overlay.patch(pool.trimmed[row, 0]) for row, overlay in group.items()}
                patches.save(self._database, written.spec, by_id)
                for overlay in group.values():
                    overlay.unsaved[:] = False

    def save_priorities(self) -> None:
        """Those of episodes that are not committed yet wait for a later save."""
        if self.priorities:
            slots = np.flatnonzero(self.priorities.unsaved)
            slots = slots[self.pool.part[self.ring.slots[slots, ROW]] > IN_MEMORY]
            if len(slots):
                keys = self.ring.slots[slots]
                steps = keys[:, STEP] + self.pool.trimmed[keys[:, ROW], 0]
                saved.save(self._database, PRIORITY, keys[:, ID], steps, self.priorities.raw[slots])
                self.priorities.unsaved[slots] = False
