"""Relabelling a batch of transitions: new goals, and the rewards and ends that follow from them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollstore.read import faults
from rollstore.read.columns import Runs
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, RAW, STEP, is_float
from rollstore.train.fields import BatchField, Gathered
from rollstore.train.goals.draws import RANDOM, STAYS, GoalDraws
from rollstore.train.goals.functions import Infos, checked_result, nested
from rollstore.train.goals.held import HeldColumn
from rollstore.train.goals.leaves import leaves_of
from rollstore.train.goals.reading import Achieved, AchievedReader
from rollstore.train.goals.replacing import with_goals
from rollstore.train.images import Resize
from rollstore.train.items import Items
from rollstore.train.needs import Need, around
from rollstore.train.padding import Joining, mask_name
from rollstore.train.reader import Reader

GOAL, OFFSET, REWARD = "goal", "goal_offset", "reward"


class Outlook(NamedTuple):
    """For each item: the step of its next observation, whether it ends there, and its discount."""

    later: np.ndarray
    terminated: np.ndarray
    discount: np.ndarray


class Relabelling(NamedTuple):
    """rows: the items that have a new goal, and all it takes to judge it. goals, rewards: theirs."""

    achieved: Achieved
    offsets: np.ndarray
    rows: np.ndarray
    goals: Gathered
    rewards: np.ndarray | None


class Hindsight:
    """For one bound reader. following: its next observations, by the name of their field. powers: of gamma."""

    def __init__(
        self,
        draws: GoalDraws,
        reader: Reader,
        following: Mapping[str, BatchField],
        images: tuple[Resize, bool],
        stack: np.ndarray,
        powers: np.ndarray,
    ) -> None:
        goals, source = draws.goals, reader.episodes
        self._draws, self._goals, self._source = draws, goals, source
        self._stack, self._powers = stack, powers
        self._leaves = leaves_of(goals, reader, *images)
        desired = [(leaf, field) for leaf in self._leaves for field in leaf.desired]
        observed = [(leaf, field) for leaf, field in desired if field.axis == OBSERVATION]
        self._replaced = desired + [(leaf, following[field.name]) for leaf, field in observed]
        self._old_pictures = [field for _, field in observed if not field.is_array]  # decoded only where they stay
        self._ahead = np.arange(1, len(powers) if goals.reward or goals.terminated else 1)
        lacks_final = any(source.lacks_final(leaf.achieved.column.spec.name) for leaf in self._leaves)
        may_lack = lacks_final or any(leaf.achieved.masked for leaf in self._leaves)
        self._achieved = AchievedReader(self._leaves, stack, self._ahead, may_lack)
        self._observations: Items | None = None
        if goals.random and isinstance(source, Selection):
            self._observations = Items(self._achieved.counts(np.arange(len(source))).astype(np.int64))
        entries = reader.joining.entries
        is_uneven = lacks_final and len(self._leaves) > 1  # One leaf may then end before another.
        self.outputs = [
            BatchField(GOAL + path, field.column, field.masked or is_uneven, mask_name(GOAL + path, entries))
            for path, field, *_ in (self._leaves if goals.desired is None else ())
        ]
        self._rewards = _reward_fields(reader) if goals.reward else []
        if goals.reward and goals.desired is not None and not self._rewards:
            raise InputError(
                "an item whose goal stays keeps its recorded reward, so with desired= and reward= the batch needs "
                "the field 'reward'; record it, and name it in fields="
            )
        self._shape = self._rewards[0].column.spec.shape if self._rewards else ()
        self._may_lack_reward = goals.desired is None and may_lack
        self._reward_masks = {field.name: field.mask for field in self._rewards}
        if goals.reward and not self._rewards:
            self._reward_masks = {REWARD: mask_name(REWARD, entries)}

    def made(self) -> list[str]:
        """The names of the entries that a batch gains."""
        made = [OFFSET, *(each.name for each in self.outputs), *(each.mask for each in self.outputs if each.masked)]
        had = {name for each in self._rewards for name in (each.name, each.mask if each.masked else each.name)}
        masks = self._reward_masks.values() if self._may_lack_reward else ()
        return made + [name for name in (*self._reward_masks, *masks) if name not in had]

    def described(self, joining: Joining) -> Joining:
        pairs = zip(self.outputs, self._leaves, strict=False)
        layouts = {field.name: layout for field, leaf in pairs for layout in leaf.layout.values()}
        entries = joining.entries | {field.name for field in self.outputs} | self._reward_masks.keys()
        return replace(joining, entries=entries, channels_last={**joining.channels_last, **layouts})

    def needs(self, steps: Runs) -> list[Need]:
        """The outcomes that the batch's own fields do not cover. Where goals lie is not known ahead."""
        leaves = [leaf for leaf in self._leaves if len(self._ahead) > leaf.is_read]
        return [Need(leaf.achieved.column, around(leaf.achieved.column, steps, self._ahead), 0) for leaf in leaves]

    def draw(self, episodes: np.ndarray, steps: np.ndarray, outlook: Outlook) -> Relabelling:
        """Where new goals end an item sooner or not at all, `outlook` is changed in place."""
        offsets, entries, numbers = self._draws.draw(self._source.ids[episodes], steps, self._achieved.counts(episodes))
        owners = episodes
        if self._goals.random and len(rows := np.flatnonzero(offsets == RANDOM)):
            owners = episodes.copy()
            owners[rows], entries[rows] = self._anywhere(numbers[rows])
            self._source.check(owners[rows])
        achieved = self._achieved.read(episodes, steps, outlook.later, owners, entries)
        for leaf in self._leaves if faults.happened else ():
            leaf.achieved.column.check()
        is_new = np.ones(len(steps), bool) if self._goals.desired is None else offsets != STAYS
        for exists in achieved.has_goal.values():
            is_new &= exists
        for exists in achieved.has_outcome.values():
            is_new &= (exists | ~self._is_summed(outlook.later - steps)).all(1)
        if achieved.has_goal and self._goals.desired is not None:
            offsets *= is_new
        for field in self._old_pictures:  # One is decoded even if all are replaced, since it shows the shape.
            kept = slice(1) if is_new.all() else ~is_new
            windows = [(episodes[kept], at[kept], self._stack) for at in (steps, outlook.later)]
            achieved.held[field.name] = HeldColumn(field.column, windows)
        rows = is_new.nonzero()[0]
        goals = {path: values.take(rows, 0) for path, values in achieved.goals.items()}
        rewards = self._judged(achieved, episodes, steps, outlook, rows) if len(rows) and len(self._ahead) else None
        return Relabelling(achieved, offsets, rows, goals, rewards)

    def _is_summed(self, counts: np.ndarray) -> np.ndarray:
        """`[B, n_step]`, for items of this many steps."""
        return self._ahead <= counts[:, None]

    def _anywhere(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode and the entry of random observations."""
        if self._observations is None:
            assert self._draws.ring is not None
            owners, steps = self._draws.ring.read((numbers * len(self._draws.ring)).astype(np.int64))
            return owners, np.minimum(steps + 1, np.maximum(self._achieved.counts(owners) - 1, 0))
        if not self._observations.total:
            raise InputError(f"no selected episode has {self._goals.achieved!r}, so there is no random goal")
        return self._observations.locate((numbers * self._observations.total).astype(np.int64))

    def _judged(
        self, achieved: Achieved, episodes: np.ndarray, steps: np.ndarray, outlook: Outlook, rows: np.ndarray
    ) -> np.ndarray | None:
        """The discounted rewards of these items."""
        goals, width, items, places = self._goals, len(self._ahead), rows, rows
        if width > 1:
            is_summed = self._is_summed(outlook.later[rows] - steps[rows])
            owners, ahead = is_summed.nonzero()
            items = rows[owners]
            places = items * width + ahead
        arguments = (
            nested(
                {path: each.reshape(-1, *each.shape[2:]).take(places, 0) for path, each in achieved.outcomes.items()}
            ),
            nested({path: each.take(items, 0) for path, each in achieved.goals.items()}),
            Infos(self._source, episodes[items], steps[items] + ahead if width > 1 else steps[items]),
        )
        rewards = checked_result("reward", goals.reward(*arguments), len(items), self._shape) if goals.reward else None
        if goals.terminated:
            ends = checked_result("terminated", goals.terminated(*arguments), len(items)).astype(bool)
            self._end(steps, outlook, rows, _laid_out(ends, is_summed) if width > 1 else ends[:, None])
        if rewards is None or width == 1:
            return rewards
        terms = _laid_out(rewards, is_summed)
        terms[~self._is_summed(outlook.later[rows] - steps[rows])] = 0
        return np.einsum("bk...,k->b...", terms.astype(np.float64), self._powers[:-1])

    def _end(self, steps: np.ndarray, outlook: Outlook, rows: np.ndarray, ends: np.ndarray) -> None:
        """Stop each of these items at the first of its `ends`, and let the others go on."""
        has_ended = outlook.terminated[rows] = ends.any(1)
        counts = np.where(has_ended, ends.argmax(1) + 1, outlook.later[rows] - steps[rows])
        outlook.later[rows], outlook.discount[rows] = steps[rows] + counts, np.where(has_ended, 0, self._powers[counts])

    def apply(self, out: Gathered, relabelling: Relabelling) -> None:
        achieved, out[OFFSET], rows, goals, rewards = relabelling
        for field, leaf in zip(self.outputs, self._leaves, strict=False):
            out[field.name] = achieved.goals[leaf.path]
            if field.masked:
                out[field.mask] = achieved.has_goal[leaf.path]
        for leaf, field in self._replaced:
            is_stacked = field.axis == OBSERVATION and len(self._stack) > 1
            out[field.name] = with_goals(out[field.name], rows, goals[leaf.path], is_stacked, leaf, field)
            if field.masked:
                out[field.mask][rows] = True
        for name, mask in self._reward_masks.items():
            recorded = out[name] if self._rewards else np.empty(len(out[OFFSET]), np.float32)
            out[name] = recorded if is_float(recorded.dtype) else recorded.astype(np.float64)
            if self._goals.desired is None:  # The recorded rewards are about none of these goals.
                out[name][:] = 0
                if mask in out or self._may_lack_reward:
                    out[mask] = np.zeros(len(recorded), bool)
            if rewards is not None:
                out[name][rows] = rewards
            if mask in out:
                out[mask][rows] = True


def _laid_out(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    out = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    out[mask] = values
    return out


def _reward_fields(reader: Reader) -> list[BatchField]:
    """By its name in the batch, or else in the store."""
    fields = [field for field in reader.fields if field.name == REWARD]
    fields = fields or [field for field in reader.fields if reader.sources[field.name] == REWARD]
    for spec in (field.column.spec for field in fields):
        if spec.axis != STEP or spec.codec != RAW or spec.ragged:
            raise InputError(f"goals cannot replace {spec.label}, which is {spec.describe()}; leave it out of fields=")
    return fields
