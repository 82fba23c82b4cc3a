"""LeRobot's Lance layout: the same `meta`, with the rows in `frames.lance` and each mp4 a blob in `videos.lance`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from rollstore.formats.files import inside, read_json, reading
from rollstore.formats.lerobot.metadata import Metadata
from rollstore.schema.errors import InputError, StorageError
from rollstore.storage.foreign import ForeignTable

_FRAMES, _VIDEOS, _BLOB = "frames.lance", "videos.lance", "video_bytes"


def is_lance(root: Path) -> bool:
    """Early converters did not say so in the metadata."""
    declared = read_json(inside(root, "meta/info.json")).get("storage_format")
    return declared == "lance" or (declared is None and (root / _FRAMES).is_dir() and not (root / "data").exists())


@contextmanager
def _as_input(what: object) -> Iterator[None]:
    try:
        with reading(what):
            yield
    except StorageError as error:
        raise InputError(str(error)) from None


class LanceMetadata(Metadata):
    def __init__(self, root: Path, fetch: Callable[[Iterable[Path]], None]) -> None:
        super().__init__(root, fetch)
        self.layout += " (Lance)"
        self._features = {feature.replace(".", "_"): feature for feature in self.features}
        if len(self._features) < len(self.features):
            raise InputError(f"{root}: some features differ only in '.' and '_', which {_FRAMES} cannot tell apart")

    def _open(self, name: str) -> ForeignTable:
        if not (folder := inside(self.root, name)).is_dir():
            raise InputError(f"{folder} is missing")
        for path in folder.rglob("*"):
            if inside(self.root, path.relative_to(self.root)).is_symlink() and path.is_dir():
                raise InputError(f"{path} is a link to a folder, which could lead outside the dataset's folder")
        with _as_input(folder):
            return ForeignTable(folder)

    @cached_property
    def _frames(self) -> ForeignTable:
        table = self._open(_FRAMES)
        if "episode_index" not in table.schema.names:
            raise InputError(f"{self.root / _FRAMES} has no column 'episode_index', which tells whose its rows are")
        return table

    @cached_property
    def _videos(self) -> tuple[ForeignTable, dict[tuple[str, int, int], int]]:
        """The table, and the row of each camera's files."""
        table, keys = self._open(_VIDEOS), ["video_key", "chunk_index", "file_index"]
        with _as_input(self.root / _VIDEOS):
            table.check_blobs(_BLOB)
            rows = (row for batch in table.batches(keys) for row in batch.to_pylist())
            return table, {tuple(row.values()): at for at, row in enumerate(rows)}

    def _video_row(self, episode: int, camera: str) -> int | None:
        with reading(f"the metadata of episode {episode} in {self.root}"):
            chunk, file = (self.episodes[episode][f"videos/{camera}/{name}_index"] for name in ("chunk", "file"))
            return self._videos[1].get((camera, chunk, file))

    def open_video(self, episode: int, camera: str) -> IO[bytes]:
        if (row := self._video_row(episode, camera)) is None:
            raise InputError(f"{_VIDEOS} does not hold it")
        with _as_input(self.root / _VIDEOS):
            return self._videos[0].open_blob(_BLOB, row)

    def fetch_rows(self, episodes: Sequence[int]) -> None:
        self.fetch([self.root / _FRAMES / "*"])

    def fetch_videos(self, episodes: Sequence[int], cameras: Sequence[str]) -> None:
        self.fetch([self.root / _VIDEOS / "*"] if episodes and cameras else [])

    def columns(self, episodes: Sequence[int]) -> list[str]:
        return [self._features.get(name, name) for name in self._frames.schema.names]

    def missing_file(self, episode: int, cameras: Sequence[str]) -> Path | None:
        self.columns([episode])  # A table that does not open is no fault of one episode.
        if cameras and not (self.root / _VIDEOS).exists():
            return self.root / _VIDEOS
        return next(
            (self.video_path(episode, each) for each in cameras if self._video_row(episode, each) is None), None
        )

    def locate(self, episode: int) -> tuple[Path, np.ndarray]:
        """As in LeRobot, a frame's index in the dataset is its row. Only if that fails is the table searched."""
        row = self.episodes[episode]
        length, start = row.get("length"), row.get("dataset_from_index")
        with _as_input(self.root / _FRAMES):
            if length and length > 0 and start is not None and start >= 0:
                owners = self._frames.rows(start, start + length + 1, ["episode_index"])["episode_index"].to_numpy()
                if (owners == episode).sum() == length and (owners[:length] == episode).all():
                    return self.root / _FRAMES, np.arange(start, start + length)
            return super().locate(episode)

    def _candidates(self, episode: int, named: Path) -> Iterator[Path]:
        yield self.root / _FRAMES

    def _index(self, path: Path) -> dict[str, np.ndarray]:
        if not self._indexed:
            names = [name for name in ("episode_index", "index") if name in self._frames.schema.names]
            batches = list(self._frames.batches(names))
            self._indexed = path, {name: np.concatenate([each[name] for each in batches] or [[]]) for name in names}
        return self._indexed[1]

    def unlisted(self, fetch: bool) -> int:
        with _as_input(self.root / _FRAMES):
            batches = self._frames.batches(["episode_index"])
            return len({each for batch in batches for each in batch[0].unique().to_pylist()} - self.episodes.keys())

    def table(self, path: Path, rows: np.ndarray) -> pa.Table:
        with _as_input(path):
            table = self._frames.rows(int(rows[0]), int(rows[-1]) + 1).rename_columns(self.columns(()))
            return table if len(table) == len(rows) else table.take(rows - rows[0])
