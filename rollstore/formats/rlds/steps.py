"""From a record's steps to an episode: its end, the void last step, the instruction, and the episode's own features."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rollstore.formats.files import blaming, reading
from rollstore.formats.frames import Encoded, exact_frames
from rollstore.formats.interface import Episode
from rollstore.formats.mapping import FieldMap, aside
from rollstore.formats.rlds.columns import column
from rollstore.formats.rlds.features import NUMBERS, PICTURE, TEXT, Feature
from rollstore.formats.rlds.tfrecord import Values
from rollstore.formats.rollout import Rollout, count_of, to_episode, usual_name
from rollstore.formats.rows import Rows
from rollstore.schema import field, names
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, STEP, Spec
from rollstore.schema.sparse import FIRST, Sparse
from rollstore.schema.spelling import argument
from rollstore.schema.values import to_json

STEPS, LAST_STEP = "steps/", "last_step/"
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction")
_VOID = ("action", "reward", "discount")


class Layout:
    """What becomes of each feature of a dataset, given the user's map. Columns are named without `steps/`."""

    def __init__(self, features: Mapping[str, Feature], field_map: FieldMap) -> None:
        self._map, self._keys = field_map, set(features)
        self._steps: dict[str, Feature] = {}
        self._own: dict[str, Feature] = {}
        self._unread: list[str] = []
        self.notes: list[str] = []
        for key, feature in features.items():
            name = key.removeprefix(STEPS).removeprefix("episode_metadata/")
            is_step = key.startswith(STEPS) and bool(feature.lengths)
            if not is_step and field_map.leaves_out(key, name, usual_name(name)):
                self._unread += key, name, usual_name(name)
            elif feature.obstacle:
                self._unread.append(name)
                self.notes.append(f"feature {key!r} {feature.obstacle}, so it was left out")
            elif is_step:
                self._steps[name] = feature
            else:
                self._own[key] = feature
        self._names = {name: usual_name(name) for name in self._steps} | self._special_names()
        self._plan = field_map.plan(self._names, self._unread)
        self._targets = {each: name for name, columns in self._plan.items() for each in columns}
        self._unread += [each for name in self._steps.keys() - self._targets for each in (name, self._names[name])]
        self._axes = {name: STEP if self._is_void(name) else OBSERVATION for name in self._plan}

    def _special_names(self) -> dict[str, str]:
        found = {"is_terminal": "terminated", "is_first": aside("is_first"), "is_last": aside("is_last")}
        for name in (prefix + each for each in _INSTRUCTIONS for prefix in ("", "observation/")):
            feature = self._steps.get(name)
            if feature and ((feature.kind == TEXT and not feature.entry_shape) or _is_coded_text(feature)):
                found[name] = "task"
                break
        return {name: usual for name, usual in found.items() if name in self._steps}

    def _is_void(self, name: str) -> bool:
        """Whether a field's entry in the last step means nothing. All others go with the observations."""
        columns = self._plan[name]
        if names.is_observation(name) or name in ("terminated", "truncated", "task"):
            return False
        is_picture = any(self._steps[each].kind == PICTURE for each in columns)
        return not is_picture and any(each.startswith(_VOID) for each in (name, *columns))

    def specs(self) -> list[Spec]:
        """Those of the ragged fields."""
        ragged = {name: self._steps[first] for name, (first, *_) in self._plan.items() if self._steps[first].is_ragged}
        return [
            Spec(name, self._axes[name], field.TEXT, ragged=True)
            if each.kind == TEXT
            else Spec(name, self._axes[name], field.RAW, each.dtype, each.entry_shape[1:], ragged=True)  # type: ignore[arg-type]
            for name, each in ragged.items()
        ]

    def episode(self, record: Mapping[str, Values], key: str, attributes: dict[str, Any]) -> Episode:
        notes = [f"episode has {name!r}, which features.json lacks, so it was left out" for name in self._odd(record)]
        columns = {name: _read(record, STEPS + name, self._steps[name], notes) for name in self._targets}
        columns = _even(columns, notes)
        is_ended = "is_last" in columns and bool(np.any(_whole(columns["is_last"])[-1]))
        for name, usual in (("is_first", slice(1, None)), ("is_last", slice(-1))):
            if name in columns and self._targets[name] == aside(name):
                if np.any(_whole(columns[name])[usual]):
                    notes.append(f"episode has {name!r} set in its middle, and keeps it as {aside(name)!r}")
                else:
                    del columns[name]
        axes = {name: self._axes[self._targets[name]] for name in columns}
        for name in [name for name in columns if is_ended and axes[name] == STEP]:
            columns[name], attributes[LAST_STEP + name] = _split_last(columns[name])
        if is_ended:
            notes += self._last_step_notes(attributes)
        else:
            notes.append("episode has no step with 'is_last', so it has no final observation")
        for name in filter(self._is_depth, list(columns)):
            columns[name] = _exact(name, columns[name])
        rollout = Rollout("rlds", "", columns, self._names, attributes, axes=axes, notes=notes, key=key)
        self._add_own(rollout, record)
        episode = to_episode(rollout, self._map)
        episode.axes |= {name: self._axes.get(name, OBSERVATION) for name in episode.fields}
        episode.attributes.setdefault("truncated", is_ended and not episode.attributes.get("terminated"))
        _take_task(episode, is_ended)
        return episode

    def _odd(self, record: Mapping[str, Values]) -> list[str]:
        """Keys that are neither a feature nor a part of one, such as its lengths."""
        odd = (key.split("/") for key in record.keys() - self._keys)
        return ["/".join(key) for key in odd if self._keys.isdisjoint("/".join(key[:-up]) for up in (1, 2))]

    def _last_step_notes(self, attributes: Mapping[str, Any]) -> list[str]:
        rewards = (LAST_STEP + each for each, name in self._targets.items() if name.partition("/")[0] == "reward")
        return [
            f"episode has a reward in its last step, which RLDS calls void, so it is only the attribute {name!r} "
            f"({argument('without', 'is_last')} keeps that step as a step)"
            for name in rewards
            if np.any(attributes.get(name))
        ]

    def _is_depth(self, name: str) -> bool:
        feature, is_alone = self._steps[name], len(self._plan[self._targets[name]]) == 1
        is_grid = feature.kind == NUMBERS and len(feature.shape) in (2, 3) and None not in feature.entry_shape
        return is_grid and is_alone and "depth" in name.lower() and self._axes[self._targets[name]] == OBSERVATION

    def _add_own(self, rollout: Rollout, record: Mapping[str, Values]) -> None:
        """Single values become attributes, lists go to `metadata`, and frames get an axis of their own."""
        for key, feature in self._own.items():
            name, values = usual_name(key.removeprefix("episode_metadata/")), _read(record, key, feature, rollout.notes)
            name = key if name in rollout.extras else name
            if not count_of(values):
                continue
            if feature.kind == PICTURE and not feature.lengths and isinstance(values, list):
                rollout.attributes[key] = values[0]
            elif feature.kind == PICTURE:
                rollout.columns[key] = values
                rollout.axes = {**rollout.axes, key: f"{key.replace('/', '_')}_entry"}
                self._axes[usual_name(key)] = rollout.axes[key]
            else:
                entries = _entries(values)
                value = entries if feature.lengths else entries[0]
                rollout.extras[name] = value


def _is_coded_text(feature: Feature) -> bool:
    """Language Table has its instruction as UTF-8 in integers, padded with zeros."""
    return (feature.kind, feature.dtype, feature.entry_shape) == (NUMBERS, "int32", (512,))


def _read(record: Mapping[str, Values], key: str, feature: Feature, notes: list[str]) -> Any:
    with blaming(f"feature {key!r}"), reading("it as features.json describes it"):
        return column(record, key, feature, notes)


def _even(columns: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Those that have entries, all of which must have as many."""
    counts = {name: count for name, values in columns.items() if (count := count_of(values))}
    if not counts:
        raise InputError("it has no steps")
    longest = max(counts, key=counts.__getitem__)
    for name, count in counts.items():
        if count != counts[longest]:
            raise InputError(f"{name!r} has {count:,} steps and {longest!r} has {counts[longest]:,}")
    notes += [f"episode lacks {name!r}" for name in columns if name not in counts]
    return {name: columns[name] for name in counts}


def _whole(values: Any) -> Any:
    return values.between(0, len(values)) if isinstance(values, Rows) else values


def _entries(values: Any) -> list[Any]:
    if isinstance(values, Sparse):
        return [values.values[first : first + size] for first, size in values.spans]
    return list(_whole(values))


def _split_last(values: Any) -> tuple[Any, Any]:
    """All entries but the last, and that one as an attribute can hold it."""
    if isinstance(values, Sparse):
        first = values.spans[-1, FIRST]
        return replace(values, values=values.values[:first], spans=values.spans[:-1]), to_json(values.values[first:])
    if isinstance(values, Rows):
        return values.part(0, len(values) - 1), values.between(len(values) - 1, len(values))[0]
    return values[:-1], values[-1]


def _exact(name: str, values: np.ndarray | Rows) -> Encoded:
    rows = values if isinstance(values, Rows) else Rows.of(values)
    return exact_frames(
        f"field {name!r}", rows.shape, rows.dtype, lambda: (frame for block in rows.blocks() for frame in block)
    )


def _take_task(episode: Episode, is_ended: bool) -> None:
    """As for LeRobot, `task` is the first instruction, and `step_task` has each step's if they differ."""
    if "task" not in episode.fields:
        return
    texts, origin = _whole(episode.fields.pop("task")), episode.origins["task"]
    if isinstance(texts, np.ndarray) and texts.ndim == 2 and texts.dtype == np.int32 and not (texts >> 8).any():
        texts = [row.tobytes().rstrip(b"\0").decode() for row in texts.astype(np.uint8)]
        episode.notes.append(f"episode's {origin[0]!r} is integers, which were read as UTF-8 for its task")
    if not isinstance(texts, list) or not isinstance(texts[0], str):
        raise InputError(f"{origin[0]!r} stands for 'task', so it needs a text for each step")
    episode.attributes["task"] = next(filter(None, texts), None)
    del episode.axes["task"], episode.dimension_names["task"]
    if len(set(texts)) > 1:
        episode.fields["step_task"], episode.origins["step_task"] = texts[: len(texts) - is_ended], origin
        episode.attributes[f"{LAST_STEP}task"] = texts[-1] if is_ended else None
