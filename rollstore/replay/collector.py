"""Steps as an online learner hands them over, put together into episodes."""

import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollstore.replay import attributes as attributed
from rollstore.replay.actors import Actors, Latest
from rollstore.replay.episode import LiveEpisode
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, OBSERVATION, STEP
from rollstore.schema.sparse import is_missing
from rollstore.schema.values import as_array, as_reward, as_sequence
from rollstore.write.catalog import Values, default_axis
from rollstore.write.entries import to_run
from rollstore.write.registration import register
from rollstore.write.sink import Sink

SINGLE = -1  # the number of an environment that is not part of a vector


class Collector:
    def __init__(self, sink: Sink, actors: Actors, max_length: int, autoreset_mode: str, detect_resets: bool) -> None:
        self.sink, self._actors, self._trusts_flags = sink, actors, not detect_resets
        self.steps = 0  # how many it has been given, without those that only reset
        self.changed: dict[LiveEpisode, None] = {}  # in order
        self.ended: deque[LiveEpisode] = deque()  # until `committed` has told of them
        self._max_length, self._mode = max_length, autoreset_mode
        self.keeps_metadata_whole = False  # whether a dict under that name is the attribute, and not fields of a step
        self._breaks = self._moves = 0
        self._stepped: set[str] = set()  # the names that are known to have one entry a step

    def take_attributes(self, fields: dict[str, Any]) -> dict[str, Any] | None:
        if fields.keys() <= self._stepped:
            return None
        return attributed.take(self.sink.catalog, fields, self.keeps_metadata_whole)

    def take_runs(self, values: dict[str, Any]) -> dict[str, Any] | None:
        """Take out of flat values those that lie on axes of their own, where a step brings any number of entries."""
        if values.keys() <= self._stepped:
            return None
        catalog, runs = self.sink.catalog, {}
        for name in [name for name in values if name not in self._stepped]:
            parts = [each for each in catalog.known if each.startswith(f"{name}/")] if values[name] is None else []
            axes = {catalog.axis(each, STEP) for each in parts or [name]}
            if name == "action" or names.is_observation(name) or axes & {STEP, OBSERVATION, EPISODE}:
                self._stepped |= {name} if name in catalog.known and EPISODE not in axes else set()
            elif (entries := values.pop(name)) is not None or not parts:
                runs[name] = entries
        return runs

    def add(
        self,
        env: int,
        seen: dict[str, Any],
        values: dict[str, Any],
        terminated: bool,
        truncated: bool,
        runs: dict[str, Any] | None = None,
        attributes: dict[str, Any] | None = None,
    ) -> None:
        """seen: the flat observation. values: the action, the reward and the observation that followed."""
        if (latest := self._actors.local.latest) is None:
            self.end_forsaken()
            latest = self._actors.enrol_thread()
        episode, before_cut = latest.get(env) or self._actors.inherit(latest, env, seen), None
        if episode and episode.is_open and (self._trusts_flags or episode.continues_with(seen)):
            if attributes and (attributes := attributed.changed(attributes, episode.attributes)):
                attributed.admit(self.sink.catalog, attributes, episode.id)
            if episode.is_settled and not runs:
                episode.step(values)
            else:
                self._register(values, runs)
                episode.step(values, runs)
                episode.settle()
        elif episode and episode.awaits_reset and (self._trusts_flags or episode.continues_with(seen)):
            episode.awaits_reset = False  # this step was the reset, and its action was ignored
            if np.any(values["reward"]):
                warnings.warn(
                    "the step after an episode's end is left out as a reset, but it has a reward. If the environment "
                    "resets in the same step, make the buffer with autoreset_mode='SameStep'",
                    stacklevel=4,
                )
            return
        else:
            if episode and episode.was_cut and (self._trusts_flags or episode.continues_with(seen)):
                before_cut, attributes = episode, episode.attributes | (attributes or {})
            if attributes:
                attributed.admit(self.sink.catalog, attributes, None)
            episode = self._begin(latest, env, seen, values, runs)
        self.changed[episode] = None
        self.steps += 1
        if attributes or before_cut:
            episode.set_attributes(attributes or {}, before_cut)
        if terminated or truncated or episode.steps == self._max_length:
            episode.terminated, episode.was_cut = terminated, not (terminated or truncated)
            episode.end(terminated=terminated, truncated=truncated or not terminated)
            episode.awaits_reset = env != SINGLE and self._mode == "NextStep" and (terminated or truncated)

    def add_vector(
        self,
        seen: dict[str, Any],
        values: dict[str, Any],
        terminated: np.ndarray,
        truncated: np.ndarray,
        info: Mapping[str, Any] | list[dict[str, Any]],
        runs: dict[str, Any] | None,
        attributes: dict[str, Any] | None,
    ) -> None:
        if isinstance(info, list):  # `DictInfoToList` gives a dict for each environment.
            finals = [each.get("final_obs") for each in info]
            info = {"final_obs": finals} if any(final is not None for final in finals) else {}
        if self._mode == "SameStep" and "final_obs" not in info and (terminated.any() or truncated.any()):
            raise InputError(
                "with autoreset_mode='SameStep', add needs the environment's info=, which has the final observations. "
                "If next_observation holds them already, use autoreset_mode='Disabled'"
            )
        steps = zip(_each(seen, len(terminated)), _each(values, len(terminated)), terminated, truncated, strict=True)
        own_runs = list(_each(runs, len(terminated))) if runs else None
        own_attributes = attributed.by_environment(attributes, len(terminated)) if attributes else None
        for env, (before, after, ended, timed_out) in enumerate(steps):
            final = info["final_obs"][env] if (ended or timed_out) and "final_obs" in info else None
            if final is not None:
                after = {name: value for name, value in after.items() if not names.is_observation(name)}
                after = names.flatten({"observation": final}) | after
            after["reward"] = as_reward(after["reward"])
            more = own_runs[env] if own_runs else None, own_attributes[env] if own_attributes else None
            self.add(env, before, after, bool(ended), bool(timed_out), *more)
            if final is not None and (latest := self._actors.local.latest):
                latest[env].awaits_reset = False

    def _begin(
        self, latest: Latest, env: int, seen: dict[str, Any], values: dict[str, Any], runs: dict[str, Any] | None
    ) -> LiveEpisode:
        differing = seen.keys() ^ {name for name in values if names.is_observation(name)}
        if differing and (differing := differing - _missing_dicts(differing, seen | values)):
            raise InputError(f"field {min(differing)!r} is in only one of the observation and the next observation")
        self._register(values, runs)
        self._register(seen)
        episode = LiveEpisode(self.sink, self.ended)
        episode.observe(seen)
        episode.step(values, runs)
        episode.settle()
        broken, latest[env] = latest.get(env), episode
        episode.follows = before.id if (before := broken or self._actors.take_over()) else None
        if broken and broken.is_open:
            broken.end()
            self.changed[broken] = None
            self._warn_of_breaks(broken, self._moves < 20 and self._actors.is_another_threads(latest, env, seen))
        return episode

    def _warn_of_breaks(self, broken: LiveEpisode, has_moved: bool) -> None:
        self._breaks = self._breaks + 1 if broken.steps == 1 else 0
        self._moves += has_moved
        if self._breaks == 100:
            warnings.warn(
                "the observation is never the last step's next observation, so every step becomes an episode. "
                "Add each environment's steps in order: several as one vector, or each through its own actor(). "
                "If observations are normalised anew before each add, make the buffer with detect_resets=False",
                stacklevel=5,
            )
        if has_moved and self._moves == 20:
            warnings.warn(
                "an environment seems to move between threads, which cuts its episodes. "
                "Give each environment its own actor(), and add through that",
                stacklevel=5,
            )

    def end_forsaken(self) -> None:
        """They are kept as at `close`, neither terminated nor truncated."""
        for episode in self._actors.forsaken():
            episode.end()
            self.changed[episode] = None

    def _register(self, values: dict[str, Any], runs: dict[str, Any] | None = None) -> None:
        """Fix the types of new fields now, since their steps are drawn before the episode ends."""
        catalog, new = self.sink.catalog, {}
        given = values | runs if runs else values
        if given.keys() <= catalog.known.keys():
            return
        for name in [name for name in given if name not in catalog.known and given[name] is not None]:
            try:
                axis = catalog.axis(name, default_axis(name))
                if name in values and axis != default_axis(name) and axis != STEP:
                    raise InputError(f"it is declared on the {axis} axis, which has no steps")
                if converted := to_run(catalog, name, [given[name]] if name in values else given[name], axis).values:
                    new[name] = converted
            except InputError as error:
                raise InputError(f"field {name!r}: {error}") from None
        if new:
            register(catalog, new)

    def widen_columns(self) -> None:
        """Make the store's columns hold the unfinished episodes, which are drawn in one batch with stored ones."""
        catalog = self.sink.catalog
        for episode in self._actors.episodes():
            wider = {
                name: Values(track.spec, track.entries(count))
                for name, (track, count) in (episode.leaves().items() if episode.is_open else ())
                if track.spec.dtype != catalog.known.get(name, track.spec).dtype
            }
            register(catalog, wider)
        for episode in (*self._actors.episodes(), *self.ended):
            episode.conform_attributes()

    def committed(self) -> list[int]:
        """The episodes that were committed since the last call."""
        found = []
        while self.ended and self.ended[0].is_durable:
            found.append(self.ended.popleft().id)
        return [id for id in found if id is not None]


def _missing_dicts(differing: set[str], values: dict[str, Any]) -> set[str]:
    """The names of dicts that one observation gives as None, and those of their fields in the other."""
    gone = [name for name in differing if is_missing(values[name])]
    return {name for parent in gone for part in differing if part.startswith(f"{parent}/") for name in (parent, part)}


def _each(values: dict[str, Any], count: int) -> Iterator[dict[str, Any]]:
    columns = {
        name: as_array(value)[0] if hasattr(value, "detach") else as_sequence(value) for name, value in values.items()
    }
    for name, column in columns.items():
        if column is None:  # It is missing in every environment.
            columns[name] = [None] * count
        elif not (isinstance(column, list | tuple) or np.ndim(column)) or len(column) != count:
            raise InputError(f"field {name!r}: expected a value for each of {count} environments")
    return ({name: column[env] for name, column in columns.items()} for env in range(count))
