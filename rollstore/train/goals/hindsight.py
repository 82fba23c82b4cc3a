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
from rollstore.train.goals.held import HeldColumn, unshared
from rollstore.train.goals.leaves import leaves_of
from rollstore.train.goals.reading import Achieved, AchievedReader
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
    """is_new: the items that have a new goal, and all it takes to judge it. rewards: float64, 0 for the others."""

    achieved: Achieved
    offsets: np.ndarray
    is_new: np.ndarray
    rewards: np.ndarray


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
        self._following, self._stack, self._powers = following, stack, powers
        self._leaves = leaves_of(goals, reader, *images)
        self._ahead = np.arange(1, len(powers) if goals.reward or goals.terminated else 1)
        self._achieved = AchievedReader(self._leaves, stack, self._ahead)
        self._observations: Items | None = None
        if goals.random and isinstance(source, Selection):
            self._observations = Items(self._achieved.counts(np.arange(len(source))).astype(np.int64))
        entries = reader.joining.entries
        lacks_final = any(source.lacks_final(leaf.achieved.column.spec.name) for leaf in self._leaves)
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
        self._may_lack_reward = goals.desired is None and (lacks_final or any(each.masked for each in self.outputs))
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
        room = self._achieved.counts(episodes) - 1 - steps
        offsets, numbers = self._draws.draw(self._source.ids[episodes], steps, room)
        owners, entries = episodes, steps + np.maximum(offsets, 0)
        if self._goals.random and len(rows := np.flatnonzero(offsets == RANDOM)):
            owners = episodes.copy()
            owners[rows], entries[rows] = self._anywhere(numbers[rows])
            self._source.check(owners[rows])
        achieved = self._achieved.read(episodes, steps, outlook.later, owners, entries)
        for leaf in self._leaves if faults.happened else ():
            leaf.achieved.column.check()
        is_summed = self._ahead <= (outlook.later - steps)[:, None]
        is_new = np.ones(len(steps), bool) if self._goals.desired is None else offsets != STAYS
        for exists in achieved.has_goal.values():
            is_new &= exists
        for exists in achieved.has_outcome.values():
            is_new &= (exists >= is_summed).all(1)
        if self._goals.desired is not None:
            offsets *= is_new
            self._hold_old_goals(achieved, episodes, steps, outlook.later, is_new)
        rewards = self._judged(achieved, episodes, steps, outlook, is_summed & is_new[:, None])
        return Relabelling(achieved, offsets, is_new, rewards)

    def _anywhere(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode and the entry of random observations."""
        if self._observations is None:
            assert self._draws.ring is not None
            owners, steps = self._draws.ring.read((numbers * len(self._draws.ring)).astype(np.int64))
            return owners, np.minimum(steps + 1, np.maximum(self._achieved.counts(owners) - 1, 0))
        if not self._observations.total:
            raise InputError(f"no selected episode has {self._goals.achieved!r}, so there is no random goal")
        return self._observations.locate((numbers * self._observations.total).astype(np.int64))

    def _hold_old_goals(
        self, achieved: Achieved, episodes: np.ndarray, steps: np.ndarray, later: np.ndarray, is_new: np.ndarray
    ) -> None:
        """A picture that is about to be replaced is not decoded. One always is, which shows the shape."""
        for field in (field for leaf in self._leaves for field in leaf.desired):
            if field.axis == OBSERVATION and not field.is_array:
                rows = slice(1) if is_new.all() else ~is_new
                windows = [(episodes[rows], at[rows], self._stack) for at in (steps, later)]
                achieved.held[field.name] = HeldColumn(field.column, windows)

    def _judged(
        self, achieved: Achieved, episodes: np.ndarray, steps: np.ndarray, outlook: Outlook, is_judged: np.ndarray
    ) -> np.ndarray:
        """The items' discounted rewards. is_judged: `[B, n_step]`, the steps to call the functions with."""
        goals, (rows, ahead) = self._goals, is_judged.nonzero()
        terms = np.zeros((*is_judged.shape, *self._shape))
        if not len(rows):
            return terms.sum(1)
        arguments = (
            nested({leaf.path: achieved.outcomes[leaf.path][rows, ahead] for leaf in self._leaves}),
            nested({leaf.path: achieved.goals[leaf.path].take(rows, 0) for leaf in self._leaves}),
            Infos(self._source, episodes[rows], steps[rows] + ahead),
        )
        if goals.reward:
            terms[rows, ahead] = checked_result("reward", goals.reward(*arguments), len(rows), self._shape)
        if goals.terminated:
            ends = np.zeros(is_judged.shape, bool)
            ends[rows, ahead] = checked_result("terminated", goals.terminated(*arguments), len(rows))
            terms[self._ahead > self._end(steps, outlook, is_judged[:, 0], ends)[:, None]] = 0
        return terms[:, 0] if len(self._ahead) == 1 else np.einsum("bk...,k->b...", terms, self._powers[:-1])

    def _end(self, steps: np.ndarray, outlook: Outlook, is_new: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Stop each relabelled item at the first of its `ends`. Returns how many steps each item has."""
        has_ended = np.asarray(ends.any(1))
        counts = np.where(has_ended, ends.argmax(1) + 1, outlook.later - steps)
        outlook.later[:] = steps + counts
        outlook.terminated[is_new] = has_ended[is_new]
        outlook.discount[:] = np.where(outlook.terminated, 0, self._powers[counts])
        return counts

    def apply(self, out: Gathered, relabelling: Relabelling) -> None:
        achieved, out[OFFSET], is_new, rewards = relabelling
        rows = is_new.nonzero()[0]
        for field, leaf in zip(self.outputs, self._leaves, strict=False):
            out[field.name] = achieved.goals[leaf.path]
            if field.masked:
                out[field.mask] = achieved.has_goal[leaf.path]
        for leaf in self._leaves:
            for field in leaf.desired:
                goals = achieved.goals[leaf.path].take(rows, 0)
                for each in (field, self._following[field.name]) if field.axis == OBSERVATION else (field,):
                    self._replace(out, each, rows, goals, leaf.achieved.name)
        for name, mask in self._reward_masks.items():
            recorded = out[name] if self._rewards else np.empty(len(rewards), np.float32)
            out[name] = recorded if is_float(recorded.dtype) else recorded.astype(np.float64)
            changed = slice(None) if self._goals.desired is None else rows
            out[name][changed] = rewards[changed]
            if mask in out:
                out[mask][changed] = is_new[changed]
            elif self._may_lack_reward:
                out[mask] = is_new.copy()

    def _replace(self, out: Gathered, field: BatchField, rows: np.ndarray, goals: np.ndarray, source: str) -> None:
        """Every frame of a stack gets the same goal."""
        values, is_stacked = out[field.name], field.axis == OBSERVATION and len(self._stack) > 1
        if values.shape[1 + is_stacked :] != goals.shape[1:] or (values.dtype == object) != (goals.dtype == object):
            raise InputError(
                f"{source!r} cannot replace {field.name!r} as a goal: it comes in the shape {goals.shape[1:]}, "
                f"and not {values.shape[1 + is_stacked :]}. Give both the same resize="
            )
        if values.dtype != goals.dtype:
            values = values.astype(np.promote_types(values.dtype, goals.dtype))
        values[rows] = goals[:, None] if is_stacked else goals
        out[field.name] = unshared(values)
        if field.masked:
            out[field.mask][rows] = True


def _reward_fields(reader: Reader) -> list[BatchField]:
    """By its name in the batch, or else in the store."""
    fields = [field for field in reader.fields if field.name == REWARD]
    fields = fields or [field for field in reader.fields if reader.sources[field.name] == REWARD]
    for spec in (field.column.spec for field in fields):
        if spec.axis != STEP or spec.codec != RAW or spec.ragged:
            raise InputError(f"goals cannot replace {spec.label}, which is {spec.describe()}; leave it out of fields=")
    return fields
