"""Batches with hindsight goals, beside Stable-Baselines3's and TorchRL's buffers for them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.contenders.goals import BATCH, SIZES
from benchmarks.harness import header, race, row, verdict

_PEERS = (
    ("Stable-Baselines3's `HerReplayBuffer`", "goals.sb3", 5),
    ("TorchRL's `HERReplayBuffer`", "torchrl.hindsight", 2),
)


def run(data: Path) -> Iterator[str]:
    yield header(f"{BATCH} transitions of", "`ReplayBuffer`", "Peer", "Its time", "Speed-up", "Target")
    data.mkdir(parents=True, exist_ok=True)
    for steps in SIZES:
        with tempfile.TemporaryDirectory(dir=data) as folder:
            times = race([f"{name}:{steps}" for name in ("goals.ours", *(each[1] for each in _PEERS))], Path(folder))
        ours, *others = times.values()
        for (peer, _, target), theirs in zip(_PEERS, others, strict=True):
            ratio = theirs.over(ours)
            yield row(f"{steps:,}", ours, peer, theirs, f"{ratio:.3g}x", verdict(f"{target}x", ratio >= target))
