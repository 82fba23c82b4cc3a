"""Writing the data once, for rollstore and for the peers that read files."""

import json
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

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


def skewed(folder: Path) -> None:
    with rs.open(folder / "rollouts", create=True).writer() as writer:
        for rollout in sources.rollouts(is_skewed=True):
            writer.add(rollout)


def atari(folder: Path) -> None:
    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(folder / "minari")
    collector = minari.DataCollector(make_atari())
    with rs.record(collector, rs.open(folder / "atari", create=True)) as env, warnings.catch_warnings(action="ignore"):
        np.savez_compressed(folder / "atari.npz", **{str(seed): play(env, seed) for seed in range(20)})
        collector.create_dataset("atari-v0")


def stacks(folder: Path) -> None:
    """The episodes of `atari`, in grey and at 84x84."""

    def shrunk(frame: np.ndarray) -> Image.Image:
        return Image.fromarray(frame).convert("L").resize((84, 84), Image.Resampling.BOX)

    with np.load(once(folder.parent, atari) / "atari.npz") as played:
        episodes = {name: np.stack([shrunk(frame) for frame in frames]) for name, frames in played.items()}
    np.savez(folder / "frames.npz", **episodes)
    with rs.open(folder / "stacks", create=True).writer({"observation": rs.Field(codec="lossless")}) as writer:
        done = 0
        for frames in episodes.values():
            steps = done + np.arange(len(frames) - 1)
            writer.add({"observation": frames, "action": steps % 9, "reward": np.float32(steps)}, terminated=True)
            done += len(steps)


def g1_with(cameras: tuple[str, ...], source: Path) -> Path:
    """A copy of the G1 recording, whose one camera is there under each of these names."""
    shutil.copytree(harness.PUBLIC / "lerobot-g1-v2.1", source, copy_function=shutil.copyfile)
    videos, info = source / "videos/chunk-000", json.loads((source / "meta/info.json").read_text())
    videos.chmod(0o755)
    own = "observation.images.cam_high"
    info["features"] |= dict.fromkeys(cameras, info["features"].pop(own))
    for camera in set(cameras) - {own}:
        shutil.copytree(videos / own, videos / camera)
    (source / "meta/info.json").write_text(json.dumps(info))
    return source


def g1(folder: Path) -> None:
    """LeRobot no longer reads the recording's layout, so it gets an export, which has the same packets."""
    source = g1_with(sources.CAMERAS, folder / "source")
    rs.ingest(folder / "robot-video", source, only=[1, 29])
    rs.ingest(folder / "robot-jpeg", source, only=[1, 29], codec="jpeg")
    rs.export(rs.open(folder / "robot-video").select(), folder / "lerobot-video", "lerobot")
    harness.script("lerobot", "note", folder)


def robot(folder: Path) -> None:
    harness.script("lerobot", "write", folder)
    python, variables = harness.environment("lerobot")
    convert = [Path(python).with_name("lerobot-lance-convert"), "--root", folder / "lerobot-plain"]
    convert += ["--out", folder / "lerobot-lance"]
    if (result := subprocess.run(convert, env=variables, capture_output=True, text=True)).returncode:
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


def _repeat(path: Path, episodes: list[dict[str, np.ndarray]], **ending: bool) -> None:
    size = sum(values.nbytes for episode in episodes for values in episode.values())
    with rs.open(path, create=True).writer() as writer:
        for episode in episodes * sources.laps(size):
            writer.add(episode, **ending)


def large_steps(folder: Path) -> None:
    names = ("observation", "action", "reward")
    episodes = [dict(zip(names, each, strict=True)) for each in zip(*sources.episodes(), strict=True)]
    _repeat(folder / "steps", episodes, terminated=True)


def large_rollouts(folder: Path) -> None:
    _repeat(folder / "rollouts", sources.rollouts())


def large_wide(folder: Path) -> None:
    _repeat(folder / "steps", [sources.wide_episode()])


def shards(folder: Path) -> None:
    """One lap of each work for litdata and MosaicML Streaming. It is repeated only for as long as it is read."""
    harness.script("shards", "write", folder)


RELEASE = "653b213"


def release(folder: Path) -> None:
    archive = subprocess.run(
        ["git", "archive", RELEASE, "rollstore"], cwd=harness.ROOT, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def pusht(folder: Path) -> None:
    harness.script("worldmodel", folder, next((harness.PUBLIC / "zarr-pusht").glob("*.zarr")))
    for codec in ("lossless", "raw"):
        with rs.open(folder / codec, create=True).writer({"pixels": rs.Field(codec=codec)}) as writer:
            for episode in sources.pusht_episodes(folder):
                writer.add(episode)
    with rs.open(folder / "small", create=True).writer({"pixels": rs.Field(codec="lossless")}) as writer:
        for episode in sources.pusht_episodes(folder):
            pixels = episode["pixels"].reshape(-1, 24, 4, 24, 4, 3).mean((2, 4)).round().astype(np.uint8)
            writer.add(episode | {"pixels": pixels})
