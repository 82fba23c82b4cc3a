"""`Transitions`: n-step transitions with stacked frames."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from rollstore.read.arrays import WindowGather
from rollstore.read.clocks import Rule
from rollstore.read.columns import HERE, Column, Runs
from rollstore.read.episode_set import EpisodeSet
from rollstore.read.selection import Selection
from rollstore.schema import names
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError, number, suggest, whole_number
from rollstore.schema.field import OBSERVATION, STEP, TEXT, Spec, is_float
from rollstore.snapshot import Snapshot, selection_of
from rollstore.train.dataset import Dataset, Transform
from rollstore.train.fields import BatchField, Gathered, readable
from rollstore.train.goals.draws import GoalDraws
from rollstore.train.goals.hindsight import Hindsight, Outlook
from rollstore.train.goals.options import Goals
from rollstore.train.images import Resize
from rollstore.train.items import Items
from rollstore.train.needs import Need
from rollstore.train.padding import mask_name
from rollstore.train.reader import Reader


@kernel
def _look_ahead(
    episodes: np.ndarray,
    steps: np.ndarray,
    transitions: np.ndarray,
    terminates: np.ndarray,
    powers: np.ndarray,
    later: np.ndarray,
    terminated: np.ndarray,
    discount: np.ndarray,
) -> None:
    """transitions, terminates: by episode. later: the step of each item's next observation."""
    for i in range(len(episodes)):
        last = transitions[episodes[i]]
        ahead = min(len(powers) - 1, last - steps[i])
        later[i] = steps[i] + ahead
        terminated[i] = later[i] == last and terminates[episodes[i]]
        discount[i] = 0 if terminated[i] else powers[ahead]


@kernel
def _discount(rewards: np.ndarray, steps: np.ndarray, later: np.ndarray, powers: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rewards)):
        for part in range(out.shape[1]):
            out[i, part] = 0
            for ahead in range(later[i] - steps[i]):
                out[i, part] += powers[ahead] * rewards[i, ahead, part]


class TransitionReader(Reader):
    goals: GoalDraws | None = None  # to be set before the reader is bound
    _hindsight: Hindsight | None = None

    def __init__(self, n_step: int, gamma: float, frame_stack: int) -> None:
        self._ahead = np.arange(whole_number("n_step", n_step, 1))
        self._powers = number("gamma", gamma, 0, 1) ** np.arange(n_step + 1)
        self._stack = np.arange(1 - whole_number("frame_stack", frame_stack, 1), 1)

    def bind(self, episodes: EpisodeSet, fields: Iterable[str] | None, resize: Resize, channels_first: bool) -> None:
        self._images = resize, channels_first
        super().bind(episodes, fields, resize, channels_first)

    def choose(self, fields: Iterable[str] | None) -> dict[str, str]:
        """`terminated` is always there, as that of the transition."""
        if fields is not None:
            fields = names.renames(fields)
            _refuse_made(fields.values(), readable(self.episodes))
        return {name: stored for name, stored in super().choose(fields).items() if not name == stored == "terminated"}

    def plan(self) -> None:
        fields = self.plan_by_time({}, Rule())
        observed = {f"next_{field.name}": field for field in self.fields if field.axis == OBSERVATION}
        entries, layouts = self.joining.entries | observed.keys(), dict(self.joining.channels_last)
        mask_next = any(self.episodes.lacks_final(field.column.spec.name) for field in observed.values())
        self._next = {
            field.name: BatchField(name, field.column, field.masked or mask_next, mask_name(name, entries))
            for name, field in observed.items()
        }
        masks = [field.mask for field in (*fields, *self._next.values()) if field.masked]
        made = ["terminated", "discount", *observed, *masks, *self.masks_by_time()]
        layouts |= {name: layouts[field.name] for name, field in observed.items() if field.name in layouts}
        self.joining = replace(self.joining, entries=frozenset(entries), channels_last=layouts)
        if self.goals:
            self._hindsight = Hindsight(self.goals, self, self._next, self._images, self._stack, self._powers)
            self.joining, made = self._hindsight.described(self.joining), made + self._hindsight.made()
        self.check_keys(made)
        self._others = [field for field in fields if not field.is_array]
        self._summed = [field for field in self.fields if len(self._ahead) > 1 and _is_reward(field)]
        for spec in (field.column.spec for field in self._summed if field.column.spec.ragged):
            raise InputError(f"n_step cannot sum {spec.label}, which is ragged; leave it out of fields=")
        stack, windows = self._stack if len(self._stack) > 1 else None, []
        for field in self.fields:
            if field.is_array and field.axis == OBSERVATION:
                windows.append(field.window(stack, field.masked))
                following = self._next[field.name]
                windows.append(following.window(stack, following.masked, is_later=True))
            elif field.is_array:
                windows.append(field.window(self._ahead if field in self._summed else None, field.masked))
        stacked = () if stack is None else (*self._next, *observed)
        self.asked = dict.fromkeys(stacked, self._stack)  # the offsets of the entries with a dimension of time
        self._stacked_masks = [each.mask for each in windows if each.mask and each.offsets is stack]
        self._arrays = WindowGather(windows)

    def has_rows(self) -> bool:
        return self.goals is None  # Goals are drawn for each batch.

    def outputs(self) -> list[BatchField]:
        return [*self.fields, *self._next.values(), *(self._hindsight.outputs if self._hindsight else ())]

    def needs(self, steps: Runs) -> list[Need]:
        return super().needs(steps) + (self._hindsight.needs(steps) if self._hindsight else [])

    def offsets_of(self, field: BatchField) -> np.ndarray:
        if field.axis == OBSERVATION:
            return np.concatenate([self._stack, self._stack + len(self._ahead)])
        return self._ahead if field in self._summed else HERE

    def items(self, selection: Selection) -> Items:
        if not selection.transitions.any():
            raise InputError("the selection has no transitions: no episode has a step whose outcome is known")
        return Items(selection.transitions).among(selection.steps)

    def gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        batch, source = len(episodes), self.episodes
        later, terminated, discount = np.empty(batch, np.int64), np.empty(batch, np.bool_), np.empty(batch, np.float32)
        _look_ahead(episodes, steps, source.transitions, source.terminated, self._powers, later, terminated, discount)
        hindsight = self._hindsight
        relabelling = hindsight.draw(episodes, steps, Outlook(later, terminated, discount)) if hindsight else None
        out: Gathered = {}
        self._arrays.gather(out, episodes, steps, later)
        for name in self._stacked_masks:
            out[name] = out[name][:, -1]
        for field in self._others:
            if field.axis == OBSERVATION:
                column = relabelling.achieved.held.get(field.name, field.column) if relabelling else field.column
                self._gather_pair(out, field, column, episodes, steps, later)
            elif field in self._summed:
                out[field.name], mask = field.column.window(episodes, steps, self._ahead)
                if field.masked:
                    out[field.mask] = mask
            else:
                field.gather_one(out, episodes, steps)
        for field in self._summed:
            out[field.name] = self._discounted(out[field.name], steps, later)
            if field.is_sparse:  # A sum that lacks a term is missing too.
                out[field.mask] = (out[field.mask] | (steps[:, None] + self._ahead >= later[:, None])).all(1)
                out[field.name][~out[field.mask]] = 0
            elif field.masked:
                out[field.mask] = out[field.mask][:, 0]
        out["terminated"], out["discount"] = terminated, discount
        if hindsight and relabelling:
            hindsight.apply(out, relabelling)
        return out

    def _gather_pair(
        self,
        out: Gathered,
        field: BatchField,
        column: Column,
        episodes: np.ndarray,
        steps: np.ndarray,
        later: np.ndarray,
    ) -> None:
        """Both observations at once, so that a frame which both need is decoded once."""
        following, batch = self._next[field.name], len(episodes)
        both = np.concatenate([steps, later])
        values, mask = column.window(np.concatenate([episodes, episodes]), both, self._stack)
        mask = self._stack_mask(mask, both) if field.is_sparse and len(self._stack) > 1 else mask[:, -1]
        values = values[:, 0] if len(self._stack) == 1 else values
        out[field.name], out[following.name] = values[:batch], values[batch:]
        if field.masked:
            out[field.mask] = mask[:batch]
        if following.masked:
            out[following.mask] = mask[batch:]

    def _stack_mask(self, mask: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """For each stacked frame. The repeats of an episode's first frame are as real as it is."""
        first = np.maximum(len(self._stack) - 1 - steps, 0)
        return np.take_along_axis(mask, np.maximum(np.arange(len(self._stack)), first[:, None]), 1)

    def _discounted(self, rewards: np.ndarray, steps: np.ndarray, later: np.ndarray) -> np.ndarray:
        """rewards: `[B, n, ...]`, of which those before `later` count."""
        total = np.empty((len(rewards), rewards[0, 0].size))
        _discount(rewards.astype(np.float64).reshape(*rewards.shape[:2], -1), steps, later, self._powers, total)
        total = total.reshape(len(rewards), *rewards.shape[2:])
        return total.astype(rewards.dtype) if is_float(rewards.dtype) else total


def _refuse_made(asked: Iterable[str], specs: Mapping[str, Spec]) -> None:
    """A batch's own entries are not in the store, and the nearest stored name would be poor advice."""

    def under(name: str) -> list[Spec]:
        return [spec for each, spec in specs.items() if f"{each}/".startswith(f"{name}/")]

    for name in (name for name in asked if not under(name)):
        own = name.removeprefix("next_")
        if name in ("discount", "key"):
            raise InputError(f"{name!r} is not stored, and comes by itself in every batch; leave it out of fields=")
        if any(spec.axis == OBSERVATION for spec in under(own)):
            raise InputError(f"{name!r} is not stored, and comes by itself with {own!r}; name only that in fields=")


def _is_reward(field: BatchField) -> bool:
    """By its name in the batch or in the store."""
    spec = field.column.spec
    is_picture = spec.is_image and spec.format_version == 1
    return _has_reward([field.name, spec.name]) and spec.axis == STEP and spec.codec != TEXT and not is_picture


def _has_reward(names: Iterable[str]) -> bool:
    return any(name.partition("/")[0] == "reward" for name in names)


class Transitions(Dataset):
    """A dataset whose item is a step and what followed it.

    A batch has the step's fields, `next_observation`, `terminated`, `discount` and `key`. `discount` is `gamma ** k`
    for an item that covers k steps, or 0 if it terminated.

    Args:
        snapshot: The episodes to read, from `Store.select`.
        n_step: How many steps an item covers, or fewer at an episode's end. `reward` is their discounted sum, and
            `next_observation` follows the last of them.
        gamma: The discount for one step.
        frame_stack: Above 1, observations are `[B, frame_stack, ...]`, oldest first. An episode's first one is repeated
            to fill a stack.
        goals: A `Goals`, to give items goals in hindsight. They are drawn anew for every batch.
        seed: The seed for drawing goals.
        fields: What to read: a list of names, or `{name in the batch: stored name}`, which also renames.
        resize: `(height, width)` for all frames, or a dict with a size for each camera.
        channels_first: Give frames as `[..., channels, height, width]`.
        transform: A function that gets each whole batch, and returns what is handed out in its place.

    Attributes:
        snapshot: The snapshot that it reads.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        *,
        goals: Goals | None = None,
        seed: int = 0,
        fields: Iterable[str] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        selection = selection_of(snapshot, may_be_empty=True)
        reader = TransitionReader(n_step, gamma, frame_stack)
        reader.goals = None if goals is None else GoalDraws(goals, seed)
        reader = reader.over(selection, fields, resize, channels_first)
        if n_step > 1 and len(selection) and not _has_reward([*selection.specs, *reader.joining.entries]):
            advice = suggest("reward", selection.specs)
            raise InputError(f"n_step sums the field 'reward', and the store has none{advice}")
        super().__init__(snapshot, reader, transform)
