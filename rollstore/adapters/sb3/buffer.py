"""The class that Stable-Baselines3 sees, and when it opens and closes its store."""

import os
import threading
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from rollstore.adapters.sb3.layout import parts_of
from rollstore.adapters.sb3.steps import Options, Steps
from rollstore.schema.errors import InputError, number, whole_number
from rollstore.store import Store
from rollstore.store import open as open_store
from rollstore.train.reader import to_tensor

# The open buffer that came last to each store, by process, thread and path. Stable-Baselines3 drops a buffer without
# a word when it loads another, so the newcomer closes it, and finds its unfinished episodes.
_latest: dict[tuple[int, threading.Thread, str], "ReplayBuffer"] = {}


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for Stable-Baselines3's DQN, SAC and TD3, which keeps their steps in a store.

    The model gives the arguments up to `optimize_memory_usage`. The others go in `replay_buffer_kwargs`.

    Args:
        buffer_size: How many of the store's newest steps it draws from, over all environments.
        observation_space: The observation space of one environment.
        action_space: The action space of one environment.
        device: The PyTorch device that batches are put on.
        n_envs: How many environments each `add` has a step of.
        optimize_memory_usage: Changes nothing, since an observation is always stored once.
        handle_timeout_termination: If false, an episode that times out is stored as terminated as well as truncated.
        store: The store's path. It is made if need be, and opened only when a step is added, drawn or counted.
        n_steps: How many steps a return covers, as in `NStepReplayBuffer`.
        gamma: The discount of those returns. Stable-Baselines3 does not pass on the model's own.
        frame_stack: How many frames the environment stacks in its pictures. Each is then stored once.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        store: str | os.PathLike[str] | Store,
        n_steps: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
    ) -> None:
        # The base classes would make arrays for every step, so their attributes are set here.
        self.n_envs = whole_number("n_envs", n_envs, 1)
        self.buffer_size = max(whole_number("buffer_size", buffer_size, 1) // n_envs, 1)
        self.observation_space, self.action_space, self.device = observation_space, action_space, get_device(device)
        self.obs_shape: Any = get_obs_shape(observation_space)
        self.action_dim = get_action_dim(action_space)
        self.optimize_memory_usage, self.handle_timeout_termination = optimize_memory_usage, handle_timeout_termination
        returns = whole_number("n_steps", n_steps, 1), number("gamma", gamma, 0, 1)
        parts_of(observation_space, whole_number("frame_stack", frame_stack, 1), {})  # It refuses what cannot fit.
        capacity = self.buffer_size * n_envs
        self._options = Options(capacity, observation_space, action_space, n_envs, *returns, frame_stack)
        if not isinstance(store, str | os.PathLike | Store):
            raise InputError(f"store must be a path, got {store!r}")
        self._store = store if isinstance(store, Store) else None
        path = store.path if isinstance(store, Store) else os.fspath(store)
        self._path = path if ":/" in path else os.path.abspath(os.path.expanduser(path))
        self._steps: Steps | None = None
        self._has_opened = False

    def _open(self, is_adding: bool) -> Steps:
        self.close()
        store = self._store or open_store(self._path, create=True)
        place = os.getpid(), threading.current_thread(), store.path
        if not self._has_opened and place in _latest:
            _latest[place].close()
        # The model has seeded numpy's global generator, from which its own buffers draw too.
        self._steps = Steps(store, self._options, is_adding, int(np.random.randint(2**31)))
        self._has_opened, _latest[place] = True, self
        return self._steps

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        """A step of each environment."""
        if len(done) != self.n_envs:
            raise InputError(
                f"this buffer was made for n_envs={self.n_envs}, and the step is of {len(done)} environments. "
                "A new model on the same store has its steps without load_replay_buffer"
            )
        steps = self._steps if self._steps and self._steps.is_adding else self._open(is_adding=True)
        terminated = truncated = [False] * self.n_envs
        if done[0] if self.n_envs == 1 else any(done):  # Iterating over an array is slow.
            ends = [(bool(each), bool(info.get("TimeLimit.truncated"))) for each, info in zip(done, infos, strict=True)]
            truncated = [ended and timed_out for ended, timed_out in ends]
            terminated = [ended and not (timed_out and self.handle_timeout_termination) for ended, timed_out in ends]
        steps.add(obs, next_obs, action, np.asarray(reward, np.float32).tolist(), terminated, truncated)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Drawn uniformly, with replacement. env: normalises observations and rewards, as its statistics are now."""
        arrays = (self._steps or self._open(is_adding=False)).sample(batch_size, env)
        kind = DictReplayBufferSamples if isinstance(arrays[0], dict) else ReplayBufferSamples
        device = None if self.device.type == "cpu" else self.device
        return kind(*[_as_tensors(each, device) for each in arrays])

    def size(self) -> int:
        """The steps that can be drawn, divided by the number of environments, as Stable-Baselines3 counts."""
        return len((self._steps or self._open(is_adding=False)).replay) // self.n_envs

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self.size() == self.buffer_size

    @property
    def pos(self) -> int:  # type: ignore[override]
        return self.size() % self.buffer_size

    @property
    def dones(self) -> np.ndarray:  # type: ignore[override]
        """With `optimize_memory_usage`, `learn` marks an end here when it resets. `add` finds that break by itself."""
        if not self.optimize_memory_usage:
            raise AttributeError("this buffer has no arrays: its steps are in its store")
        return np.zeros((self.buffer_size, self.n_envs), np.float32)

    def reset(self) -> NoReturn:
        raise InputError(f"the steps in {self._path!r} are kept for good; for an empty buffer, give it a new store")

    def close(self) -> None:
        """Store everything, the unfinished episodes too. The buffer opens again if it is used."""
        if self._steps:
            self._steps.replay.close()
            self._steps = None
            for place in [place for place, buffer in list(_latest.items()) if buffer is self]:
                del _latest[place]

    def __getstate__(self) -> dict[str, Any]:
        """The path and the options. Every step so far is on disk by then."""
        if self._steps:
            self._steps.replay.flush()
        return self.__dict__ | {"_options": self._options._asdict(), "_store": None, "_steps": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _options=Options(**state["_options"]), _has_opened=False)

    def __repr__(self) -> str:
        return f"ReplayBuffer({self._options.capacity:,} steps, in {self._path!r})"


def _as_tensors(values: Any, device: Any) -> Any:
    """device: None leaves them where they are."""
    if isinstance(values, dict):
        return {key: _as_tensors(each, device) for key, each in values.items()}
    if values is None:
        return None
    return to_tensor(values) if device is None else to_tensor(values).to(device)
