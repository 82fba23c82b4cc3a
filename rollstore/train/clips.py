"""`ClipStream`: endless random clips."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rollstore.schema.errors import InputError, whole_number
from rollstore.snapshot import Snapshot, selection_of
from rollstore.train.collate import LazyItem
from rollstore.train.dataset import Dataset, Transform, core_of
from rollstore.train.reader import Resize
from rollstore.train.sampler import check_state, place_in_job
from rollstore.train.windows import WindowReader

_BLOCK = 1024  # clips drawn at a time


class ClipStream(torch.utils.data.IterableDataset):
    """An item is `clip_size` steps, `stride` apart, from a random place in a random episode.

    only_last: take each episode's last clip.
    Ranks and workers draw from episodes of their own where there are enough, and from streams of their own always.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        clip_size: int,
        stride: int = 1,
        only_last: bool = False,
        seed: int = 0,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        fields: Iterable[str] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        selection = selection_of(snapshot)
        offsets = np.arange(whole_number("clip_size", clip_size, 1)) * whole_number("stride", stride, 1)
        self.snapshot = snapshot
        self._choices = selection.lengths - offsets[-1]
        if self._choices.max() < 1:
            longest = selection.lengths.max()
            raise InputError(f"no episode is long enough for {offsets[-1] + 1} steps: the longest has {longest}")
        reader = WindowReader(offsets.tolist(), pad=False).over(selection, fields, resize, channels_first)
        self._windows = Dataset(snapshot, reader, transform)
        self._only_last, self._seed = bool(only_last), whole_number("seed", seed, 0)
        self._rank, self._world = place_in_job(rank, world_size)
        self._settings = {"clip_size": int(clip_size), "stride": int(stride), "only_last": self._only_last}
        self._settings["world_size"] = self._world
        self._epoch, self._batch_size = 0, 1
        self._start, self._drawn = 0, 0  # batches before this pass, and clips that this process has drawn in it

    def set_epoch(self, epoch: int) -> None:
        """Choose another stream. Without it, every pass gives the same clips."""
        if whole_number("epoch", epoch, 0) != self._epoch:
            self._epoch, self._start, self._drawn = int(epoch), 0, 0

    def __iter__(self) -> Iterator[LazyItem]:
        _, items, reader = core_of(self._windows)
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        # A loader takes a batch from each worker in turn, and begins with the first also after a resume.
        turns, stream = divmod(self._start + number, workers)
        episodes = np.random.default_rng([self._seed, self._epoch]).permutation(np.flatnonzero(self._choices > 0))
        for part, parts in ((self._rank, self._world), (stream, workers)):
            episodes = episodes[part::parts] if len(episodes) >= parts else episodes
        first, skip = divmod(turns * self._batch_size, _BLOCK)
        self._drawn = 0
        for block in itertools.count(first):
            rng = np.random.default_rng([self._seed, self._epoch, self._rank, stream, block + 1])
            chosen = rng.choice(episodes, _BLOCK)
            steps = self._choices[chosen] - 1 if self._only_last else rng.integers(self._choices[chosen])
            for index in (items.starts[chosen] + steps)[skip if block == first else 0 :].tolist():
                self._drawn += 1
                yield LazyItem(self._windows, reader.joining, index)

    def state_dict(self, consumed: int | None = None, batch_size: int | None = None) -> dict[str, Any]:
        """Where to go on, in a loader with the same `batch_size` and `num_workers`.

        consumed: how many batches of `batch_size` the training loop has taken in the current pass. Give both
        whenever the loader has workers, since the stream then runs in them.
        """
        if (consumed is None) != (batch_size is None):
            raise InputError("a stream does not know its loader: give both consumed and batch_size")
        size = 1 if batch_size is None else whole_number("batch_size", batch_size, 1)
        clips = self._drawn if consumed is None else whole_number("consumed", consumed, 0) * size
        return {
            "fingerprint": self.snapshot.fingerprint,
            "settings": dict(self._settings),
            "seed": self._seed,
            "epoch": self._epoch,
            "clips": self._start * self._batch_size + clips,
            "batch_size": size,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self.snapshot.fingerprint, self._settings)
        self._seed, self._epoch, self._batch_size = state["seed"], state["epoch"], state["batch_size"]
        self._start, self._drawn = state["clips"] // self._batch_size, 0

    def __repr__(self) -> str:
        return f"ClipStream(clips of {self._settings['clip_size']} from {(self._choices > 0).sum():,} episodes)"
