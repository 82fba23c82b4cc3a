"""Noticing that a reader's batches keep coming from disk."""

import warnings

import numpy as np
import torch

from rollstore.read import maps, memory

_UNWATCHED = 31  # batches that are not looked at, after one that read nothing from disk
_CALM = 4  # batches in a row that read nothing from disk, after which none is announced any more
_SLACK = 256 << 20  # A batch can read other things from disk too, such as a library at its first use.


class Pressure:
    """Advice on a map would hold for all of its readers. So a random reader announces its own reads instead."""

    def __init__(self) -> None:
        self.unwatched = 0  # batches until the next is looked at
        self._calm = self._read = 0
        self._last = 0, -1  # the episode and the step that were read last
        self._has_warned = False

    def is_short_of_memory(self) -> bool:
        return maps.is_scarce() or self._read > maps.File.mapped + _SLACK

    def is_worth_announcing(self, episodes: np.ndarray, steps: np.ndarray) -> bool:
        """A scan does better with the system's read-ahead, and so does data that will stay once it is read."""
        if self._calm >= _CALM or not self.is_short_of_memory():
            return False
        (episode, step), self._last = self._last, (int(episodes[-1]), int(steps[-1]))
        onward, ahead = np.diff(episodes, prepend=episode), np.diff(steps, prepend=step)
        follows = ((onward == 0) & (ahead == 1)) | ((onward == 1) & (ahead <= 0))
        return bool(follows.mean() < 0.5)

    def note(self, size: int, was_announced: bool) -> None:
        """size: the bytes that a batch read from disk."""
        self._calm = 0 if size else self._calm + 1
        self.unwatched = 0 if self._calm < _CALM else _UNWATCHED
        self._read += size if was_announced or not maps.is_scarce() else 0
        if (
            was_announced
            and not self._has_warned
            and self._read > min(memory.allowed(), 2 * (maps.File.mapped + _SLACK))
        ):
            self._has_warned = True
            worker = torch.utils.data.get_worker_info()
            if not worker or worker.id == 0:
                warnings.warn(
                    f"random batches have read {self._read / 1e9:.1f} GB from disk, since the data does not stay in "
                    "memory. EpisodeAwareSampler(..., shuffle=True, memory=) shuffles within that many bytes, "
                    "and is many times faster here",
                    stacklevel=2,
                )
