"""rollstore's speed beside that of other buffers and loaders."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import rollstore as rs
from benchmarks import prepare
from benchmarks.harness import Timing, race


class Row(NamedTuple):
    """target: how many times as fast as the peer rollstore should be, if that is stated."""

    work: str
    ours: str
    peer: str
    theirs: str
    target: float | None = None


_UNIFORM, _PRIORITISED, _ADD = (
    "256 transitions of 1M",
    "the same, prioritised: draw and update",
    "add 100 steps, one by one",
)
_TOKENS, _CAMERAS = "64 token rollouts, padded", "16 x (2 cameras x 2 frames + 16 actions)"
_SKEWED, _STACKS = "the same, with skewed lengths", "the same, in stacks of 4 at 84x84"
_LOADER, _WORKERS = "the same, through a `DataLoader`", "the same, through 2 workers"
RACES: dict[str, tuple[Callable[[Path], None], list[Row]]] = {
    "uniform": (
        prepare.arrays,
        [
            Row(_UNIFORM, "ours.uniform", "cpprb", "others.cpprb", 1.3),
            Row(_UNIFORM, "ours.uniform", "TorchRL memmap", "torchrl.uniform", 3),
            Row(_UNIFORM, "ours.uniform", "Stable-Baselines3", "others.sb3"),
            Row(_UNIFORM, "ours.uniform", "bare numpy", "others.numpy", 1 / 1.2),
            Row("the same, from `ReplayBuffer`", "ours.uniform_replay", "cpprb", "others.cpprb"),
            Row(_LOADER, "ours.uniform_loader", "cpprb", "others.cpprb", 2),
            Row(_LOADER, "ours.uniform_loader", "bare numpy", "others.numpy", 1 / 1.5),
            Row("the same, with its own `shuffle=True`", "ours.uniform_shuffled", "cpprb", "others.cpprb"),
        ],
    ),
    "workers": (
        prepare.arrays,
        [
            Row(_WORKERS, "ours.uniform_workers", "`TensorDataset`", "others.tensors:items", 2),
            Row(_WORKERS, "ours.uniform_workers", "`TensorDataset`, a batch at a time", "others.tensors:batches", 2),
        ],
    ),
    "prioritised": (
        prepare.arrays,
        [
            Row(_PRIORITISED, "ours.prioritised", "cpprb", "others.cpprb_prioritised", 5),
            Row(_PRIORITISED, "ours.prioritised", "TorchRL", "torchrl.prioritised"),
        ],
    ),
    "add": (
        prepare.arrays,
        [Row(_ADD, "ours.add", "cpprb", "others.cpprb_add", 1), Row(_ADD, "ours.add", "TorchRL", "torchrl.add")],
    ),
    "windows": (prepare.arrays, [Row("64 windows of 32 steps", "ours.windows", "TorchRL", "torchrl.windows", 20)]),
    "tokens": (
        prepare.arrays,
        [
            Row(_TOKENS, "ours.rollouts", "`pad_sequence` in RAM", "others.pad_sequence", 3),
            Row(_TOKENS, "ours.rollouts", "HF datasets, torch format", "others.datasets:torch", 30),
            Row(_TOKENS, "ours.rollouts", "HF datasets, arrow format", "others.datasets:arrow"),
        ],
    ),
    "skewed": (
        prepare.skewed,
        [Row(_SKEWED, "ours.skewed_rollouts", "`pad_sequence` in RAM", "others.pad_sequence:skewed", 4)],
    ),
    "atari": (prepare.atari, [Row("32 MsPacman transitions", "ours.atari", "Minari's file", "others.minari_file", 25)]),
    "stacks": (prepare.stacks, [Row(_STACKS, "ours.stacks", "Stable-Baselines3 in RAM", "others.sb3_stacks")]),
    "recording": (
        prepare.atari,
        [
            Row("record a MsPacman episode", "ours.recording", "not recording", "others.bare_atari", 1 / 1.2),
            Row("record a MsPacman episode", "ours.recording", "Minari", "others.minari_recording"),
        ],
    ),
    "cameras": (
        prepare.robot,
        [
            Row(_CAMERAS, "ours.robot:video", "LeRobot", "lerobot.robot:video", 1.5),
            Row("the same, as `jpeg`", "ours.robot:jpeg", "LeRobot", "lerobot.robot:video", 4),
        ],
    ),
    "g1": (
        prepare.g1,
        [
            Row("the same, on the G1 recording", "ours.robot:video", "LeRobot", "lerobot.robot:video", 1.5),
            Row("the same, on the G1 recording as `jpeg`", "ours.robot:jpeg", "LeRobot", "lerobot.robot:video", 4),
        ],
    ),
    "robot": (
        prepare.robot,
        [
            Row("the same, without cameras", "ours.robot:plain", "LeRobot on Lance", "lerobot.robot:lance", 40),
            Row("the same, without cameras", "ours.robot:plain", "LeRobot on Parquet", "lerobot.robot:plain"),
        ],
    ),
}


def run(name: str, data: Path) -> Iterator[tuple[Row, Timing, Timing]]:
    make, rows = RACES[name]
    times = race(list(dict.fromkeys(each for row in rows for each in (row.ours, row.theirs))), prepare.once(data, make))
    return ((row, times[row.ours], times[row.theirs]) for row in rows)


def sizes(data: Path) -> Iterator[tuple[str, str]]:
    """Bytes a frame, counting everything in the folder."""
    atari, robot = prepare.once(data, prepare.atari), prepare.once(data, prepare.robot)
    for label, folder, store in (
        ("MsPacman, `lossless` (target: at most 500 B)", atari / "atari", atari / "atari"),
        ("MsPacman, Minari's JPEG", atari / "minari", atari / "atari"),
        ("640x480, LeRobot's mp4", robot / "lerobot-video", robot / "robot-video"),
        ("640x480, `video`", robot / "robot-video", robot / "robot-video"),
        ("640x480, `jpeg`", robot / "robot-jpeg", robot / "robot-jpeg"),
    ):
        frames = sum(field["entries"] for field in rs.open(store).info()["fields"] if field["codec"])
        yield label, f"{sum(path.stat().st_size for path in folder.rglob('*') if path.is_file()) / frames:,.0f} B"
