"""`ReplayBuffer`"""

import atexit
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from rollstore.read.columns import AS_STORED
from rollstore.read.snapshot import Snapshot
from rollstore.replay.contents import Contents
from rollstore.replay.lanes import Lanes
from rollstore.schema import names
from rollstore.schema.errors import InputError, number, one_of, whole_number
from rollstore.schema.field import Field
from rollstore.schema.values import as_array
from rollstore.storage import upkeep
from rollstore.store import Store
from rollstore.train.dataset import Dataset, Transform, check_snapshot, finished
from rollstore.train.demos import mixed, shared_fields
from rollstore.train.fields import BatchField, Resize, check_keys, looks
from rollstore.train.priorities import Priorities, as_update
from rollstore.train.rng import fill_uniform, key_of
from rollstore.train.transitions import TransitionRule, Transitions
from rollstore.train.windows import Offsets, WindowRule, Windows
from rollstore.write.sink import Sink

REFRESH_SECONDS, SAVE_SECONDS = 5.0, 60.0


class ReplayBuffer:
    """Draws from the store's newest `capacity` steps, its own unfinished episodes included. For one thread.

    Batches are those of `Transitions`, or with `offsets` those of `Windows`.
    alpha: above 0, draws are prioritised as by `PrioritizedSampler`. `beta` is an attribute; set it to anneal.
    max_length: an episode is cut, as truncated, after this many steps. Until it ends it is only in memory.
    autoreset_mode: that of a vector environment. "NextStep" leaves out the steps that only reset.
    fields: the names to read, as for a dataset; or how to store new fields, as for a writer.
    """

    def __init__(
        self,
        store: Store,
        capacity: int = 1_000_000,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        *,
        offsets: Offsets | None = None,
        alpha: float = 0.0,
        beta: float = 0.4,
        eps: float = 1e-6,
        max_length: int = 10_000,
        autoreset_mode: Any = "NextStep",
        seed: int = 0,
        fields: Iterable[str] | Mapping[str, Field] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        if not isinstance(store, Store):
            raise InputError(f"expected a store, as from rollstore.open(), got {type(store).__name__}")
        if offsets is not None and (n_step, frame_stack) != (1, 1):
            raise InputError("offsets give windows, which have no n_step or frame_stack")
        self._store, self.beta, self._transform = store, beta, transform
        self._shape: dict[str, Any] = (
            {"n_step": n_step, "gamma": gamma, "frame_stack": frame_stack} if offsets is None else {"offsets": offsets}
        )
        self._rule = TransitionRule(**self._shape) if offsets is None else WindowRule(offsets)
        self._look: dict[str, Any] = {"resize": resize, "channels_first": channels_first}
        self._max_length = whole_number("max_length", max_length, 1)
        mode = getattr(autoreset_mode, "value", autoreset_mode)
        self._mode = one_of("autoreset_mode", mode, ("NextStep", "SameStep", "Disabled"))
        self._declared = fields if isinstance(fields, Mapping) else None
        self._read = None if fields is None or self._declared is not None else names.listed(fields)
        wanted = [*names.listed(offsets), *(self._read or ())] if isinstance(offsets, Mapping) else self._read
        capacity = whole_number("capacity", capacity, 1)
        priorities = Priorities(capacity, alpha, eps) if number("alpha", alpha) else None
        self._contents = Contents(store, capacity, priorities, wanted)
        self._lanes: Lanes | None = None
        self._picks: tuple[int, list[BatchField]] = -1, []
        self._demos: tuple[Snapshot, int, Dataset] | None = None
        self._spared = np.zeros(0, np.int64)
        self._commits, self._drawn, self._closed = 0, 0, False
        self._save_at = time.monotonic() + SAVE_SECONDS
        self.refresh()
        self._key = key_of(whole_number("seed", seed, 0), len(self))

    def __len__(self) -> int:
        """How many steps can be drawn."""
        self._shelve()
        return len(self._contents.ring)

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        info: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        """Copy one step, or one of each environment if `terminated` is an array.

        An observation that is not the last step's next observation begins a new episode.
        info: a vector environment's, of which only `final_obs` is used.
        fields: more values of this step, such as `log_prob`.
        """
        lanes = self._lanes or self._open_lanes()
        lanes.sink.check()
        if lanes.sink.pipeline.commits != self._commits:
            self.refresh()
        seen, values = {"observation": observation}, {"observation": next_observation, "action": action}
        if fields or type(observation) is not np.ndarray or isinstance(action, dict | tuple):
            seen, values = names.flatten(seen), names.flatten(values | fields)
        if type(terminated) is bool or not np.ndim(terminated):
            values["reward"] = reward if getattr(reward, "ndim", 0) else float(reward)
            lanes.add(-1, seen, values, bool(terminated), bool(truncated))
        else:
            ended, timed_out = np.broadcast_arrays(as_array(terminated)[0], as_array(truncated)[0])
            lanes.add_vector(seen, values | {"reward": reward}, ended, timed_out, info or {})

    def _open_lanes(self) -> Lanes:
        self._check_open()
        self._lanes = Lanes(Sink(self._store._writable(), self._declared), self._max_length, self._mode)
        atexit.register(self.close)  # after the sink's own, so it runs first
        return self._lanes

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("the replay buffer is closed")

    def _shelve(self) -> None:
        if self._lanes and self._lanes.changed:
            self._contents.shelve(self._lanes.changed)
            self._lanes.changed.clear()

    def refresh(self) -> int:
        """Take in other processes' new episodes, and count them. `sample` does this every few seconds."""
        self._shelve()
        self._refresh_at, committed = time.monotonic() + REFRESH_SECONDS, []
        if self._lanes:
            self._commits, committed = self._lanes.sink.pipeline.commits, self._lanes.committed()
        return self._contents.refresh(committed)

    def sample(self, batch_size: int, *, demos: Snapshot | None = None, demo_ratio: float = 0.5) -> Any:
        """A batch, drawn with replacement.

        demos: a snapshot from which `demo_ratio` of the batch is drawn, uniformly. The batch gains `is_demo`.
        """
        if time.monotonic() > self._refresh_at:
            self.refresh()
        self._shelve()
        count = whole_number("batch_size", batch_size, 1)
        if demos is None:
            batch = self._own(count)
        else:
            data, shown = self._demo_data(demos), round(count * number("demo_ratio", demo_ratio, 0, 1))
            own = self._own(count - shown) if shown < count else None
            batch = mixed(own, data, self._uniform(len(data), shown), bool(self._contents.priorities))
        return self._transform(batch) if self._transform else batch

    def _uniform(self, limit: int, count: int) -> np.ndarray:
        drawn = np.empty(count, np.int64)
        fill_uniform(self._key, self._drawn, float(limit), drawn)
        self._drawn += count
        return drawn

    def _own(self, count: int) -> dict[str, Any]:
        ring, shelf, priorities = self._contents.ring, self._contents.shelf, self._contents.priorities
        if not ring.pushed:
            raise InputError("the replay buffer is empty")
        if self._picks[0] != shelf.changes:
            self._picks = shelf.changes, self._pick()
        if priorities:
            slots, weights = priorities.draw(self._key, self._drawn, count, number("beta", self.beta))
            self._drawn += count
        else:
            slots, weights = self._uniform(len(ring), count), None
        rows, steps = ring.read(slots)
        if isinstance(self._rule, WindowRule):
            gathered = self._rule.gather(rows, steps)
        else:
            gathered = self._rule.gather(shelf.reach, rows, steps)
        return finished(gathered, self._picks[1], shelf.ids, rows, steps, weights)

    def _pick(self) -> list[BatchField]:
        shelf = self._contents.shelf
        specs = {name: column.spec for name, column in shelf.columns.items()}
        for name in self._read or ():
            names.expand(name, specs)
        chosen = self._rule.choose(specs, specs, self._read) if isinstance(self._rule, WindowRule) else specs
        how = looks(specs, **self._look)
        picks = [
            BatchField(name, shelf.columns[name], how.get(name, AS_STORED), name in shelf.lacking) for name in chosen
        ]
        if isinstance(self._rule, WindowRule):
            self._rule.read(picks)
        else:
            self._rule.read(picks, shelf.ends_unseen)
        check_keys(picks, ["is_demo", "weight"] if self._contents.priorities else ["is_demo"])
        return picks

    def _demo_data(self, demos: Snapshot) -> Dataset:
        shelf = self._contents.shelf
        if not self._demos or self._demos[:2] != (demos, shelf.changes):
            check_snapshot(demos)
            kind = Windows if isinstance(self._rule, WindowRule) else Transitions
            data = kind(demos, **self._shape, fields=shared_fields(demos, shelf.columns), **self._look)
            self._demos = demos, shelf.changes, data
            if demos._origin.path == self._store.path:
                self._spared = np.union1d(self._spared, demos.ids)
        return self._demos[2]

    def update(self, keys: Any, priorities: Any) -> None:
        """Give the steps of `batch["key"]` new priorities, all or none. Steps that have left are passed over."""
        if not self._contents.priorities:
            raise InputError("this buffer draws uniformly; for priorities make it with alpha above 0")
        self._contents.update(*as_update(keys, priorities))
        if time.monotonic() > self._save_at:
            self._save()

    def _save(self) -> None:
        self._save_at = time.monotonic() + SAVE_SECONDS
        if not self._store._pinned:
            self._contents.save_priorities()

    def flush(self) -> None:
        """On return, every episode that has ended is on disk, with its priorities."""
        self._check_open()
        if self._lanes:
            self._lanes.sink.pipeline.flush()
        self.refresh()
        self._save()

    def evict(self) -> int:
        """Delete from the store the episodes that `capacity` has pushed out, free their space, and count them.

        Episodes that `sample` has been given as `demos` stay.
        """
        database = self._store._writable()
        self.flush()
        count = database.episodes.delete(np.setdiff1d(self._contents.displaced(), self._spared))
        if self._lanes:
            self._lanes.sink.pipeline.forget_digests()
        upkeep.compact(database, merge=False)
        self.refresh()
        return count

    def close(self) -> None:
        """Flush, and keep the unfinished episodes too."""
        if self._closed or (self._lanes and self._lanes.sink.is_forked):
            return
        if self._lanes:
            self._lanes.sink.close()
        self.refresh()
        self._save()
        self._closed = True
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self._contents.ring.capacity:,} steps, in {self._store.path!r})"
