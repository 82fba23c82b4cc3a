"""`ReplayBuffer`"""

import atexit
import time
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

import numpy as np

from rollstore.replay import options
from rollstore.replay.across import layout_for
from rollstore.replay.actors import Actor, Actors
from rollstore.replay.collector import SINGLE, Collector
from rollstore.replay.contents import Contents
from rollstore.replay.demos import Demonstrations
from rollstore.replay.drawing import Drawing
from rollstore.replay.ledger import ACTOR, LEARNER
from rollstore.replay.limiter import RateLimiter
from rollstore.replay.lock import Lock
from rollstore.replay.saving import Saver
from rollstore.replay.writing import Writes
from rollstore.schema import names
from rollstore.schema.errors import InputError, number, one_of, whole_number
from rollstore.schema.field import Field
from rollstore.schema.values import as_reward
from rollstore.snapshot import Snapshot, selection_of
from rollstore.storage import upkeep
from rollstore.store import Store, database_of
from rollstore.train.dataset import Transform
from rollstore.train.goals.draws import GoalDraws
from rollstore.train.goals.options import Goals
from rollstore.train.images import Resize
from rollstore.train.priorities import Priorities, as_update
from rollstore.train.rng import key_of
from rollstore.train.transitions import TransitionReader
from rollstore.train.windows import Offsets
from rollstore.write.segments import settle
from rollstore.write.sink import Sink

REFRESH_SECONDS = 5.0


class ReplayBuffer:
    """A replay buffer whose steps are kept in a store. It also draws from its own unfinished episodes.

    Batches are those of `Transitions`, or with `offsets` those of `Windows`. Threads may share it. Close it, or use it
    in `with`. `len` counts the steps that it holds.

    Args:
        store: The store that it adds to and draws from. It begins with the steps that are already there.
        capacity: How many of the store's newest steps it draws from. Older ones stay stored until `evict`.
        n_step: How many steps a transition covers. `reward` is their discounted sum.
        gamma: The discount for one step.
        frame_stack: Above 1, observations are `[B, frame_stack, ...]`, oldest first.
        offsets: Draw windows instead of transitions. One list for all fields, or a dict with a list for each.
        pad: If false, only the windows that fit in their episode are drawn.
        across_episodes: A window runs on into its environment's next episode, and each of its places is a transition.
        unit: What the offsets count: "steps" or "seconds".
        match: Which entry stands for a time: the "nearest", or the latest at or "before" it.
        tolerance: An entry that is more seconds off than this is masked, as in `Windows`.
        goals: A `Goals`, to give transitions goals in hindsight.
        alpha: Above 0, steps are drawn in proportion to `(abs(priority) + eps) ** alpha`, and batches gain `weight`.
        beta: How far `weight` undoes the priorities, as in `PrioritizedSampler`.
        eps: What is added to each priority, so that a step with 0 is still drawn.
        max_length: An episode is cut, as truncated, after this many steps. Until it ends it is drawn from memory.
        autoreset_mode: That of a vector environment: "NextStep", "SameStep" or "Disabled", or Gymnasium's enum.
            "NextStep" leaves out the steps that only reset.
        detect_resets: If true, an observation that is not the last next observation begins a new episode. If false, the
            next observation stands for both, as suits observations that are normalised anew before each `add`.
        samples_per_insert: How many items to draw for each step that is added. The actors' `add` or the learners'
            `sample` waits while that side is ahead. By default nobody waits.
        slack: How many steps a side may be ahead under `samples_per_insert`.
        timeout: A call stops waiting, with a warning, once the other side has done nothing for this many seconds.
        seed: The seed of the draws.
        fields: What to read, as for a dataset; or a dict of `Field`s that say how to store new fields, as for a writer.
            A dict with both reads just its keys.
        resize: `(height, width)` for all frames, or a dict with a size for each camera.
        channels_first: Give frames as `[..., channels, height, width]`.
        transform: A function that gets each whole batch, and returns what is handed out in its place.

    Attributes:
        beta: Set it to anneal. It counts from the next draw.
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
        pad: bool = True,
        across_episodes: bool = False,
        unit: str = "steps",
        match: str = "nearest",
        tolerance: float | None = None,
        goals: Goals | None = None,
        alpha: float = 0.0,
        beta: float = 0.4,
        eps: float = 1e-6,
        max_length: int = 10_000,
        autoreset_mode: Any = "NextStep",
        detect_resets: bool = True,
        samples_per_insert: float | None = None,
        slack: float = 100,
        timeout: float = 30.0,
        seed: int = 0,
        fields: Iterable[str] | Mapping[str, Field | str] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        self._database, self.beta, self._transform = database_of(store).bound(), beta, transform
        transition, timing = (n_step, gamma, frame_stack), (unit, match, tolerance)
        reader = options.reader_for(transition, offsets, pad, across_episodes, timing, goals)
        self._max_length = whole_number("max_length", max_length, 1)
        mode = getattr(autoreset_mode, "value", autoreset_mode)
        self._mode = one_of("autoreset_mode", mode, ("NextStep", "SameStep", "Disabled"))
        self._declared, read = options.declared_and_read(fields)
        read, wanted = options.read_and_wanted(read, offsets, goals)
        capacity = whole_number("capacity", capacity, 1)
        priorities = Priorities(capacity, alpha, eps) if number("alpha", alpha) else None
        self._contents = Contents(self._database, capacity, priorities, wanted)
        layout = layout_for(self._contents, reader, pad)
        self._collector: Collector | None = None
        self._lock, self._actors, self._detect_resets = Lock(), Actors(), bool(detect_resets)
        self._limiter: RateLimiter | None = None
        self._saver, self._closed = Saver(self._database, self._contents), False
        self.refresh()
        key = key_of(whole_number("seed", seed, 0), len(self))
        if goals is not None and isinstance(reader, TransitionReader):
            reader.goals = GoalDraws(goals, key, self._contents.ring)
        self._drawing = Drawing(self._contents, reader, read, (resize, channels_first), key, layout)
        self._demos, self._writes = Demonstrations(self._drawing, self._database.folder.uri), Writes(self._drawing)
        if samples_per_insert is not None:
            rate = samples_per_insert, slack, timeout
            self._limiter = RateLimiter(self._database, self._contents, self._lock.held, self._refresh, *rate)
        self._lease = self._database.keep_names()

    def __len__(self) -> int:
        """How many steps can be drawn."""
        with self._lock.held:
            self._take_in()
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
        """Copy one step, or one of each environment if `terminated` is an array. Each thread makes its own episodes.

        Args:
            observation: What the action was chosen from.
            action: The action that was taken.
            reward: The reward that followed.
            next_observation: What the environment showed next.
            terminated: Whether the step ended the episode, so that nothing is to be bootstrapped.
            truncated: Whether the episode was cut off after the step, as by a time limit.
            info: A vector environment's info, of which only `final_obs` is used. "SameStep" needs it.
            **fields: More values of this step, such as `log_prob`. One that is declared on an axis of its own takes any
                number of entries. `policy_version`, `group_id`, `source`, `metadata` and the names that are on the
                episode axis are attributes of the episode. A dict under one of those four is fields of the step, unless
                it is `metadata` and that is declared on the episode axis.
        """
        with self._lock.held:
            if limiter := self._limiter:
                limiter.wait(ACTOR)
                self._check_open()
            collector = self._collector or self._open_collector()
            collector.sink.check()
            before = collector.steps
            if collector.ended and collector.ended[0].is_durable:
                self.refresh()
            seen, values = {"observation": observation}, {"observation": next_observation, "action": action}
            runs, attributes = None, collector.take_attributes(fields) if fields else None
            if fields or type(observation) is not np.ndarray or isinstance(action, dict | tuple):
                seen, values = names.flatten(seen), names.flatten(values | fields)
                runs = collector.take_runs(values) if fields else None
            if type(terminated) is bool or not np.ndim(terminated):
                if type(truncated) is not bool and np.size(truncated) != 1:
                    raise InputError("truncated has a value for each environment, but terminated is one value")
                values["reward"] = reward if type(reward) is float else as_reward(reward)
                collector.add(SINGLE, seen, values, bool(terminated), bool(truncated), runs, attributes)
            else:
                ended, timed_out = options.vector_flags(terminated, truncated)
                collector.add_vector(seen, values | {"reward": reward}, ended, timed_out, info or {}, runs, attributes)
            if limiter:
                limiter.count(ACTOR, collector.steps - before)

    def actor(self) -> Actor[...]:
        """Make an actor, whose `add` makes episodes of its own. It is for environments that share threads."""
        with self._lock.held:
            self._check_open()
            if self._collector:
                self._collector.end_forsaken()
            return Actor(self._actors, self.add)

    def _open_collector(self) -> Collector:
        self._check_open()
        declared = dict(self._declared or {})
        if is_whole := declared.get("metadata") == Field(axis="episode"):
            del declared["metadata"]  # The store has this column already.
        sink = Sink(self._database, declared)
        self._collector = Collector(sink, self._actors, self._max_length, self._mode, self._detect_resets)
        self._collector.keeps_metadata_whole = is_whole
        atexit.register(self.close)  # after the sink's own, so it runs first
        if any(field.clock for field in (self._declared or {}).values()):
            self.refresh()  # A stored column may have just become a clock.
        return self._collector

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("the replay buffer is closed")

    def _take_in(self) -> None:
        if self._collector and self._collector.changed:
            self._contents.take_in(self._collector.changed)
            self._collector.changed.clear()

    def refresh(self) -> int:
        """Take in other processes' new episodes, and count them. `sample` does this every few seconds."""
        with self._lock.held:
            settle(self._database)
            return self._refresh()

    def _refresh(self) -> int:
        """It waits for no server's commit."""
        self._take_in()
        if self._collector:
            self._collector.widen_columns()
        self._refresh_at = time.monotonic() + REFRESH_SECONDS
        return self._contents.refresh(self._collector.committed() if self._collector else [])

    def _catch_up(self) -> None:
        self._take_in()
        if time.monotonic() > self._refresh_at or self._contents.pool.misfits:
            self._refresh()
            self._saver.tend()
            if misfits := self._contents.pool.misfits:
                raise InputError(f"no dtype holds both the stored and the new values of {min(misfits.values())!r}")

    def sample(self, batch_size: int, *, demos: Snapshot | None = None, demo_ratio: float = 0.5) -> Any:
        """Draw a batch, with replacement.

        Args:
            batch_size: How many items it has.
            demos: A snapshot of demonstrations, from which a part of the batch is drawn uniformly. The batch gains
                `is_demo`.
            demo_ratio: The share of the batch that comes from `demos`, from 0 to 1.
        """
        with self._lock.held:
            own = count = whole_number("batch_size", batch_size, 1)
            if limiter := self._limiter:
                own -= 0 if demos is None else round(count * number("demo_ratio", demo_ratio, 0, 1))
                if own:
                    limiter.wait_for(lambda: len(self) > 0 and self._drawing.has_begun())
                    limiter.wait(LEARNER)
            self._catch_up()
            if demos is None:
                batch = self._drawing.batch(count, self.beta)
            else:
                batch = self._demos.mixed(count, self.beta, selection_of(demos), demo_ratio)
            self._contents.handed.note(batch["key"])
            if limiter and own:
                limiter.count(LEARNER, own)
        return self._transform(batch) if self._transform else batch

    def update(self, keys: Any, priorities: Any) -> None:
        """Give steps new priorities, all or none. The buffer needs an `alpha` above 0.

        Args:
            keys: `[B, 2]`, as in `batch["key"]`. Demonstrations, and steps that have left, are passed over.
            priorities: A number for each key, such as its TD error.
        """
        with self._lock.held:
            if not self._contents.priorities:
                raise InputError("this buffer draws uniformly; for priorities make it with alpha above 0")
            self._contents.update(*as_update(keys, priorities))
            self._saver.save_if_due()

    def write(self, keys: Any, values: Mapping[str, Any], *, mask: Any = None) -> None:
        """Give fields new values at some steps, all or none, such as recurrent states.

        They count from the next draw, and are saved as annotations when priorities are.

        Args:
            keys: `[B, 2]`, as in `batch["key"]`. Demonstrations, and steps that have left, are passed over.
            values: A dict by field: `[B, ...]` with a value for each key, or `[B, T, ...]` for the keys' windows.
            mask: `[B]` or `[B, T]`, false where nothing is to be written.
        """
        with self._lock.held:
            self._check_open()
            self._catch_up()
            self._writes.write(keys, values, mask)
            self._saver.note_write(self.close)

    def flush(self) -> None:
        """On return, every step is on disk, and every episode that has ended is stored with its priorities.

        What `update` and `write` gave an open episode is saved only once it has ended, or by `close`.
        """
        with self._lock.held:
            self._check_open()
            if self._limiter:
                self._limiter.settle()
            if self._collector:
                self._collector.end_forsaken()
                self._collector.sink.flush()
            self.refresh()
            self._saver.save()

    def evict(self) -> int:
        """Delete from the store the episodes that `capacity` has pushed out, free their space, and count them.

        Episodes that `sample` has been given as `demos` stay.
        """
        with self._lock.held:
            database = self._database.writable()
            self.flush()
            count = database.delete(np.setdiff1d(self._contents.displaced(), self._demos.spared))
            if self._collector:
                self._collector.sink.pipeline.forget_digests()
            upkeep.compact(database, merge=False)
            self.refresh()
            return count

    def close(self) -> None:
        """Flush, and keep the unfinished episodes too. Nobody is held back any longer."""
        if self._collector and self._collector.sink.is_forked:
            return
        with self._lock.held:
            if self._closed:
                return
            if self._limiter:
                self._limiter.close()
            if self._collector:
                self._collector.sink.close()
            self.refresh()
            self._saver.close()
            self._closed = True
            if self._lease:
                self._lease.release()
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a ReplayBuffer cannot be pickled or copied, since its steps are in its store. "
            "Call flush(), and make a new buffer on the same store"
        )

    def __repr__(self) -> str:
        capacity, path = self._contents.ring.capacity, self._database.folder.uri
        return f"ReplayBuffer({len(self):,} of {capacity:,} steps, in {path!r})"
