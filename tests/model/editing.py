"""The machine's operations that edit stored episodes: annotating, labelling, trimming, renaming and dropping."""

from contextlib import contextmanager

import rollstore as rs
from tests.model import checks
from tests.model.model import COLUMNS, POSITION, axis_length, column, present
from tests.model.operations import listed, operation, some

ANNOTATED = [name for name in COLUMNS if name != "action"]
TIMED = [name for name in ANNOTATED if column(name).axis != "episode"]
ATTRIBUTES = [name for name in ANNOTATED if name not in TIMED]
FIXED = ("reward", "terminated")  # Other columns follow from these.


class Editing:
    def some_episodes(self, random):
        return some(random, self.model.episodes())

    @operation()
    def annotate_by_dict(self, random):
        for name in some(random, ANNOTATED):
            values = {episode["id"]: self.whole_value(episode, name) for episode in self.some_episodes(random)}
            assert self.store.annotate(name, values) == len(values)
            self.model.annotate(name, values)

    def whole_value(self, episode, name):
        if name in ATTRIBUTES:
            return self.entry(name)
        return column(name).array([self.entry(name) for _ in range(axis_length(episode, name))])

    @operation()
    def annotate_episodes_by_sql(self, random):
        name = random.choice(ATTRIBUTES)
        values = {
            each["id"]: self.entry(name) if random.random() < 0.8 else None for each in self.some_episodes(random)
        }
        kind = {float: "double", str: "text", bool: "boolean"}[column(name).kind]
        rows = listed(f"({id}, {'null' if value is None else repr(value)}::{kind})" for id, value in values.items())
        assert self.store.annotate(name, f"select * from (values {rows})") == len(values)
        self.model.annotate(name, values)

    @operation()
    def annotate_steps_by_sql(self, random):
        name, episodes = random.choice(TIMED), self.some_episodes(random)
        if name in self.model.ever_with_gaps:  # Whether a step without a value is NaN or missing is left open there.
            self.label(random, name, [each for each in episodes if name not in each])
        for _ in range(random.randint(1, 2)):
            first = random.randrange(max(each["length"] for each in episodes))
            last, base = first + random.randrange(3), 1000 * next(self.numbers)
            is_text = column(name).kind is str
            values = {
                (each["id"], step): column(name).kind(base + step)
                for each in episodes
                for step in range(first, min(last + 1, each["length"]))
            }
            chosen = f"episode_id in ({listed(each['id'] for each in episodes)}) and step between {first} and {last}"
            value = f"({base} + step)::{'text' if is_text else 'double'}"
            self.store.annotate(name, f"select episode_id, step, {value} from steps where {chosen}")
            self.model.annotate_steps(name, values)

    def label(self, random, name, episodes):
        if not episodes:
            return
        shortest = min(each["length"] for each in episodes)
        first, last = sorted(random.sample(range(shortest + 1), 2))
        values = {each["id"]: self.entry(name) for each in episodes}
        assert self.store.annotate(name, values, steps=(first, last)) == len(values)
        self.model.label(name, values, first, last)

    @operation()
    def label_spans(self, random):
        for name in some(random, TIMED):
            self.label(random, name, self.some_episodes(random))

    @operation(lambda self: self.annotated_steps())
    def clear_span(self, random):
        name, id = random.choice(self.annotated_steps())
        first, last = sorted(random.sample(range(self.model.episode(id)["length"] + 1), 2))
        self.store.annotate(name, {id: None}, steps=(first, last))
        self.model.label(name, {id: None}, first, last)

    def annotated_steps(self):
        return [(name, id) for name in TIMED for id in self.model.annotations[name] if id in self.model.recorded]

    @operation()
    def trim(self, random):
        """With sensors and no frame rate, only the end can be cut."""
        ranges = {}
        for episode in self.some_episodes(random):
            start, stop = sorted(random.sample(range(episode["length"] + 1), 2))
            ranges[episode["id"]] = 0 if "imu/time" in episode else start, stop
        rows = listed(f"({id}, {start}, {stop})" for id, (start, stop) in ranges.items())
        assert rs.open(self.store.path).trim(random.choice([ranges, f"from (values {rows})"])) == len(ranges)
        self.model.trim(ranges)

    @operation(lambda self: self.model.trims.keys() & self.model.recorded.keys())
    def undo_trims(self, random):
        ranges = dict.fromkeys(some(random, sorted(self.model.trims.keys() & self.model.recorded.keys())))
        self.store.trim(ranges)
        self.model.trim(ranges)

    @contextmanager
    def alone(self, random):
        """Names change only while no writer or buffer is open."""
        self.reopen(random)
        self.writer.close()
        self.close_buffer()
        yield
        self.writer = self.new_writer()
        self.open_buffer(random)

    @operation()
    def rename(self, random):
        """There and back, since the model knows a column by its name."""
        with self.alone(random):
            episodes = self.model.episodes()
            old = random.choice([name for name in present(episodes, "step", "episode") if name not in FIXED])
            assert self.store.rename(old, "other") == ["other"]
            if random.random() < 0.5:
                self.store.compact()
            renamed = [{"other" if name == old else name: value for name, value in each.items()} for each in episodes]
            checks.snapshot(self.store.select(), renamed)
            self.store.rename("other", old)

    def droppable(self):
        names = present(self.model.episodes(), "step", "observation", "episode")
        return [name for name in names if name not in (*FIXED, POSITION, "action")]

    @operation(droppable)
    def drop(self, random):
        with self.alone(random):
            name = random.choice(self.droppable())
            assert self.store.drop(name) == [name]
            self.model.drop(name)

    @operation()
    def remove_annotations(self, random):
        name = random.choice(sorted(name for name, values in self.model.annotations.items() if values) or ANNOTATED)
        values = dict.fromkeys(some(random, self.model.recorded))
        self.store.annotate(name, values)
        self.model.annotate(name, values)
