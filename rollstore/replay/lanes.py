"""Steps as an online learner hands them over, put together into episodes. A lane is one environment."""

import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, STEP
from rollstore.schema.values import as_array
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.catalog import default_axis
from rollstore.write.sink import Sink
from rollstore.write.tracks import ArrayTrack


class Run:
    """An episode that is not committed yet. `shelved` of its steps are in the ring."""

    def __init__(self, draft: EpisodeBuilder, episode: int) -> None:
        self.draft, self.id = draft, episode
        self.row, self.shelved = -1, 0
        self.is_open, self.terminated = True, False
        self.awaits_reset = False


class Lanes:
    def __init__(self, sink: Sink, max_length: int, autoreset_mode: str) -> None:
        self.sink = sink
        self.changed: dict[Run, None] = {}  # in order
        self._max_length, self._mode = max_length, autoreset_mode
        self._runs: dict[int, Run] = {}
        self._breaks = 0
        self._ended: deque[tuple[int, int]] = deque()  # the pipeline's job number, and the episode id
        sink.before_close = self._end_all

    def add(self, lane: int, seen: dict[str, Any], values: dict[str, Any], terminated: bool, truncated: bool) -> None:
        """seen: the flat observation. values: the action, the reward and the observation that followed."""
        run = self._runs.get(lane)
        if run and run.is_open and _follows(run.draft, seen):
            run.draft.step(values)
        elif run and run.awaits_reset and _follows(run.draft, seen):
            run.awaits_reset = False  # this step was the reset, and its action was ignored
            if np.any(values["reward"]):
                warnings.warn(
                    "the step after an episode's end is left out as a reset, but it has a reward. If the environment "
                    "resets in the same step, make the buffer with autoreset_mode='SameStep'",
                    stacklevel=4,
                )
            return
        else:
            run = self._begin(lane, seen, values)
        self.changed[run] = None
        if terminated or truncated or run.draft.steps == self._max_length:
            self._end(run, terminated, truncated or not terminated)
            run.awaits_reset = lane >= 0 and self._mode == "NextStep" and (terminated or truncated)

    def add_vector(
        self,
        seen: dict[str, Any],
        values: dict[str, Any],
        terminated: np.ndarray,
        truncated: np.ndarray,
        info: Mapping[str, Any],
    ) -> None:
        if self._mode == "SameStep" and "final_obs" not in info and (terminated.any() or truncated.any()):
            raise InputError(
                "with autoreset_mode='SameStep', add needs the environment's info=, which has the final observations. "
                "If next_observation holds them already, use autoreset_mode='Disabled'"
            )
        lanes = zip(_each(seen, len(terminated)), _each(values, len(terminated)), terminated, truncated, strict=True)
        for lane, (before, after, ended, timed_out) in enumerate(lanes):
            final = info["final_obs"][lane] if (ended or timed_out) and "final_obs" in info else None
            if final is not None:
                after |= names.flatten({"observation": final})
            if not getattr(after["reward"], "ndim", 0):
                after["reward"] = float(after["reward"])
            self.add(lane, before, after, bool(ended), bool(timed_out))
            if final is not None:
                self._runs[lane].awaits_reset = False

    def _begin(self, lane: int, seen: dict[str, Any], values: dict[str, Any]) -> Run:
        if differing := seen.keys() ^ {name for name in values if names.is_observation(name)}:
            raise InputError(f"field {min(differing)!r} is in only one of the observation and the next observation")
        self._register(values)
        draft = self.sink.draft(stream=False)
        draft.observe(seen)
        draft.step(values)
        draft.id = self.sink.next_id()
        if (broken := self._runs.get(lane)) and broken.is_open:
            self._end(broken, False, False)
            self._breaks = self._breaks + 1 if broken.draft.steps == 1 else 0
            if self._breaks == 100:
                warnings.warn(
                    "the observation is never the last step's next observation, so every step becomes an episode. "
                    "Add each environment's steps in order, and those of several environments as one vector",
                    stacklevel=4,
                )
        self._runs[lane] = run = Run(draft, draft.id)
        return run

    def _register(self, values: dict[str, Any]) -> None:
        """Fix the types of new fields now, since their steps are drawn before the episode ends."""
        catalog, new = self.sink.catalog, {}
        if attributes := values.keys() & BUILTIN.keys():
            raise InputError(f"{min(attributes)!r} is an attribute, and add takes values of a step: use another name")
        for name in values.keys() - catalog.known.keys():
            try:
                axis = catalog.axis(name, default_axis(name))
                if axis != default_axis(name) and axis != STEP:
                    raise InputError(f"it is declared on the {axis} axis, which has no steps")
                if converted := catalog.convert(name, [values[name]], axis):
                    new[name] = converted
            except InputError as error:
                raise InputError(f"field {name!r}: {error}") from None
        catalog.register({name: new[name] for name in values if name in new})

    def _end(self, run: Run, terminated: bool, truncated: bool) -> None:
        run.is_open, run.terminated = False, terminated
        run.draft.set({}, {"terminated": terminated, "truncated": truncated})
        self.sink.submit([run.draft])
        self._ended.append((self.sink.pipeline.given, run.id))

    def committed(self) -> list[int]:
        """The episodes that were committed since the last call."""
        found = []
        while self._ended and self._ended[0][0] <= self.sink.pipeline.committed:
            found.append(self._ended.popleft()[1])
        return found

    def _end_all(self) -> None:
        for run in self._runs.values():
            if run.is_open:
                self._end(run, False, False)


def _follows(draft: EpisodeBuilder, seen: dict[str, Any]) -> bool:
    """Whether `seen` is the observation that the episode's last step led to."""
    for name, value in seen.items():
        track = draft.tracks.get(name)
        if track is None:
            return False
        if type(track) is not ArrayTrack:
            if track.entries(draft.steps + 1)[-1] != track.checked(value):
                return False
        else:
            last = track.buffer[draft.steps].tobytes()
            if (type(value) is not np.ndarray or value.tobytes() != last) and track.checked(value).tobytes() != last:
                return False
    return True


def _each(values: dict[str, Any], count: int) -> Iterator[dict[str, Any]]:
    columns = {name: as_array(value)[0] if hasattr(value, "detach") else value for name, value in values.items()}
    for name, column in columns.items():
        if isinstance(column, str) or not np.ndim(column) or len(column) != count:
            raise InputError(f"field {name!r}: expected a value for each of {count} environments")
    return ({name: column[lane] for name, column in columns.items()} for lane in range(count))
