"""Between environments and a trainer: registrations, and the queue of groups, all of which outlive the process.

The queue is the current run's episodes that lack the annotation `served_step`. In a folder, plain groups and the marks
of batches go through a write-ahead log. All else is committed before it is answered.
"""

import itertools
import logging
import random
import threading
import uuid
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore.formats import atropos
from rollstore.formats.driver import add_episodes
from rollstore.formats.progress import Progress
from rollstore.read import groups
from rollstore.read.loading import load
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, RAW, TEXT, TRIM, Spec
from rollstore.schema.layout import find
from rollstore.server import plain, runs
from rollstore.server.batching import Group, can_fill
from rollstore.server.rounds import Rounds
from rollstore.server.waiting import Queue
from rollstore.store import Store, database_of
from rollstore.write import segments
from rollstore.write.annotations import annotate
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.log import WriteAheadLog
from rollstore.write.sink import Sink

RUN, SERVED = "server_run", "served_step"
_SPECS = (*plain.SPECS, Spec(RUN, EPISODE, TEXT), Spec("trainer_step", EPISODE, RAW, "int64"))
_GROUP_BITS = 52  # as in an imported group's id
log = logging.getLogger("rollstore.serve")


class Exchange:
    """`state` and `waiting` are replaced and never changed, so they can be read without waiting for the disk."""

    def __init__(self, store: Store) -> None:
        self._store, self._database = store, database_of(store).writable().bound()
        self._folder = self._database.folder
        self._changing = threading.RLock()  # the state, and what is served
        self._queueing = threading.Lock()  # which run has which queue, and `_pending`; never held for the disk
        self._queue = Queue()
        self._pending: deque[tuple[EpisodeBuilder, Queue, Group]] = deque()  # each with an episode of the group
        self._said: set[str] = set()
        self._has_marked = False
        segments.catch_up(self._database)  # Without what the last server logged, the queue would be wrong.
        saved = runs.saved(self._folder)
        self.state: dict[str, Any] = saved or runs.new_run(0)
        if saved:
            self._recover()
        else:
            self._save()
        self._sink, home = Sink(self._database), self._folder.log()
        self._log = WriteAheadLog(self._database, home, self._sink, _SPECS) if home else None
        self._rounds, self._random = self._log and Rounds(self._log), random.Random()

    @property
    def run(self) -> str:
        return runs.name_of(self.state)

    @property
    def waiting(self) -> Counter[tuple[int | None, int]]:
        """Groups, by environment and size."""
        return self._queue.counts

    def _recover(self) -> None:
        version = self._database.version()
        if RUN not in version.specs:
            return
        ids = self._store.sql(f"select id from episodes where {RUN} = ? order by id", [self.run])["id"].to_numpy()
        found = load(version, version.find(ids), ["group_id", "env_id", SERVED])
        if not len(found):
            return
        if SERVED in found.columns:
            steps, is_served = groups.attribute(found.column(SERVED))
            self.state["step"] = max(self.state["step"], int(steps[is_served].max()) + 1)
        for members in groups.members(groups.labels(found.column("group_id"))):
            group = Group(tuple(found.ids[members].tolist()), found.value("env_id", members[0]))
            if found.value(SERVED, members[0]) is None:
                self._queue.add(group)
            self._queue.latest = group

    def _save(self, **changes: Any) -> None:
        with self._changing, self._database.writing():
            state = self.state | changes | {"saves": self.state.get("saves", 0) + 1}
            runs.save(self._folder, state)
            with self._queueing:
                if state["id"] != self.state["id"]:
                    self._queue, self._said = Queue(), set()
                self.state = state

    def _warn(self, message: str) -> None:
        if message not in self._said and len(self._said) < 1000:
            self._said.add(message)
            log.warning(message)

    def _check_fill(self, sizes: Sequence[int], whose: str) -> None:
        if (trainer := self.state["trainer"]) and sizes and not can_fill(sizes, trainer["batch_size"]):
            self._warn(
                f"a batch of {trainer['batch_size']} can never be filled by {whose}, of sizes {sorted(set(sizes))}"
            )

    def register_trainer(self, trainer: dict[str, Any]) -> None:
        with self._changing:
            first, begun = self.state["trainer"], {"trainer": trainer, "step": trainer["starting_step"]}
            if first is None:
                return self._save(**begun)
            changes = "; ".join(runs.changes(first, trainer).values())
            if runs.is_another_experiment(first, trainer, self.state["step"]):
                last, left = self.run, self.waiting.total()
                self._save(**runs.new_run(self.state["run"] + 1, self.state) | begun)
                log.warning(
                    f"a trainer has registered as another experiment ({changes}), so the new run {self.run} begins. "
                    f"Start its environments anew. {left} waiting groups of run {last} stay stored, and are not "
                    "served. A trainer that is restarted resumes its run if it keeps its wandb_group and its settings"
                )
            elif changes:
                self._save(trainer=trainer | {"starting_step": first["starting_step"]})
                log.warning(f"a trainer resumes run {self.run} at step {self.state['step']}, and its {changes}")

    def register_env(self, env: dict[str, Any]) -> int:
        with self._changing:
            envs = self.state["envs"]
            name = f"{env['desired_name']}_{sum(each['desired_name'] == env['desired_name'] for each in envs)}"
            self._save(envs=[*envs, env | {"name": name, "connected": True}])
            self._check_fill([each["group_size"] for each in self.state["envs"]], "the registered environments' groups")
            return len(envs)

    def disconnect(self, number: int) -> None:
        with self._changing:
            self._save(
                envs=[env | {"connected": False} if at == number else env for at, env in enumerate(self.state["envs"])]
            )

    def env(self, number: int | None) -> dict[str, Any] | None:
        return runs.env_of(self.state, number)

    def reset(self) -> None:
        with self._changing:
            self._save(**runs.new_run(self.state["run"] + 1))

    def _attributes(self, posted: Sequence[dict[str, Any]]) -> tuple[list[Queue], list[dict[str, Any]]]:
        """For each group, the queue of the run that it belongs to, and what its episodes say of that."""
        with self._queueing:
            state, queue = self.state, self._queue
        queues, attributes = [], []
        for group in posted:
            run = runs.owner(state, number := group.get("env_id"))
            name, env = runs.name_of(run), runs.env_of(run, number)
            if run is not state:
                self._warn(f"environment {number} of run {name} still posts; its groups are stored, and are not served")
            queues.append(queue if run is state else Queue())
            attributes.append({RUN: name, "trainer_step": run["step"], "source": env and env["name"]})
        return queues, attributes

    def post(self, posted: Sequence[dict[str, Any]]) -> list[int | None]:
        """Store groups, all or none, and return when they are committed.

        For a group of another size than its environment registered, the result is what Atropos calls the buffer's size.
        """
        self._sink.check()
        queues, attributes = self._attributes(posted)
        rollouts = [
            atropos.to_episodes(group, uuid.uuid4().hex, keyed=False, **own)
            for group, own in zip(posted, attributes, strict=True)
        ]
        builders = add_episodes(self._sink, [episode for each in rollouts for episode in each], Progress())
        added = _grouped(list(builders), list(map(len, rollouts)), posted)
        with self._queueing:
            self._pending.extend(
                (builders[group.ids[0]], queue, group) for queue, group in zip(queues, added, strict=True)
            )
        if added:
            builders[added[0].ids[0]].wait_until_durable()
        self._settle()
        if self._log:
            self._log.refresh()  # These groups may have made the columns that later ones need.
        return list(map(self._buffered, queues, added))

    async def post_plain(self, posted: Sequence[plain.Plain]) -> list[int | None] | None:
        """As `post`, through the log. None if that cannot take them."""
        self._sink.check()
        others = [group.others for group in posted]
        queues, attributes = self._attributes(others)
        episodes = [
            group.with_attributes(group_id=self._random.getrandbits(_GROUP_BITS), **own)
            for group, own in zip(posted, attributes, strict=True)
        ]
        if not self._log or not self._rounds or not all(map(self._log.takes, episodes)):
            return None
        ids = await self._rounds.write(episodes)
        added = _grouped(ids, [len(each.lengths) for each in episodes], others)
        for queue, group, content in zip(queues, added, posted, strict=True):
            queue.add(group, content)
        return list(map(self._buffered, queues, added))

    def _settle(self) -> None:
        """Queue what has been committed, even if its post was told of a failure that has since been made good."""
        with self._queueing:
            while self._pending and self._pending[0][0].is_durable:
                _, queue, group = self._pending.popleft()
                queue.add(group)

    def _buffered(self, queue: Queue, group: Group) -> int | None:
        """Only a figure for the reply: the group is in the queue like any other."""
        if (trainer := self.state["trainer"]) and group.size > trainer["batch_size"]:
            self._warn(f"groups of {group.size} are stored but never served: a batch has {trainer['batch_size']}")
        env = self.env(group.env)
        return None if env is None or env["group_size"] == group.size else queue.buffered(group, env["group_size"])

    def batch(self) -> list[dict[str, Any]] | None:
        with self._changing:
            if not self.state["trainer"]:
                return None
            if not self.state["started"]:
                self._save(started=True)
            self._settle()
            size, envs = self.state["trainer"]["batch_size"], enumerate(self.state["envs"])
            shares = {
                at: env["min_batch_allocation"] for at, env in envs if env["connected"] and env["min_batch_allocation"]
            }
            while chosen := self._queue.choose(size, shares):
                bodies = self._read(chosen)
                if gone := [group for group, body in zip(chosen, bodies, strict=True) if body is None]:
                    self._queue.remove(gone)
                    continue
                step = self.state["step"]
                try:
                    self._mark([episode for group in chosen for episode in group.ids], step)
                except InputError:
                    if None in self._read(chosen):
                        continue  # deleted just now
                    raise
                self._queue.remove(chosen)
                self.state = self.state | {"step": step + 1}
                return [body for body in bodies if body]
            if sum(count * each for (_, each), count in self.waiting.items()) >= size:
                self._check_fill([each for _, each in self.waiting], "the waiting groups")
            return None

    def _mark(self, ids: list[int], step: int) -> None:
        """The first mark is committed at once, which shows that the store can hold them."""
        if self._log and self._has_marked:
            self._log.write(marks=[segments.Mark(SERVED, ids, step)])
        else:
            self._commit_logged(ids)
            annotate(self._database, SERVED, dict.fromkeys(ids, step), None)
            self._has_marked = True

    def _commit_logged(self, ids: Sequence[int]) -> None:
        if self._log and max(ids) > self._log.committed_id:
            self._log.flush()

    def _read(self, chosen: Sequence[Group]) -> list[dict[str, Any] | None]:
        """What was posted, as annotations and trims have changed it. None for a group that has lost an episode."""
        ids = sorted(episode for group in chosen for episode in group.ids)
        kept = list(filter(None, map(self._queue.content, chosen)))
        if len(kept) == len(chosen) and self._are_as_posted(np.array(ids)):
            return [content.to_group() for content in kept]
        self._commit_logged(ids)
        version = self._database.version()
        selection = load(version, version.find(np.array(ids)), atropos.COLUMNS)
        places = (find(selection.ids, np.array(group.ids)) for group in chosen)
        return [atropos.to_group(selection, at.tolist()) if at.min() >= 0 else None for at in places]

    def _are_as_posted(self, logged: np.ndarray) -> bool:
        assert self._log
        committed, database = logged[logged <= self._log.committed_id], self._database
        if not len(committed):
            return True
        tables = set(database.tables())
        overlays = (table for table in map(database.annotation, (*atropos.COLUMNS, TRIM)) if table in tables)
        is_annotated = any((table.latest().lookup(committed) >= 0).any() for table in overlays)
        return not is_annotated and bool((database.episodes.latest().lookup(committed) >= 0).all())

    def latest(self) -> dict[str, Any] | None:
        return self._read([latest])[0] if (latest := self._queue.latest) else None

    def close(self) -> None:
        if self._log:
            self._log.close()
        self._sink.close()
        self._save()


def _grouped(ids: list[int], sizes: Sequence[int], posted: Sequence[dict[str, Any]]) -> list[Group]:
    rest = iter(ids)
    return [
        Group(tuple(itertools.islice(rest, size)), group.get("env_id"))
        for size, group in zip(sizes, posted, strict=True)
    ]
