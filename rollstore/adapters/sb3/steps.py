"""An open `rollstore.ReplayBuffer`, which takes and gives steps as Stable-Baselines3 has them."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from rollstore.adapters.sb3 import stacks
from rollstore.adapters.sb3.layout import SCALED, Actions, Observation, parts_of
from rollstore.replay.buffer import ReplayBuffer
from rollstore.schema.errors import InputError
from rollstore.schema.field import Field
from rollstore.store import Store, database_of


class Options(NamedTuple):
    capacity: int
    observation_space: spaces.Space
    action_space: spaces.Space
    n_envs: int
    n_steps: int
    gamma: float
    frame_stack: int


class Steps:
    """is_adding: whether steps will be added, and with them the fields that only the adapter writes."""

    def __init__(self, store: Store, options: Options, is_adding: bool, seed: int) -> None:
        specs = database_of(store).version().specs
        self.is_adding, self._options = is_adding, options
        self._parts = parts_of(options.observation_space, options.frame_stack, specs)
        self._actions = Actions(options.action_space, specs)
        self._required = {part.alias: part.name for part in self._parts} | {"action": "action", "reward": "reward"}
        own: dict[str, Any] = {part.earlier: Field(codec="lossless") for part in self._parts if part.frames > 1}
        own |= {SCALED: SCALED} if self._actions.is_scaled else {}
        self._is_plain = options.n_steps == options.frame_stack == 1
        offsets = {part.alias: range(1 - part.frames, options.n_steps + 1) for part in self._parts}
        offsets |= dict.fromkeys(("reward", "is_terminal"), range(options.n_steps))
        self.replay = ReplayBuffer(
            store,
            options.capacity,
            offsets=None if self._is_plain else offsets,
            max_length=stacks.MAX_LENGTH,
            autoreset_mode="Disabled",  # Stable-Baselines3 has put the final observations in place.
            seed=seed,
            fields=self._required | {name: each for name, each in own.items() if is_adding or name in specs},
        )
        self._stacks = stacks.Stacks(self.replay, self._parts, options.n_envs) if options.frame_stack > 1 else None
        self._ready = self._parts[0].ready, self._parts[0].ready, self._actions.ready

    def add(self, seen: Any, following: Any, action: Any, reward: Any, terminated: Any, truncated: Any) -> None:
        """Each has a value for each environment."""
        is_arrays = type(seen) is type(following) is type(action) is np.ndarray
        if is_arrays and self._ready == (
            (seen.shape, seen.dtype),
            (following.shape, following.dtype),
            (action.shape, action.dtype),
        ):
            self.replay.add(seen[0], action[0], reward[0], following[0], terminated[0], truncated[0])
            return
        values = self._actions.to_store(action) | {"reward": reward, "terminated": terminated, "truncated": truncated}
        if not self._stacks:
            # One environment's step is added as no vector, which is quicker.
            self.replay.add(**self._step(seen, following, values, 0 if self._options.n_envs == 1 else slice(None)))
        elif self._stacks.admits(seen, following):
            for env, stream in enumerate(self._stacks.streams):
                stream.add(seen, following, self._step(seen, following, values, env))

    def _step(self, seen: Any, following: Any, values: dict[str, Any], at: int | slice) -> dict[str, Any]:
        step = {name: each[at] for name, each in values.items()}
        step["observation"], step["next_observation"] = self._to_store(seen, at), self._to_store(following, at)
        return step

    def _to_store(self, observation: Any, at: int | slice) -> Any:
        if self._parts[0].key is None:
            return self._parts[0].to_store(observation)[at]
        return {part.key: part.to_store(observation)[at] for part in self._parts}

    def sample(self, batch_size: int, env: VecNormalize | None) -> tuple[Any, ...]:
        """Arrays, in the order of `ReplayBufferSamples`."""
        batch = {name: values.numpy() for name, values in self.replay.sample(batch_size).items()}
        self._check_present(batch)
        rewards = batch["reward"].reshape(batch_size, self._options.n_steps).astype(np.float32, copy=False)
        if env is not None:
            rewards = env.normalize_reward(rewards)  # It clips, so it comes before the sum.
        if self._is_plain:
            seen = [part.from_store(batch[part.alias]) for part in self._parts]
            following = [part.from_store(batch[f"next_{part.alias}"]) for part in self._parts]
            dones, discounts = batch["terminated"][:, None], None
        else:
            counted = self._counted(batch)
            ahead = counted.sum(1, keepdims=True)
            seen, following = self._pairs(batch, ahead)
            dones, discounts = (batch["is_terminal"] & counted).any(1, keepdims=True), None
            if self._options.n_steps > 1:
                powers = self._options.gamma ** np.arange(self._options.n_steps + 1, dtype=np.float32)
                rewards, discounts = np.where(counted, rewards * powers[:-1], 0).sum(1, keepdims=True), powers[ahead]
        observations = self._observation(seen, env), self._observation(following, env)
        actions = self._actions.from_store(batch)
        return observations[0], actions, observations[1], dones.astype(np.float32), rewards, discounts

    def _check_present(self, batch: dict[str, np.ndarray]) -> None:
        """Episodes from elsewhere may lack a field, and Stable-Baselines3 would take the padding for values."""
        for alias, name in self._required.items():
            if (mask := batch.get(f"{alias}_mask")) is not None:
                own_step = next((part.frames - 1 for part in self._parts if part.alias == alias), 0)
                if not (is_there := mask if mask.ndim == 1 else mask[:, own_step]).all():
                    episode, step = batch["key"][is_there.argmin()]
                    raise InputError(f"field {name!r} is missing at step {step} of episode {episode}")

    def _counted(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        """`[B, n_steps]`: the steps whose outcome is known, up to the episode's end."""
        is_followed = batch[f"{self._parts[0].alias}_mask"][:, self._parts[0].frames :]
        return np.logical_and.accumulate(batch["reward_mask"] & (is_followed | batch["is_terminal"]), 1)

    def _pairs(self, batch: dict[str, np.ndarray], ahead: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each part at the drawn step, and `ahead` steps later."""
        seen, following, rows = [], [], np.arange(len(ahead))[:, None]
        for part in self._parts:
            frames = part.unstored(batch[part.alias])
            if part.frames > 1:
                stacks.restore_earlier(part, frames, batch)
            seen.append(part.joined(frames[:, : part.frames]))
            later = rows * frames.shape[1] + ahead + np.arange(part.frames)
            following.append(part.joined(frames.reshape(-1, *frames.shape[2:]).take(later, 0)))
        return seen, following

    def _observation(self, values: list[np.ndarray], env: VecNormalize | None) -> Observation:
        observation: Any = values[0]
        if self._parts[0].key is not None:
            observation = {part.key: each for part, each in zip(self._parts, values, strict=True)}
        return observation if env is None else env.normalize_obs(observation)
