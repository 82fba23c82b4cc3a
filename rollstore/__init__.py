"""A persistent store for reinforcement-learning rollouts.

The names here are the public API. Every module below is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rollstore.schema.errors import InputError, QueryError, RollstoreError, StorageError

if TYPE_CHECKING:
    from rollstore.envs.recorder import record as record
    from rollstore.jobs.export import export as export
    from rollstore.jobs.ingest import ingest as ingest
    from rollstore.replay.buffer import ReplayBuffer as ReplayBuffer
    from rollstore.schema.field import Field as Field
    from rollstore.server import serve as serve
    from rollstore.snapshot import Snapshot as Snapshot
    from rollstore.store import Store as Store
    from rollstore.store import open as open
    from rollstore.train.clips import ClipStream as ClipStream
    from rollstore.train.collate import collate as collate
    from rollstore.train.episode_aware import EpisodeAwareSampler as EpisodeAwareSampler
    from rollstore.train.episodes import Episodes as Episodes
    from rollstore.train.lerobot import to_lerobot as to_lerobot
    from rollstore.train.minibatches import MiniBatchIterator as MiniBatchIterator
    from rollstore.train.padding import Pad as Pad
    from rollstore.train.prioritized import PrioritizedSampler as PrioritizedSampler
    from rollstore.train.sumtree import SumTree as SumTree
    from rollstore.train.token_budget import TokenBudgetSampler as TokenBudgetSampler
    from rollstore.train.transitions import Transitions as Transitions
    from rollstore.train.windows import Windows as Windows
    from rollstore.viewer import view as view
    from rollstore.write.writer import Writer as Writer

# Each loads on first use, so that a program which only records or queries never waits for torch or numba.
_HOMES = {
    "ClipStream": "train.clips",
    "EpisodeAwareSampler": "train.episode_aware",
    "Episodes": "train.episodes",
    "Field": "schema.field",
    "MiniBatchIterator": "train.minibatches",
    "Pad": "train.padding",
    "PrioritizedSampler": "train.prioritized",
    "ReplayBuffer": "replay.buffer",
    "Snapshot": "snapshot",
    "Store": "store",
    "SumTree": "train.sumtree",
    "TokenBudgetSampler": "train.token_budget",
    "Transitions": "train.transitions",
    "Windows": "train.windows",
    "Writer": "write.writer",
    "collate": "train.collate",
    "export": "jobs.export",
    "ingest": "jobs.ingest",
    "open": "store",
    "record": "envs.recorder",
    "serve": "server",
    "view": "viewer",
    "to_lerobot": "train.lerobot",
}

__version__ = "0.1.0"
__all__ = ["InputError", "QueryError", "RollstoreError", "StorageError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollstore' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"rollstore.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
