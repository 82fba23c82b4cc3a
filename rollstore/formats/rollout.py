"""From columns under the source's own names to an episode with the names and the ends that datasets expect.

Every layout of arrays, tables or topics ends here, so that all of them follow the same rules.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from rollstore.formats.frames import Encoded, digest
from rollstore.formats.interface import Candidate, Episode
from rollstore.formats.mapping import FieldMap, aside
from rollstore.formats.rows import Rows
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, OBSERVATION, STEP
from rollstore.schema.sparse import MISSING, Sparse

NEXT, ENDS = "next_observation", ("terminated", "truncated")
_SYNONYMS = {
    "observation": ("obs", "observations"),
    NEXT: ("next_obs", "next_observations"),
    "action": ("act", "acts", "actions"),
    "reward": ("rew", "rews", "rewards"),
    "terminated": ("terminal", "terminals", "terminations", "done", "dones"),
    "truncated": ("timeout", "timeouts", "truncations"),
    "info": ("infos",),
}
_USUAL = {other: name for name, others in _SYNONYMS.items() for other in (name, *others)}
_ANY_END = ("done", "dones")
_MADE_BY_DATASETS = ("discount", "weight", "dataset")


@dataclass
class Rollout:
    """columns: arrays, `Rows`, lists of text, `Encoded` frames or `Sparse` entries, by the source's names.

    label: what tells it from an equal episode of the same source, such as its number, and is the same in a copy.
    names: those that differ from `usual_name`'s. It, `axes` and `dimension_names` go by the source's names.
    attributes: must get their columns. extras: get one if they can, and otherwise go to `metadata`.
    """

    layout: str
    label: str | int
    columns: dict[str, Any]
    names: Mapping[str, str] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    axes: Mapping[str, str] = field(default_factory=dict)
    dimension_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unread: Collection[str] = ()  # what the reader has left out because it was not wanted
    key: str | None = None  # the `source_key`, if the source has a checksum that spares hashing the columns


@lru_cache(4096)
def usual_name(column: str) -> str:
    root, slash, rest = names.clean(column).strip("/ ").partition("/")
    name = _USUAL.get(root.casefold(), root) + slash + rest
    is_taken = name.lower() in (*names.RESERVED, *BUILTIN, *_MADE_BY_DATASETS) and name not in ENDS
    return aside(name) if is_taken else name


def usual_names(columns: Collection[str], given: Mapping[str, str] | None = None) -> dict[str, str]:
    """Beside a flag for terminations, `done` marks every end, and so tells at most the truncations."""
    usual = {column: (given or {}).get(column) or usual_name(column) for column in columns}
    for column in (column for column in columns if column.casefold() in _ANY_END and usual[column] == "terminated"):
        others = {name for other, name in usual.items() if other.casefold() not in _ANY_END}
        if "terminated" in others:
            usual[column] = aside(column) if "truncated" in others else "truncated"
    return usual


def observed_names(columns: Collection[str], others: Collection[str]) -> dict[str, str]:
    """For a source with no group of observations: they are all that is not known, or said here, to be another thing."""
    found = {}
    for column in columns:
        root = (name := usual_name(column)).partition("/")[0]
        is_other = root in (*_SYNONYMS, "source", *others) or "action" in root.casefold().split("_")
        found[column] = name if is_other else f"observation/{name}"
    if any(name.startswith("observation/") for name in found.values()):
        found |= {column: f"{name}/obs" for column, name in found.items() if name in ("observation", NEXT)}
    return found


def to_episode(rollout: Rollout, field_map: FieldMap) -> Episode:
    """The flags `terminated` and `truncated` become attributes, and `next_observation` the final observation."""
    columns = {name: each.if_small() if isinstance(each, Rows) else each for name, each in rollout.columns.items()}
    samples = (_sample(columns[name]) for name in sorted(columns))
    key = rollout.key or f"{rollout.layout}:{digest(*sorted(columns), *samples)}:{rollout.label}"
    usual = usual_names(columns, rollout.names)
    axes = {column: axis for column, axis in rollout.axes.items() if column in columns}
    episode = Episode(columns, {"source_key": key}, rollout.extras, axes=axes, notes=rollout.notes)
    episode.dimension_names |= rollout.dimension_names
    rename(episode, field_map.plan(usual, rollout.unread))
    episode.attributes |= rollout.attributes
    episode.candidates = [Candidate(name, value, replaces=name) for name, value in rollout.extras.items()]
    _take_ends(episode)
    _take_final_observation(episode)
    _place_on_axes(episode)
    return episode


def apply_map(episode: Episode, field_map: FieldMap) -> None:
    """For an episode that its reader has named itself. A pattern finds those names and the source's."""

    def spelled(name: str) -> str:
        return episode.source_names.get(name, name)

    timed = {each.column: each for each in episode.candidates if each.axis != EPISODE}
    others = [*episode.extras, *episode.attributes, *(each.column for each in episode.candidates)]
    unwanted = {name for name in others if name != "source_key" and field_map.leaves_out(name, spelled(name))}
    unwanted |= {each.replaces for each in episode.candidates if each.replaces and each.column in unwanted}
    plan = field_map.plan({spelled(name): name for name in [*episode.fields, *timed]}, unwanted)
    untouched = [name for name in timed if plan.get(name) == [spelled(name)]]
    for name in timed.keys() - untouched:  # What the user has mapped must become a field.
        episode.fields[name] = timed[name].value
        episode.axes |= {name: OBSERVATION} if timed[name].axis == OBSERVATION else {}
        unwanted |= {name, timed[name].replaces or name}
    episode.extras = {name: value for name, value in episode.extras.items() if name not in unwanted}
    episode.attributes = {name: value for name, value in episode.attributes.items() if name not in unwanted}
    episode.candidates = [each for each in episode.candidates if unwanted.isdisjoint((each.column, each.replaces))]
    episode.fields = {spelled(name): values for name, values in episode.fields.items()}
    episode.axes = {spelled(name): axis for name, axis in episode.axes.items()}
    episode.dimension_names = {spelled(name): labels for name, labels in episode.dimension_names.items()}
    rename(episode, {name: columns for name, columns in plan.items() if name not in untouched})
    episode.origins |= plan
    _take_ends(episode)


def count_of(values: Any) -> int:
    if isinstance(values, Encoded):
        return sum(count for *_, count in values.parts())
    return len(values.spans if isinstance(values, Sparse) else values)


def _sample(values: Any) -> Any:
    """What a key is made of. Of a large array that is its ends, so that a stored episode need not be read again."""
    if isinstance(values, Sparse):
        return digest(_sample(values.values), values.spans)
    if isinstance(values, Rows):
        return digest(values.count, values.between(0, 1), values.between(values.count - 1, values.count))
    # The text of an array leaves out digits and values, so those in a list count by their bytes.
    if type(values) in (list, tuple) and any(isinstance(each, np.ndarray | list | tuple) for each in values):
        return digest(*map(_sample, values))
    return values


def rename(episode: Episode, plan: Mapping[str, list[str]]) -> None:
    """plan: the present fields that make each new one. Several make a vector."""
    fields, axes, labels = episode.fields, episode.axes, episode.dimension_names
    episode.fields, episode.axes, episode.dimension_names, episode.origins = {}, {}, {}, dict(plan)
    for name, (first, *others) in plan.items():
        episode.fields[name], episode.dimension_names[name] = fields[first], labels.get(first)
        if others:
            episode.fields[name], episode.dimension_names[name] = _gathered(name, plan[name], fields, labels)
        if first in axes:
            episode.axes[name] = axes[first]


def _gathered(
    name: str, columns: list[str], fields: Mapping[str, Any], labels: Mapping[str, Sequence[str] | None]
) -> tuple[np.ndarray, list[str]]:
    parts, found = list[np.ndarray](), list[str]()
    for column in columns:
        values = fields[column]
        values = values.between(0, len(values)) if isinstance(values, Rows) and len(values.shape) < 2 else values
        if not isinstance(values, np.ndarray) or values.ndim > 2 or values.dtype.kind not in "biuf":
            raise InputError(f"field {name!r} is a vector, and {column!r} is not a number or a vector at every step")
        if parts and len(values) != len(parts[0]):
            raise InputError(f"field {name!r}: {column!r} has {len(values)} entries and {columns[0]!r} {len(parts[0])}")
        parts.append(values[:, None] if values.ndim == 1 else values)
        own = labels.get(column) or range(parts[-1].shape[1])
        found += [column] if values.ndim == 1 else [f"{column}/{each}" for each in own]
    vector = np.concatenate(parts, 1)
    for column, part in zip(columns, parts, strict=True):
        if part.dtype.kind in "iu" and (part.astype(vector.dtype).astype(part.dtype) != part).any():
            raise InputError(f"field {name!r}: {column!r} has integers that the vector's {vector.dtype} would round")
    return vector, found


def _take_ends(episode: Episode) -> None:
    for name in (name for name in ENDS if name in episode.fields):
        flags, source = episode.fields.pop(name), episode.origins[name][0]
        flags = flags.between(0, len(flags)) if isinstance(flags, Rows) else flags
        if not isinstance(flags, np.ndarray) or flags.size != len(flags) or ((flags != 0) & (flags != 1)).any():
            raise InputError(f"{source!r} stands for {name!r}, so it needs one flag for each step, true or false")
        episode.attributes[name] = bool(flags[-1:].any())
        if flags[:-1].any():
            episode.fields[aside(source)], episode.origins[aside(source)] = flags, [source]
            episode.notes.append(f"episode has {source!r} set before its last step, and keeps it as {aside(source)!r}")
    for name in ENDS:
        source = episode.origins.get(name, [name])[0]
        if source.casefold() in _ANY_END and all(map(episode.attributes.get, ENDS)):
            episode.attributes[name] = False
            episode.notes.append(f"episode's {source!r} is taken to mark any end, so it is not also {name}")


def _take_final_observation(episode: Episode) -> None:
    fields, longer = episode.fields, set()
    for name in [name for name in fields if name.partition("/")[0] == NEXT]:
        own, following = name.removeprefix("next_"), fields.pop(name)
        present, is_redundant = fields.get(own), False
        if _are_alike(present, following):
            present, later = (each if isinstance(each, Rows) else Rows.of(each) for each in (present, following))
            count = len(present)
            pairs = zip(present.part(1, count).blocks(), later.part(0, count - 1).blocks(), strict=True)
            is_redundant = all(np.array_equal(*pair, equal_nan=present.dtype.kind == "f") for pair in pairs)
            fields[own] = present.then(later.between(count - 1, count)).if_small()
            episode.origins[own] = [*episode.origins[own], *episode.origins[name]]
            longer.add(own)
        if not is_redundant:
            fields[aside(name)], episode.origins[aside(name)] = following, episode.origins[name]
            episode.notes.append(f"episode's {name!r} is not the next step's {own!r}, and is kept as {aside(name)!r}")
    for name in [name for name in fields if longer and names.is_observation(name) and name not in episode.axes]:
        if name not in longer and count_of(fields[name]) == len(fields[min(longer)]) - 1:
            fields[name] = _with_missing_last(fields[name])
            episode.notes.append(f"episode has no final {name!r}, so that entry is missing")


def _are_alike(present: Any, following: Any) -> bool:
    if not all(isinstance(each, Rows | np.ndarray) and len(each) for each in (present, following)):
        return False
    one, other = (each if isinstance(each, Rows) else Rows.of(each) for each in (present, following))
    return (one.count, one.shape, one.dtype) == (other.count, other.shape, other.dtype)


def _with_missing_last(values: Any) -> Sparse:
    count = count_of(values)
    if not isinstance(values, Sparse):
        values = Sparse(values, np.stack([np.arange(count), np.ones(count, np.int64)], 1))
    return Sparse(values.values, np.append(values.spans, [[count_of(values.values), MISSING]], 0))


def _place_on_axes(episode: Episode) -> None:
    """A field that has not as many entries as the steps goes with the observations, or gets an axis of its own."""
    counts = {name: count_of(values) for name, values in episode.fields.items() if name not in episode.axes}
    leaders = [name for name in counts if name.partition("/")[0] in ("action", "reward")]
    observed = [count for name, count in counts.items() if names.is_observation(name)]
    if not leaders:
        return
    steps = counts[leaders[0]]
    for name, count in counts.items():
        if name in leaders or names.is_observation(name) or count == steps:
            continue
        is_observed = count == steps + 1 and count in (observed or [count])
        episode.axes[name] = OBSERVATION if is_observed else f"{name.replace('/', '_')}_entry"
        if not is_observed:
            episode.notes.append(f"episode's {name!r} has not one entry a {STEP}, so it lies on an axis of its own")
