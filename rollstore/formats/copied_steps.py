"""Whether an episode's earlier copy has the same steps. A trim keeps the key, so either may have other steps by now."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollstore.formats.progress import Progress
from rollstore.read.loading import load
from rollstore.schema.field import EPISODE, RAW, Spec
from rollstore.storage.index import Index
from rollstore.storage.trims import FOLLOWING
from rollstore.storage.version import Version


class CopiedSteps:
    """ids: the copy of each of a source's episodes, or -1. lengths, specs, value: the source's, by position."""

    def __init__(
        self,
        target: Version,
        ids: np.ndarray,
        lengths: np.ndarray,
        specs: Mapping[str, Spec],
        value: Callable[[str, int], Any],
        has_trims: bool,
    ) -> None:
        self._target, self._ids, self._lengths, self._value = target.recorded(), ids, lengths, value
        # Two ranges of one length are told apart by their numbers.
        compared = specs.values() if has_trims or target.has_trims else ()
        self._names = [spec.name for spec in compared if spec.is_timed and spec.codec == RAW and not spec.ragged]
        self._differs, self._is_known = np.zeros(len(ids), bool), np.zeros(len(ids), bool)

    def fitting(self, spec: Spec, wanted: np.ndarray, progress: Progress) -> np.ndarray:
        """Of the episodes whose annotation is `wanted`, those whose copy it holds for."""
        if spec.axis == EPISODE and spec.name not in FOLLOWING:
            return wanted
        if len(new := np.flatnonzero(wanted & ~self._is_known)):
            self._compare(new[np.argsort(self._ids[new])])
        note = f"episode is trimmed otherwise than its earlier copy, so its annotation {spec.name!r} was left out"
        progress.note(note, (wanted & self._differs).sum())
        return wanted & ~self._differs

    def _compare(self, positions: np.ndarray) -> None:
        ids = self._ids[positions]
        copies = load(self._target, Index(ids, self._target.episodes.lookup(ids)), self._names)
        self._differs[positions], self._is_known[positions] = copies.lengths != self._lengths[positions], True
        for at, position in enumerate(positions.tolist() if self._names else ()):
            pairs = ((self._value(name, position), copies.value(name, at)) for name in self._names)
            self._differs[position] = self._differs[position] or any(_differ(*pair) for pair in pairs)


def _differ(own: Any, copy: Any) -> bool:
    """A copy may have been rounded to its store's dtype. What is not two plain arrays tells nothing."""
    if type(own) is not np.ndarray or type(copy) is not np.ndarray:
        return False
    return own.shape != copy.shape or own.astype(copy.dtype).tobytes() != copy.tobytes()
