"""Where a LeRobot dataset's episodes lie: what its metadata says, checked against its files."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.formats.files import blaming, confined, in_order, inside, lines, read_json, reading, whole
from rollstore.formats.recognition import is_pointer
from rollstore.schema.errors import InputError, number, whole_number

_PLACEHOLDER = re.compile(r"\{(\w+)(?::0?(\d{1,2})d)?\}")
_INDEX = "__index_level_0__"  # where pandas puts an index that has no name
# The files of `meta` that are read, or that hold only statistics.
_KNOWN = re.compile(r"info\.json|episodes|(episodes|tasks|subtasks)\.(jsonl|parquet)|.*stats.*|\..*")


class Metadata:
    """episodes: the metadata's row for each episode index. fetch: called with files outside `meta` before their use."""

    def __init__(self, root: Path, fetch: Callable[[Iterable[Path]], None]) -> None:
        self.root, self.fetch = root, fetch
        self.info = info = read_json(inside(root, "meta/info.json"))
        with reading(root / "meta/info.json"):
            version = str(info["codebase_version"])
            if version not in ("v2.0", "v2.1", "v3.0"):
                raise InputError(f"{root} is LeRobot {version}; v2.0, v2.1 and v3.0 can be read")
            self.is_v3, self.fps = version == "v3.0", number(f"the fps of {root}", info["fps"], 1e-6)
            self.layout = f"LeRobot {version}"
            self.features: dict[str, Any] = dict(info["features"])
            self.cameras = [name for name, feature in self.features.items() if feature["dtype"] == "video"]
            self.sounds = [name for name, feature in self.features.items() if feature["dtype"] == "audio"]
        with reading(f"the list of episodes in {root / 'meta'}"):
            self.episodes: dict[int, dict[str, Any]] = {}
            for row in self._rows("meta/episodes/*/*.parquet" if self.is_v3 else "meta/episodes.jsonl"):
                episode = whole_number(f"episode_index in {root / 'meta'}", whole(row["episode_index"]), 0)
                if self.episodes.setdefault(episode, row) != row:
                    raise InputError(f"{root}: the metadata lists episode {episode} twice")
        if not self.episodes:
            raise InputError(f"the list of episodes in {root / 'meta'} is empty")
        self.tasks = self._texts("task", "meta/tasks.parquet" if self.is_v3 else "meta/tasks.jsonl")
        self.subtasks = self._texts("subtask", "meta/subtasks.parquet") or self._texts("subtask", "meta/subtasks.jsonl")
        self._indexed: tuple[Path, dict[str, np.ndarray]] | None = None
        self._groups: dict[tuple[Path, int], pa.Table] = {}

    def _texts(self, kind: str, name: str) -> dict[int, str]:
        """Tasks or subtasks by their index, and none if there is no such file."""
        with reading(f"the list of {kind}s in {self.root / 'meta'}"):
            rows = self._rows(name) if (self.root / name).exists() else ()
            return {row[f"{kind}_index"]: row[_INDEX if _INDEX in row and kind not in row else kind] for row in rows}

    def unread(self) -> list[str]:
        """The files of metadata that an import makes no use of."""
        return sorted(f"meta/{path.name}" for path in (self.root / "meta").iterdir() if not _KNOWN.fullmatch(path.name))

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
            values.setdefault("chunk_index", values["episode_chunk"])  # Some v2 datasets use v3's word for it.
        text = self.info.get(template)
        if not isinstance(text, str) or any(name not in values for name, _ in _PLACEHOLDER.findall(text)):
            raise InputError(
                f"{self.root / 'meta/info.json'}: {template} is {text!r}, but in {self.info['codebase_version']} "
                f"it must be a path whose placeholders are among {', '.join(sorted(values))}"
            )
        return confined(
            self.root, _PLACEHOLDER.sub(lambda found: str(whole(values[found[1]])).zfill(int(found[2] or 0)), text)
        )

    def video_path(self, episode: int, camera: str) -> Path:
        return self._path("video_path", episode, f"videos/{camera}", video_key=camera)

    def first_frame(self, episode: int, camera: str) -> int:
        return round(self.episodes[episode][f"videos/{camera}/from_timestamp"] * self.fps) if self.is_v3 else 0

    def open_video(self, episode: int, camera: str) -> IO[bytes]:
        return self.video_path(episode, camera).open("rb")

    def fetch_rows(self, episodes: Sequence[int]) -> None:
        self.fetch(self._path("data_path", episode, "data") for episode in episodes)

    def fetch_videos(self, episodes: Sequence[int], cameras: Sequence[str]) -> None:
        self.fetch(self.video_path(episode, camera) for episode in episodes for camera in cameras)

    def columns(self, episodes: Sequence[int]) -> list[str]:
        """Those of the first data file that can be read. It may have more than the metadata declares."""
        for episode in episodes:
            with suppress(InputError), reading("its rows"):  # It is reported with its episode.
                return list(pq.read_schema(self.locate(episode)[0]).names)
        return []

    def missing_file(self, episode: int, cameras: Sequence[str]) -> Path | None:
        """One of an episode's files that is absent, or is only a Git LFS pointer."""
        data = self._path("data_path", episode, "data")
        if not _is_there(data) and not (self.is_v3 and episode in self._holders):
            return data
        return next((path for camera in cameras if not _is_there(path := self.video_path(episode, camera))), None)

    def _index(self, path: Path) -> dict[str, np.ndarray]:
        if not self._indexed or self._indexed[0] != path:
            with reading(path), pq.ParquetFile(path) as file:
                table = file.read([name for name in ("episode_index", "index") if name in file.schema_arrow.names])
                if "episode_index" not in table.column_names:
                    raise InputError(f"{path} has no column 'episode_index', which tells whose its rows are")
                self._indexed = path, {name: table[name].to_numpy() for name in table.column_names}
        return self._indexed[1]

    def _data_files(self, fetch: bool) -> list[Path]:
        with reading(f"data_path in {self.root / 'meta/info.json'}"):
            pattern = confined(self.root, re.sub(r"\*+", "*", _PLACEHOLDER.sub("*", self.info["data_path"])))
            self.fetch([pattern] * fetch)
            return in_order(self.root.glob(str(pattern.relative_to(self.root))))

    @cached_property
    def _holders(self) -> dict[int, list[Path]]:
        """The data files that have rows of each episode, whatever the metadata says."""
        return self._holders_among(self._data_files(fetch=True))

    def _holders_among(self, paths: Iterable[Path]) -> dict[int, list[Path]]:
        found = defaultdict(list)
        for path in paths:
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
        if _is_there(named):
            yield named
        yield from self._holders.get(episode, ()) if self.is_v3 else ()

    def unlisted(self, fetch: bool) -> int:
        """How many episodes have rows but no metadata. fetch: whether to look in files that are still remote."""
        paths = self._data_files(fetch)
        if self.is_v3:
            return len(self._holders_among(paths).keys() - self.episodes.keys())
        return max(len(paths) - len(self.episodes), 0)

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


def _is_there(path: Path) -> bool:
    return path.is_file() and not is_pointer(path)


def is_depth(feature: Mapping[str, Any]) -> bool:
    """LeRobot has spelled this in three ways."""
    infos = [info for key in ("info", "video_info") if isinstance(info := feature.get(key), dict)]
    return any(info.get("is_depth_map") or info.get("video.is_depth_map") for info in infos)


def dimension_names(feature: Mapping[str, Any]) -> list[str] | None:
    """They come flat, in a list of one list, or in a dict of one list."""
    given = feature.get("names")
    if isinstance(given, dict):
        given = list(given.values())
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], list):
        given = given[0]
    is_text = isinstance(given, list) and all(isinstance(name, str) for name in given)
    return given if is_text and [len(given or ())] == feature.get("shape") else None
