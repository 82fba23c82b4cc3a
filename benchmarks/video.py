"""Whole epochs of two cameras of `video` with `memory=`, from a cold page cache, beside LeRobot."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import prepare, sources
from benchmarks.harness import duration, forget, header, row, stretch, verdict

_STEPS = sources.ROBOT_EPISODES * sources.ROBOT_LENGTH
MEMORY = _STEPS * len(sources.CAMERAS) * 640 * 480 * 3 / 4  # a quarter of the decoded frames


def run(data: Path) -> Iterator[str]:
    folder, epoch = prepare.once(data, prepare.robot), _STEPS // sources.ROBOT_BATCH
    yield header("16 x (2 cameras x 2 frames + 16 actions)", "With `memory=`", "LeRobot", "Speed-up", "Target")
    with tempfile.TemporaryDirectory(dir=data) as copy:
        shutil.copytree(folder / "robot-video", Path(copy) / "robot-video")
        for workers in (0, 2):
            forget(folder)
            ours = stretch(f"ours.started:{Path(copy).name}:robot:video:{MEMORY}:{workers}", folder, math.inf, epoch)
            theirs = stretch(f"lerobot.robot:video:{workers}", folder, math.inf, epoch)
            ratio, times = theirs.later / ours.mean, (duration(ours.mean), duration(theirs.later))
            yield row(f"{workers or 'no'} workers", *times, f"{ratio:.3g}x", verdict("6x", ratio >= 6))
