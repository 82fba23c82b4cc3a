"""Which columns of a log make up the reward.

TRL logs a column for each reward function, among any others that the user logs, and not their weights. But within a
group its `advantage` rises in proportion to the true reward, so a sum can be checked against that.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollstore.formats.progress import ANEW
from rollstore.schema.errors import InputError, number
from rollstore.schema.spelling import either

Weights = dict[str, float]
_ROUNDING = 2e-3  # how far an advantage may be off, as a share of its group's largest
_MAX_SUBSETS = 300  # of one size


class Total(NamedTuple):
    """How `total_reward` is made. remark: what the summary adds to the formula."""

    weights: Weights
    remark: str = ""

    def of(self, row: Mapping[str, Any]) -> float | None:
        """As in TRL, a reward that is missing or NaN counts for nothing, unless all are."""
        values = {name: row[name] for name in self.weights if row.get(name) is not None}
        for name, value in values.items():
            if not isinstance(value, int | float) or (isinstance(value, int) and abs(value) > 2**53):
                raise InputError(f"field {name!r}: expected a reward, got {value!r:.40}")
        terms = [self.weights[name] * value for name, value in values.items() if not math.isnan(value)]
        return sum(terms) if terms else None

    @property
    def note(self) -> str:
        terms = [name if weight == 1 else f"{weight:g} * {name}" for name, weight in self.weights.items()]
        return f"episode's total_reward is {' + '.join(terms) or 'NULL'}{self.remark}"


def checked_weights(given: Mapping[str, float] | Iterable[str]) -> Weights:
    """The user's choice. A bare name has the weight 1."""
    if not isinstance(given, Mapping) and isinstance(given, Iterable):
        given = {str(name): 1.0 for name in ([given] if isinstance(given, str) else given)}
    if not isinstance(given, Mapping) or not given:
        raise InputError(f"rewards takes the names of columns, or a dict of their weights, got {given!r}")
    return {name: float(number(f"the weight of {name!r}", weight, -math.inf)) for name, weight in given.items()}


class Scores(NamedTuple):
    """A log's rows. columns: float64, with NaN where there is no value. groups: a number for each row."""

    columns: Mapping[str, np.ndarray]
    advantages: np.ndarray
    groups: np.ndarray

    def _scored(self, weights: Weights) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The values `[rows, weights]`, advantages and groups of the rows that have a score."""
        values = np.stack([self.columns[name] for name in weights], 1)
        rows = np.isfinite(self.advantages) & ~np.isnan(values).all(1) & ~np.isinf(values).any(1)
        return np.nan_to_num(values[rows]), self.advantages[rows], np.unique(self.groups[rows], return_inverse=True)[1]

    def ranks_alike(self, weights: Weights) -> bool:
        """Whether, in every group, a higher total has a higher advantage and equal totals have equal ones."""
        values, advantages, groups = self._scored(weights)
        totals = values @ list(weights.values())
        order = np.lexsort((advantages, totals, groups))
        totals, advantages, is_pair = totals[order], advantages[order], np.diff(groups[order]) == 0
        is_tie = np.diff(totals) <= 1e-6 * abs(totals[1:])  # TRL sums in float32.
        rises = np.diff(advantages)
        return bool(np.where(is_tie, abs(rises) <= _ROUNDING, rises > 0)[is_pair].all())

    def explains(self, weights: Weights) -> bool:
        """Whether the advantages are also in proportion to the totals."""
        values, advantages, groups = self._scored(weights)
        totals, advantages = _centred(values @ list(weights.values()), groups), _centred(advantages, groups)
        errors = np.bincount(groups, _unexplained(advantages, totals, groups) ** 2)
        return bool((errors <= _ROUNDING**2 * (np.bincount(groups, advantages**2) + 1)).all()) and self.ranks_alike(
            weights
        )

    def fitted(self) -> Weights | None:
        """The weights that explain the advantages, if only one set does. The largest is taken to be 1."""
        values, advantages, groups = self._scored(dict.fromkeys(self.columns, 1.0))
        centred = {name: _centred(column, groups) for name, column in zip(self.columns, values.T, strict=True)}
        sizes = {name: size for name, column in centred.items() if (size := np.linalg.norm(column)) > 1e-9}
        if not 0 < len(sizes) <= len(groups):
            return None
        advantages = _centred(advantages, groups)
        errors = np.stack([_unexplained(centred[name] / sizes[name], advantages, groups) for name in sizes], 1)
        _, spreads, directions = np.linalg.svd(errors, full_matrices=False)
        if (spreads < _ROUNDING).sum() != 1:
            return None
        found = np.where(abs(directions[-1]) < 1e-4, 0, directions[-1]) / list(sizes.values())
        for scale in (abs(found).max(), -abs(found).max()):
            weights = {name: float(f"{each / scale:.4g}") for name, each in zip(sizes, found, strict=True) if each}
            if self.explains(weights):
                return weights
        return None

    def regrouped(self) -> Iterator["Scores"]:
        """As they are, and then in smaller groups, since TRL may have sampled one prompt for several in a step."""
        yield self
        common = np.gcd.reduce(np.diff(np.flatnonzero(np.diff(self.groups, prepend=-1, append=-1))))
        for size in range(common, 1, -1):
            if common % size == 0 and size < np.bincount(self.groups).max():
                blocks = self.advantages.reshape(-1, size)
                if (abs(blocks.sum(1)) <= _ROUNDING * abs(blocks).sum(1)).all():
                    yield self._replace(groups=np.arange(len(self.groups)) // size)


def _centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return values - (np.bincount(groups, values) / np.bincount(groups))[groups]


def _unexplained(values: np.ndarray, by: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """What is left of centred values once each group's best multiple of `by` is taken away."""
    squares = np.bincount(groups, by**2)
    return values - by * (np.bincount(groups, values * by) / np.where(squares > 1e-20, squares, np.inf))[groups]


def given_total(weights: Weights, scores: Scores) -> Total:
    is_alike = any(each.ranks_alike(weights) for each in scores.regrouped())
    return Total(weights, "" if is_alike else ", as asked, though advantage ranks some groups otherwise")


def inferred_total(scores: Scores) -> Total:
    """The plainest sum that `advantage` bears out, or none."""
    names = list(scores.columns)
    if not names:
        return Total({}, f", since the log has no column of floats; {_advice()}")
    everything = dict.fromkeys(names, 1.0)
    usual = [{"reward": 1.0}, everything] if "reward" in names else [everything]
    if not np.isfinite(scores.advantages).any():
        return Total(usual[0], f", with no advantage to check it against; {_advice()}")
    for grouped in scores.regrouped():
        if weights := next(filter(grouped.explains, usual), None):
            return Total(weights)
        if weights := _largest_subset(grouped):
            others = ", ".join(name for name in names if name not in weights)
            return Total(weights, f", since advantage does not follow {others}; {_advice()}")
        if weights := grouped.fitted():
            return Total(weights, f", fitted to advantage, which does not tell their scale; {_advice()}")
    if weights := next(filter(scores.ranks_alike, usual), None):
        return Total(weights, f", which ranks as advantage does but is not in proportion to it; {_advice()}")
    return Total({}, f", since advantage bears out no single sum of {', '.join(names)}; {_advice()}")


def _largest_subset(scores: Scores) -> Weights | None:
    """The most columns whose plain sum explains the advantages, unless as many others do too."""
    for size in range(len(scores.columns) - 1, 0, -1):
        if math.comb(len(scores.columns), size) <= _MAX_SUBSETS:
            subsets = (dict.fromkeys(names, 1.0) for names in itertools.combinations(scores.columns, size))
            if found := list(filter(scores.explains, subsets)):
                return found[0] if len(found) == 1 else None
    return None


def _advice() -> str:
    return either("rewards={NAME: WEIGHT}", "--reward NAME=WEIGHT") + f" chooses the columns{ANEW}"
