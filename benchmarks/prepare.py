"""Writing the data once, for rollstore and for the peers that read files."""

import os
import shutil
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import rollstore as rs
from benchmarks import harness, sources
from benchmarks.contenders.others import make_atari, play


def once(folder: Path, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills, made unless a finished one is there."""
    folder = folder / make.__name__
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        (folder / "done").touch()
    return folder


def arrays(folder: Path) -> None:
    with rs.open(folder / "steps", create=True).writer() as writer:
        for observation, action, reward in zip(*sources.episodes(), strict=True):
            writer.add({"observation": observation, "action": action, "reward": reward}, terminated=True)
    with rs.open(folder / "rollouts", create=True).writer() as writer:
        for rollout in sources.rollouts():
            writer.add(rollout)


def atari(folder: Path) -> None:
    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(folder / "minari")
    collector = minari.DataCollector(make_atari())
    with rs.record(collector, rs.open(folder / "atari", create=True)) as env, warnings.catch_warnings(action="ignore"):
        np.savez_compressed(folder / "atari.npz", **{str(seed): play(env, seed) for seed in range(20)})
        collector.create_dataset("atari-v0")


def robot(folder: Path) -> None:
    python, variables = harness.environment("lerobot")
    convert = [Path(python).with_name("lerobot-lance-convert"), "--root", folder / "lerobot-plain"]
    for command in (
        [python, "-m", "benchmarks.contenders.lerobot", folder],
        [*convert, "--out", folder / "lerobot-lance"],
    ):
        if (result := subprocess.run(command, env=variables, capture_output=True, text=True)).returncode:
            raise SystemExit(result.stderr)
    rs.ingest(folder / "robot-video", folder / "lerobot-video")
    rs.ingest(folder / "robot-jpeg", folder / "lerobot-video", codec="jpeg")
    rs.ingest(folder / "robot-plain", folder / "lerobot-plain")


GROWTH = {"1M": (1000, 1000), "10M": (10_000, 1000), "100M": (100_000, 1000), "short": (1_000_000, 10)}


def growth(folder: Path) -> None:
    """Left as their writers leave them, without `compact`."""
    for name, (episodes, length) in GROWTH.items():
        observation = np.random.default_rng(0).random((length + 1, 4), np.float32)
        action = np.stack([np.arange(length)] * 2, 1).astype(np.float32)
        with rs.open(folder / name, create=True).writer() as writer:
            for episode in range(episodes):
                action[:, 0] = episode
                writer.add({"observation": observation, "action": action, "reward": action[:, 1]})
