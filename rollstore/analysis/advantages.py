"""GRPO's advantages: the score of each episode, or of each step, against those of its group."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rollstore.read import groups
from rollstore.read.columns import HERE
from rollstore.read.selection import Selection
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import STEP
from rollstore.schema.layout import ramps, starts_of


class Values(NamedTuple):
    """What a name or an expression comes to, for each episode or for each step of each."""

    values: np.ndarray
    present: np.ndarray
    is_per_step: bool


# From SQL to its values. The flag says to take an expression by steps where it could be meant either way.
Evaluate = Callable[[str, bool], Values]


def advantages(
    selection: Selection, score: str, by: str | Sequence[str], evaluate: Evaluate, scale: bool, ddof: int, eps: float
) -> list[float] | list[np.ndarray]:
    if not isinstance(score, str) or not score.strip():
        raise InputError(f"score is a name or an SQL expression, got {score!r}")
    keys = list(by) if isinstance(by, Sequence) and not isinstance(by, str) else [by]
    if not keys or not all(isinstance(key, str) and key.strip() for key in keys):
        raise InputError(f"by is a name or an SQL expression, or a list of one or more, got {by!r}")
    if not len(selection):
        return []
    selection.check()
    terms = _terms(selection, [score, *map(str, keys)], evaluate)
    is_per_step = any(term.is_per_step for term in terms.values())
    owners = np.repeat(np.arange(len(selection)), selection.lengths if is_per_step else 1)
    rows = {text: slice(None) if term.is_per_step else owners for text, term in terms.items()}
    scores = _scores(score, terms[score])[rows[score]]
    if is_per_step and selection.steps:
        scores[~selection.steps.hold(owners, ramps(selection.lengths))] = np.nan
    if (infinite := selection.ids[owners[np.isinf(scores)]]).size:
        raise InputError(f"episode {infinite[0]} has an infinite {score}")
    labels = np.zeros(len(owners), np.int64)
    for key in map(str, keys) if len(owners) else ():
        own = groups.labelled(key, terms[key].values, terms[key].present)[rows[key]]
        labels = np.unique(labels * (own.max() + 1) + own, return_inverse=True)[1]
    result, scored = np.zeros(len(scores)), ~np.isnan(scores)
    if len(scores) and not scored.any():
        warnings.warn(
            f"no selected {'step' if is_per_step else 'episode'} has a value of {score!r}, so every advantage is 0; "
            "if the scores have another name, give it as score=",
            stacklevel=3,
        )
    result[scored] = _against_groups(scores[scored], labels[scored], scale, ddof, eps)
    return np.split(result, starts_of(selection.lengths)[1:-1]) if is_per_step else result.tolist()


def _terms(selection: Selection, texts: list[str], evaluate: Evaluate) -> dict[str, Values]:
    """Once one of them goes by steps, so does every expression that can."""
    terms = {text: found for text in texts if (found := _named(selection, text))}
    expressions = [text for text in texts if text not in terms]
    if not any(term.is_per_step for term in terms.values()):
        terms |= {text: evaluate(text, False) for text in expressions}
    if any(term.is_per_step for term in terms.values()):
        terms |= {text: evaluate(text, True) for text in expressions if not (text in terms and terms[text].is_per_step)}
    return terms


def _named(selection: Selection, name: str) -> Values | None:
    """A column needs no SQL, and its name no quotes."""
    if name == STEP:
        steps = ramps(selection.lengths)
        return Values(steps, np.ones(len(steps), bool), True)
    if names.clean(name) not in selection.specs:
        return None
    column = selection.column(name)
    if not (spec := column.spec).is_timed:
        return Values(*groups.attribute(column), False)
    if spec.shape or spec.ragged or spec.is_image:
        raise InputError(f"expected one plain value a step, but {spec.name!r} is {spec.describe()}")
    owners = np.repeat(np.arange(len(selection)), selection.lengths)
    values, present = column.window(owners, ramps(selection.lengths), HERE)
    column.check()
    return Values(values[:, 0], present[:, 0], True)


def _scores(score: str, term: Values) -> np.ndarray:
    """NaN stands for none."""
    if term.values.dtype == object:
        raise InputError(f"the score {score!r} must be a number, but it is text")
    return np.where(term.present, term.values.astype(np.float64), np.nan)


def _against_groups(scores: np.ndarray, labels: np.ndarray, scale: bool, ddof: int, eps: float) -> np.ndarray:
    _, first, labels = np.unique(labels, return_index=True, return_inverse=True)
    sizes = np.bincount(labels)
    # Subtracting the group's first score makes equal scores exactly 0, which subtracting their mean would not.
    shifted = scores - scores[first][labels]
    centred = shifted - (np.bincount(labels, shifted) / sizes)[labels]
    if not scale:
        return centred
    spread = np.sqrt(np.bincount(labels, centred**2) / np.maximum(sizes - ddof, 1))[labels] + eps
    return np.divide(centred, spread, out=np.zeros_like(centred), where=spread > 0)
