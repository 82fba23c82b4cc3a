"""What sixteen rollouts of one prompt take on disk, and what sharing costs a batch."""

import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rollstore as rs
from benchmarks.harness import Timing, header, row, verdict

_GROUP, _BATCH, _TURNS = 16, 16, 15
_AXES = {"prompt_ids": "prompt", "pixel_values": "patch"}
Rollout = dict[str, np.ndarray]


def _rollouts(prompts: int, patches: int) -> Iterator[Rollout]:
    """Pixel values have 256 levels, as those of a real picture do, so that Parquet can compress them."""
    rng = np.random.default_rng(0)
    for _ in range(prompts):
        prompt = {"prompt_ids": rng.integers(150_000, size=512, dtype=np.int32)}
        if patches:
            prompt["pixel_values"] = rng.integers(256, size=(patches, 1176)).astype(np.float32) / 255
        for length in rng.integers(128, 384, size=_GROUP):
            tokens = rng.integers(150_000, size=length, dtype=np.int32)
            yield prompt | {"completion_ids": tokens, "logprobs": -rng.random(length, np.float32)}


def _stored(path: Path, rollouts: list[Rollout], shared: bool) -> rs.Store:
    store = rs.open(path, create=True)
    with store.writer(
        {name: rs.Field(axis=_AXES[name], shared=shared) for name in rollouts[0].keys() & _AXES}
    ) as writer:
        for rollout in rollouts:
            writer.add(rollout)
    store.compact()
    return store


def _sizes(folder: Path) -> Iterator[str]:
    rollouts = list(_rollouts(1, 1024))
    one = _stored(folder / "one", rollouts[:1], False).info()["bytes"]
    responses = sum(each["completion_ids"].nbytes + each["logprobs"].nbytes for each in rollouts[1:])
    plain, shared = (_stored(folder / f"size-{each}", rollouts, each).info()["bytes"] for each in (False, True))
    table = pa.table({name: [each[name].reshape(-1) for each in rollouts] for name in rollouts[0]})
    pq.write_table(table, file := folder / "rollouts.parquet")
    sizes = (f"{size / 1e6:.3g} MB" for size in (shared, plain, file.stat().st_size))
    ratio = (shared - responses) / one
    yield header("On disk", "Shared", "Not shared", "Parquet", "Times one rollout, less the responses", "Target")
    yield row(f"{_GROUP} rollouts of one picture", *sizes, f"{ratio:.3g}x", verdict("1.3x", ratio <= 1.3))


def _turn(data: rs.Episodes, batches: np.ndarray) -> float:
    began = time.perf_counter()
    for indices in batches:
        data.batch(indices)
    return (time.perf_counter() - began) / len(batches)


def _batches(folder: Path) -> Iterator[str]:
    yield header(f"A padded batch of {_BATCH} random rollouts", "Shared", "Not shared", "Ratio", "Target")
    rng = np.random.default_rng(1)
    for label, prompts, patches, count in (("tokens", 256, 0, 200), ("tokens and pixel values", 16, 64, 20)):
        rollouts = list(_rollouts(prompts, patches))
        stores = (_stored(folder / f"{patches}-{each}", rollouts, each) for each in (True, False))
        pair = [rs.Episodes(store.select()) for store in stores]
        draws = (rng.integers(len(rollouts), size=(count, _BATCH)) for _ in range(_TURNS + 1))
        turns = [[_turn(each, batches) for each in pair] for batches in draws][1:]  # The first warms up.
        shared, plain = (Timing(list(each)) for each in zip(*turns, strict=True))
        ratio = shared.over(plain)
        yield row(label, shared, plain, f"{ratio:.3g}x", verdict("1.1x", ratio <= 1.1))


def run(data: Path) -> Iterator[str]:
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has the same value in several episodes")
        yield from _sizes(Path(folder))
        yield ""
        yield from _batches(Path(folder))
