"""What every batch sampler shares: a seed, a rank, epochs, and a position to resume from."""

import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rollstore.schema.errors import InputError, whole_number
from rollstore.train.collate import Draw
from rollstore.train.dataset import Batched
from rollstore.train.mixing.mixture import Mixture
from rollstore.train.rng import key_of
from rollstore.train.samplers.packing import Plan
from rollstore.train.samplers.parts import fingerprint_of, parts_of


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def place_in_job(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and the world size, by default those of `torch.distributed`."""
    if _has_process_group():
        world_size = torch.distributed.get_world_size() if world_size is None else world_size
        rank = torch.distributed.get_rank() if rank is None and world_size != 1 else rank
    world_size = whole_number("world_size", 1 if world_size is None else world_size, 1)
    if rank is None and world_size > 1:
        raise InputError("world_size needs a rank, since torch.distributed is not initialised")
    if whole_number("rank", rank or 0, 0) >= world_size:
        raise InputError(f"rank must be below world_size, which is {world_size}, got {rank}")
    return int(rank or 0), world_size


def _is_called_by(*prefixes: str) -> bool:
    """Accelerate tells what it wraps nothing, so only the call stack shows it."""
    return any(frame.f_code.co_qualname.startswith(prefixes) for frame, _ in traceback.walk_stack(None))


def is_accelerate_starting_a_pass() -> bool:
    """Its loaders then call `set_epoch` with their own count of passes, which begins at 0."""
    return _is_called_by("DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__")


def check_state_is_kept(loaded_epoch: int | None, epoch: int) -> None:
    """Ignoring Accelerate's epoch would save only this pass, since its count would still be wrong at the next."""
    if loaded_epoch not in (None, epoch) and is_accelerate_starting_a_pass():
        raise InputError(
            f"the loader from accelerator.prepare is starting epoch {epoch}, which would discard the loaded state "
            f'of epoch {loaded_epoch}. Call loader.set_epoch(state["epoch"]) on that loader first'
        )


def check_sharded_once(world_size: int) -> None:
    """Refuse to be called by a class of Accelerate that shares batches out among ranks, since that would lose items."""
    if world_size > 1 and _is_called_by("BatchSamplerShard.", "DataLoaderDispatcher."):
        raise InputError(
            "accelerator.prepare shares a loader's batches out among the ranks, and these are one rank's share "
            "already, so most items would never be seen. Give the sampler or stream world_size=1, "
            "or leave the loader out of prepare"
        )


def check_state(
    state: Mapping[str, Any], fingerprint: str, settings: Mapping[str, Any], is_mixture: bool = False
) -> None:
    if not isinstance(state, Mapping) or not {"fingerprint", "settings", "seed", "epoch"} <= state.keys():
        raise InputError("expected what state_dict() returned")
    if state["fingerprint"] != fingerprint and is_mixture:
        raise InputError(
            "the state is of a mixture with other weights, another order of datasets, or other episodes. "
            "Make the mixture as it was; only if a store has changed does that need a tag"
        )
    if state["fingerprint"] != fingerprint:
        raise InputError(
            f"the state is of other episodes (fingerprint {state['fingerprint']}, not {fingerprint}), or other steps "
            "of them. To resume while the store changes, train on a tag: rollstore.open(path, version=tag)"
        )
    for name in (*settings, *state["settings"]):
        if (saved := state["settings"].get(name)) != settings.get(name):
            cause = ": the dataset's fields, offsets or sizes have changed" if name == "bytes_to_read" else ""
            raise InputError(f"the state was saved with {name}={saved!r}, not {settings.get(name)!r}{cause}")


def saved_world_size(state: Mapping[str, Any]) -> Any:
    return state["settings"].get("world_size") if isinstance(state, Mapping) and "settings" in state else None


class Sampler(torch.utils.data.Sampler):
    """A subclass gives `_make_plan`, or else `__len__` and `_batches`. `_settings` has what decides the order."""

    def __init__(self, data: Batched, seed: int, rank: int | None, world_size: int | None, **settings: Any) -> None:
        self._data, self._cores = data, parts_of(data)
        self._seed = whole_number("seed", seed, 0)
        self._rank, self._world = place_in_job(rank, world_size)
        if not len(data) and self._world > 1 and _has_process_group():
            raise InputError(
                "the selection is empty, and a rank that skipped the epoch would leave any that has episodes waiting "
                "for ever. Have all ranks agree on len(snapshot) before they make a sampler"
            )
        self._settings = {"sampler": type(self).__name__, "items": len(data), "world_size": self._world} | settings
        self._epoch = self._start = self._position = 0
        # If this epoch was begun with other world sizes: each of them, and the batches that each of its ranks took.
        self._earlier: list[tuple[int, int]] = []
        self._begun = self._is_drawing = False
        self._loaded: int | None = None  # the epoch of a loaded state, until its pass begins
        self._chosen: int | None = None  # the epoch that the program has set, until a batch is drawn
        self._deferred: int | None = None  # the chosen one, once a loader has put its own state in its place
        self._planned: tuple[tuple[int, int, int], Plan] | None = None
        self._sent: list[bool] = []  # not empty once a batch has gone to a worker
        self._is_tracked = False  # whether the loader takes a state with every batch that it draws ahead

    def _make_plan(self, world: int) -> Plan:
        raise NotImplementedError

    def _plan(self, world: int) -> Plan:
        if not self._planned or self._planned[0] != (self._seed, self._epoch, world):
            self._planned = (self._seed, self._epoch, world), self._make_plan(world)
        return self._planned[1]

    def __len__(self) -> int:
        return self._plan(self._world).rounds(self._world) if len(self._data) else 0

    def _batches(self, start: int) -> Iterator[Draw]:
        """This rank's batches of this epoch, from number `start` on."""
        worlds = [*(world for world, _ in self._earlier), self._world]
        plan = self._plan(worlds[0])
        for (world, taken), following in zip(self._earlier, worlds[1:], strict=True):
            plan = plan.after(taken * world, following)
        return plan.share(self._rank, self._world, start)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this, each pass is the epoch after the last.

        Args:
            epoch: The epoch's number, from 0.
        """
        epoch = whole_number("epoch", epoch, 0)
        check_state_is_kept(self._loaded, epoch)
        if not is_accelerate_starting_a_pass():
            self._chosen = epoch
        self._go_to(epoch)

    def _go_to(self, epoch: int) -> None:
        self._deferred = None
        if epoch != self._epoch or self._begun:
            self._epoch, self._start, self._position, self._begun, self._loaded = epoch, 0, 0, False, None
            self._earlier = []

    def __iter__(self) -> Iterator[Draw]:
        check_sharded_once(self._world)
        return _Pass(self)

    def _begin(self, is_resumed: bool) -> Iterator[Draw]:
        if self._deferred is not None and not is_resumed:
            self._go_to(self._deferred)
        elif self._begun and not is_resumed:
            self._go_to(self._epoch + 1)
        self._begun, self._sent, self._loaded = True, [], None
        self._is_drawing = True
        key = key_of(self._seed, self._epoch, self._rank, len(self._earlier))
        for draw in self._batches(self._start) if len(self._data) else ():
            self._chosen = self._deferred = None
            draw.sent, draw.place = self._sent, (key, self._position)
            self._position += 1
            yield draw
        self._is_drawing = False

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Say where to go on, as a dict to save with a checkpoint.

        Args:
            consumed: How many batches the training loop has taken in the current pass. Give it whenever the loader has
                workers, since they draw ahead of the loop. A `StatefulDataLoader` sees to that itself.
        """
        drawn = self._position - self._start
        if consumed is None and self._sent and self._is_drawing and not self._is_tracked and self._position < len(self):
            warnings.warn("workers draw ahead, so this state skips batches: pass state_dict(consumed=n)", stacklevel=2)
        if consumed is not None and whole_number("consumed", consumed, 0) > drawn:
            raise InputError(f"consumed is {consumed}, but the current pass has drawn only {drawn} batches")
        return {
            "fingerprint": fingerprint_of(self._data),
            "settings": dict(self._settings),
            "seed": self._seed,
            "epoch": self._epoch,
            "position": self._start + (drawn if consumed is None else int(consumed)),
            **({"earlier": list(map(list, self._earlier))} if self._earlier else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch, also with another `world_size`.

        Args:
            state: What any rank's `state_dict` returned, for the same episodes and settings.
        """
        world = saved_world_size(state)
        settings = self._settings | {"world_size": world}
        check_state(state, fingerprint_of(self._data), settings, isinstance(self._data, Mixture))
        self._seed, self._epoch, self._begun, self._sent = state["seed"], state["epoch"], False, []
        self._start = self._position = state["position"] if world == self._world else 0
        self._earlier = [(size, taken) for size, taken in state.get("earlier", ())]
        if world != self._world and state["position"]:
            self._earlier.append((world, state["position"]))
        self._loaded, self._deferred = self._epoch, None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} batches an epoch from {self._data!r})"


class _Pass(Iterator[Draw]):
    """Nothing happens before the first batch, since a DataLoader makes iterators that it never uses.

    torchdata's `StatefulDataLoader` saves its state beside the sampler's, which settles whether a state from between
    two epochs belongs to the end of one or the start of the next.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._is_resumed = sampler, False
        self._draws: Iterator[Draw] | None = None

    def __next__(self) -> Draw:
        self._draws = self._draws or self._sampler._begin(self._is_resumed)  # noqa: SLF001
        return next(self._draws)

    def state_dict(self) -> dict[str, bool]:
        has_started = self._draws is not None or self._is_resumed
        if not has_started:  # This is how a loader with workers begins, and it goes on to ask at every batch.
            self._sampler._is_tracked = True  # noqa: SLF001
        return {"has_started": has_started, "epoch_has_begun": self._sampler._begun}  # noqa: SLF001

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._is_resumed, self._sampler._begun = state["has_started"], state["epoch_has_begun"]  # noqa: SLF001
        # The loader loads a state only when a pass starts, which is after the program has called `set_epoch` for it.
        self._sampler._deferred = self._sampler._chosen  # noqa: SLF001
