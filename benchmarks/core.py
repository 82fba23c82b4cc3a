"""`Transitions.batch` against bare numpy, and the size of MsPacman frames."""

import tempfile
import time

import numpy as np

import rollstore as rs

rng = np.random.default_rng(0)
with tempfile.TemporaryDirectory() as folder:
    store = rs.open(f"{folder}/steps", create=True)
    observations, actions = rng.random((1_001_000, 17), np.float32), rng.random((1_001_000, 6), np.float32)
    rewards, ends = rng.random(1_001_000, np.float32), np.zeros(1_001_000, bool)
    with store.writer() as writer:
        for at in range(0, 1_001_000, 1001):
            steps = slice(at, at + 1000)
            writer.add(
                {"observation": observations[at : at + 1001], "action": actions[steps], "reward": rewards[steps]}
            )
    data = rs.Transitions(store.select())

    def bare(at: np.ndarray) -> object:
        return [array.take(at, 0) for array in (observations, actions, rewards, ends)], observations.take(at + 1, 0)

    times: dict[object, list[float]] = {bare: [], data.batch: []}
    for _ in range(20):
        for draw, taken in times.items():
            start = time.perf_counter()
            for _ in range(200):
                draw(rng.integers(1_000_000, size=256))
            taken.append((time.perf_counter() - start) / 200 * 1e6)
    numpy_time, our_time = map(np.median, times.values())
    print(f"numpy {numpy_time:.0f} us, rollstore {our_time:.0f} us: {our_time / numpy_time:.2f}x")

    rs.ingest(f"{folder}/frames", "ALE/MsPacman-v5", episodes=10, seed=0)
    (frames,) = (field for field in rs.open(f"{folder}/frames").info()["fields"] if field["name"] == "observation")
    print(f"MsPacman: {frames['bytes'] / frames['entries']:.0f} B a frame")
