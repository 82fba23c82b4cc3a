"""Windows with pictures from real PushT demonstrations, beside each of stable-worldmodel's formats."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import prepare, sources
from benchmarks.harness import duration, forget, header, load, row, stretch, verdict

PEER_SECONDS = 3
_FORMATS = {"hdf5": "HDF5, uncompressed", "lance": "Lance, JPEG", "folder": "a folder of JPEG", "video": "mp4"}


def run(data: Path) -> Iterator[str]:
    folder = prepare.once(data, prepare.pusht)
    arrays = sources.pusht(folder)
    windows = len(arrays["pixels"]) - len(arrays["ends"]) * (sources.PUSHT_FRAMES * sources.PUSHT_SKIP - 1)
    epoch, memory = windows // sources.PUSHT_BATCH, arrays["pixels"].nbytes / 4
    yield header("64 x (4 pictures + 20 actions)", "No workers", "2 workers", "Speed-up", "Target")
    load(folder / "worldmodel")  # Its stretches are too short to make up for a cold start.
    fastest = math.inf
    for format, label in _FORMATS.items():
        means = [stretch(f"worldmodel.pusht:{format}:{workers}", folder, PEER_SECONDS).later for workers in (0, 2)]
        fastest = min(fastest, *means)
        yield row(f"stable-worldmodel: {label}", *map(duration, means), "", "")
    with tempfile.TemporaryDirectory(dir=data) as copy:
        for codec, bound, target in (("lossless", memory, 2), ("lossless", "", None), ("raw", memory, None)):
            shutil.copytree(folder / codec, Path(copy) / codec, dirs_exist_ok=True)
            means = []
            for workers in (0, 2):
                forget(folder / codec)
                name = f"ours.started:{Path(copy).name}:pusht:{codec}:{bound}:{workers}"
                means.append(stretch(name, folder, math.inf, epoch).mean)
            ratio, order = fastest / min(means), "with `memory=`" if bound else "fully shuffled"
            judged = verdict(f"{target}x", ratio >= target) if target else ""
            yield row(f"rollstore: `{codec}`, {order}", *map(duration, means), f"{ratio:.3g}x", judged)
