"""`ClipStream`: endless random clips."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstore.schema.errors import InputError, whole_number
from rollstore.snapshot import Snapshot, selection_of
from rollstore.train.collate import LazyItem
from rollstore.train.dataset import Dataset, Transform, core_of
from rollstore.train.images import Resize
from rollstore.train.samplers.sampler import (
    check_sharded_once,
    check_state,
    check_state_is_kept,
    is_accelerate_starting_a_pass,
    place_in_job,
    saved_world_size,
)
from rollstore.train.windows import WindowReader

_BLOCK = 1024  # clips drawn at a time


class _Start(NamedTuple):
    """Where a pass begins: after `batches` of `batch_size`, over all workers.

    resizes: how often the epoch has been resumed with another `world_size`. Each time, all ranks start new streams.
    """

    seed: int
    epoch: int = 0
    batches: int = 0
    batch_size: int = 1
    resizes: int = 0


class _Lane(NamedTuple):
    """One worker's part of a pass: its stream, out of how many, and the clips of it that came before."""

    stream: int
    streams: int
    clips: int


class _SharedStart:
    """The start that the main process has set last, in memory that persistent workers see too."""

    def __init__(self, text: torch.Tensor | None = None) -> None:
        self._text = (torch.zeros(512, dtype=torch.uint8) if text is None else text).share_memory_()

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedStart, (self._text,)

    def write(self, start: _Start) -> None:
        text = " ".join(map(str, start)).encode()  # A seed can have more than 64 bits.
        self._text.numpy()[:] = np.frombuffer(text.ljust(len(self._text)), np.uint8)

    def read(self) -> _Start:
        return _Start(*map(int, self._text.numpy().tobytes().split()))


class ClipStream(torch.utils.data.IterableDataset):
    """An endless `IterableDataset` of clips, each from a random place in a random episode.

    Ranks and workers draw from episodes of their own where there are enough, and always with random numbers of their
    own.

    Args:
        snapshot: The episodes to read. If it was selected with `steps`, clips begin only at those steps.
        clip_size: How many steps a clip has. Episodes that are too short for one are passed over.
        stride: How far apart a clip's steps lie. 1 takes consecutive ones.
        only_last: Always take the last clip of the episode that is drawn.
        seed: The seed for drawing episodes and places.
        rank: This process's number in a distributed job. By default that of `torch.distributed`, or 0.
        world_size: How many processes the job has. By default that of `torch.distributed`, or 1.
        fields: What to read: a list of names, or `{name in the batch: stored name}`, which also renames.
        resize: `(height, width)` for all frames, or a dict with a size for each camera.
        channels_first: Give frames as `[..., channels, height, width]`.
        transform: A function that gets each whole batch, and returns what is handed out in its place.

    Attributes:
        snapshot: The snapshot that it reads.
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
        stops = selection.lengths - offsets[-1]
        if stops.max() < 1:
            longest = selection.lengths.max()
            raise InputError(f"no episode is long enough for {offsets[-1] + 1} steps: the longest has {longest}")
        reader = WindowReader(offsets.tolist(), pad=False).over(selection, fields, resize, channels_first)
        self._windows = Dataset(snapshot, reader, transform)
        self._choices = core_of(self._windows).items.before(np.arange(len(selection)), stops)
        if self._choices.max() < 1:
            raise InputError(f"no step that steps= selects begins a clip: each is among the last {offsets[-1]}")
        self._only_last = bool(only_last)
        self._rank, self._world = place_in_job(rank, world_size)
        self._settings = {"clip_size": int(clip_size), "stride": int(stride), "only_last": self._only_last}
        self._settings["world_size"] = self._world
        self._shared = _SharedStart()
        self._has_worked = False  # whether this copy has made a pass in a worker
        self._loaded: int | None = None  # the epoch of a loaded state, until its pass begins
        self._begin_at(_Start(whole_number("seed", seed, 0)))

    def _begin_at(self, start: _Start, lane: _Lane | None = None) -> None:
        """lane: for the next pass of a worker that was given its own state."""
        self._start, self._resumed = start, lane
        self._lane, self._drawn = lane, 0  # those of this process in the current pass
        if not torch.utils.data.get_worker_info():
            self._shared.write(start)
            self._last_shared = start

    def set_epoch(self, epoch: int) -> None:
        """Choose another stream of clips. Without this, every pass gives the same ones.

        Args:
            epoch: The stream's number, from 0.
        """
        check_sharded_once(self._world)  # Accelerate's dispatcher calls this, and then reads rank 0's stream alone.
        epoch = whole_number("epoch", epoch, 0)
        check_state_is_kept(self._loaded, epoch)
        if epoch != self._start.epoch or is_accelerate_starting_a_pass():  # With workers, `__iter__` runs elsewhere.
            self._loaded = None
        if epoch != self._start.epoch:
            self._begin_at(_Start(self._start.seed, epoch))

    def __iter__(self) -> Iterator[LazyItem]:
        if torch.utils.data.get_worker_info():
            if self._has_worked and (latest := self._shared.read()) != self._last_shared:
                self._start = self._last_shared = latest
            self._has_worked = True
        self._lane, self._resumed, self._drawn = self._resumed or self._first_lane(), None, 0
        self._loaded = None
        return self._clips(self._start, self._lane)

    def _first_lane(self) -> _Lane:
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        # A loader takes a batch from each worker in turn, and begins with the first also after a resume.
        turns, stream = divmod(self._start.batches + number, workers)
        return _Lane(stream, workers, turns * self._start.batch_size)

    def _clips(self, start: _Start, lane: _Lane) -> Iterator[LazyItem]:
        _, items, reader = core_of(self._windows)
        episodes = np.random.default_rng([start.seed, start.epoch]).permutation(np.flatnonzero(self._choices > 0))
        for part, parts in ((self._rank, self._world), (lane.stream, lane.streams)):
            episodes = episodes[part::parts] if len(episodes) >= parts else episodes
        first, skip = divmod(lane.clips, _BLOCK)
        for block in itertools.count(first):
            entropy = [start.seed, start.epoch, self._rank, lane.stream, block + 1]
            rng = np.random.default_rng([*entropy, start.resizes] if start.resizes else entropy)
            chosen = rng.choice(episodes, _BLOCK)
            steps = self._choices[chosen] - 1 if self._only_last else rng.integers(self._choices[chosen])
            for index in (items.starts[chosen] + steps)[skip if block == first else 0 :].tolist():
                self._drawn += 1
                yield LazyItem(self._windows, reader.joining, index)

    def state_dict(self, consumed: int | None = None, batch_size: int | None = None) -> dict[str, Any]:
        """Say where to go on, in a loader with the same `batch_size` and `num_workers`.

        Give both arguments whenever the loader has workers, since the stream then runs in them. A `StatefulDataLoader`
        asks each worker itself.

        Args:
            consumed: How many batches the training loop has taken in the current pass.
            batch_size: The loader's batch size.
        """
        if (consumed is None) != (batch_size is None):
            raise InputError("a stream does not know its loader: give both consumed and batch_size")
        size = 1 if batch_size is None else whole_number("batch_size", batch_size, 1)
        clips = self._drawn if consumed is None else whole_number("consumed", consumed, 0) * size
        state = {
            "fingerprint": self.snapshot.fingerprint,
            "settings": dict(self._settings),
            "seed": self._start.seed,
            "epoch": self._start.epoch,
            "clips": self._start.batches * self._start.batch_size + clips,
            "batch_size": size,
        }
        if self._start.resizes:
            state["resizes"] = self._start.resizes
        if torch.utils.data.get_worker_info():
            lane = self._lane or self._first_lane()
            state |= {"stream": lane.stream, "streams": lane.streams, "clips": lane.clips + clips}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a saved place. With another `world_size`, it goes on with new random clips.

        Args:
            state: What `state_dict` returned, for the same episodes and the same kind of clip.
        """
        world = saved_world_size(state)
        check_state(state, self.snapshot.fingerprint, self._settings | {"world_size": world})
        seed, epoch, clips, size = state["seed"], state["epoch"], state["clips"], state["batch_size"]
        resizes = state.get("resizes", 0)
        if world != self._world:
            clips, resizes = 0, resizes + 1
        if "stream" not in state:
            self._begin_at(_Start(seed, epoch, clips // size, size, resizes))
        elif state["streams"] == (workers := self._first_lane().streams):
            self._begin_at(_Start(seed, epoch, resizes=resizes), _Lane(state["stream"], workers, clips))
        else:
            raise InputError(f"the state is that of one of {state['streams']} workers, and this loader has {workers}")
        self._loaded = epoch

    def __repr__(self) -> str:
        return f"ClipStream(clips of {self._settings['clip_size']} from {(self._choices > 0).sum():,} episodes)"
