"""Where a LeRobot dataset's episodes lie: what its metadata says, checked against its files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.formats.files import blaming, in_order, inside, lines, read_json, reading
from rollstore.schema.errors import InputError, number, whole_number

_PLACEHOLDER = re.compile(r"\{(\w+)(?::0?(\d{1,2})d)?\}")


class Metadata:
    """episodes: the metadata's row for each episode index."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info = info = read_json(inside(root, "meta/info.json"))
        with reading(root / "meta/info.json"):
            version = str(info["codebase_version"])
            if version not in ("v2.0", "v2.1", "v3.0"):
                raise InputError(f"{root} is LeRobot {version}; v2.0, v2.1 and v3.0 can be read")
            self.is_v3, self.fps = version == "v3.0", number(f"the fps of {root}", info["fps"], 1e-6)
            self.features: dict[str, Any] = dict(info["features"])
            self.cameras = [name for name, feature in self.features.items() if feature["dtype"] == "video"]
        with reading(f"the list of episodes in {root / 'meta'}"):
            self.episodes: dict[int, dict[str, Any]] = {}
            for row in self._rows("meta/episodes/*/*.parquet" if self.is_v3 else "meta/episodes.jsonl"):
                if self.episodes.setdefault(whole_number("episode_index", row["episode_index"], 0), row) != row:
                    raise InputError(f"{root}: the metadata lists episode {row['episode_index']} twice")
        with reading(f"the list of tasks in {root / 'meta'}"):
            self.tasks: dict[int, str] = {
                row["task_index"]: row["task"] if "task" in row else row["__index_level_0__"]
                for row in self._rows("meta/tasks.parquet" if self.is_v3 else "meta/tasks.jsonl")
            }
        self._indexed: tuple[Path, dict[str, np.ndarray]] | None = None
        self._groups: dict[tuple[Path, int], pa.Table] = {}

    def _rows(self, pattern: str) -> Iterator[dict[str, Any]]:
        paths = [inside(self.root, path.relative_to(self.root)) for path in in_order(self.root.glob(pattern))]
        if not paths:
            raise InputError(f"{self.root / pattern} is missing")
        for path in paths:
            if path.suffix == ".parquet":
                with reading(path), pq.ParquetFile(path) as file:
                    names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                    yield from file.read(names).to_pylist()
                continue
            for line in lines(path):
                with blaming(f"{path}, line {line.number}"):
                    yield line.parsed()

    def _path(self, template: str, episode: int, prefix: str, **values: Any) -> Path:
        """Templates are filled in by hand, since `str.format` would let them reach into objects."""
        row = self.episodes[episode]
        with reading(f"the metadata of episode {episode} in {self.root}"):
            values |= {"episode_index": episode, "episode_chunk": episode // self.info.get("chunks_size", 1000)}
            if self.is_v3:
                values |= {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
            name = _PLACEHOLDER.sub(lambda found: str(values[found[1]]).zfill(int(found[2] or 0)), self.info[template])
        return inside(self.root, name)

    def video_path(self, episode: int, camera: str) -> Path:
        return self._path("video_path", episode, f"videos/{camera}", video_key=camera)

    def first_frame(self, episode: int, camera: str) -> int:
        return round(self.episodes[episode][f"videos/{camera}/from_timestamp"] * self.fps) if self.is_v3 else 0

    def missing_file(self, episode: int) -> Path | None:
        data = self._path("data_path", episode, "data")
        if not data.is_file() and not (self.is_v3 and episode in self._holders):
            return data
        return next((path for camera in self.cameras if not (path := self.video_path(episode, camera)).is_file()), None)

    def _index(self, path: Path) -> dict[str, np.ndarray]:
        if not self._indexed or self._indexed[0] != path:
            with reading(path), pq.ParquetFile(path) as file:
                table = file.read([name for name in ("episode_index", "index") if name in file.schema_arrow.names])
                self._indexed = path, {name: table[name].to_numpy() for name in ("episode_index", *table.column_names)}
        return self._indexed[1]

    @cached_property
    def _holders(self) -> dict[int, list[Path]]:
        """The data files that have rows of each episode, whatever the metadata says."""
        found = defaultdict(list)
        pattern = _PLACEHOLDER.sub("*", self.info["data_path"])
        inside(self.root, pattern)
        for path in in_order(self.root.glob(pattern)):
            try:
                for episode in np.unique(self._index(inside(self.root, path.relative_to(self.root)))["episode_index"]):
                    found[int(episode)].append(path)
            except InputError:
                continue  # reported if an episode's metadata points at it
        return dict(found)

    def locate(self, episode: int) -> tuple[Path, np.ndarray]:
        """The file and rows of an episode. Rows that an aborted recording left behind are told by their `index`."""
        row, named = self.episodes[episode], self._path("data_path", episode, "data")
        length, counts = row.get("length"), {}
        for path in self._candidates(episode, named):
            index = self._index(path)
            rows = np.flatnonzero(index["episode_index"] == episode)
            counts[path] = len(rows)
            if len(rows) != length and "index" in index and row.get("dataset_to_index") is not None:
                overall = index["index"][rows]
                rows = rows[(overall >= row["dataset_from_index"]) & (overall < row["dataset_to_index"])]
            if len(rows) == length and length:
                return path, rows
        path = max(counts, key=counts.__getitem__, default=named)
        raise InputError(
            f"the metadata says {length} frames, but {path.relative_to(self.root)} has {counts.get(path, 0)}"
        )

    def _candidates(self, episode: int, named: Path) -> Iterator[Path]:
        if named.is_file():
            yield named
        yield from self._holders.get(episode, ()) if self.is_v3 else ()

    def unlisted(self) -> int:
        """How many episodes have rows but no metadata."""
        return len(self._holders.keys() - self.episodes.keys()) if self.is_v3 else 0

    def table(self, path: Path, rows: np.ndarray) -> pa.Table:
        """Reads only the row groups that are needed, and keeps those for the next episode."""
        with reading(path), pq.ParquetFile(path) as file:
            edges = np.cumsum([0, *(file.metadata.row_group(at).num_rows for at in range(file.num_row_groups))])
            first, last = np.searchsorted(edges, [rows[0], rows[-1]], "right") - 1
            keys = [(path, at) for at in range(first, last + 1)]
            self._groups = {key: self._groups[key] for key in keys if key in self._groups}
            self._groups |= {key: file.read_row_group(key[1]) for key in keys if key not in self._groups}
            table = pa.concat_tables([self._groups[key] for key in keys])
            table = table.slice(rows[0] - edges[first], rows[-1] - rows[0] + 1)
            return table if len(table) == len(rows) else table.take(rows - rows[0])


def dimension_names(feature: Mapping[str, Any]) -> list[str] | None:
    """They come flat, in a list of one list, or in a dict of one list."""
    given = feature.get("names")
    if isinstance(given, dict):
        given = list(given.values())
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], list):
        given = given[0]
    is_text = isinstance(given, list) and all(isinstance(name, str) for name in given)
    return given if is_text and [len(given or ())] == feature.get("shape") else None
