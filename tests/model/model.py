"""What a store should hold, in plain Python. Nothing here calls rollstore.

An episode is a dict, as `store.episode` gives it. Values are replaced and never changed in place, so a list of
episodes stays true as a snapshot.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Column:
    """is_recorded: whether episodes are written with it, so that an annotation of it is an overlay."""

    axis: str
    kind: type
    is_recorded: bool = False

    @property
    def nothing(self):
        """What stands at a step that has no value."""
        return "" if self.kind is str else np.nan

    def array(self, entries):
        """None is a missing entry."""
        if self.kind is str:
            return list(entries)
        gaps = [entry is None for entry in entries]
        values = np.array([0 if entry is None else entry for entry in entries], self.kind)
        return np.ma.array(values, mask=gaps) if any(gaps) else values


POSITION, STATE = "observation/position", "observation/state"
COLUMNS = {
    POSITION: Column("observation", float, is_recorded=True),
    "action": Column("step", int, is_recorded=True),
    "reward": Column("step", float, is_recorded=True),
    "note": Column("step", str, is_recorded=True),
    "terminated": Column("episode", bool, is_recorded=True),
    "task": Column("episode", str, is_recorded=True),
    STATE: Column("observation", float),
    "value": Column("step", float),
    "caption": Column("step", str),
    "score": Column("episode", float),
    "label": Column("episode", str),
}
PRIORITY = Column("step", float)


def column(name):
    return PRIORITY if name.startswith("priority") else COLUMNS[name]


def present(episodes, *axes):
    """The names on these axes that at least one of the episodes has."""
    names = {name for episode in episodes for name in episode if name in COLUMNS or name.startswith("priority")}
    return sorted(name for name in names if column(name).axis in axes)


def entries_of(value):
    return list(value) if isinstance(value, list) else value.tolist()


def with_gaps(episodes):
    """The names in which one of the episodes has a missing entry."""
    names = present(episodes, "step", "observation")
    return [name for name in names if any(None in entries_of(each.get(name, [])) for each in episodes)]


def timed(episodes):
    """The fields that the datasets' references can read, which know no missing entries."""
    return [name for name in present(episodes, "step", "observation") if name not in with_gaps(episodes)]


def axis_length(episode, name):
    return len(episode[POSITION]) if column(name).axis == "observation" else episode["length"]


def as_episode(id, fields, attributes):
    """A recording as it reads once it is stored."""
    given = {name: column(name).array(entries) for name, entries in fields.items()}
    derived = {"id": id, "length": len(given["reward"]), "total_reward": float(given["reward"].sum())}
    attributes = {name: value for name, value in attributes.items() if value is not None}
    return derived | {"terminated": False, "truncated": False} | given | attributes


def as_fields(steps, final_position=None):
    """The fields of an episode that was given one step at a time."""
    fields = {name: [step[name] for step in steps] for name in steps[0]}
    if final_position is not None:
        fields[POSITION].append(final_position)
    return fields


def as_readings(readings):
    """The fields of the sensors' axis, as they read once they are stored."""
    if not readings:
        return {}
    times, clouds, forces = ([each[name] for each in readings] for name in ("time", "cloud", "force"))
    forces = np.ma.masked_invalid(np.array(forces, float)) if None in forces else np.array(forces)
    return {"imu/time": np.array(times), "imu/cloud": clouds, "imu/force": forces}


class Model:
    def __init__(self):
        self.recorded = {}
        self.unflushed = {}
        self.annotations = defaultdict(dict)  # By name, and then by id. They have every recorded step.
        self.trims = {}  # By id, the start and stop of the recorded steps that are kept.
        self.overruled = set()  # The episodes whose end was cut after `terminated` was last annotated.
        self.ever_with_gaps = set()
        self.tags = {}
        self.saved_at_tags = {}
        self.used_ids = set()
        self.action_dtypes = [np.int16, np.int32, np.int64]  # The column has the first, and can be widened to the rest.

    def as_stored(self, episode):
        return episode | {"action": episode["action"].astype(self.action_dtypes[0])}

    def whole(self, id):
        annotated = {name: values[id] for name, values in self.annotations.items() if id in values}
        return self.as_stored(self.recorded[id]) | annotated

    def kept(self, id):
        return self.trims.get(id, (0, self.recorded[id]["length"]))

    def episode(self, id):
        """The sensors' axis stays whole, since the steps have no times."""
        episode, (start, stop) = self.whole(id), self.kept(id)
        if id not in self.trims:
            return episode
        for name in present([episode], "step", "observation"):
            kept = episode[name][start : stop + (column(name).axis == "observation")]
            episode[name] = kept if name == "action" else column(name).array(entries_of(kept))
        if stop < episode["length"]:
            is_newer = id in self.annotations["terminated"] and id not in self.overruled
            episode |= {"terminated": is_newer and episode["terminated"], "truncated": True}
        return episode | {"length": stop - start, "total_reward": float(self.recorded[id]["reward"][start:stop].sum())}

    def episodes(self):
        return [self.episode(id) for id in sorted(self.recorded)]

    def claim(self, id):
        assert id not in self.used_ids, f"the id {id} was given out before"
        self.used_ids.add(id)

    def id_of(self, source_key):
        """The episode that makes a writer skip this key, or None."""
        holders = (id for id, each in (self.recorded | self.unflushed).items() if each.get("source_key") == source_key)
        return None if source_key is None else next(holders, None)

    def end(self, episode):
        self.unflushed[episode["id"]] = episode

    def flush(self):
        self.recorded |= self.unflushed
        self.unflushed = {}

    def delete(self, ids):
        for id in ids:
            del self.recorded[id]

    def trim(self, ranges):
        for id, given in ranges.items():
            start, stop = self.kept(id)
            if given is None:
                self.trims.pop(id, None)
                self.overruled.discard(id)
            else:
                self.trims[id] = start + given[0], start + given[1]
                self.overruled |= {id} if start + given[1] < stop else set()

    def drop(self, name):
        self.annotations.pop(name, None)
        for id, episode in self.recorded.items():
            self.recorded[id] = {key: value for key, value in episode.items() if key != name}

    def _whole_entries(self, name, id, value=None):
        """A value, or else the episode's own, with an entry for all that was recorded on its axis."""
        whole = self.whole(id)
        entries = entries_of(whole.get(name, []) if value is None else value)
        return entries + [None] * (axis_length(whole, name) - len(entries))

    def _put(self, name, id, entries):
        self.annotations[name][id] = column(name).array(entries)
        self.ever_with_gaps |= {name} if None in entries else set()

    def annotate(self, name, values):
        """Values by id, for the steps that are seen. None removes an annotation, which uncovers what was recorded."""
        for id, value in values.items():
            self.overruled -= {id} if name == "terminated" else set()
            if value is None:
                self.annotations[name].pop(id, None)
            elif column(name).axis == "episode":
                self.annotations[name][id] = value
            else:
                (start, stop), old, given = self.kept(id), self._whole_entries(name, id), entries_of(value)
                if stop < self.recorded[id]["length"]:
                    seen = axis_length(self.episode(id), name)
                    given += [None] * (seen - len(given)) + old[start + seen :]
                self._put(name, id, old[:start] + given)

    def annotate_steps(self, name, values):
        """Values by id and step. Every other step reads as it did before."""
        for (id, step), value in values.items():
            episode = self.episode(id)
            entries = entries_of(episode.get(name, [column(name).nothing] * episode["length"]))
            entries[step] = value
            self.annotate(name, {id: entries})

    def label(self, name, values, first, last):
        """One value by id for a span of steps. None uncovers what was recorded there."""
        for id, value in values.items():
            entries, start = self._whole_entries(name, id), self.kept(id)[0]
            beneath = self._whole_entries(name, id, self.recorded[id].get(name, []))
            for step in range(start + first, start + last):
                entries[step] = beneath[step] if value is None else value
            if name in self.recorded[id] or any(entry is not None for entry in entries):
                self._put(name, id, entries)
            else:
                self.annotations[name].pop(id, None)

    def tag(self, name):
        self.tags[name], self.saved_at_tags[name] = self.episodes(), {}

    def save_priorities(self, values, tag=None):
        """By id and recorded step, or on a tag by its own steps. Episodes that have been deleted are passed over."""
        alive = {(id, step): value for (id, step), value in values.items() if id in self.recorded}
        if tag is not None:
            self.saved_at_tags[tag] |= alive
            return
        for (id, step), value in alive.items():
            entries = entries_of(self.whole(id).get("priority", [np.nan] * self.recorded[id]["length"]))
            entries[step] = value
            self._put("priority", id, entries)

    def priorities(self, tag=None):
        """By id and step, the stored priorities that a new sampler starts from."""
        saved = {key: value for key, value in self.saved_at_tags.get(tag, {}).items() if key[0] in self.recorded}
        return {
            (episode["id"], step): value
            for episode in (self.episodes() if tag is None else self.tags[tag])
            for step, value in enumerate(episode.get("priority", ()))
            if not np.isnan(value)
        } | saved
