"""What an import costs in memory, time and disk. Each runs afresh, as `python -m benchmarks.imports ...`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rollstore as rs
from benchmarks.harness import PUBLIC, ROOT, Timing, header, row, verdict

SCALES = (1, 10)
LENGTH = 1000  # steps in an episode of arrays, as in D4RL
_SAME = 1.25  # how much more memory ten times the source may take, and still count as the same
_TURNS = 3


def _steps(count: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    shapes = {"observations": (17,), "actions": (6,), "rewards": ()}
    arrays = {name: random.standard_normal((count, *shape), np.float32) for name, shape in shapes.items()}
    return arrays | {"terminals": np.arange(count) % LENGTH == LENGTH - 1}


def _frames(count: int, size: int) -> np.ndarray:
    """Noise that scrolls, so that the pictures do not compress to nothing. A store keeps equal ones once, so
    each writer also makes every repeat differ.
    """
    noise = np.random.default_rng(0).integers(0, 64, (size + count, size, 3), np.uint8)
    return np.stack([noise[at : at + size] for at in range(count)])


def _hdf5(path: Path, scale: int, compression: str | None = None) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        for name, values in _steps(400_000 * scale).items():
            file.create_dataset(name, data=values, compression=compression)


def _npz(path: Path, scale: int) -> None:
    np.savez_compressed(path, **_steps(400_000 * scale))


def _zarr(path: Path, scale: int) -> None:
    import zarr

    root, count, frames = zarr.open_group(path, mode="w", zarr_format=2), 4000 * scale, _frames(200, 96)
    pictures = root.create_array("data/img", shape=(count, 96, 96, 3), chunks=(100, 96, 96, 3), dtype="uint8")
    for start in range(0, count, len(frames)):
        pictures[start : start + len(frames)] = frames + start // len(frames)
    root.create_array("data/action", data=_steps(count)["actions"])
    root.create_array("meta/episode_ends", data=np.arange(0, count, len(frames)) + len(frames))


def _rlds(path: Path, scale: int) -> None:
    from tests.formats import tfds

    files = [tfds.picture_file(frame, "JPEG") for frame in _frames(50, 256)]
    example = {"steps/action": _steps(50)["actions"], "steps/is_last": np.arange(50) == 49}
    features = {"observation": tfds.image("uint8", 256, 256, 3), "action": tfds.tensor("float32", 6)}
    examples = [example | {"steps/observation": [file + b"%d" % at for file in files]} for at in range(40 * scale)]
    tfds.write(path, features | {"is_last": tfds.tensor("bool")}, {"train": [examples]})


def _csv(path: Path, scale: int) -> None:
    import pyarrow.csv

    steps = _steps(200_000 * scale)
    columns = {f"{name}_{at}": each for name in ("observations", "actions") for at, each in enumerate(steps[name].T)}
    columns |= {"reward": steps["rewards"], "episode": np.arange(len(steps["rewards"])) // LENGTH}
    pyarrow.csv.write_csv(pyarrow.table(columns), path)


def _mcap(path: Path, scale: int) -> None:
    from rosbags.rosbag2 import StoragePlugin, Writer
    from rosbags.typesys import Stores, get_typestore

    store, frames, kind = get_typestore(Stores.ROS2_HUMBLE), _frames(100, 128), "sensor_msgs/msg/Image"
    with Writer(path, version=9, storage_plugin=StoragePlugin.MCAP) as bag:
        camera = bag.add_connection("/camera", kind, typestore=store)
        for at in range(2000 * scale):
            stamp = store.types["builtin_interfaces/msg/Time"](at // 10, at % 10 * 10**8)
            head = store.types["std_msgs/msg/Header"](stamp, "camera")
            frame = frames[at % len(frames)] + at // len(frames)
            message = store.types[kind](head, 128, 128, "rgb8", 0, 128 * 3, frame.ravel())
            bag.write(camera, at * 10**8, store.serialize_cdr(message, kind))


def _read_hdf5(path: Path) -> Any:
    import h5py

    with h5py.File(path) as file:
        return [array[()] for array in file.values()]


def _read_npz(path: Path) -> Any:
    with np.load(path) as file:
        return list(file.values())


def _read_zarr(path: Path) -> Any:
    import zarr

    return [array[:] for _, array in zarr.open_group(path, mode="r")["data"].arrays()]


# For each label: the file's name, its writer, and how its own library reads it whole.
SOURCES: dict[str, tuple[str, Callable[[Path, int], None], Callable[[Path], Any] | None]] = {
    "flat HDF5": ("flat.hdf5", _hdf5, _read_hdf5),
    "flat HDF5, gzip": ("gzip.hdf5", lambda path, scale: _hdf5(path, scale, "gzip"), _read_hdf5),
    "compressed npz": ("steps.npz", _npz, _read_npz),
    "zarr with pictures": ("pictures.zarr", _zarr, _read_zarr),
    "RLDS with JPEG": ("rlds", _rlds, None),
    "CSV": ("steps.csv", _csv, None),
    "MCAP, one bag with a camera": ("bag", _mcap, None),
}
REAL = {
    "PushT (zarr)": "zarr-pusht/pusht_keypoint_x356_y356.zarr",
    # The other split is a copy of this one, and a store would keep their frames only once.
    "Bridge (RLDS), one split": "rlds-bridge/bridge_dataset/1.0.0/bridge_dataset-train.tfrecord-00000-of-00001",
}


def importable(folder: Path) -> None:
    for scale in SCALES:
        (folder / str(scale)).mkdir()
        for name, write, _ in SOURCES.values():
            write(folder / str(scale) / name, scale)


def _megabytes(path: Path) -> float:
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file()) / 1e6


def _import(source: Path, scratch: Path) -> tuple[float, int, float]:
    """The seconds, the steps, and the store's megabytes."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        began = time.perf_counter()
        steps = rs.ingest(Path(folder) / "store", source).steps
        return time.perf_counter() - began, steps, _megabytes(Path(folder))


def _fresh(source: Path, scratch: Path) -> tuple[float, int, float]:
    """The peak of a new process's resident megabytes, with its libraries and mapped files, and as `_import`."""
    command = [sys.executable, "-m", "benchmarks.imports", source, scratch]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=ROOT).stdout)


def _seconds(read: Callable[[Path], Any], path: Path) -> float:
    began = time.perf_counter()
    read(path)
    return time.perf_counter() - began


def run(data: Path) -> Iterator[str]:
    from benchmarks import prepare  # Its libraries would count in the memory of an import.

    folder = prepare.once(data, importable)
    yield header("Import", "Source", "Peak memory", "Ten times the source", "Peak memory", "Target")
    for label, (name, _, _) in SOURCES.items():
        paths = [folder / str(scale) / name for scale in SCALES]
        (small, steps, _), (large, more, _) = (_fresh(path, data) for path in paths)
        assert more == 10 * steps > 0
        sizes = (_megabytes(paths[0]), small, _megabytes(paths[1]), large)
        judged = verdict(f"under 1 GB and {_SAME}x", large < min(1000, _SAME * small))
        yield row(label, *(f"{size:,.0f} MB" for size in sizes), judged)
    yield "\n" + header("The larger source", "Its library reads it", "Import", "Ratio", "Target")
    for label, (name, _, read) in SOURCES.items():
        if read:
            read(small := folder / str(SCALES[0]) / name)  # This and the next load the libraries.
            _import(small, data)
            path = folder / str(SCALES[-1]) / name
            turns = [(_seconds(read, path), _import(path, data)[0]) for _ in range(_TURNS)]
            theirs, ours = (Timing(list(each)) for each in zip(*turns, strict=True))
            yield row(label, theirs, ours, f"{ours.over(theirs):.3g}x", verdict("2x", ours.over(theirs) <= 2))
    yield "\n" + header("Dataset", "Steps", "As published", "As a store")
    for label, name in REAL.items():
        _, steps, size = _import(PUBLIC / name, data)
        yield row(label, f"{steps:,}", f"{_megabytes(PUBLIC / name):.1f} MB", f"{size:.1f} MB")


if __name__ == "__main__":
    _, steps, size = _import(*map(Path, sys.argv[1:]))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps([int(status["VmHWM"].split()[0]) / 1000, steps, size]))
