"""Drawing a buffer's steps, and reading them as a batch."""

from typing import Any

import numpy as np

from rollstore.read.episode_set import EpisodeSet
from rollstore.replay.contents import Contents
from rollstore.replay.sequences import Layout
from rollstore.schema import names
from rollstore.schema.errors import InputError, number
from rollstore.train.fields import FLAGS, readable
from rollstore.train.images import Resize
from rollstore.train.reader import Reader
from rollstore.train.rng import fill_uniform
from rollstore.train.transitions import TransitionReader


class Drawing:
    """fields: the stored names to read, by their name in the batch. key: of the random numbers."""

    def __init__(
        self,
        contents: Contents,
        reader: Reader,
        fields: dict[str, str] | None,
        images: tuple[Resize, bool],
        key: int,
        layout: Layout,
    ) -> None:
        self.layout = layout
        self.contents, self.reader, self.fields = contents, reader, fields
        self._images, self._key = images, key
        self._revision = -1  # of the pool, when the reader was bound to it
        self._drawn, self._has_begun = 0, False

    def uniform(self, limit: int, count: int) -> np.ndarray:
        drawn = np.empty(count, np.int64)
        fill_uniform(self._key, self._drawn, float(limit), drawn)
        self._drawn += count
        return drawn

    def batch(self, count: int, beta: float) -> dict[str, Any]:
        ring, pool, priorities = self.contents.ring, self.contents.pool, self.contents.priorities
        if not ring.pushed:
            raise InputError("the replay buffer is empty")
        if self._revision != pool.revision:
            self._bind()
        if self.layout.is_choosy:
            slots = self._fitting(count)
            weights = priorities.weights(slots, number("beta", beta)) if priorities else None
        elif priorities:
            slots, weights = priorities.draw(self._key, self._drawn, count, number("beta", beta))
            self._drawn += count
        else:
            slots, weights = self.uniform(len(ring), count), None
        return self.layout.batch(self.reader, slots, weights)

    def has_begun(self) -> bool:
        """Whether there is something to draw, or has been, or a full buffer shows that waiting for it is in vain."""
        ring = self.contents.ring
        self._has_begun |= len(ring) == ring.capacity
        if not self._has_begun and ring.pushed and not self.contents.pool.misfits:
            if self._revision != self.contents.pool.revision:
                self._bind()
            self._has_begun = not self.layout.is_choosy or bool(len(self._all_fitting()))
        return self._has_begun or bool(self.contents.pool.misfits)

    def _bind(self) -> None:
        pool = self.contents.pool
        self.reader, self._revision = self.reader_over(pool, self.sources()), pool.revision

    def _all_fitting(self) -> np.ndarray:
        ring = self.contents.ring
        return np.flatnonzero(self.layout.fits(self.reader, *ring.read(np.arange(len(ring)))))

    def _fitting(self, count: int) -> np.ndarray:
        """Slots whose windows fit. Others are drawn and left out, until it is cheaper to look at every slot."""
        ring, priorities = self.contents.ring, self.contents.priorities
        slots, tries = np.zeros(0, np.int64), count + count // 2 + 8
        while len(slots) < count and tries < len(ring):
            if priorities:
                drawn = priorities.draw(self._key, self._drawn, tries, 0.0)[0]
                self._drawn += tries
            else:
                drawn = self.uniform(len(ring), tries)
            kept = drawn[self.layout.fits(self.reader, *ring.read(drawn))]
            slots, tries = np.append(slots, kept) if len(slots) else kept, 4 * tries
        if (more := count - len(slots)) <= 0:
            return slots[:count]
        if not len(among := self._all_fitting()):
            raise self.layout.none_fits()
        if not priorities:
            return np.append(slots, among[self.uniform(len(among), more)])
        self._drawn += more
        return np.append(slots, priorities.draw_among(among, self._key, self._drawn - more, more))

    def reader_over(self, episodes: EpisodeSet, fields: dict[str, str] | None) -> Reader:
        return self.reader.over(episodes, fields, *self._images)

    def sources(self) -> dict[str, str]:
        """The stored names to read, by their name in the batch."""
        chosen = self._chosen()
        return chosen | {flag: flag for flag in self.layout.flags if flag not in chosen}

    def _chosen(self) -> dict[str, str]:
        """Transitions have them in the store's order."""
        pool = self.contents.pool
        if self.fields is None:
            return {name: name for name, column in pool.columns.items() if not column.spec.is_document}
        sources = names.renamed(self.fields, readable(pool))
        if isinstance(self.reader, TransitionReader):
            order = [*pool.columns, *FLAGS]
            return dict(sorted(sources.items(), key=lambda source: order.index(source[1])))
        return sources
