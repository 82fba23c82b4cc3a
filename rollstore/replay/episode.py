"""An episode that a buffer is given step by step."""

from collections import deque
from typing import Any

import numpy as np

from rollstore.replay import attributes as attributed
from rollstore.schema.field import BUILTIN
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.catalog import Values
from rollstore.write.registration import register
from rollstore.write.sink import Sink
from rollstore.write.tracks import Leaves

_FLAGS = {
    (name, value): Values(BUILTIN[name], np.array([value]))
    for name in ("terminated", "truncated")
    for value in (False, True)
}


class LiveEpisode(EpisodeBuilder):
    """It is drawn from memory until it is committed. `pushed` of its steps are in the ring."""

    stays_in_memory = True

    def __init__(self, sink: Sink, ended: "deque[LiveEpisode]") -> None:
        super().__init__(sink)
        self._queue = ended
        self.row, self.pushed = -1, 0
        self.follows: int | None = None  # the id of its environment's episode before it
        self.columns_shown = 0  # how many of its leaves the pool has been told of
        self.terminated = self.awaits_reset = False
        self.was_cut = False  # by `max_length`, so that its environment goes on
        self.attributes: dict[str, Any] = {}  # the numbers and texts, as they were last given
        self.described: dict[str, Values] = {}  # all attributes that were given, as they count
        self._attribute_leaves: Leaves = {}
        self.is_settled = False  # whether it is open, and each field of its steps has its column in the store

    def accepted(self, id: int, job: int) -> None:
        super().accepted(id, job)
        self.is_settled = False
        self._queue.append(self)

    @property
    def may_go_on(self) -> bool:
        """Whether its environment's next step depends on it."""
        return self.is_open or self.awaits_reset or self.was_cut

    def set_attributes(self, attributes: dict[str, Any], before_cut: "LiveEpisode | None") -> None:
        """before_cut: the episode that this one goes on from. Its attributes hold until others are given."""
        if before_cut:
            self.whole = {name: each for name, each in before_cut.described.items() if name not in attributes}
        self.set({}, attributes)
        self.attributes = attributed.remembered(self.attributes | attributes)
        self.described, self._attribute_leaves = self.whole, attributed.as_leaves(self._catalog, self.whole)

    def conform_attributes(self) -> None:
        """A column may have turned into text since they were given."""
        known = self._catalog.known
        if any(known.get(name, each.spec).codec != each.spec.codec for name, each in self.described.items()):
            register(self._catalog, described := dict(self.described))
            self.described, self._attribute_leaves = described, attributed.as_leaves(self._catalog, described)

    def drawable(self) -> Leaves:
        """Its leaves, and those of its attributes."""
        return self.leaves() | self._attribute_leaves if self._attribute_leaves else self.leaves()

    def _complete(self, final_observation: Any, attributes: dict[str, Any]) -> None:
        """Its attributes at the end are only the two flags, which need none of the checks of `set`."""
        self.whole = self.whole | {name: _FLAGS[name, value] for name, value in attributes.items()}

    def settle(self) -> None:
        self.is_settled = self.tracks.keys() <= self.leaves().keys()
