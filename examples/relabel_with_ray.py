"""Relabel CartPole's rewards on Ray, and write them back as an annotation.

python examples/relabel_with_ray.py STORE [RAY_ADDRESS]
"""

import sys
from typing import Any

import numpy as np

import rollstore as rs


def relabel(episode: dict[str, Any]) -> dict[str, Any]:
    """A step is worth 1 with the pole upright, and 0 at the angle where the episode ends."""
    angles = episode["observation"][1:, 2]
    return {"id": episode["id"], "reward": np.clip(1 - np.abs(angles) / 0.21, 0, 1).astype(np.float64)}


if len(sys.argv) > 2:
    import ray

    ray.init(sys.argv[2])
store = rs.open(sys.argv[1])
relabelled = store.select().to_ray(fields=["observation"]).map(relabel)
for batch in relabelled.iter_batches(batch_size=10_000):
    # An annotation that is named like a recorded field overlays it. The recording itself does not change.
    store.annotate("reward", dict(zip(batch["id"], batch["reward"], strict=True)))
print(store.sql("select count(*) as steps, avg(reward) as mean_reward from steps").to_pylist()[0])
