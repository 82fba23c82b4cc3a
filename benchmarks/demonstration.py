"""One long demonstration, recorded in real time: two cameras, depth, joints at 200 Hz and a point cloud."""

import io
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Event, Thread
from typing import Any

import av
import numpy as np
from PIL import Image

import rollstore as rs
from benchmarks.harness import PUBLIC, duration, private_mb, row

MINUTES, HZ, JOINTS_HZ = float(os.environ.get("MINUTES", 10)), 30, 200
FIELDS = {
    "observation/top": rs.Field(codec="video"),
    "observation/wrist": rs.Field(codec="video"),
    "observation/depth": rs.Field(codec="lossless"),
    "observation/points": rs.Field(ragged=True),
    "joints": rs.Field(axis="joints"),
    "joints/time": rs.Field(axis="joints", clock=True),
}


def _film(folder: Path) -> np.ndarray:
    """A real robot's camera. It is mapped, so that it does not count as the recorder's memory."""
    with av.open(min(PUBLIC.glob("lerobot-g1-v2.1/videos/**/*.mp4"))) as file, (folder / "film").open("wb") as out:
        for frame in file.decode(video=0):
            out.write(frame.to_ndarray(format="rgb24").tobytes())
    return np.asarray(np.memmap(folder / "film", np.uint8, "r")).reshape(-1, 480, 640, 3)


def _depths() -> list[np.ndarray]:
    return [np.array(Image.open(path)) for path in sorted(PUBLIC.glob("depth/*.png"))]


def _record(folder: Path) -> dict[str, Any]:
    film, depths, rng = _film(folder), _depths(), np.random.default_rng(0)
    points, joints = rng.random((4000, 3), np.float32), rng.random((JOINTS_HZ, 14), np.float32)
    calls, lateness, memory, is_done = [], [], [], Event()

    def watch() -> None:
        while not is_done.wait(0.1):
            memory.append(private_mb())

    with rs.open(folder / "store", create=True).writer(FIELDS, facts={"fps": HZ}) as writer:
        Thread(target=watch, daemon=True).start()
        episode, began, cpu = writer.begin(), time.perf_counter(), time.process_time()
        for step in range(steps := round(MINUTES * 60 * HZ)):
            depth = depths[step % len(depths)]
            depth[0, :2] = divmod(step, 1000)  # No two chunks are equal, or they would be stored once.
            seen = {"top": film[step % len(film)], "wrist": film[-step % len(film)], "depth": depth}
            seen["points"] = points[: rng.integers(1000, 4000)]
            readings = np.arange(step * JOINTS_HZ // HZ, (step + 1) * JOINTS_HZ // HZ)
            time.sleep(max(began + step / HZ - time.perf_counter(), 0))
            lateness.append((called := time.perf_counter()) - began - step / HZ)
            episode.step({"timestamp": step / HZ, "observation": seen, "action": joints[0]})
            calls.append(time.perf_counter() - called)
            episode.extend({"joints": {"time": readings / JOINTS_HZ, "position": joints[: len(readings)]}})
        cpu, recorded, ended = (time.process_time() - cpu) / (steps / HZ), len(memory), time.perf_counter()
        episode.end()
        writer.flush()
        is_done.set()
    minute = min(600, recorded)
    peaks = max(memory[:minute]), max(memory[recorded - minute : recorded]), max(memory[recorded - 1 :])
    return {"calls": calls, "late": lateness, "cpu": cpu, "memory": peaks, "commit": time.perf_counter() - ended}


def _median(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(30):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _verdict(target: str, is_met: bool) -> str:
    return f"{target}, {'met' if is_met else '**missed**'}"


def _depth(store: rs.Store) -> Iterator[str]:
    """One frame at a time, so that each side has one thread."""
    files, depths = [path.read_bytes() for path in sorted(PUBLIC.glob("depth/*.png"))], _depths()
    data = rs.Windows(store.select(), {"observation/depth": [0]})
    for step, depth in enumerate(depths):
        assert np.array_equal(data[step]["observation/depth"][0, 1:].numpy(), depth[1:])
    (field,) = (field for field in store.info()["fields"] if field["name"] == "observation/depth")
    size, png_size = field["bytes"] / len(data), statistics.mean(map(len, files))
    yield row(
        "a depth frame", f"{size / 1e3:.0f} kB", _verdict(f"under PNG's {png_size / 1e3:.0f} kB", size < png_size)
    )
    ours = _median(lambda: [data.batch([step]) for step in range(len(files))]) / len(files)
    png = _median(lambda: [np.asarray(Image.open(io.BytesIO(file))) for file in files]) / len(files)
    figure = f"{duration(ours)}; PNG {duration(png)}: {png / ours:.2g}x"
    yield row("reading it", figure, _verdict("4x", png / ours >= 4))


def run(data: Path) -> Iterator[str]:
    if not PUBLIC.is_dir():
        yield f"The recording benchmark needs the public datasets in {PUBLIC}."
        return
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as folder:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            found = fresh.submit(_record, Path(folder)).result()
        store = rs.open(Path(folder) / "store")
        half, most = np.quantile(found["calls"], [0.5, 0.99])
        first, last, committing = found["memory"]
        yield f"| {MINUTES:g} minutes at {HZ} Hz | Measured | Target |\n|---|--:|---|"
        pace = f"{found['cpu']:.0%} of one core; at most {duration(max(found['late']))} late"
        yield row("pace", pace, _verdict("real time", found["late"][-1] < 1 / HZ))
        calls = " and ".join(map(duration, (half, most))) + f"; the longest {duration(max(found['calls']))}"
        yield row("`step()`: median and 99th percentile", calls, _verdict("3 ms", most < 3e-3))
        is_level = max(found["memory"]) < 500 and last < 1.1 * first
        yield row(
            "private memory: peak in the first and last minute",
            f"{first:.0f} and {last:.0f} MB",
            _verdict("500 MB and level", is_level),
        )
        commit = f"{duration(found['commit'])} for {store.info()['bytes'] / 1e9:.2f} GB, in {committing:.0f} MB"
        yield row("`end()` and `flush()`", commit, "")
        yield from _depth(store)
