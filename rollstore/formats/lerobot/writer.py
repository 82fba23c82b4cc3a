"""A LeRobot v3.0 dataset. Video is copied without re-encoding, and other frames are written as picture files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.codecs import pixels
from rollstore.formats.arrow import nested
from rollstore.formats.interface import Export
from rollstore.formats.lerobot import depth, language
from rollstore.formats.lerobot.gaps import without_gaps
from rollstore.formats.lerobot.metadata import dimension_names
from rollstore.formats.lerobot.stats import Statistics
from rollstore.formats.lerobot.videos import copy_video, survey
from rollstore.read.frames import FrameColumn
from rollstore.schema.errors import InputError, number
from rollstore.schema.field import TEXT, Spec
from rollstore.schema.names import lerobot_name
from rollstore.schema.rates import is_automatic
from rollstore.schema.spelling import argument
from rollstore.schema.values import widened

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_IN_FOLDER, FILE_MB = 1000, 100
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_NOT_ATTRIBUTES = ("id", "length", "created_at", "episode_index", "tasks", "task")
_OWN_COLUMNS = ("stats/", "data/", "videos/", "meta/", "dataset_from_index", "dataset_to_index")
_MAX_DIMENSIONS = 5
_PART_BYTES = 64 << 20
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
# LeRobot reads the tasks with pandas, and expects their text as the index.
_TASK = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
_TASKS_AS_INDEX = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": [_TASK]})}


class _Camera(NamedTuple):
    column: FrameColumn
    is_reordered: bool


def _scalar(dtype: str) -> dict[str, Any]:
    return {"dtype": dtype, "shape": [1], "names": None}


def _feature(key: str, spec: Spec) -> dict[str, Any] | None:
    if key in language.ROWS:  # LeRobot goes by the name, so nothing else can have it.
        return _scalar("language") if spec.codec == TEXT else None
    if spec.codec == TEXT:
        return _scalar("string")
    if (spec.is_image and not spec.shape) or len(spec.shape) > _MAX_DIMENSIONS:
        return None
    if spec.is_image and spec.dtype == "uint8" and pixels.is_picture(spec.shape):
        picture = pixels.to_picture(np.empty(spec.shape, np.uint8)).shape
        kind, channels = ("video", 3) if spec.codec == "video" else ("image", 3 if picture[2:] else 1)
        return {"dtype": kind, "shape": [*picture[:2], channels], "names": ["height", "width", "channels"]}
    dtype = widened(np.zeros(0, spec.numpy)).dtype.name
    return {"dtype": dtype, "shape": list(spec.shape or [1]), "names": spec.names and list(spec.names)}


def _path(out: Path, template: str, file: int, **more: str) -> Path:
    path = out / template.format(chunk_index=file // FILES_IN_FOLDER, file_index=file % FILES_IN_FOLDER, **more)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _place(prefix: str, file: int) -> dict[str, int]:
    return {f"{prefix}/chunk_index": file // FILES_IN_FOLDER, f"{prefix}/file_index": file % FILES_IN_FOLDER}


def write(export: Export) -> None:
    export = without_gaps(export)
    selection = export.selection
    fps = selection.frame_rate(f"give it with {argument('fps')}") if export.fps is None else export.fps
    fps = int(fps) if number("fps", fps, 1e-3).is_integer() else fps
    if (empty := selection.ids[selection.lengths == 0]).size:
        raise InputError(f"episode {empty[0]} has no steps, which a LeRobot episode needs")
    specs, features = _step_features(export)
    cameras = _cameras(export, specs, features)
    scalars = [name for name, spec in export.specs.items() if spec.is_scalar and not is_automatic(spec)]
    attributes = [name for name in scalars if name not in _NOT_ATTRIBUTES and not name.startswith(_OWN_COLUMNS)]
    written, task_names = [spec.name for spec in specs.values()], _task_names(export)
    rate_names = [name for name, spec in export.specs.items() if is_automatic(spec)]
    export.leave_out([*written, *attributes, *task_names, "timestamp", "episode_index", *rate_names])
    export.note_documents([*written, *attributes])
    has_final = np.any([selection.columns[name].counts > selection.lengths for name in written], 0)
    export.progress.note("episode has a final observation, which this format cannot hold", has_final.sum())
    ends = {key: flags for key, flags in _ends(export).items() if key not in features}
    features |= dict.fromkeys(ends, _scalar("bool"))
    features |= {"timestamp": _scalar("float32")} | dict.fromkeys(_COUNTERS, _scalar("int64"))

    tasks: dict[str, int] = {}
    episodes, data, statistics = [], _DataFiles(export.out), Statistics(export, specs, features)
    for position in export.positions():
        length, start = int(selection.lengths[position]), export.progress.steps
        said, began = _tasks(export, task_names, position), _first_timestamp(export, position, fps)
        row = {name: selection.value(name, position, as_text=True) for name in attributes}
        row["metadata"] = row.get("metadata") and json.dumps(row["metadata"])
        row |= {"episode_index": position, "tasks": list(dict.fromkeys(said)), "length": length}
        columns, pictures = {}, {}
        for key, spec in specs.items():
            if key in cameras:
                row |= _write_video(export, key, cameras[key], position, fps, features[key])
            elif features[key]["dtype"] == "image":
                columns[key] = pa.nulls(length)
                pictures[key] = cast(FrameColumn, selection.columns[spec.name]).files(position)
            else:
                values = selection.value(spec.name, position, as_text=True)[:length]
                values = _with_end(export, key, values, position)
                columns[key] = _column(key, values, features[key], began)
                if isinstance(values, np.ndarray) and (not spec.is_image or spec.format_version > 1):
                    statistics.add_values(key, values)
        steps = np.arange(length)
        made = {key: (steps == length - 1) & flags[position] for key, flags in ends.items()}
        made |= {"timestamp": (steps / fps).astype(np.float32), "frame_index": steps}
        made |= {"episode_index": np.full_like(steps, position), "index": steps + start}
        made["task_index"] = np.array([tasks.setdefault(task, len(tasks)) for task in said])
        for key, values in made.items():
            statistics.add_values(key, values)
        statistics.add_frames(position)
        row |= _place("data", data.append(_with_pictures(pa.table(columns | made), pictures)))
        row |= {"dataset_from_index": start, "dataset_to_index": start + length}
        episodes.append(row | _place("meta/episodes", 0))
    data.close()
    _write_episodes(export, episodes, statistics)
    _write_info(export, list(tasks), features, fps)
    (export.out / "meta/stats.json").write_text(json.dumps(statistics.overall()))


def _step_features(export: Export) -> tuple[dict[str, Spec], dict[str, Any]]:
    """The fields that LeRobot can hold and how it describes them, both by its names for them."""
    specs, features = {}, {}
    for name, spec in export.specs.items():
        key = lerobot_name(name, pixels.has_pixels(spec))
        feature = _feature(key, spec)
        is_free = key not in specs and key not in (*_COUNTERS, "timestamp", "task", "step_task")
        if spec.is_timed and feature and is_free and not export.selection.lacks(name):
            # LeRobot merges only datasets that describe their features alike, so an import's own spelling is kept.
            imported = next(iter(depth.imports(export.selection.facts, key)), {})
            feature = depth.described(spec, imported, export.progress.note) or feature
            specs[key], features[key] = spec, feature
            is_alike = all(imported.get(part) == feature[part] for part in ("dtype", "shape"))
            if is_alike and (pixels.has_pixels(spec) or dimension_names(imported) == feature["names"]):
                feature["names"] = imported.get("names")
    return specs, features


def _ends(export: Export) -> dict[str, np.ndarray]:
    """Every export of a store has the same of these, so that they can be merged. An import gains none that is idle."""
    selection, truncated = export.selection, export.selection.scalars("truncated")
    ends = {"next.done": selection.terminated | truncated, "next.truncated": truncated}
    return {key: flags for key, flags in ends.items() if flags.any() or "lerobot" not in selection.facts}


def _with_end(export: Export, key: str, values: Any, position: int) -> Any:
    """An import keeps LeRobot's own flags as fields, and a trim of the end hides the step at which they were set."""
    selection = export.selection
    is_cut = selection.trimmed is not None and selection.trimmed[position, 1]
    if is_cut and key in ("next.done", "next.truncated") and isinstance(values, np.ndarray):
        values = values.copy()
        values[-1] = selection.scalars("truncated")[position] or (key == "next.done" and selection.terminated[position])
    return values


def _task_names(export: Export) -> list[str]:
    """The columns that give tasks, the first choice first."""
    task, steps = export.specs.get("task"), export.specs.get("step_task")
    usable = [task] if task and task.is_timed else [steps, task]
    return [
        spec.name for spec in usable if spec and not (spec.shape or spec.is_image) and (spec.is_timed or spec.is_scalar)
    ]


def _tasks(export: Export, names: list[str], position: int) -> list[str]:
    """Each step's task."""
    length = int(export.selection.lengths[position])
    for name in names:
        if (value := export.selection.value(name, position, as_text=True)) is not None:
            return list(map(str, value[:length])) if export.specs[name].is_timed else [str(value)] * length
    return [""] * length


def _first_timestamp(export: Export, position: int, fps: float) -> float:
    """LeRobot finds frames by time, so times that are not those of the frames cannot be kept."""
    spec, length = export.specs.get("timestamp"), int(export.selection.lengths[position])
    if not spec or spec.is_scalar or (given := export.selection.value("timestamp", position)) is None:
        return 0 if export.selection.trimmed is None else int(export.selection.trimmed[position, 0]) / fps
    times = np.ravel(given[:length])
    is_clock = spec.is_timed and times.dtype.kind in "iuf" and len(times) == length
    if not is_clock or not np.allclose(times, np.arange(length) / fps, 0, 1e-4):
        export.progress.note("episode had its timestamps replaced by step / fps")
    return float(times[0]) if is_clock else 0


class _DataFiles:
    """Parquet files of about `FILE_MB` each."""

    def __init__(self, out: Path) -> None:
        self._out, self._number, self._bytes = out, -1, 0
        self._writer: pq.ParquetWriter | None = None

    def append(self, parts: Iterator[pa.Table]) -> int:
        """Returns the number of the file that one episode's rows went to."""
        for at, table in enumerate(parts):
            if self._writer is None or (at == 0 and self._bytes > FILE_MB << 20):
                self.close()
                self._number, self._bytes = self._number + 1, 0
                self._writer = pq.ParquetWriter(_path(self._out, DATA_PATH, self._number), table.schema)
            self._writer.write_table(table)
            self._bytes += table.nbytes
        return self._number

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _with_pictures(table: pa.Table, pictures: dict[str, Iterator[bytes]]) -> Iterator[pa.Table]:
    """An episode's rows with their picture files, in parts if those are too many to hold."""
    if not pictures:
        yield table
        return
    start = 0
    while start < len(table):
        rows, size = list[list[bytes]](), 0
        while start + len(rows) < len(table) and size < _PART_BYTES:
            rows.append([next(files) for files in pictures.values()])
            size += sum(map(len, rows[-1]))
        part = table.slice(start, len(rows))
        for at, key in enumerate(pictures):
            files = pa.array([{"bytes": row[at]} for row in rows], _IMAGE)
            part = part.set_column(table.column_names.index(key), key, files)
        yield part
        start += len(rows)


def _column(key: str, values: Any, feature: dict[str, Any], began: float) -> pa.Array:
    if feature["dtype"] == "language":
        return language.column(key, values, began)
    if feature["dtype"] == "string":
        return pa.array(values, pa.string())
    return nested(values.reshape(-1) if feature["shape"] == [1] else values, fixed=len(feature["shape"]) == 1)


def _cameras(export: Export, specs: dict[str, Spec], features: dict[str, Any]) -> dict[str, _Camera]:
    """The features whose video is copied. Any other video becomes a feature of pictures."""
    cameras = {}
    for key in [key for key, feature in features.items() if feature["dtype"] == "video"]:
        column = cast(FrameColumn, export.selection.columns[specs[key].name])
        if (found := survey(column)).skips_frames:
            features[key]["dtype"] = "image"
            export.progress.note(f"video {specs[key].name!r} skips frames, so it was written as pictures")
        else:
            cameras[key] = _Camera(column, found.is_reordered)
    return cameras


def _write_video(
    export: Export, key: str, camera: _Camera, position: int, fps: float, feature: dict[str, Any]
) -> dict[str, Any]:
    """A file for each episode, since two episodes need not share a codec's settings."""
    with _path(export.out, VIDEO_PATH, position, video_key=key).open("wb") as file:
        first, info = copy_video(file, camera.column, position, fps, camera.is_reordered)
    if feature.setdefault("info", info) != info:
        export.progress.note(f"episode's {key!r} is encoded unlike the first's, so LeRobot cannot merge this dataset")
    times = {"from_timestamp": first / fps, "to_timestamp": (first + int(export.selection.lengths[position])) / fps}
    return _place(f"videos/{key}", position) | {f"videos/{key}/{name}": value for name, value in times.items()}


def _write_episodes(export: Export, episodes: list[dict[str, Any]], statistics: Statistics) -> None:
    columns = {name: [row[name] for row in episodes] for name in episodes[0]}
    kinds = {name: pa.uint64() for name, spec in export.specs.items() if spec.dtype == "uint64"}
    columns = {name: values for name, values in columns.items() if any(value is not None for value in values)}
    arrays = {name: pa.array(values, kinds.get(name)) for name, values in columns.items()}
    table = pa.table(arrays | dict(statistics.episode_columns()))
    pq.write_table(table, _path(export.out, "meta/episodes/" + DATA_PATH.removeprefix("data/"), 0))


def _write_info(export: Export, tasks: list[str], features: dict[str, Any], fps: float) -> None:
    imported, count = export.selection.facts.get("lerobot", {}), len(export.selection)
    listed = {"task_index": np.arange(len(tasks)), "task": tasks}
    pq.write_table(pa.table(listed, metadata=_TASKS_AS_INDEX), export.out / "meta/tasks.parquet")
    info = {
        "codebase_version": "v3.0",
        "robot_type": imported.get("robot_type"),
        "fps": fps,
        "total_episodes": count,
        "total_frames": export.progress.steps,
        "total_tasks": len(tasks),
        "chunks_size": FILES_IN_FOLDER,
        "data_files_size_in_mb": FILE_MB,
        "video_files_size_in_mb": 200,
        "splits": {"train": f"0:{count}"},
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if any(each["dtype"] == "video" for each in features.values()) else None,
        "features": features,
        **({"tools": imported["tools"]} if imported.get("tools") else {}),
    }
    (export.out / "meta/info.json").write_text(json.dumps(info, indent=2))
