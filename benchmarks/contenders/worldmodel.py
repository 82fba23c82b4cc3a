"""stable-worldmodel, in an environment of its own. Run as a script, it unpacks PushT and writes it in each format."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from stable_worldmodel.data import get_format
from torch.utils.data import DataLoader, default_collate

from benchmarks import sources

_PATHS = {"hdf5": "pusht.h5", "lance": "pusht.lance", "folder": "folder", "video": "video"}


def pusht(folder: Path, format: str, workers: str) -> tuple[Callable[[], Any], Callable[[], None]]:
    options: dict[str, Any] = {"num_steps": sources.PUSHT_FRAMES, "frameskip": sources.PUSHT_SKIP}
    options |= {"hdf5": {"keys_to_cache": ["state", "action"]}, "video": {"video_keys": ["pixels"]}}.get(format, {})
    path = folder / "worldmodel" / _PATHS[format]
    data = get_format(format).open_reader(path, keys_to_load=list(sources.PUSHT_FIELDS), **options)
    parallel = {"num_workers": int(workers), "persistent_workers": workers != "0"}
    loader = DataLoader(data, sources.PUSHT_BATCH, shuffle=True, drop_last=True, **parallel)

    def check() -> None:
        chosen = np.random.default_rng(0).integers(len(data), size=sources.PUSHT_BATCH).tolist()
        batch, keys = default_collate([data[at] for at in chosen]), [data.clip_indices[at] for at in chosen]
        sources.check_pusht(folder, batch, keys, 0 if format == "hdf5" else 3)  # The other formats are lossy.

    return itertools.chain.from_iterable(itertools.repeat(loader)).__next__, check


def write(folder: Path, source: str) -> None:
    import zarr

    group = zarr.open(source, "r")
    places = {"pixels": "data/img", "state": "data/state", "action": "data/action", "ends": "meta/episode_ends"}
    for name, place in places.items():
        np.save(folder / f"{name}.npy", group[place][:])
    (folder / "worldmodel").mkdir()
    for format, path in _PATHS.items():
        with get_format(format).open_writer(folder / "worldmodel" / path) as writer:
            episodes = sources.pusht_episodes(folder)
            writer.write_episodes({name: list(values) for name, values in each.items()} for each in episodes)


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2])
