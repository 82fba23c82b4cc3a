"""How Stable-Baselines3's observations and actions lie in a store's fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import Spec

SCALED, EARLIER = "scaled_action", "earlier_frames"
Observation = np.ndarray | dict[str, np.ndarray]


def _stored_shape(name: str, shape: tuple[int, ...], specs: Mapping[str, Spec]) -> tuple[int, ...]:
    """That of the store's column, which may differ from `shape` in dimensions of one."""
    if name not in specs:
        return shape
    spec = specs[name]
    if spec.ragged or [size for size in spec.shape if size != 1] != [size for size in shape if size != 1]:
        raise InputError(
            f"the store's {spec.label} is {spec.describe()}, and this model's has shape {shape}. "
            "Give it another store, or the frame_stack that this one was filled with"
        )
    return spec.shape


class Part:
    """An observation, or one key of a Dict. Of a stack of pictures only the newest frame is stored.

    alias: its name in the batches that are drawn from the store. Its methods take arrays `[B, ...]`.
    ready: the shape and dtype of one environment's observations, if they are stored just as they come.
    """

    def __init__(
        self, key: str | None, space: spaces.Space, alias: str, frame_stack: int, specs: Mapping[str, Spec]
    ) -> None:
        self.key, self.alias, self.dtype = key, alias, space.dtype
        suffix = "" if key is None else f"/{names.clean(key)}"
        self.name, self.earlier = f"observation{suffix}", f"{EARLIER}{suffix}"
        self.shape: Any = get_obs_shape(space)
        self._given = space.shape  # That of a Discrete space has no dimension, and in a batch it has one.
        self.frames = frame_stack if is_pictures(space) else 1
        frame = list(space.shape or ())
        if self.frames > 1:
            self._axis = 2 if len(frame) == 3 and np.argmin(frame) == 2 else 0
            if frame[self._axis] % self.frames:
                raise InputError(f"{self.name!r} has shape {self.shape}, which is no stack of {self.frames} frames")
            frame[self._axis] //= self.frames
            _stored_shape(self.earlier, (self.frames - 1, *frame), specs)
        self._frame = tuple(frame)
        # `record` keeps pictures as the environment gave them, and Stable-Baselines3 moves their channels first.
        stored = specs[self.name].shape if self.name in specs else self._frame
        self._is_transposed = is_pictures(space) and self._frame != stored == (*frame[1:], frame[0])
        self._stored = stored if self._is_transposed else _stored_shape(self.name, self._frame, specs)
        is_as_given = key is None and self.frames == 1 and self._stored == self._given
        self.ready = ((1, *self._stored), self.dtype) if is_as_given else None

    def of(self, observation: Any) -> np.ndarray:
        values = np.asarray(observation if self.key is None else observation[self.key], self.dtype)
        if values.shape[1:] != self.shape and values.shape[1:] != self._given:
            raise InputError(f"{self.name!r}: expected shape {self.shape} as in its space, got {values.shape[1:]}")
        return values

    def split(self, stacks: np.ndarray) -> np.ndarray:
        """As `[B, frames, ...]`, oldest first."""
        if self._axis == 0:
            return stacks.reshape(len(stacks), self.frames, *self._frame)
        return np.moveaxis(stacks.reshape(*stacks.shape[:3], self.frames, -1), 3, 1)

    def to_store(self, observation: Any) -> np.ndarray:
        values = self.of(observation)
        if self.frames > 1:
            values = self.split(values)[:, -1]
        if self._is_transposed:
            return np.moveaxis(values, 1, -1)
        return values if values.shape[1:] == self._stored else values.reshape(len(values), *self._stored)

    def unstored(self, window: np.ndarray) -> np.ndarray:
        """Stored entries `[B, T, ...]`, as the model's frames."""
        if self._is_transposed:
            return np.moveaxis(window, -1, 2)
        return window.reshape(*window.shape[:2], *self._frame)

    def joined(self, frames: np.ndarray) -> np.ndarray:
        """`[B, frames, ...]` as a batch of observations."""
        if self.frames > 1 and self._axis == 2:
            frames = np.moveaxis(frames, 1, 3)
        return np.ascontiguousarray(frames.reshape(len(frames), *self.shape), self.dtype)

    def from_store(self, values: np.ndarray) -> np.ndarray:
        """For a part that is no stack."""
        if values.dtype == self.dtype and values.shape[1:] == self.shape and not self._is_transposed:
            return values
        return self.joined(self.unstored(values[:, None]))


def is_pictures(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 2


def parts_of(space: spaces.Space, frame_stack: int, specs: Mapping[str, Spec]) -> list[Part]:
    keyed: list[Any] = list(space.spaces.items()) if isinstance(space, spaces.Dict) else [(None, space)]
    parts = [Part(key, each, f"part{at}", frame_stack, specs) for at, (key, each) in enumerate(keyed)]
    if frame_stack > 1 and all(part.frames == 1 for part in parts):
        raise InputError(f"frame_stack is for stacks of uint8 pictures, and the observation has none: {space}")
    return parts


class Actions:
    """Stable-Baselines3 hands over continuous actions scaled to [-1, 1].

    `action` is what the environment got, as in any store. Scaling it again would round, so both are kept.
    """

    def __init__(self, space: spaces.Space, specs: Mapping[str, Spec]) -> None:
        self._shape = _stored_shape("action", space.shape or (), specs)
        self._given_dtype = space.dtype
        self._dtype = np.float32 if space.dtype == np.float64 else space.dtype
        self.is_scaled = False
        if isinstance(space, spaces.Box) and space.is_bounded():
            self._low, self._range = space.low.reshape(self._shape), (space.high - space.low).reshape(self._shape)
            self.is_scaled = bool((space.low != -1).any() or (space.high != 1).any())
        self.ready = None if self.is_scaled else ((1, *self._shape), space.dtype)  # as in `Part`

    def to_store(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        actions = np.asarray(actions).reshape(len(actions), *self._shape)
        if not self.is_scaled:
            return {"action": actions.astype(self._given_dtype, copy=False)}
        unscaled = self._low + 0.5 * (actions + 1.0) * self._range
        return {"action": unscaled.astype(self._given_dtype, copy=False), SCALED: actions.astype(self._dtype)}

    def from_store(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        actions = batch["action"]
        if SCALED in batch and f"{SCALED}_mask" not in batch:
            actions = batch[SCALED]
        elif self.is_scaled:  # Some steps were recorded without the adapter.
            actions = 2.0 * ((actions - self._low) / self._range) - 1.0
            if SCALED in batch:
                actions[batch[f"{SCALED}_mask"]] = batch[SCALED][batch[f"{SCALED}_mask"]]
        return actions.reshape(len(actions), -1).astype(self._dtype, copy=False)
