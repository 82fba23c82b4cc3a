"""Between environments and a trainer: registrations, and the queue of groups, all of which outlive the process.

The queue is the current run's episodes that lack the annotation `served_step`. Only their ids are kept in memory.
"""

import bisect
import json
import logging
import threading
import uuid
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rollstore.formats import atropos
from rollstore.formats.driver import add_episodes
from rollstore.formats.progress import Progress
from rollstore.read import groups
from rollstore.read.loading import load
from rollstore.schema.errors import InputError
from rollstore.schema.layout import find
from rollstore.server.batching import Group, can_fill, choose, exactly
from rollstore.storage import copies
from rollstore.storage.backends.base import HOME
from rollstore.storage.failures import reported
from rollstore.store import Store, database_of
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.sink import Sink

STATE = f"{HOME}/server.json"
RUN, SERVED = "server_run", "served_step"
log = logging.getLogger("rollstore.serve")


def _new_run(number: int) -> dict[str, Any]:
    return {"run": number, "id": uuid.uuid4().hex[:12], "trainer": None, "started": False, "step": 0, "envs": []}


class Exchange:
    """`state` and `waiting` are replaced and never changed, so they can be read without waiting for the disk."""

    def __init__(self, store: Store) -> None:
        self._store, self._database = store, database_of(store).writable().bound()
        self._folder = self._database.folder
        self._changing = threading.RLock()  # the state, and what is served
        self._queueing = threading.RLock()  # the lists below; never held while the disk is used
        self._queue: list[Group] = []
        self._odd: dict[int | None, list[Group]] = {}
        self._pending: deque[tuple[EpisodeBuilder, str, Group]] = deque()  # an episode of the group, and the run
        self._latest: Group | None = None
        self._said: set[str] = set()
        self.waiting: Counter[tuple[int | None, int]] = Counter()  # groups, by environment and size
        saved = self._saved()
        self.state: dict[str, Any] = saved or _new_run(0)
        if saved:
            self._recover()
        else:
            self._save()
        self._sink = Sink(self._database)

    @property
    def run(self) -> str:
        return f"{self.state['run']}-{self.state['id']}"

    def _saved(self) -> dict[str, Any] | None:
        """The state is written twice. The copy, which has a checksum, counts unless it has fallen behind."""
        with reported(f"read {self._folder.path(STATE)}"):
            content, copy = self._folder.read(STATE), copies.read(self._folder, STATE)
            if copy is None:
                return json.loads(content) if content else None
            with suppress(ValueError, KeyError, TypeError):
                if (state := json.loads(content or b""))["saves"] > json.loads(copy)["saves"]:
                    return dict(state)
            return dict(json.loads(copy))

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
            self._latest = Group(tuple(found.ids[members].tolist()), found.value("env_id", members[0]))
            if found.value(SERVED, members[0]) is None:
                self._queue.append(self._latest)
        self.waiting = Counter((group.env, group.size) for group in self._queue)

    def _save(self, **changes: Any) -> None:
        with self._changing, self._database.writing():
            state = self.state | changes | {"saves": self.state.get("saves", 0) + 1}
            self._folder.write(STATE, content := json.dumps(state).encode())
            copies.write(self._folder, STATE, content)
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
            if self.state["trainer"] is None:
                self._save(trainer=trainer, step=trainer["starting_step"])
            elif changed := [
                key for key in ("batch_size", "max_token_len") if trainer[key] != self.state["trainer"][key]
            ]:
                self._warn(
                    f"the run keeps its first trainer's {' and '.join(changed)}; GET /reset_data starts a new run"
                )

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
        envs = self.state["envs"]
        return envs[number] if number is not None and 0 <= number < len(envs) else None

    def reset(self) -> None:
        with self._changing:
            self._save(**_new_run(self.state["run"] + 1))
            with self._queueing:
                self._queue, self._odd, self._latest, self._said, self.waiting = [], {}, None, set(), Counter()

    def post(self, posted: Sequence[dict[str, Any]]) -> list[int | None]:
        """Store groups, all or none, and return when they are durable.

        For a group of another size than its environment registered, the result is what Atropos calls the buffer's size.
        """
        self._sink.check()
        run, step, rollouts = self.run, self.state["step"], []
        for group in posted:
            env = self.env(group.get("env_id"))
            attributes = {RUN: run, "trainer_step": step, "source": env and env["name"]}
            rollouts.append(atropos.to_episodes(group, uuid.uuid4().hex, keyed=False, **attributes))
        builders = add_episodes(self._sink, [episode for each in rollouts for episode in each], Progress())
        ids = iter(builders)
        added = [
            Group(tuple(next(ids) for _ in each), group.get("env_id"))
            for each, group in zip(rollouts, posted, strict=True)
        ]
        with self._queueing:
            self._pending.extend((builders[group.ids[0]], run, group) for group in added)
        if added:
            builders[added[0].ids[0]].wait_until_durable()
        self._settle()
        return [self._buffered(group) for group in added]

    def _settle(self) -> None:
        """Queue what has been committed, even if its post was told of a failure that has since been made good."""
        with self._queueing:
            waiting = Counter(self.waiting)
            while self._pending and self._pending[0][0].is_durable:
                _, run, group = self._pending.popleft()
                if run == self.run:
                    bisect.insort(self._queue, group, key=lambda each: each.ids[0])
                    waiting[group.env, group.size] += 1
                    self._latest = group
            self.waiting = waiting

    def _buffered(self, group: Group) -> int | None:
        """Only a figure for the reply: the group is in the queue like any other."""
        if (trainer := self.state["trainer"]) and group.size > trainer["batch_size"]:
            self._warn(f"groups of {group.size} are stored but never served: a batch has {trainer['batch_size']}")
        env = self.env(group.env)
        if env is None or env["group_size"] == group.size:
            return None
        with self._queueing:
            odd = [*self._odd.get(group.env, [])[-1000:], group]
            whole = exactly(odd, env["group_size"]) or []
            self._odd[group.env] = [each for each in odd if each not in whole]
            return sum(each.size for each in self._odd[group.env])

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
            while chosen := choose(list(self._queue), size, shares):
                bodies = self._read(chosen)
                if gone := [group for group, body in zip(chosen, bodies, strict=True) if body is None]:
                    self._remove(gone)
                    continue
                step = self.state["step"]
                try:
                    self._store.annotate(SERVED, {episode: step for group in chosen for episode in group.ids})
                except InputError:
                    if None in self._read(chosen):
                        continue  # deleted just now
                    raise
                self._remove(chosen)
                self.state = self.state | {"step": step + 1}
                return [body for body in bodies if body]
            if sum(count * each for (_, each), count in self.waiting.items()) >= size:
                self._check_fill([each for _, each in self.waiting], "the waiting groups")
            return None

    def _remove(self, chosen: Sequence[Group]) -> None:
        with self._queueing:
            taken = set(chosen)
            self._queue = [group for group in self._queue if group not in taken]
            self._odd = {env: [group for group in odd if group not in taken] for env, odd in self._odd.items()}
            self.waiting = self.waiting - Counter((group.env, group.size) for group in chosen)

    def _read(self, chosen: Sequence[Group]) -> list[dict[str, Any] | None]:
        """What was posted. None for a group of which an episode has been deleted."""
        version, ids = self._database.version(), np.sort([episode for group in chosen for episode in group.ids])
        selection = load(version, version.find(ids), atropos.COLUMNS)
        places = (find(selection.ids, np.array(group.ids)) for group in chosen)
        return [atropos.to_group(selection, at.tolist()) if at.min() >= 0 else None for at in places]

    def latest(self) -> dict[str, Any] | None:
        return self._read([latest])[0] if (latest := self._latest) else None

    def close(self) -> None:
        self._sink.close()
        self._save()
