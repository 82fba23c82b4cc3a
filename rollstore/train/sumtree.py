"""`SumTree`: drawing in proportion to values that keep changing."""

from typing import Any

import numpy as np

from rollstore.read.addresses import prefetch_to_l2
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.layout import starts_of
from rollstore.schema.values import as_array

FAN = 8  # a node's children fill one cache line
LARGEST = 1e290  # so that no sum overflows


@kernel
def set_leaves(nodes: np.ndarray, levels: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    """Every sum above is added up afresh, never adjusted, so rounding errors cannot pile up. Index -1 is skipped."""
    for i in range(len(indices)):
        if indices[i] >= 0:
            nodes[indices[i]] = values[i]
    for level in range(1, len(levels)):
        previous, count = -1, (levels[level] - levels[level - 1]) // FAN
        is_all = count <= len(indices)  # Near the root, the same few nodes would be added up again and again.
        for i in range(count if is_all else len(indices)):
            node = i if is_all else indices[i] >> (3 * level)
            if node >= 0 and node != previous:
                at = np.uint64(levels[level - 1] + node * FAN)
                total = 0.0
                for child in range(FAN):
                    total += nodes[at + np.uint64(child)]
                nodes[levels[level] + node] = total
                previous = node


@kernel
def _descend(nodes: np.ndarray, levels: np.ndarray, masses: np.ndarray, found: np.ndarray, sums: np.ndarray) -> None:
    """A level at a time for the whole batch, so that cache misses overlap.

    sums: zeros, for the running sums of a node's children. Picking one by its place takes no branch to mispredict.
    """
    for i in range(len(found)):
        found[i] = 0
    for level in range(len(levels) - 2, -1, -1):
        below = np.int64(nodes.ctypes.data) + 8 * levels[max(level - 1, 0)]
        for i in range(len(found)):
            at = np.uint64(levels[level] + found[i] * FAN)
            mass, running, chosen = masses[i], 0.0, 0
            for child in range(FAN - 1):
                running += nodes[at + np.uint64(child)]
                sums[child + 1] = running
                chosen += running <= mass
            before = sums[np.uint64(chosen)]
            while nodes[at + np.uint64(chosen)] == 0 and chosen:  # rounding overshot the last value that counts
                chosen -= 1
                before = -np.inf
            masses[i] = mass - before
            found[i] = found[i] * FAN + chosen
            if level:  # Its children arrive while the rest of the batch takes this level.
                prefetch_to_l2(below + 8 * FAN * found[i])


def as_numbers(name: str, given: Any, dtype: type) -> np.ndarray:
    """An array, a list or a tensor on any device as a contiguous array."""
    try:
        array = given if type(given) is np.ndarray and given.dtype.kind in "iuf" else as_array(given)[0]
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if dtype is np.int64 and array.dtype.kind not in "iu" and array.size:
        raise InputError(f"{name} must be integers, got {array.dtype.name}")
    return np.ascontiguousarray(array, dtype)


class Tree:
    """The sums of every level in one array, the leaves first. levels: where each begins."""

    def __init__(self, values: np.ndarray) -> None:
        count, rows = len(values), list[np.ndarray]()
        while not rows or len(values) > 1:
            rows.append(np.pad(values, (0, -len(values) % FAN)))
            values = np.add.reduce([rows[-1][child::FAN] for child in range(FAN)])  # in the kernel's order
        self.count, self.levels = count, starts_of(np.array([len(row) for row in rows]))
        room = np.empty(self.levels[-1] + 1 + FAN)
        to_cache_line = -room.ctypes.data % 64 // 8
        self.nodes = room[to_cache_line:][: self.levels[-1] + 1]
        np.concatenate([*rows, values], out=self.nodes)

    def update(self, indices: np.ndarray, values: np.ndarray) -> None:
        if (wrong := values[~((values >= 0) & (values <= LARGEST))]).size:
            raise InputError(f"values must be from 0 to {LARGEST:g}, got {wrong[0]}")
        set_leaves(self.nodes, self.levels, indices, values)

    def find(self, masses: np.ndarray) -> np.ndarray:
        """The leaf at which the running sum passes each mass. It uses up `masses`."""
        found = np.empty(len(masses), np.int64)
        _descend(self.nodes, self.levels, masses, found, np.zeros(FAN))
        return found


class SumTree:
    """Values and their running sums, for drawing in proportion to them. `tree[indices]` reads values.

    Args:
        capacity: How many values it holds. They start at 0.

    Attributes:
        total: The sum of all values.
    """

    def __init__(self, capacity: int) -> None:
        self._tree = Tree(np.zeros(whole_number("capacity", capacity, 1)))

    def __len__(self) -> int:
        return self._tree.count

    @property
    def total(self) -> float:
        return float(self._tree.nodes[-1])

    def __getitem__(self, indices: Any) -> Any:
        return self._tree.nodes[: len(self)][indices].copy()

    def grow(self, capacity: int) -> None:
        """Make room for more values, which start at 0.

        Args:
            capacity: How many values it holds from now on, at least as many as before.
        """
        more = whole_number("capacity", capacity, len(self)) - len(self)
        self._tree = Tree(np.pad(self[:], (0, more)))

    def update(self, indices: Any, values: Any) -> None:
        """Set values, all or none.

        Args:
            indices: An array of places. Of a repeated one, the last counts.
            values: A finite number of at least 0 for each.
        """
        indices, values = as_numbers("indices", indices, np.int64), as_numbers("values", values, np.float64)
        if indices.ndim != 1 or indices.shape != values.shape:
            raise InputError(f"expected one value for each index, got shapes {indices.shape} and {values.shape}")
        if (wrong := indices[(indices < 0) | (indices >= len(self))]).size:
            raise InputError(f"there is no index {wrong[0]} in a tree of {len(self)}")
        self._tree.update(indices, values)

    def find(self, masses: Any) -> np.ndarray:
        """For each mass, find the index at which the running sum passes it. That is never one that holds 0.

        `tree.find(rng.random(256) * tree.total)` draws in proportion to the values.

        Args:
            masses: An array of numbers from 0 to `total`.
        """
        masses = as_numbers("masses", masses, np.float64)
        if not self.total:
            raise InputError("cannot draw: every value is 0")
        if (wrong := masses[~((masses >= 0) & (masses <= self.total))]).size:
            raise InputError(f"masses must be from 0 to the total, {self.total}, got {wrong[0]}")
        return self._tree.find(masses.flatten()).reshape(masses.shape)

    def __repr__(self) -> str:
        return f"SumTree({len(self):,} values, total {self.total:g})"
