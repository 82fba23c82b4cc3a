"""`Transitions`: n-step transitions with stacked frames."""

from collections.abc import Iterable

import numpy as np

from rollstore.read.bundle import Bundle
from rollstore.read.snapshot import Snapshot
from rollstore.schema import names
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError, number, suggest, whole_number
from rollstore.schema.field import OBSERVATION, STEP, is_float
from rollstore.train.dataset import Dataset, Transform, check_snapshot
from rollstore.train.fields import (
    BatchField,
    Gathered,
    Resize,
    check_keys,
    check_timed,
    gather_one,
    is_default,
    is_plain,
    pick,
    window_of,
)
from rollstore.train.items import Items


@kernel
def _look_ahead(
    episodes: np.ndarray,
    steps: np.ndarray,
    reach: np.ndarray,
    powers: np.ndarray,
    later: np.ndarray,
    terminated: np.ndarray,
    discount: np.ndarray,
) -> None:
    """later: the step of each next observation."""
    for i in range(len(episodes)):
        last = abs(reach[episodes[i]])
        ahead = min(len(powers) - 1, last - steps[i])
        later[i] = steps[i] + ahead
        terminated[i] = reach[episodes[i]] < 0 and steps[i] + ahead == last
        discount[i] = 0 if terminated[i] else powers[ahead]


@kernel
def _discount(rewards: np.ndarray, steps: np.ndarray, later: np.ndarray, powers: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rewards)):
        for part in range(out.shape[1]):
            out[i, part] = 0
            for ahead in range(later[i] - steps[i]):
                out[i, part] += powers[ahead] * rewards[i, ahead, part]


def reach_of(snapshot: Snapshot) -> np.ndarray:
    """int32: how many transitions each episode has, negated if the last one terminates it.

    A last step whose outcome is unknown, with no final observation and no termination, is no transition.
    """
    lengths, terminated = snapshot.lengths, snapshot._scalars("terminated")
    unknown = np.zeros(len(lengths), bool)
    for name in snapshot._columns:
        if snapshot._specs[name].axis == OBSERVATION:
            unknown |= snapshot._columns[name].counts == lengths
    return np.where(terminated, -lengths, np.maximum(lengths - unknown, 0)).astype(np.int32)


class TransitionRule:
    """What a transition is. The dataset and the replay buffer share it."""

    def __init__(self, n_step: int, gamma: float, frame_stack: int) -> None:
        self._ahead = np.arange(whole_number("n_step", n_step, 1))
        self._powers = number("gamma", gamma, 0, 1) ** np.arange(n_step + 1)
        self._stack = np.arange(1 - whole_number("frame_stack", frame_stack, 1), 1)

    def read(self, picks: list[BatchField], mask_next: bool) -> None:
        """Fix what `gather` reads. mask_next: whether a next observation can be missing."""
        check_timed(picks)
        following = [f"next_{each.name}" for each in picks if each.axis == OBSERVATION]
        check_keys(picks, ["discount", *following, *(f"{each.name}_mask" for each in picks if each.masked)])
        self._mask_next, self._others = mask_next, [each for each in picks if not is_plain(each)]
        self._summed = [each for each in picks if len(self._ahead) > 1 and _is_reward(each)]
        self._stacked_masks: list[str] = []
        windows = []
        for each in filter(is_plain, picks):
            if each.axis == OBSERVATION:
                for prefix, masked in (("", each.masked), ("next_", each.masked or mask_next)):
                    mask = f"{prefix}{each.name}_mask" if masked else None
                    windows.append(
                        window_of(each, self._stack if len(self._stack) > 1 else None, False)._replace(
                            name=prefix + each.name, mask=mask, is_later=bool(prefix)
                        )
                    )
                    self._stacked_masks += [mask] if mask and len(self._stack) > 1 else []
            else:
                windows.append(window_of(each, self._ahead if each in self._summed else None, each.masked))
        self._bundle = Bundle(windows)

    def gather(self, reach: np.ndarray, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        batch = len(episodes)
        later, terminated, discount = np.empty(batch, np.int64), np.empty(batch, np.bool_), np.empty(batch, np.float32)
        _look_ahead(episodes, steps, reach, self._powers, later, terminated, discount)
        out: Gathered = {}
        self._bundle.gather(out, episodes, steps, later)
        for name in self._stacked_masks:
            out[name] = out[name][:, -1]
        for name, _, _, masked in self._summed:
            out[name] = self._discounted(out[name], steps, later)
            if masked:
                out[f"{name}_mask"] = out[f"{name}_mask"][:, 0]
        for each in self._others:
            if each.axis == OBSERVATION:
                self._gather_pair(out, each, episodes, steps, later)
            else:
                gather_one(out, each, episodes, steps)
        out["terminated"], out["discount"] = terminated, discount
        return out

    def _gather_pair(
        self, out: Gathered, each: BatchField, episodes: np.ndarray, steps: np.ndarray, later: np.ndarray
    ) -> None:
        """Both observations at once, so that a frame which both need is decoded once."""
        (name, column, look, masked), batch = each, len(episodes)
        values, mask = column.window(np.tile(episodes, 2), np.concatenate([steps, later]), self._stack, look)
        values = values[:, 0] if len(self._stack) == 1 else values
        out[name], out[f"next_{name}"] = values[:batch], values[batch:]
        if masked:
            out[f"{name}_mask"] = mask[:batch, -1]
        if masked or self._mask_next:
            out[f"next_{name}_mask"] = mask[batch:, -1]

    def _discounted(self, rewards: np.ndarray, steps: np.ndarray, later: np.ndarray) -> np.ndarray:
        """rewards: `[B, n, ...]`, of which those before `later` count."""
        total = np.empty((len(rewards), rewards[0, 0].size))
        _discount(rewards.astype(np.float64).reshape(*rewards.shape[:2], -1), steps, later, self._powers, total)
        total = total.reshape(len(rewards), *rewards.shape[2:])
        return total.astype(rewards.dtype) if is_float(rewards.dtype) else total


def _is_reward(each: BatchField) -> bool:
    return each.name.partition("/")[0] == "reward" and each.axis == STEP and is_plain(each)


class Transitions(Dataset):
    """An item is a step and what followed it.

    `reward` is the discounted sum over k <= `n_step` steps, `next_observation` lies k steps on, and `discount` is
    gamma ** k, or 0 where `terminated`. With `frame_stack`, observations are `[B, frame_stack, ...]`, oldest first.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        *,
        fields: Iterable[str] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        check_snapshot(snapshot)
        self._rule = TransitionRule(n_step, gamma, frame_stack)
        specs = snapshot._specs
        if n_step > 1 and not any(name.partition("/")[0] == "reward" for name in specs):
            raise InputError(f"n_step sums the field 'reward', and the store has none{suggest('reward', specs)}")
        chosen = (
            [name for name in snapshot._columns if is_default(specs[name])]
            if fields is None
            else names.named(fields, specs)
        )
        picks = pick(snapshot, [name for name in chosen if name != "terminated"], resize, channels_first)
        self._rule.read(picks, ends_unseen(snapshot, picks))
        self._reach = reach_of(snapshot)
        super().__init__(snapshot, picks, Items(np.abs(self._reach)), transform)
        if not len(self):
            raise InputError("the selection has no transitions: no episode has a step whose outcome is known")

    def _gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        return self._rule.gather(self._reach, episodes, steps)


def ends_unseen(snapshot: Snapshot, picks: list[BatchField]) -> bool:
    """Whether some episode terminated without a final observation, so that its last next observation is a repeat."""
    terminated = snapshot._scalars("terminated")
    return any(
        (terminated & (each.column.counts == snapshot.lengths)).any() for each in picks if each.axis == OBSERVATION
    )
