"""From topics to an episode: which one the steps follow, what each leaf is called, and on which axis it lies."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollstore.formats.bags.columns import Column
from rollstore.formats.bags.sensors import DEPTH
from rollstore.formats.bags.topics import Topic, Topics
from rollstore.formats.files import blaming, in_order
from rollstore.formats.interface import Episode
from rollstore.formats.mapping import FieldMap, RequestError, aside
from rollstore.formats.rollout import NEXT, Rollout, count_of, to_episode
from rollstore.formats.rows import Rows
from rollstore.schema import names
from rollstore.schema.errors import InputError, suggest
from rollstore.schema.field import BUILTIN, RAW, STEP, Spec
from rollstore.schema.sparse import MISSING, Sparse, spans_of
from rollstore.schema.spelling import argument
from rollstore.write.catalog import default_axis

_BY_STEP = ("observation", "action", "reward")
_TAKEN = {*names.RESERVED, *BUILTIN, *_BY_STEP, NEXT, "timestamp", "info", "episode", "episodes", "steps"}
_OWN_LEAVES = ("time", "log_time")
_ABOUT = re.compile(r"header/.*|timestamp|frame_id")
_ABOUT_BYTES = ("height", "width", "step", "encoding", "format", "is_bigendian", "is_dense", "point_step", "row_step")
_PLAIN = Spec("", "")


class Leaf(NamedTuple):
    """is_data: as against what a message says about itself, which `map` passes over."""

    topic: Topic
    column: Column
    name: str
    is_data: bool


def prefix(topic: str) -> str:
    """What the names of a topic's fields begin with."""
    name = _tidy(topic)
    return aside(name) if name.partition("/")[0].lower() in _TAKEN else name


def _tidy(name: str) -> str:
    return "/".join(filter(None, names.clean(name).split("/")))


def _axis(topic: Topic) -> str:
    return prefix(topic.name).replace("/", "_")


def assemble(topics: Topics, rollout: Rollout, field_map: FieldMap, stored: Mapping[str, Spec]) -> Episode:
    """rollout: without columns as yet. stored: the columns that the store has."""
    leader, reason = _leader(topics, field_map.role(STEP), stored)
    rollout.notes.append(f"episode's steps follow {leader.name}, {reason}")
    leaves = _leaves(topics, leader)
    rollout.names = {source: leaf.name for source, leaf in leaves.items() if leaf.is_data}
    beside = [f"{name}/{leaf}" for name in topics.read for leaf in _OWN_LEAVES]
    rollout.unread = [*rollout.unread, *topics.read, *leaves, *(leaf.name for leaf in leaves.values()), *beside]
    late: dict[str, int] = {}  # For each column that is taken at the steps, how many come before its first message.
    for name, sources in field_map.plan(rollout.names, rollout.unread).items():
        owners = {leaves[source].topic for source in sources}
        if len(owners) > 1 or (name.partition("/")[0] in _BY_STEP and leader not in owners):
            late |= _take_at_steps(rollout, name, {source: leaves[source] for source in sources}, leader, topics.zero)
    for source in rollout.names:
        leaf = leaves[source]
        if source not in late:
            is_wanted = not field_map.leaves_out(source, leaf.name)
            rollout.columns[source] = _whole(source, leaf) if is_wanted else []
    rollout.axes = {source: _axis(leaves[source].topic) for source in rollout.columns}
    rollout.dimension_names = {each: found for each in rollout.columns if (found := leaves[each].column.spec.names)}
    episode = to_episode(rollout, field_map)
    for name in list(episode.fields):
        first = episode.origins[name][0]
        is_by_step = first in late or leaves[first].topic is leader
        _place(episode, name, leaves[first], default_axis(name) if is_by_step else _axis(leaves[first].topic))
        if late.get(first):
            episode.fields[name] = _after_missing(episode.fields[name], late[first])
    for source, leaf in leaves.items():
        is_left = not leaf.is_data or (source in late and leaf.topic is not leader)
        if is_left and not field_map.leaves_out(source, leaf.name):
            episode.fields[leaf.name], episode.origins[leaf.name] = _whole(source, leaf), [source]
            episode.dimension_names[leaf.name] = leaf.column.spec.names
            _place(episode, leaf.name, leaf, STEP if leaf.topic is leader else _axis(leaf.topic))
    for topic in topics.read.values():
        _add_times(episode, topic, topic is leader, topics.zero, field_map)
        if any(column.has_absent_joints for column in topic.columns.values()):
            topic.notes.add("has messages that lack some of its joints, which are NaN there")
        episode.notes += [f"episode's topic {topic.name} {note}" for note in sorted(topic.notes)]
    _check_against(stored, episode)
    return episode


def _leader(topics: Topics, asked: str | None, stored: Mapping[str, Spec]) -> tuple[Topic, str]:
    found = [topics.read[name] for name in in_order(topics.read)]
    if not found:
        raise InputError("it has no messages that can be read" + "".join(f"; {note}" for note in sorted(topics.notes)))
    if asked is not None:
        if chosen := [topic for topic in found if _tidy(topic.name) == _tidy(asked)]:
            return chosen[0], "as asked"
        # Another bag of the folder may have the topic, so this one alone is bad.
        raise InputError(
            f"{argument('map', {'step': asked})} finds no topic with messages{suggest(asked, topics.read)}"
        )
    if cameras := [topic for topic in found if topic.has_pictures]:
        return min(cameras, key=lambda topic: DEPTH in topic.columns), "the first camera"
    for topic in found:  # Of two topics at one rate, each would be the busiest in some bags.
        if f"info/{_tidy(topic.name)}/log_time" in stored:
            return topic, "as those of the store's other bags do"
    return max(found, key=len), "the busiest topic"


def _leaves(topics: Topics, leader: Topic) -> dict[str, Leaf]:
    """By their names in the source."""
    found: dict[str, Leaf] = {}
    for topic in topics.read.values():
        is_packed = topic.has_pictures or "point_step" in topic.columns
        for key, column in topic.columns.items():
            is_data = not _ABOUT.fullmatch(key) and not (is_packed and key in _ABOUT_BYTES)
            root = f"{'observation' if is_data else 'info'}/{_tidy(topic.name)}"
            own = f"message_{key}" if key in _OWN_LEAVES else _tidy(key)
            name = f"{root if topic is leader else prefix(topic.name)}/{own}"
            found[f"{topic.name}/{own}"] = Leaf(topic, column, name, is_data)
    if len({leaf.name for leaf in found.values()}) < sum(len(topic.columns) for topic in topics.read.values()):
        raise InputError(
            f"two of its topics' leaves would get the same name; leave one topic out with {argument('without')}"
        )
    return found


def _whole(source: str, leaf: Leaf) -> Any:
    with blaming(source):
        return leaf.column.take(leaf.topic.order)


def _take_at_steps(rollout: Rollout, name: str, leaves: dict[str, Leaf], leader: Topic, zero: int) -> dict[str, int]:
    """An observation must not come from the future, an action answers its step, and no reward may count twice."""
    steps, root = leader.seconds(zero), name.partition("/")[0]
    ends, picks = np.append(steps[1:], np.inf), {}
    for source, leaf in leaves.items():
        times = leaf.topic.seconds(zero)
        if root == "reward":
            rollout.columns[source] = _summed(source, leaf, steps.searchsorted(times, "right") - 1, len(steps))
            rollout.notes.append(f"episode's {name!r} is the sum of the messages of {source} during each step")
            continue
        picks[source], rule = times.searchsorted(steps, "right") - 1, "the latest message at each step"
        if root == "action":
            firsts = times.searchsorted(steps)
            picks[source] = np.where(firsts < times.searchsorted(ends), firsts, picks[source])
            rule = "the first message during each step, or else the latest before it,"
        if leaf.topic is leader:
            picks[source] = np.arange(len(steps))
    if not picks:
        return dict.fromkeys(leaves, 0)
    late = max(int((each < 0).sum()) for each in picks.values())
    if late == len(steps):
        raise InputError(f"field {name!r} would be missing at every step, since its first message comes after the last")
    for source, leaf in leaves.items():
        with blaming(source):
            rollout.columns[source] = leaf.column.take(leaf.topic.order[picks[source][late:]])
    rollout.notes.append(
        f"episode's {name!r} is {rule} of {', '.join(sorted({e.topic.name for e in leaves.values()}))}"
    )
    return dict.fromkeys(leaves, late)


def _summed(source: str, leaf: Leaf, steps: np.ndarray, count: int) -> np.ndarray | Sparse:
    """steps: that of each message, or -1 before the first."""
    rows = _whole(source, leaf)
    if not isinstance(rows, Rows):
        raise RequestError(f"a reward is a number or a vector in every message, and {source} is not")
    sums = np.zeros((count, *rows.shape))
    np.add.at(sums, steps[steps >= 0], rows.between(0, len(rows))[steps >= 0])
    has_any = np.isin(np.arange(count), steps)
    return sums if has_any.all() else Sparse(sums[has_any], spans_of(_PLAIN, np.where(has_any, 1, MISSING)))


def _after_missing(values: Any, count: int) -> Sparse:
    if not isinstance(values, Sparse):
        values = Sparse(values, spans_of(_PLAIN, np.ones(count_of(values), np.int64)))
    return Sparse(values.values, np.concatenate([np.tile([0, MISSING], (count, 1)), values.spans]))


def _place(episode: Episode, name: str, leaf: Leaf, axis: str) -> None:
    episode.axes[name] = axis
    if leaf.column.needs_declaring:
        episode.specs.append(replace(leaf.column.spec, name=name, axis=axis))


def _add_times(episode: Episode, topic: Topic, is_leader: bool, zero: int, field_map: FieldMap) -> None:
    root, axis = (f"info/{_tidy(topic.name)}", STEP) if is_leader else (prefix(topic.name), _axis(topic))
    clock = "timestamp" if is_leader else f"{root}/time"
    found = {clock: topic.seconds(zero)}
    if not field_map.leaves_out(f"{topic.name}/log_time", f"{root}/log_time"):
        found[f"{root}/log_time"] = np.array(topic.log_times, np.int64)[topic.order]
    for name, values in found.items():
        if name in episode.fields:
            raise RequestError(f"{name!r} holds the times of {topic.name}, so {argument('map')} cannot use that name")
        episode.fields[name], episode.axes[name], episode.origins[name] = values, axis, [topic.name]
    if not is_leader:
        episode.specs.append(Spec(clock, axis, RAW, "float64", is_clock=True))


def _check_against(stored: Mapping[str, Spec], episode: Episode) -> None:
    """The store would take the numbers of other joints, or the entries of another axis, for its own."""
    ragged = {spec.name for spec in episode.specs if spec.ragged}
    for name, spec in ((name, stored[name]) for name in episode.fields if name in stored):
        labels = episode.dimension_names.get(name)
        if labels and spec.names and tuple(labels) != spec.names:
            raise InputError(f"{spec.label} is stored with the names {list(spec.names)}, and has {list(labels)} here")
        if spec.axis != episode.axes[name]:
            raise InputError(f"{spec.label} is stored on the {spec.axis} axis, and is on {episode.axes[name]} here")
        if name in ragged and not spec.ragged:
            raise InputError(
                f"{spec.label} is stored as {spec.describe()}, and its size varies here; import this bag first "
                "into a new store, which makes the field ragged"
            )
