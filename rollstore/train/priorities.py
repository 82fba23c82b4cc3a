"""Raw priorities and the tree that draws from them. The sampler and the replay buffer share this."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore.read.addresses import prefetch_to_l2
from rollstore.read.columns import HERE, Column
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError, number
from rollstore.schema.field import RAW
from rollstore.schema.layout import starts_of
from rollstore.train.items import as_keys
from rollstore.train.reader import from_tensor
from rollstore.train.rng import fill_uniform, key_of
from rollstore.train.sumtree import LARGEST, Tree, as_numbers, set_leaves


@kernel
def _weigh(nodes: np.ndarray, slots: np.ndarray, beta: float, weights: np.ndarray) -> None:
    least = np.inf
    for slot in slots:
        least = min(least, nodes[slot])
    for i in range(len(slots)):
        weights[i] = np.float32(least / nodes[slots[i]]) ** np.float32(beta)


@kernel
def _record(
    slots: np.ndarray,
    values: np.ndarray,
    alpha: float,
    eps: float,
    raw: np.ndarray,
    unsaved: np.ndarray,
    out: np.ndarray,
) -> float:
    """Returns the largest magnitude, or -1 minus the place of a value that is refused, with nothing changed."""
    for i in range(len(slots)):
        prefetch_to_l2(np.int64(raw.ctypes.data) + 8 * slots[i])  # They arrive while the powers are taken.
        prefetch_to_l2(np.int64(unsaved.ctypes.data) + slots[i])
        out[i] = (abs(values[i]) + eps) ** alpha
        if not (abs(values[i]) < np.inf and out[i] <= LARGEST):
            return -1.0 - i
    largest = 0.0
    for i in range(len(slots)):
        if slots[i] >= 0:
            raw[slots[i]], unsaved[slots[i]] = abs(values[i]), True
            largest = max(largest, abs(values[i]))
    return largest


def as_update(keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
    keys, values = as_keys(from_tensor(keys)), as_numbers("priorities", from_tensor(priorities), np.float64)
    if values.size != len(keys) or len(values) != len(keys):
        raise InputError(f"expected one priority for each of {len(keys)} keys, got shape {values.shape}")
    return keys, values.reshape(-1)


def stored_priorities(column: Column, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """What an annotation or recorded column holds at these places, and NaN where it has nothing."""
    spec = column.spec
    if spec.codec != RAW or spec.shape or spec.ragged or not (spec.is_scalar or spec.is_timed):
        raise InputError(f"priorities are one number an episode or a step, but {spec.name!r} is {spec.describe()}")
    values, mask = column.window(episodes, steps, HERE)
    return np.where(mask[:, 0], np.abs(values[:, 0].astype(np.float64)), np.nan)


class Priorities:
    """raw: each slot's priority, NaN until it gets one. unsaved: which have changed since they were stored."""

    def __init__(self, capacity: int, alpha: float, eps: float) -> None:
        self._alpha, self._eps = number("alpha", alpha), number("eps", eps)
        self.raw, self.unsaved = np.full(capacity, np.nan), np.zeros(capacity, bool)
        self.tree = Tree(np.zeros(capacity))
        self.largest = -1.0  # none yet

    @property
    def default(self) -> float:
        """What an item without a priority is drawn at."""
        return self.largest if self.largest > 0 else 1.0

    def admit(self, slots: np.ndarray, raw: np.ndarray) -> None:
        """Make slots drawable, at their stored priorities or else the default."""
        if np.isinf(raw).any():
            raise InputError("a stored priority is infinite; replace it with store.annotate")
        self.largest = float(np.fmax.reduce(raw, initial=self.largest))
        self.raw[slots], self.unsaved[slots] = raw, False
        self.tree.update(slots, (np.where(np.isnan(raw), self.default, raw) + self._eps) ** self._alpha)

    def admit_unseen(self, slots: np.ndarray) -> None:
        self.raw[slots], self.unsaved[slots] = np.nan, False
        powered = np.full(len(slots), (self.default + self._eps) ** self._alpha)
        set_leaves(self.tree.nodes, self.tree.levels, slots, powered)

    def rearrange(self, kept: np.ndarray) -> None:
        """Move the slots `kept` to the front, and empty the rest."""
        powered, count = self.tree.nodes[kept], len(kept)
        self.raw[:count], self.unsaved[:count] = self.raw[kept], self.unsaved[kept]
        self.raw[count:], self.unsaved[count:] = np.nan, False
        self.tree = Tree(np.zeros(self.tree.count))
        self.tree.update(np.arange(count), powered)

    def update(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Slot -1 is skipped."""
        powered = np.empty(len(slots))
        largest = _record(slots, values, self._alpha, self._eps, self.raw, self.unsaved, powered)
        if largest < 0:
            at = int(-1 - largest)
            raise InputError(f"priorities must be finite, got {values[at]} at position {at}; none was changed")
        self.largest = max(self.largest, largest)
        set_leaves(self.tree.nodes, self.tree.levels, slots, powered)

    def total(self) -> float:
        if not (total := float(self.tree.nodes[-1])):
            raise InputError("cannot draw: every priority is 0, and so is eps")
        return total

    def draw(self, key: int, position: int, count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """Slots, and their importance weights over the largest among them."""
        masses = np.empty(count)
        fill_uniform(key, position, self.total(), masses)
        slots = self.tree.find(masses)
        return slots, self.weights(slots, beta)

    def draw_among(self, among: np.ndarray, key: int, position: int, count: int) -> np.ndarray:
        """As the slots of `draw`, if all others had no priority."""
        tree, masses = Tree(self.tree.nodes[among]), np.empty(count)
        if not tree.nodes[-1]:
            raise InputError("cannot draw: every window that fits has priority 0, and so is eps")
        fill_uniform(key, position, float(tree.nodes[-1]), masses)
        return among[tree.find(masses)]

    def weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        weights = np.empty(len(slots), np.float32)
        _weigh(self.tree.nodes, slots, beta, weights)
        return weights


class PartPriorities:
    """Priorities for each part of a mixture, with their slots end to end.

    A part is drawn by its share, and an item of it by its priority, so the mix holds whatever the scale of the errors.
    """

    def __init__(self, sizes: Sequence[int], shares: Sequence[int], alpha: float, eps: float) -> None:
        self.starts, self._bounds = starts_of(np.array(sizes)), np.cumsum(shares)
        self.parts = [Priorities(size, alpha, eps) for size in sizes]
        self.raw, self.unsaved = np.full(sum(sizes), np.nan), np.zeros(sum(sizes), bool)
        self._lend()

    def _lend(self) -> None:
        """A sampler's state refers to one array of each kind, so the parts work on views of it."""
        for part, start, stop in zip(self.parts, self.starts, self.starts[1:], strict=False):
            part.raw, part.unsaved = self.raw[start:stop], self.unsaved[start:stop]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lend()

    def update(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Slot -1 is skipped."""
        if len(self.parts) == 1:
            return self.parts[0].update(slots, values)
        self.parts[0].update(np.full(len(slots), -1), values)  # It refuses a wrong value before any part has changed.
        numbers = np.searchsorted(self.starts, slots, "right") - 1
        for at in np.unique(numbers[numbers >= 0]).tolist():
            rows = (numbers == at).nonzero()[0]
            self.parts[at].update(slots[rows] - self.starts[at], values[rows])

    def draw(self, key: int, position: int, count: int, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """The mixture's indices, and importance weights that undo the priorities and keep the mix."""
        if len(self.parts) == 1:
            return self.parts[0].draw(key, position, count, beta)
        places, fractions = np.empty(count, np.int64), np.empty(count)
        fill_uniform(key_of(key), position, float(self._bounds[-1]), places)
        fill_uniform(key, position, 1.0, fractions)
        numbers = np.searchsorted(self._bounds[:-1], places, "right")
        indices, favour = np.empty(count, np.int64), np.empty(count)
        for at in np.bincount(numbers).nonzero()[0].tolist():
            rows, tree = (numbers == at).nonzero()[0], self.parts[at].tree
            total = self.parts[at].total()
            slots = tree.find(fractions[rows] * total)
            indices[rows] = slots + (self._bounds[at - 1] if at else 0)
            favour[rows] = tree.nodes[slots] / total * tree.count
        return indices, ((favour.min() / favour) ** beta).astype(np.float32)
