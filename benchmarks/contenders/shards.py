"""litdata and MosaicML Streaming, in an environment of their own. Run as a script, it writes their shards.

Both pay for each field of each sample, so a sample is one run of bytes, and a batch is cut into fields at once.
litdata reads these faster than it reads the same rows with its `TokensLoader`.
Samples are shuffled before they are written, as both advise, and windows are cut beforehand, without overlap.
"""

import itertools
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import sources

Contender = tuple[Callable[[], Any], Callable[[], None]]
_WIDTHS = {"transitions": (17, 6, 1, 17, 1), "windows": (17, 6, 1)}
_FLOATS = {"transitions": 42, "windows": 24 * sources.WINDOW}
_TOKEN_TYPES = (np.int64, np.int64, np.float32, np.float32)
_SHARD = 64 << 20  # the size that both advise


def _samples(work: str) -> list[bytes]:
    rng = np.random.default_rng(0)
    if work == "rollouts":
        return [b"".join(values.tobytes() for values in each.values()) for each in sources.rollouts()]
    rows = np.column_stack(list(sources.transitions().values())[: len(_WIDTHS[work])])
    if work == "windows":
        whole = sources.LENGTH // sources.WINDOW * sources.WINDOW
        rows = rows.reshape(sources.EPISODES, sources.LENGTH, -1)[:, :whole]
    return [row.tobytes() for row in rng.permutation(rows.reshape(-1, _FLOATS[work]))]


def _collate(work: str, samples: list[bytes]) -> Any:
    if work != "rollouts":
        return np.frombuffer(bytearray().join(samples), np.float32).reshape(-1, sum(_WIDTHS[work]))
    lengths = [len(sample) // 24 for sample in samples]
    fields = [np.zeros((len(samples), max(lengths)), dtype) for dtype in _TOKEN_TYPES]
    for row, (sample, length) in enumerate(zip(samples, lengths, strict=True)):
        for field, start in zip(fields, (0, 8, 16, 20), strict=True):
            field[row, :length] = np.frombuffer(sample, field.dtype, length, start * length)
    return dict(zip(sources.TOKEN_FIELDS, map(torch.from_numpy, fields), strict=True))


def _collate_column(work: str, samples: list[dict[str, bytes]]) -> Any:
    return _collate(work, [sample["data"] for sample in samples])


def _contender(work: str, loader: Any) -> Contender:
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    if work == "rollouts":
        return batches.__next__, lambda: sources.check_rollouts(next(batches))

    def step() -> Any:
        return torch.from_numpy(next(batches)).split(_WIDTHS[work], 1)

    check = sources.check_windows if work == "windows" else partial(sources.check_steps, sources.BATCH)
    return step, lambda: check(*step())


def _options(work: str, workers: str) -> dict[str, Any]:
    return {"batch_size": sources.BATCHES[work], "num_workers": int(workers), "drop_last": True}


def litdata(folder: Path, work: str, workers: str) -> Contender:
    from litdata import StreamingDataLoader, StreamingDataset

    data = StreamingDataset(str(folder), shuffle=True)
    return _contender(work, StreamingDataLoader(data, collate_fn=partial(_collate, work), **_options(work, workers)))


def mosaic(folder: Path, work: str, workers: str) -> Contender:
    from streaming import StreamingDataset

    # Its default block of four million samples would span more shards than fit in memory.
    sample = 4 * _FLOATS[work] if work in _FLOATS else 576 * 24
    block = 4 * _SHARD // sample
    data = StreamingDataset(local=str(folder), shuffle=True, shuffle_block_size=block, batch_size=sources.BATCHES[work])
    collate = partial(_collate_column, work)
    return _contender(work, torch.utils.data.DataLoader(data, collate_fn=collate, **_options(work, workers)))


def write(folder: Path) -> None:
    from litdata.streaming import Cache
    from streaming import MDSWriter

    for work in sources.BATCHES:
        samples = _samples(work)
        (path := folder / f"litdata-{work}").mkdir()
        cache = Cache(str(path), chunk_bytes=_SHARD)
        for at, sample in enumerate(samples):
            cache[at] = sample
        cache.done()
        cache.merge()
        with MDSWriter(out=str(folder / f"mosaic-{work}"), columns={"data": "bytes"}, size_limit=_SHARD) as writer:
            for sample in samples:
                writer.write({"data": sample})


def repeat(lap: Path, folder: Path) -> None:
    """Make a large dataset of copies of a small one, with the library's own way of merging."""
    laps = sources.laps(sum(path.stat().st_size for path in lap.iterdir()))
    if lap.name.startswith("litdata"):
        from litdata import merge_datasets

        merge_datasets([str(lap)] * laps, str(folder))
    else:
        from streaming.base.util import merge_index

        for number in range(laps):
            shutil.copytree(lap, folder / str(number))
        merge_index(str(folder))


if __name__ == "__main__":
    {"write": write, "repeat": repeat}[sys.argv[1]](*map(Path, sys.argv[2:]))
