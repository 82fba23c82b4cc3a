"""What an episode has along its timeline: its clocks, and the fields that go by each."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollstore.analysis.gaps import longest_wait
from rollstore.display import alignment
from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.clocks import OTHER_ZERO, clocks_of, period_of
from rollstore.schema.field import EPISODE, OBSERVATION, STEP, TEXT, Spec, is_float
from rollstore.viewer import curves, frames

MOST_LINES = 64  # A wider field is plotted a part at a time.
_LONE_PERIOD = 0.1  # seconds, for a clock that never moves
_NOT_SHOWN = ("tokens", "masks", "input_ids")
_FIRST = ("action", "reward", "priority")
_STATE_WORDS = ("state", "qpos", "joint")


@dataclass(frozen=True)
class Clock:
    """When each entry of an axis was taken, counted from the first step. With a `rate`, they are evenly spaced."""

    count: int
    rate: float | None = None
    times: np.ndarray | None = None

    def described(self) -> dict[str, Any]:
        """An entry that is older than `longest` lies before a gap, as `info(stats=True)` finds them, or is the last."""
        intervals = np.array([1 / (self.rate or 1)]) if self.times is None else np.diff(self.times)
        period = period_of(intervals[intervals > 0]) if intervals.any() else _LONE_PERIOD
        longest = longest_wait(intervals)
        longest = longest if longest < math.inf else max(intervals.max(initial=0), 2 * period)
        return {"count": self.count, "rate": self.rate, "period": period, "longest": longest}


def _clock_name(one: Selection, axis: str) -> str | None:
    return next((name for name in clocks_of(axis, one.specs) if name in one.columns), None)


def _ordered_times(one: Selection, axis: str) -> np.ndarray | None:
    """A `timestamp` that was not declared as a clock may run backwards."""
    times = alignment.times_of(one, axis)
    return None if times is None or (np.diff(times) < 0).any() else times


def _apart(times: np.ndarray, others: np.ndarray) -> float:
    return float(max(times[0] - others[-1], others[0] - times[-1]))


def clocks(one: Selection) -> tuple[dict[str, Clock], bool]:
    """The clock of each axis that lies on the timeline, and whether that is in seconds. Otherwise it is in steps."""
    timed = [int(column.counts[0]) for column in one.columns.values() if column.spec.is_timed]
    count, rate, name = max([int(one.lengths[0]), *timed]), float(one.rates[0]), _clock_name(one, STEP)
    steps = _ordered_times(one, STEP)
    if steps is None and count:
        return {STEP: Clock(count, 1 if math.isnan(rate) else rate)}, not math.isnan(rate)
    axes = sorted({column.spec.axis for column in one.columns.values()} - {EPISODE, STEP})
    own = [axis for axis in axes if _clock_name(one, axis) not in (None, name)]
    others = {axis: times for axis in own if (times := _ordered_times(one, axis)) is not None}
    if steps is not None:
        others = {axis: times for axis, times in others.items() if _apart(times, steps) < OTHER_ZERO}
    origin = min((times[0] for times in others.values()), default=0) if steps is None else steps[0]
    found = {STEP: Clock(count, rate if count else 1)}
    if name and steps is not None:
        # The final observation has no step, so it follows the last one after the usual period.
        period = np.median(np.diff(steps[-1000:])) if len(steps) > 1 else _LONE_PERIOD
        later = steps[-1] + period * np.arange(1, count - len(steps) + 1)
        found[STEP] = Clock(count, times=np.append(steps, later) - origin)
    return found | {axis: Clock(len(times), times=times - origin) for axis, times in others.items()}, True


def describe(one: Selection) -> dict[str, Any]:
    found, is_seconds = clocks(one)
    used = {_clock_name(one, axis) for axis, clock in found.items() if clock.times is not None}
    fields, apart = list[dict[str, Any]](), list[str]()
    for name, column in one.columns.items():
        spec = column.spec
        if spec.axis == EPISODE or column.counts[0] <= 0 or name in (*_NOT_SHOWN, *used):
            continue
        if clock := spec.axis if spec.axis in found else STEP if spec.is_timed else None:
            fields.append(_field(one, name) | {"clock": clock, "count": min(column.counts[0], found[clock].count)})
        elif _clock_name(one, spec.axis):
            apart.append(name)
    fields.sort(key=lambda field: [*(field["name"].startswith(name) for name in _FIRST), True].index(True))
    plotted = [one.specs[field["name"]] for field in fields if field["kind"] == "numbers"]
    return {
        "isSeconds": is_seconds,
        "stepsPerSecond": one.playing_rate(),
        "clocks": {axis: clock.described() for axis, clock in found.items()},
        "fields": fields,
        "apart": apart,
        "mostLines": MOST_LINES,
        "pairs": pairs(plotted),
    }


def kind_of(spec: Spec) -> str:
    return "camera" if frames.is_camera(spec) else TEXT if spec.codec == TEXT else "numbers"


def _field(one: Selection, name: str) -> dict[str, Any]:
    column = one.columns[name]
    spec = column.spec
    kind = kind_of(spec)
    lacks = isinstance(column, SparseColumn) and curves.flagged(column, np.array([0, column.counts[0]]), "missing")
    return {
        "name": name,
        "kind": kind,
        "dtype": spec.dtype,
        "shape": () if spec.ragged else spec.shape,
        "names": None if spec.ragged else spec.names,
        "isRagged": spec.ragged,
        "hasMissing": bool(lacks),
        "isLabel": _is_label(column, name in one.annotated, bool(lacks)),
        "isReward": kind == "numbers" and spec.is_timed and not spec.ragged and name.partition("/")[0] == "reward",
    } | ({"depth": frames.depth_range(column), "aspect": frames.aspect(spec)} if kind == "camera" else {})


def _is_label(column: Column, is_annotated: bool, lacks: bool) -> bool:
    """Text is shown as spans, and so are annotated numbers, unless they begin as a curve does, such as advantages."""
    spec, count = column.spec, min(int(column.counts[0]), 64)
    if spec.ragged or spec.is_image or math.prod(spec.shape) != 1:
        return False
    if spec.codec == TEXT or not is_annotated or spec.name in _FIRST:
        return spec.codec == TEXT
    return lacks or not is_float(spec.numpy) or len(curves.labels(column, 0, count) or ()) <= max(count // 2, 4)


def pairs(specs: list[Spec]) -> list[dict[str, Any]]:
    """Each action with the state that it steers: the one that shares most names of dimensions, or else its width."""
    vectors = [spec for spec in specs if len(spec.shape) == 1 and spec.shape[0] <= MOST_LINES and not spec.ragged]
    actions = [spec for spec in vectors if spec.name.startswith("action")]
    states = [
        spec
        for spec in vectors
        if spec not in actions and (spec.axis == OBSERVATION or any(word in spec.name for word in _STATE_WORDS))
    ]
    found = []
    for is_named in (True, False):
        for action in list(actions):
            state = max(states, key=lambda state: _likeness(action, state, is_named), default=None)
            if state and _likeness(action, state, is_named)[0]:
                found.append({"action": action.name, "state": state.name, "isNamed": is_named})
                actions.remove(action)
                states.remove(state)
    return found


def _likeness(action: Spec, state: Spec, is_named: bool) -> tuple[int, bool, int]:
    """Among equals, one that is called a state comes first, and then the one with most of the action's path."""
    shared = len({*(action.names or ())} & {*(state.names or ())}) if is_named else action.shape == state.shape
    path = len({*action.name.split("/")} & {*state.name.split("/")})
    return shared, any(word in state.name for word in _STATE_WORDS), path
