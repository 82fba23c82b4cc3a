"""A replay buffer for Stable-Baselines3's DQN, SAC and TD3 that keeps its steps in a store."""

from rollstore.schema.errors import require

require("stable_baselines3", "sb3")

from rollstore.adapters.sb3.buffer import ReplayBuffer  # noqa: E402

__all__ = ["ReplayBuffer"]

ReplayBuffer.__module__ = __name__  # Saved models name the class, so they get the name that is kept for good.
