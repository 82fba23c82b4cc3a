"""`PrioritizedSampler`: prioritised experience replay over a snapshot."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rollstore.read.columns import Column
from rollstore.schema import names
from rollstore.schema.errors import InputError, number, whole_number
from rollstore.schema.layout import ramps
from rollstore.train.collate import Draw
from rollstore.train.dataset import Batched, DatasetCore
from rollstore.train.episodes import EpisodeReader
from rollstore.train.mixing.mixture import Mixture, find_in_parts
from rollstore.train.priorities import PartPriorities, as_update, stored_priorities
from rollstore.train.rng import key_of
from rollstore.train.samplers.parts import shares_of
from rollstore.train.samplers.sampler import Sampler, saved_world_size
from rollstore.train.tokens.reader import TokenReader

_DRAWS_KEPT = 256  # more than any loader draws ahead


class PrioritizedSampler(Sampler):
    """A batch sampler that draws with replacement, in proportion to `(abs(priority) + eps) ** alpha`.

    Batches gain `weight`, for importance sampling. In a mixture, priorities count within each dataset, which keeps its
    share of the draws.

    Args:
        data: The dataset or mixture to draw from.
        batch_size: How many items a batch has, on each rank.
        alpha: How much priorities count. 0 draws uniformly, and 1 in proportion to them.
        beta: How far `weight` undoes the priorities. It is `(N * P) ** -beta` over the batch's largest, for an item of
            probability P among N.
        eps: What is added to each priority, so that an item with 0 is still drawn.
        name: The annotation that priorities start from and are saved as. Items without a value there start at the
            largest, or at 1.
        num_samples_per_epoch: How many items an epoch draws, over all ranks. The default is the dataset's length.
        seed: The seed of the draws.
        rank: This process's number in a distributed job. By default that of `torch.distributed`, or 0.
        world_size: How many processes the job has. By default that of `torch.distributed`, or 1.

    Attributes:
        beta: Set it to anneal. It counts from the next draw.
    """

    def __init__(
        self,
        data: Batched,
        batch_size: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        name: str = "priority",
        num_samples_per_epoch: int | None = None,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        # A loader that tracks the sampler takes a batch's state when it draws the batch, but hands it out only after
        # later draws and updates. So its states all share this dict, which is kept up to date.
        self._latest: dict[str, Any] = {"draws": {}}
        self._size, self._name, self.beta = whole_number("batch_size", batch_size, 1), names.clean(name), beta
        super().__init__(data, seed, rank, world_size, batch_size=self._size)
        if not len(data):
            raise InputError("the selection is empty, so there is nothing to draw by priority")
        self._is_mixture = isinstance(data, Mixture)
        for core in self._cores:
            core.reader.check_keys(["weight"])
        samples = len(data) if num_samples_per_epoch is None else num_samples_per_epoch
        self._samples = whole_number("num_samples_per_epoch", samples, 1)
        sizes = [core.items.total for core in self._cores]
        self._priorities = PartPriorities(sizes, [share.size for share in shares_of(data)], alpha, eps)
        self._settings |= {"alpha": float(alpha), "eps": float(eps), "num_samples_per_epoch": int(samples)}
        for core, part in zip(self._cores, self._priorities.parts, strict=True):
            part.admit(np.arange(core.items.total), self._stored(core))
        self._defaults = [part.default for part in self._priorities.parts]
        self._recent: deque[tuple[np.ndarray, np.ndarray | None]] = deque(maxlen=_DRAWS_KEPT)  # items and weights
        # Batches that workers had drawn when the loaded state was saved, by epoch and number.
        self._ahead: dict[tuple[int, int], Draw] = {}

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = self._latest["beta"] = number("beta", value)

    def _stored(self, core: DatasetCore) -> np.ndarray:
        selection, items, _ = core
        columns = [selection.columns.get(self._name)]
        if selection.origin.tag is not None:
            from rollstore.write.priorities import saved_at_tag  # it loads Lance, which workers do without

            columns.append(saved_at_tag(selection, self._name))
        if columns[0] and self._name not in selection.annotated:
            selection.check()
        raw = np.full(items.total, np.nan)
        for column in filter(None, columns):
            if _is_by_episode(core) and column.spec.is_timed:
                values = _episode_means(column, selection.lengths)
            else:
                values = stored_priorities(column, *items.locate(np.arange(items.total)))
            np.copyto(raw, values, where=~np.isnan(values))
        return raw

    def __len__(self) -> int:
        return -(-self._samples // (self._world * self._size))

    def _own_samples(self) -> int:
        """This rank's share of the draws that ranks of earlier world sizes have left of the epoch."""
        left = self._samples
        for world, taken in self._earlier:
            left = max(left - world * taken * self._size, 0)
        return -(-left // self._world)

    def _batches(self, start: int) -> Iterator[Draw]:
        resizes = [len(self._earlier)] if self._earlier else []  # Without it, a rank would repeat its earlier draws.
        key, samples = key_of(self._seed, self._epoch, self._rank, *resizes), self._own_samples()
        ahead, self._ahead = self._ahead, {}
        draws = self._latest["draws"] = {}
        self._latest["epoch"] = self._epoch
        for batch in range(start, -(-samples // self._size)):
            first = batch * self._size
            count = min(self._size, samples - first)
            draw = ahead.get((self._epoch, batch)) or Draw(*self._priorities.draw(key, first, count, self._beta))
            self._recent.append((draw.array, draw.weights))
            if self._is_tracked:
                draws[batch] = torch.tensor(draw.array), torch.tensor(draw.weights)
                draws.pop(batch - _DRAWS_KEPT, None)
            yield draw

    def update(self, keys: Any, priorities: Any) -> None:
        """Give items new priorities, all or none. They count from the next draw.

        Args:
            keys: `[B, 2]`, as in `batch["key"]`. Keys of episodes that the dataset lacks are passed over.
            priorities: A number for each key, such as its TD error.
        """
        keys, values = as_update(keys, priorities)
        if self._is_mixture:
            slots = find_in_parts(self._cores, keys, self._priorities.starts.tolist())
        else:
            slots = self._cores[0].items.find(self._cores[0].selection.ids, keys)
        self._priorities.update(slots, values)

    def save(self) -> None:
        """Store the priorities that were updated since the last save, as the annotation `name`.

        A tag never changes, so on one they are kept beside it, for later samplers on that tag alone.
        """
        from rollstore.write.priorities import save_for_snapshot  # it loads Lance, which workers do without

        for core, part in zip(self._cores, self._priorities.parts, strict=True):
            (selection, items, _), slots = core, np.flatnonzero(part.unsaved)
            if self._is_mixture and not len(slots):
                continue  # Its store may be read-only.
            episodes, steps = items.locate(slots)
            save_for_snapshot(selection, self._name, episodes, None if _is_by_episode(core) else steps, part.raw[slots])
            part.unsaved[slots] = False

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Say where to go on, as a dict to save with a checkpoint. It has this rank's priorities as tensors.

        Args:
            consumed: How many batches the training loop has taken in the current pass. Give it whenever the loader has
                workers, since they draw ahead of the loop.
        """
        state = super().state_dict(consumed)
        pending = self._position - state["position"]
        ahead = list(self._recent)[len(self._recent) - pending :] if pending <= len(self._recent) else []
        is_live = self._is_tracked and consumed is None
        as_tensor = torch.from_numpy if is_live else torch.tensor
        return state | {
            "rank": self._rank,
            "beta": self._beta,
            "default": list(self._defaults) if self._is_mixture else self._defaults[0],
            "priorities": as_tensor(self._priorities.raw),
            "unsaved": as_tensor(self._priorities.unsaved),
            **({"latest": self._latest} if is_live else {}),
            "ahead": [(torch.tensor(items), torch.tensor(weights)) for items, weights in ahead],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a state's priorities and `beta`, and make the next pass the rest of its epoch.

        Args:
            state: What `state_dict` returned, for the same episodes and settings.
        """
        super().load_state_dict(state)
        latest = state.get("latest", state)
        self.beta, priorities = latest["beta"], self._priorities
        self._defaults = list(state["default"]) if self._is_mixture else [state["default"]]
        saved = np.split(state["priorities"].cpu().numpy(), priorities.starts[1:-1])
        for part, raw, default in zip(priorities.parts, saved, self._defaults, strict=True):
            part.largest = default
            for slots in np.flatnonzero(np.isnan(raw)), np.flatnonzero(~np.isnan(raw)):
                part.admit(slots, raw[slots])
        priorities.unsaved[:] = state["unsaved"].cpu().numpy()
        is_own = (state["rank"], saved_world_size(state)) == (self._rank, self._world)
        ahead = latest.get("draws") or dict(enumerate(state["ahead"], self._start))
        self._ahead = {
            (latest.get("epoch", self._epoch), batch): Draw(items.cpu().numpy(), weights.cpu().numpy())
            for batch, (items, weights) in ahead.items()
            if is_own and batch >= self._start
        }


def _is_by_episode(core: DatasetCore) -> bool:
    """Whether an item is an episode. The priority of an agent's sequence is that of its first step."""
    reader = core.reader
    return isinstance(reader, EpisodeReader) or (isinstance(reader, TokenReader) and not reader.sequences.turns.axis)


def _episode_means(column: Column, lengths: np.ndarray) -> np.ndarray:
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    raw = stored_priorities(column, episodes, ramps(lengths))
    episodes, raw = episodes[~np.isnan(raw)], raw[~np.isnan(raw)]
    with np.errstate(invalid="ignore"):
        return np.bincount(episodes, raw, len(lengths)) / np.bincount(episodes, minlength=len(lengths))
