"""The keys of a buffer's latest batches. A trim renumbers steps, so a key from before it may name another step now."""

from collections import deque
from typing import Any

import numpy as np

_BATCHES_KEPT = 256  # more than any learner draws ahead
_NO_EPISODE = -1


class HandedKeys:
    def __init__(self) -> None:
        self._batches: deque[Any] = deque(maxlen=_BATCHES_KEPT)
        self._count = 0
        # By id: how many batches had been handed out when the buffer took in the episode's last trim.
        self._trimmed_at: dict[int, int] = {}

    def note(self, keys: Any) -> None:
        self._batches.append(keys)
        self._count += 1

    def outdate(self, ids: np.ndarray) -> None:
        self._trimmed_at.update(dict.fromkeys(ids.tolist(), self._count))

    def current(self, keys: np.ndarray) -> np.ndarray:
        """The keys, of which those that were drawn before their episode was trimmed name no step any more."""
        if not self._trimmed_at:
            return keys
        oldest = self._count - len(self._batches)
        if next(iter(self._trimmed_at.values())) <= oldest:
            self._trimmed_at = {id: count for id, count in self._trimmed_at.items() if count > oldest}
        trimmed_at = np.array([self._trimmed_at.get(id, 0) for id in keys[:, 0].tolist()], np.int64)
        if not trimmed_at.any():
            return keys
        keys, is_stale = keys.copy(), self._are_stale(keys, trimmed_at)
        keys[is_stale, 0] = _NO_EPISODE
        return keys

    def _are_stale(self, keys: np.ndarray, trimmed_at: np.ndarray) -> np.ndarray:
        """A whole batch tells when it was drawn. Other keys are stale if any batch had them before the trim."""
        for age, batch in enumerate(reversed(self._batches), 1):
            if np.array_equal(batch, keys):
                return trimmed_at > self._count - age
        is_stale = np.zeros(len(keys), bool)
        for number, batch in enumerate(self._batches, self._count - len(self._batches)):
            if number < trimmed_at.max():
                is_stale |= (trimmed_at > number) & np.isin(_packed(keys), _packed(np.asarray(batch)))
        return is_stale


def _packed(keys: np.ndarray) -> np.ndarray:
    return (keys[:, 0] << 31) + keys[:, 1]
