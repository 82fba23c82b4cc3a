"""LeRobot, in an environment of its own. Run as a script, it writes the robot datasets with LeRobot's writer."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler, default_collate

from benchmarks import sources


def robot(folder: Path, name: str, workers: str = "0") -> tuple[Callable[[], Any], Callable[[], None]]:
    cameras = "video" in name
    options = {"delta_timestamps": sources.robot_offsets(cameras), "return_uint8": True, "video_backend": "torchcodec"}
    data = LeRobotDataset("local/robot", root=folder / f"lerobot-{name}", **options)
    loader = DataLoader(
        data, sources.ROBOT_BATCH, sampler=RandomSampler(data, num_samples=10**9), num_workers=int(workers)
    )
    return iter(loader).__next__, lambda: sources.check_robot(folder, _known(data), 0.01 * cameras)


def _known(data: LeRobotDataset) -> dict[str, torch.Tensor]:
    return default_collate([data[at * 37] for at in range(16)])


def _scene(rng: np.random.Generator) -> np.ndarray:
    """Detail at every scale, falling off as in a photograph, so that it compresses about like one."""
    layers = (
        np.asarray(
            Image.fromarray(rng.integers(256, size=(3 * cells, 4 * cells, 3), dtype=np.uint8)).resize((1280, 960), 3)
        )
        / cells**0.9
        for cells in (2, 6, 20, 60, 200)
    )
    scene = sum(layers)
    return ((scene - scene.min()) / np.ptp(scene) * 255).astype(np.uint8)


def write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    vectors = {name: {"dtype": "float32", "shape": (14,), "names": None} for name in ("observation.state", "action")}
    video = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    for name, cameras, episodes in (("video", sources.CAMERAS, sources.ROBOT_EPISODES), ("plain", (), 100)):
        features, values = vectors | dict.fromkeys(cameras, video), np.random.default_rng(1)
        root = folder / f"lerobot-{name}"
        data = LeRobotDataset.create("local/robot", sources.FPS, features, root=root, streaming_encoding=bool(cameras))
        for _ in range(episodes):
            scenes = {camera: _scene(rng) for camera in cameras}
            for step in range(sources.ROBOT_LENGTH):
                frames = {
                    camera: scene[step : step + 480, 2 * step : 2 * step + 640].copy()
                    for camera, scene in scenes.items()
                }
                data.add_frame({key: values.random(14, np.float32) for key in vectors} | frames | {"task": "look"})
            data.save_episode()
        data.finalize()
    note(folder)


def note(folder: Path) -> None:
    """Keep some items as LeRobot reads them, for the checks."""
    options = {"delta_timestamps": sources.robot_offsets(True), "return_uint8": True}
    known = _known(LeRobotDataset("local/robot", root=folder / "lerobot-video", **options))
    np.savez(folder / "robot.npz", **{name: known[name] for name in sources.robot_offsets(True)})


if __name__ == "__main__":
    {"write": write, "note": note}[sys.argv[1]](Path(sys.argv[2]))
