"""Groups of episodes, such as the rollouts of one prompt: labelling and splitting them."""

import hashlib
import re

import numpy as np

from rollstore.read.columns import Column
from rollstore.schema.errors import InputError
from rollstore.schema.field import TEXT, Spec
from rollstore.schema.layout import ramps, starts_of


def attribute(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """An attribute's value in every episode, and whether it is there."""
    if not column.spec.is_scalar:
        raise InputError(f"expected one plain value an episode, but {column.spec.name!r} is {column.spec.describe()}")
    present = column.counts >= 0
    return column.at(np.arange(len(present)), np.where(present, 0, -1)), present


def labels(column: Column) -> np.ndarray:
    """Each episode's group, numbered in order of first appearance. One without a value is a group of its own."""
    return labelled(column.spec.name, *attribute(column))


def labelled(name: str, values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """As `labels`, from the values themselves."""
    if not present.any():
        raise InputError(f"cannot group by {name!r}: no selected episode has it")
    leaders = np.arange(len(present))
    _, first, which = np.unique(values[present], return_index=True, return_inverse=True)
    leaders[present] = leaders[present][first][which]
    return np.unique(leaders, return_inverse=True)[1]


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64. Splits must stay the same in every release, so this cannot change."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def as_given(spec: Spec, group: int | str) -> int | str:
    """A numbered group stays one after a named group has turned the column into text."""
    is_number = spec.widened_from and isinstance(group, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,18}", group)
    return int(group) if is_number and abs(int(group)) < 2**63 else group


def _key(group: int | str) -> int:
    return ~group % 2**64 if isinstance(group, int) else int.from_bytes(hashlib.sha256(group.encode()).digest()[:8])


def lots(ids: np.ndarray, groups: Column, seed: int) -> np.ndarray:
    """A number in [0, 1) for each episode that depends only on the seed and on its group, or else its id."""
    values, grouped = attribute(groups)
    keys = ids.astype(np.uint64)
    if groups.spec.codec == TEXT:
        keys[grouped] = [_key(as_given(groups.spec, text)) for text in values[grouped]]
    else:
        keys[grouped] = ~values[grouped].astype(np.uint64)
    return (_mix(_mix(keys) ^ _mix(np.array([seed % 2**64], np.uint64))) >> np.uint64(11)) / 2.0**53


def exact_share(lots: np.ndarray, fraction: float) -> np.ndarray:
    """Which episodes make up a fraction most nearly. Those with equal lots are a group, and the lowest come first."""
    _, labels, sizes = np.unique(lots, return_inverse=True, return_counts=True)
    wanted = round(fraction * len(lots))
    if len(sizes) < 2 or fraction in (0, 1):
        return np.full(len(lots), 2 * wanted >= len(lots))
    edges, wanted = starts_of(sizes), min(max(wanted, 1), len(lots) - 1)
    cut = int(np.abs(edges[1:-1] - wanted).argmin()) + 1
    is_first = np.arange(len(sizes)) < cut
    is_first[_crossing(sizes, cut, wanted)] ^= True
    return is_first[labels]


def _crossing(sizes: np.ndarray, cut: int, wanted: int) -> list[int]:
    """The groups that change sides to bring those before `cut` nearest to `wanted` episodes, leaving some on each side.

    This is the subset sum. It tries groups near the cut first, and one of each size before a second, so it ends soon.
    """
    total, start = int(sizes.sum()), int(sizes[:cut].sum())
    changes = np.where(np.arange(len(sizes)) < cut, -sizes, sizes)
    order = np.lexsort((np.abs(np.arange(len(sizes)) - cut + 0.5), changes))
    ranks = ramps(np.unique(changes, return_counts=True)[1])
    # The best answer never needs more moves than twice the largest size.
    candidates = order[ranks.argsort(kind="stable")][: (ranks < 2 * sizes.max()).sum()]
    unit = int(np.gcd.reduce(sizes))
    least = np.abs(np.arange(unit, total, unit) - wanted).min()
    # For each size that the first side can have, the group whose move was the last on the way there.
    reached_by = np.full(total + 1, -1)
    reached_by[start], best = len(sizes), start
    for group in candidates.tolist():
        if abs(best - wanted) == least:
            break
        new = np.flatnonzero(reached_by >= 0) + changes[group]
        new = new[reached_by[new] < 0]
        reached_by[new] = group
        options = np.append(best, new[(new > 0) & (new < total)])
        best = int(options[np.abs(options - wanted).argmin()])
    moved = []
    while best != start:
        moved.append(int(reached_by[best]))
        best -= int(changes[moved[-1]])
    return moved


def members(labels: np.ndarray) -> list[np.ndarray]:
    """The positions of each group's episodes."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
