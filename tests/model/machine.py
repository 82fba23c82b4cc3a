"""A state machine that does the same to a store and to the model, through the public API alone.

To cover a new operation, give `Model` its meaning and add an `@operation` here, or in editing.py.
A new way of reading goes in checks.py.
"""

import itertools
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import rollstore as rs
from rollstore.store import database_of
from tests.model import checks
from tests.model.editing import Editing
from tests.model.model import (
    COLUMNS,
    POSITION,
    Model,
    as_episode,
    as_fields,
    as_readings,
    column,
    present,
    timed,
    with_gaps,
)
from tests.model.operations import OPERATIONS, listed, operation, some

REACHED = Counter()  # How often each operation has run, over all examples.
SENSORS = {"imu": rs.Field(axis="imu"), "imu/time": rs.Field(clock=True), "imu/cloud": rs.Field(ragged=True)}
# An operation makes its smaller choices with this. Hypothesis's own would nearly all be the simplest in a short run.
RANDOM = st.randoms(use_true_random=True)


class View(NamedTuple):
    """A snapshot, and the episodes that it must hold for ever."""

    snapshot: rs.Snapshot
    episodes: list


class StoreMachine(Editing, RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.model, self.numbers = Model(), itertools.count(1)
        self.store = rs.open(self.folder / "store", create=True)
        self.writer, self.buffer = self.new_writer(), None
        self.unfinished = {}  # The steps of each episode that the writer has begun.
        self.readings = defaultdict(list)  # By id, what such an episode has on the axis of its sensors.
        self.held, self.turns = [], Counter()

    @initialize(random=RANDOM)
    def start(self, random):
        """Begin with something of everything, so that few steps are spent on getting there."""
        for key in ("a", "b", None, None):
            self.add_episode(random, key)
        self.flush_writer()
        if random.random() < 0.7:
            self.trim(random)
        self.hold(random)
        self.open_buffer(random)

    @rule(data=st.data(), random=RANDOM)
    def operate(self, data, random):
        """Operations take rough turns. Given a rule for each, Hypothesis would hardly try some in a short run."""
        possible = [name for name, when in OPERATIONS.items() if when(self)]
        fewest = min(self.turns[name] for name in possible)
        name = data.draw(st.sampled_from([name for name in possible if self.turns[name] <= fewest + 1]))
        self.turns[name] += 1
        REACHED[name] += 1
        getattr(self, name)(random)

    def teardown(self):
        self.writer.close()
        if self.buffer is not None:
            self.buffer.close()
        shutil.rmtree(self.folder)

    @invariant()
    def the_store_holds_the_model(self):
        checks.snapshot(self.store.select(), self.model.episodes())
        assert (len(self.store), self.store.tags) == (len(self.model.recorded), list(self.model.tags))

    # No two values are alike, so one that turns up in the wrong place or at the wrong time is noticed.

    def entry(self, name):
        number, kind = next(self.numbers), np.int16 if name == "action" else column(name).kind
        return {str: f"é{number}", bool: number % 2 == 0}.get(kind, kind(number))

    def new_step(self, with_note):
        return {name: self.entry(name) for name in (POSITION, "action", "reward", *["note"] * with_note)}

    def new_attributes(self, random):
        return {"terminated": random.random() < 0.5} | ({"task": self.entry("task")} if random.random() < 0.5 else {})

    def new_path(self):
        return self.folder / f"export-{next(self.numbers)}"

    # Writing

    def new_writer(self):
        return self.store.writer(SENSORS, flush_seconds=3600)  # The model could not tell when a timer commits.

    def add_episode(self, random, key):
        with_note = random.random() < 0.5
        steps = [self.new_step(with_note) for _ in range(random.randint(1, 4))]
        fields = as_fields(steps, self.entry(POSITION) if random.random() < 0.6 else None)
        attributes = self.new_attributes(random) | {"source_key": key}
        id, holder = self.writer.add(fields, **attributes), self.model.id_of(key)
        if holder is None:
            self.model.claim(id)
            self.model.end(as_episode(id, fields, attributes))
        else:
            assert id == holder

    def flush_writer(self):
        self.writer.flush()
        self.model.flush()

    @operation()
    def add(self, random):
        for key in some(random, ["a", "b", None]):
            self.add_episode(random, key)
        if random.random() < 0.6:
            self.flush_writer()

    @operation()
    def add_conversation(self, random):
        """Documents and strings in one column."""
        said = [{"role": "user", "content": self.entry("task")}]
        fields = as_fields([self.new_step(with_note=False)], None)
        attributes = self.new_attributes(random) | {
            "source_key": None,
            "talk": random.choice([said, self.entry("task")]),
        }
        id = self.writer.add(fields, **attributes)
        self.model.claim(id)
        self.model.end(as_episode(id, fields, attributes))

    @operation()
    def begin(self, random):
        for _ in range(2):
            episode = self.writer.begin()
            self.model.claim(episode.id)
            self.unfinished[episode] = []
        self.step(random)

    def step_episode(self, episode):
        self.unfinished[episode].append(self.new_step(with_note=episode.id % 2))
        episode.step(self.unfinished[episode][-1])

    @operation(lambda self: self.unfinished)
    def step(self, random):
        for episode in some(random, self.unfinished):
            self.step_episode(episode)

    @operation(lambda self: self.unfinished)
    def end(self, random):
        episode = random.choice(list(self.unfinished))
        self.step_episode(episode)
        final, attributes = self.entry(POSITION) if random.random() < 0.6 else None, self.new_attributes(random)
        assert episode.end(final and {"position": final}, **attributes) == episode.id
        self.model.end(self.as_recorded(episode.id, self.unfinished.pop(episode), final, attributes))

    def as_recorded(self, id, steps, final=None, attributes=None):
        return as_episode(id, as_fields(steps, final), attributes or {}) | as_readings(self.readings[id])

    @operation(lambda self: self.unfinished)
    def extend(self, random):
        """Entries with a clock, of which some are ragged and some are missing. An episode's first is whole."""
        episode = random.choice(list(self.unfinished))
        self.step_episode(episode)
        readings, new = self.readings[episode.id], random.randint(1, 3)
        for time in itertools.islice(self.numbers, new):
            whole = {"cloud": np.full((1 + time % 3, 2), float(time)), "force": float(time)}
            kept = {name: None if readings and random.random() < 0.3 else value for name, value in whole.items()}
            readings.append({"time": float(time)} | kept)
        episode.extend({"imu": {name: [each[name] for each in readings[-new:]] for name in readings[0]}})

    @operation(lambda self: self.unfinished)
    def crash(self, random):
        """A copy has the files of a killed writer. It gets the open episodes, and this store does not."""
        self.step(random)
        self.flush_writer()
        with database_of(self.store).folder.lock("upkeep"):  # so that no file goes while they are copied
            copy = shutil.copytree(self.store.path, self.new_path(), ignore=shutil.ignore_patterns("leases"))
        begun = {episode.id: steps for episode, steps in self.unfinished.items() if steps}
        interrupted = [self.model.as_stored(self.as_recorded(*each)) | {"interrupted": True} for each in begun.items()]
        found = rs.open(copy)
        theirs = listed([-1, *(self.model.used_ids)])  # The replay buffer's open episode may have come back too.
        episodes = sorted(self.model.episodes() + interrupted, key=lambda episode: episode["id"])
        checks.snapshot(found.select(f"id in ({theirs})"), episodes)

    @operation(lambda self: self.unfinished)
    def discard(self, random):
        episode = random.choice(list(self.unfinished))
        episode.discard()
        del self.unfinished[episode]

    @operation()
    def flush(self, random):
        self.flush_writer()

    @operation()
    def reopen(self, random):
        """Closing keeps the unfinished episodes that have steps. Snapshots and the buffer stay open."""
        self.writer.close()
        for episode, steps in self.unfinished.items():
            if steps:
                self.model.end(self.as_recorded(episode.id, steps))
        self.model.flush()
        self.store, self.unfinished = rs.open(self.store.path, check=random.random() < 0.5), {}
        self.writer = self.new_writer()

    @operation(lambda self: len(self.model.action_dtypes) > 1)
    def widen(self, random):
        """Another writer does it, while this one and the buffer hold actions in the old type."""
        del self.model.action_dtypes[0]
        dtype = self.model.action_dtypes[0]
        fields = as_fields([self.new_step(with_note=False) | {"action": dtype(np.iinfo(dtype).max)}])
        self.add_episode(random, None)
        with rs.open(self.store.path).writer() as other:
            id = other.add(fields)
        self.model.claim(id)
        self.model.recorded[id] = as_episode(id, fields, {})
        self.check_buffer()

    @operation()
    def share(self, random):
        """Other writers each store the same episode, and some of its columns are shared from then on."""
        declared = dict.fromkeys(some(random, [POSITION, "action", "note", "task"]), rs.Field(shared=True))
        fields, attributes = as_fields([self.new_step(with_note=True)]), {"task": self.entry("task")}
        for copies in (2, 1):
            with rs.open(self.store.path).writer(declared) as other:
                ids = [other.add(fields, **attributes) for _ in range(copies)]
            for id in ids:
                self.model.claim(id)
                self.model.recorded[id] = as_episode(id, fields, attributes)

    # Upkeep

    @operation()
    def delete(self, random):
        """Through the writer's own store, or through another as a second process would."""
        ids = some(random, self.model.recorded)[:2]
        store = random.choice([self.store, rs.open(self.store.path)])
        assert store.delete(f"id in ({listed(ids)})") == len(ids)
        self.model.delete(ids)
        if not self.model.recorded:  # The other operations need an episode.
            assert not len(self.store.select())
            self.add_episode(random, None)
            self.flush_writer()

    @operation()
    def compact(self, random):
        self.store.compact()
        assert self.store.verify(repair=random.random() < 0.5) == []

    @operation()
    def tag(self, random):
        name = f"t{next(self.numbers)}"
        self.store.tag(name)
        self.model.tag(name)

    @operation(lambda self: self.model.tags)
    def untag(self, random):
        name = random.choice(list(self.model.tags))
        self.store.untag(name)
        del self.model.tags[name]

    # Reading

    def opened(self, tag):
        """The store at a tag, or as it is now, and its episodes."""
        if tag is None:
            return self.store, self.model.episodes()
        return rs.open(self.store.path, version=tag), self.model.tags[tag]

    def any_tag(self, random):
        return random.choice([None, *self.model.tags])

    def new_view(self, random, tag):
        store, episodes = self.opened(tag)
        if random.random() < 0.7:
            return View(store.select(), episodes)
        ids = [episode["id"] for episode in some(random, episodes)]
        return View(store.select(f"id in ({listed(ids)})"), [each for each in episodes if each["id"] in ids])

    def any_view(self, random):
        return random.choice(self.held) if random.random() < 0.5 else self.new_view(random, self.any_tag(random))

    @operation()
    def hold(self, random):
        """It is not read yet, so that whatever it loads late is loaded from a store that has changed."""
        self.held = [*self.held[-2:], self.new_view(random, self.any_tag(random))]

    @operation()
    def read_the_past(self, random):
        for view in self.held:
            checks.snapshot(*view)
        for tag in self.model.tags:
            store, episodes = self.opened(tag)
            checks.snapshot(store.select(), episodes)

    @operation()
    def query(self, random):
        checks.sql(*self.opened(self.any_tag(random)))

    @operation()
    def read_datasets(self, random):
        view = self.any_view(random)
        checks.transitions(*view, n_step=random.randint(1, 3), frame_stack=random.randint(1, 2))
        checks.windows(*view, offsets=some(random, range(-2, 3)))
        checks.whole_episodes(*view)
        checks.clips(*view)
        checks.mixture([view, self.any_view(random)], weights=[random.randint(1, 3), 2])

    @operation()
    def select_steps(self, random):
        store, episodes = self.opened(self.any_tag(random))
        names = [name for name in present(episodes, "step") if name in COLUMNS and column(name).kind is not str]
        checks.selected_steps(store, episodes, random.choice(names), random.randint(2, 3))

    @operation()
    def export(self, random):
        checks.exported_store(*random.choice(self.held), self.new_path())
        checks.exported_parquet(*self.any_view(random), self.new_path())

    @operation()
    def save_priorities(self, random):
        tag = self.any_tag(random)
        store, episodes = self.opened(tag)
        if keys := checks.keys_of(checks.transition_items(episodes, [])):
            values = {key: float(random.randint(1, 9)) for key in some(random, keys)}
            sampler = rs.PrioritizedSampler(rs.Transitions(store.select(), fields=["reward"]), 1)
            sampler.update(list(values), list(values.values()))
            if tag is None:
                values = {(id, self.model.kept(id)[0] + step): value for (id, step), value in values.items()}
            if random.random() < 0.5:  # The sampler's snapshot is then older than the trims.
                self.trim(random)
            sampler.save()
            self.model.save_priorities(values, tag)
            store, episodes = self.opened(tag)
            if checks.transition_items(episodes, []):
                checks.priorities(store.select(), episodes, self.model.priorities(tag))

    # The replay buffer

    def open_buffer(self, random):
        self.buffer_fields = [name for name in timed(self.model.episodes()) if name in COLUMNS]
        self.buffer_shape = {"n_step": random.randint(1, 3), "frame_stack": random.randint(1, 2)}
        self.played, self.position = [], self.entry(POSITION)  # The buffer's unfinished episode, and where it stands.
        options = {"alpha": random.choice([0, 0.5]), "fields": self.buffer_fields, "gamma": checks.GAMMA}
        self.buffer = rs.ReplayBuffer(self.store, 1000, **options, **self.buffer_shape)

    def played_episode(self, id, **attributes):
        return self.model.as_stored(as_episode(id, as_fields(self.played, self.position), attributes))

    def commit_played(self, **attributes):
        """The buffer does not say which id it gave its episode, but only one can be new."""
        (id,) = set(self.store.select().ids.tolist()) - self.model.recorded.keys()
        self.model.claim(id)
        self.model.recorded[id] = self.played_episode(id, **attributes)
        self.played, self.position = [], self.entry(POSITION)

    @operation()
    def play(self, random):
        for _ in range(random.randint(1, 3)):
            step = self.new_step(with_note=False) | {POSITION: self.position}
            self.played.append(step)
            self.position = self.entry(POSITION)
            terminated, truncated = random.choice([(True, False), (False, True), *[(False, False)] * 4])
            seen, following = {"position": step[POSITION]}, {"position": self.position}
            self.buffer.add(seen, step["action"], step["reward"], following, terminated, truncated)
            if terminated or truncated:
                self.buffer.flush()  # The model could not tell when the buffer's timer commits.
                self.commit_played(terminated=terminated, truncated=truncated)
        self.check_buffer()

    @operation()
    def sample(self, random):
        self.check_buffer()

    @operation(lambda machine: checks.transition_items(machine.model.episodes(), []))
    def write_back(self, random):
        """It is drawn at once, and stored by the flush."""
        self.buffer.refresh()
        name = random.choice(["reward", POSITION])
        keys = list(map(tuple, self.buffer.sample(6)["key"].tolist()))
        if any(is_stored := [id in self.model.recorded for id, _ in keys]):
            values = [float(next(self.numbers)) for _ in keys]
            self.buffer.write(keys, {name: values}, mask=is_stored)
            self.model.annotate_steps(name, dict(itertools.compress(zip(keys, values, strict=True), is_stored)))
            self.check_buffer()
            self.buffer.flush()

    def check_buffer(self):
        self.buffer.refresh()
        episodes = self.model.episodes()
        if not self.played and not checks.transition_items(episodes, []):
            assert len(self.buffer) == 0
            return
        batch = self.buffer.sample(64)
        batch.pop("weight", None)
        if self.played:
            unknown = set(batch["key"][:, 0].tolist()) - self.model.used_ids
            episodes.append(self.played_episode(min(unknown, default=-1)))
        fields = [name for name in self.buffer_fields if name not in with_gaps(episodes)]
        for name in with_gaps(episodes):
            for key in (name, f"{name}_mask", f"next_{name}", f"next_{name}_mask"):
                batch.pop(key, None)
        items = checks.transition_items(episodes, fields, **self.buffer_shape)
        assert len(self.buffer) == len(items)
        checks.drawn_from(batch, items)

    def close_buffer(self):
        self.buffer.close()
        if self.played:
            self.commit_played()

    @operation()
    def replace_buffer(self, random):
        self.close_buffer()
        self.open_buffer(random)
