"""GRPO's advantages: each episode's score against those of its group."""

import numpy as np

from rollstore.read import groups
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError


def advantages(selection: Selection, score: str, by: str, scale: bool, ddof: int, eps: float) -> np.ndarray:
    values, present = groups.attribute(selection.column(score))
    selection.check()
    if values.dtype == object:
        raise InputError(f"the score {score!r} must be a number, but it is text")
    scores = np.where(present, values.astype(np.float64), np.nan)
    if (infinite := selection.ids[np.isinf(scores)]).size:
        raise InputError(f"episode {infinite[0]} has an infinite {score}")
    result, scored = np.zeros(len(scores)), ~np.isnan(scores)
    labels = groups.labels(selection.column(by))[scored]
    _, first, labels = np.unique(labels, return_index=True, return_inverse=True)
    sizes = np.bincount(labels)
    # Subtracting the group's first score makes equal scores exactly 0, which subtracting their mean would not.
    shifted = scores[scored] - scores[scored][first][labels]
    centred = shifted - (np.bincount(labels, shifted) / sizes)[labels]
    if scale:
        spread = np.sqrt(np.bincount(labels, centred**2) / np.maximum(sizes - ddof, 1))[labels] + eps
        centred = np.divide(centred, spread, out=np.zeros_like(centred), where=spread > 0)
    result[scored] = centred
    return result
