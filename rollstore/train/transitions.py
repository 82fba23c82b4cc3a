"""`Transitions`: n-step transitions with stacked frames."""

from collections.abc import Iterable

import numpy as np

from rollstore.read.compiled import kernel
from rollstore.read.snapshot import Snapshot
from rollstore.schema.errors import InputError, number, whole_number
from rollstore.schema.field import OBSERVATION, RAW, STEP, is_float
from rollstore.train.dataset import Dataset, Transform, check_snapshot
from rollstore.train.items import Items
from rollstore.train.picks import Gathered, Pick, Resize, check_keys, check_timed, gather_one, is_default, named, pick


@kernel
def _look_ahead(
    episodes: np.ndarray,
    steps: np.ndarray,
    reach: np.ndarray,
    powers: np.ndarray,
    pairs: np.ndarray,
    terminated: np.ndarray,
    discount: np.ndarray,
) -> None:
    """pairs: `[2, 2B]`, the episodes and steps of the observations and then of the next observations."""
    batch = len(episodes)
    for i in range(batch):
        last = abs(reach[episodes[i]])
        ahead = min(len(powers) - 1, last - steps[i])
        pairs[0, i] = pairs[0, batch + i] = episodes[i]
        pairs[1, i], pairs[1, batch + i] = steps[i], steps[i] + ahead
        terminated[i] = reach[episodes[i]] < 0 and steps[i] + ahead == last
        discount[i] = 0 if terminated[i] else powers[ahead]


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

    def check(self, picks: list[Pick]) -> None:
        check_timed(picks)
        following = [f"next_{each.name}" for each in picks if each.axis == OBSERVATION]
        check_keys(picks, ["discount", *following, *(f"{each.name}_mask" for each in picks if each.masked)])

    def gather(
        self, picks: list[Pick], reach: np.ndarray, episodes: np.ndarray, steps: np.ndarray, mask_next: bool = False
    ) -> Gathered:
        batch = len(episodes)
        pairs = np.empty((2, 2 * batch), np.int64)
        terminated, discount = np.empty(batch, np.bool_), np.empty(batch, np.float32)
        _look_ahead(episodes, steps, reach, self._powers, pairs, terminated, discount)
        out: Gathered = {}
        for each in picks:
            name, column, look, masked = each
            if each.axis == OBSERVATION:
                # One gather for both, so that a frame which both need is decoded once.
                values, mask = column.window(pairs[0], pairs[1], self._stack, look)
                values = values[:, 0] if len(self._stack) == 1 else values
                out[name], out[f"next_{name}"] = values[:batch], values[batch:]
                if masked:
                    out[f"{name}_mask"] = mask[:batch, -1]
                if masked or mask_next:
                    out[f"next_{name}_mask"] = mask[batch:, -1]
            elif len(self._ahead) > 1 and _is_reward(each):
                values, mask = column.window(episodes, steps, self._ahead)
                out[name] = self._discounted(values, pairs[1, batch:] - steps)
                if masked:
                    out[f"{name}_mask"] = mask[:, 0]
            else:
                gather_one(out, each, episodes, steps)
        out["terminated"], out["discount"] = terminated, discount
        return out

    def _discounted(self, rewards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """rewards: `[B, n, ...]`, of which the first `counts` count."""
        rewards[self._ahead >= counts[:, None]] = 0
        total = np.moveaxis(rewards, 1, -1).astype(np.float64) @ self._powers[:-1]
        return total.astype(rewards.dtype) if is_float(rewards.dtype) else total


def _is_reward(each: Pick) -> bool:
    return each.name.partition("/")[0] == "reward" and each.axis == STEP and each.column.spec.codec == RAW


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
        chosen = (
            [name for name in snapshot._columns if is_default(specs[name])] if fields is None else named(fields, specs)
        )
        picks = pick(snapshot, [name for name in chosen if name != "terminated"], resize, channels_first)
        self._rule.check(picks)
        self._reach = reach_of(snapshot)
        self._mask_next = ends_unseen(snapshot, picks)
        super().__init__(snapshot, picks, Items(np.abs(self._reach)), transform)
        if not len(self):
            raise InputError("the selection has no transitions: no episode has a step whose outcome is known")

    def _gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        return self._rule.gather(self._picks, self._reach, episodes, steps, self._mask_next)


def ends_unseen(snapshot: Snapshot, picks: list[Pick]) -> bool:
    """Whether some episode terminated without a final observation, so that its last next observation is a repeat."""
    terminated = snapshot._scalars("terminated")
    return any(
        (terminated & (each.column.counts == snapshot.lengths)).any() for each in picks if each.axis == OBSERVATION
    )
