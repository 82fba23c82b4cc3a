"""Drawing sequences and writing their recurrent states back, beside TorchRL."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import header, race, row, verdict

_OURS = {"`pad=False`": "ours.sequences:within", "`across_episodes=True`": "ours.sequences:across"}
_PEER = "torchrl.sequences"


def run(data: Path) -> Iterator[str]:
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as folder:
        times = race([*_OURS.values(), _PEER], Path(folder))
    yield header("Draw 16 sequences of 64 steps, and write their states", "rollstore", "TorchRL", "Speed-up", "Target")
    for label, name in _OURS.items():
        ratio = times[_PEER].over(times[name])
        yield row(label, times[name], times[_PEER], f"{ratio:.3g}x", verdict("5x", ratio >= 5))
