"""A LeRobot v3.0 dataset. Video is copied without re-encoding, and other frames are written as picture files."""

import io
import json
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore import codecs
from rollstore.analysis.stats import Stats
from rollstore.codecs import pixels
from rollstore.formats.arrow import nested
from rollstore.formats.interface import Export
from rollstore.read.frames import FrameColumn
from rollstore.schema.errors import InputError, number
from rollstore.schema.field import TEXT, Spec
from rollstore.schema.names import lerobot_name
from rollstore.schema.values import widened

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_IN_FOLDER, FILE_MB = 1000, 100
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_NOT_ATTRIBUTES = ("id", "length", "created_at", "episode_index", "tasks", "task")
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_FRAMES = 200
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
# LeRobot reads the tasks with pandas, and expects their text as the index.
_TASK = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
_TASKS_AS_INDEX = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": [_TASK]})}


def _scalar(dtype: str) -> dict[str, Any]:
    return {"dtype": dtype, "shape": [1], "names": None}


def _feature(spec: Spec) -> dict[str, Any] | None:
    if spec.codec == TEXT:
        return _scalar("string")
    if spec.is_image and not spec.shape:
        return None
    if spec.is_image and pixels.is_picture(spec.shape):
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
    selection = export.selection
    fps = selection.frame_rate("give it with --fps") if export.fps is None else export.fps
    fps = int(fps) if number("fps", fps, 1e-3).is_integer() else fps
    if (empty := selection.ids[selection.lengths == 0]).size:
        raise InputError(f"episode {empty[0]} has no steps, which a LeRobot episode needs")
    specs, features = _step_features(export)
    attributes = [name for name, spec in export.specs.items() if spec.is_scalar and name not in _NOT_ATTRIBUTES]
    written = [spec.name for spec in specs.values()]
    export.leave_out([*written, *attributes, "timestamp", "task", "step_task", "episode_index"])
    has_final = np.any([selection.columns[name].counts > selection.lengths for name in written], 0)
    export.progress.note("episode has a final observation, which this format cannot hold", has_final.sum())
    truncated = selection.scalars("truncated")
    ends = {"next.done": selection.terminated | truncated, "next.truncated": truncated}
    ends = {key: flags for key, flags in ends.items() if flags.any() and key not in features}
    features |= dict.fromkeys(ends, _scalar("bool"))
    features |= {"timestamp": _scalar("float32")} | dict.fromkeys(_COUNTERS, _scalar("int64"))

    tasks: dict[str, int] = {}
    episodes, data = [], _DataFiles(export.out)
    for position in export.positions():
        length, start = int(selection.lengths[position]), export.progress.steps
        said = selection.value("step_task", position) or [str(selection.value("task", position) or "")] * length
        row = {name: selection.value(name, position) for name in attributes}
        row["metadata"] = row.get("metadata") and json.dumps(row["metadata"])
        row |= {"episode_index": position, "tasks": list(dict.fromkeys(said)), "length": length}
        columns = {}
        for key, spec in specs.items():
            if features[key]["dtype"] == "video":
                row |= _write_video(export, key, spec, position, fps, features[key])
            else:
                columns[key] = _column(export, spec, position, features[key])[:length]
        columns |= {key: (np.arange(length) == length - 1) & flags[position] for key, flags in ends.items()}
        columns |= _counters(export, position, start, fps)
        columns["task_index"] = [tasks.setdefault(task, len(tasks)) for task in said]
        row |= _place("data", data.append(pa.table(columns)))
        row |= {"dataset_from_index": start, "dataset_to_index": start + length}
        episodes.append(row | _place("meta/episodes", 0))
    data.close()
    _write_meta(export, episodes, list(tasks), features, fps)
    stats = {key: _stats(export, spec, features[key]) for key, spec in specs.items() if spec.codec != TEXT}
    (export.out / "meta/stats.json").write_text(json.dumps({key: each for key, each in stats.items() if each}))


def _step_features(export: Export) -> tuple[dict[str, Spec], dict[str, Any]]:
    """The fields that LeRobot can hold and how it describes them, both by its names for them."""
    specs, features = {}, {}
    for name, spec in export.specs.items():
        key, feature = lerobot_name(name, spec.is_image), _feature(spec)
        is_free = key not in specs and key not in (*_COUNTERS, "timestamp", "task", "step_task")
        if spec.is_timed and feature and is_free and not export.selection.lacks(name):
            specs[key], features[key] = spec, feature
    return specs, features


def _counters(export: Export, position: int, start: int, fps: float) -> dict[str, np.ndarray]:
    """LeRobot finds frames by time, so times that are not those of the frames cannot be kept."""
    steps, given = np.arange(export.selection.lengths[position]), export.selection.value("timestamp", position)
    if given is not None and not np.allclose(given, steps / fps, 0, 1e-4):
        export.progress.note("episode had its timestamps replaced by step / fps")
    times, episode = (steps / fps).astype(np.float32), np.full_like(steps, position)
    return {"timestamp": times, "frame_index": steps, "episode_index": episode, "index": steps + start}


class _DataFiles:
    """Parquet files of about `FILE_MB` each."""

    def __init__(self, out: Path) -> None:
        self._out, self._number, self._bytes = out, -1, 0
        self._writer: pq.ParquetWriter | None = None

    def append(self, table: pa.Table) -> int:
        """Returns the number of the file that the rows went to."""
        if self._writer is None or self._bytes > FILE_MB << 20:
            self.close()
            self._number, self._bytes = self._number + 1, 0
            self._writer = pq.ParquetWriter(_path(self._out, DATA_PATH, self._number), table.schema)
        self._writer.write_table(table)
        self._bytes += table.nbytes
        return self._number

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _column(export: Export, spec: Spec, position: int, feature: dict[str, Any]) -> pa.Array:
    if feature["dtype"] == "image":
        return pa.array(
            [{"bytes": file} for file in export.selection.value(spec.name, position, as_files=True)], _IMAGE
        )
    values = export.selection.value(spec.name, position)
    if spec.codec == TEXT:
        return pa.array(values, pa.string())
    return nested(values.reshape(-1) if spec.shape == (1,) else values, fixed=len(spec.shape) == 1)


def _write_video(
    export: Export, key: str, spec: Spec, position: int, fps: float, feature: dict[str, Any]
) -> dict[str, Any]:
    """A file for each episode, since two episodes need not share a codec's settings."""
    video, column = codecs.codec("video"), cast(FrameColumn, export.selection.columns[spec.name])
    chunk, _, first, _ = next(column.parts(position))
    unpacked = (video.unpack(memoryview(part[0])) for part in column.parts(position))
    with _path(export.out, VIDEO_PATH, position, video_key=key).open("wb") as file:
        video.mp4.remux(file, ((io.BytesIO(content), table.astype(np.int64)) for _, table, content in unpacked), fps)
    header = json.loads(video.unpack(memoryview(chunk))[0])
    described = {name: header[name] for name in ("height", "width", "codec")} | {"fps": fps, "channels": 3}
    feature["info"] = {f"video.{name}": value for name, value in described.items()} | {"has_audio": False}
    times = {"from_timestamp": first / fps, "to_timestamp": (first + int(export.selection.lengths[position])) / fps}
    return _place(f"videos/{key}", position) | {f"videos/{key}/{name}": value for name, value in times.items()}


def _write_meta(
    export: Export, episodes: list[dict[str, Any]], tasks: list[str], features: dict[str, Any], fps: float
) -> None:
    columns = {name: [row[name] for row in episodes] for name in episodes[0]}
    kinds = {name: pa.uint64() for name, spec in export.specs.items() if spec.dtype == "uint64"}
    columns = {name: values for name, values in columns.items() if any(value is not None for value in values)}
    table = pa.table({name: pa.array(values, kinds.get(name)) for name, values in columns.items()})
    pq.write_table(table, _path(export.out, "meta/episodes/" + DATA_PATH.removeprefix("data/"), 0))
    listed = {"task_index": np.arange(len(tasks)), "task": tasks}
    pq.write_table(pa.table(listed, metadata=_TASKS_AS_INDEX), export.out / "meta/tasks.parquet")
    info = {
        "codebase_version": "v3.0",
        "robot_type": export.selection.facts.get("lerobot", {}).get("robot_type"),
        "fps": fps,
        "total_episodes": len(episodes),
        "total_frames": export.progress.steps,
        "total_tasks": len(tasks),
        "chunks_size": FILES_IN_FOLDER,
        "data_files_size_in_mb": FILE_MB,
        "video_files_size_in_mb": 200,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if any(each["dtype"] == "video" for each in features.values()) else None,
        "features": features,
    }
    (export.out / "meta/info.json").write_text(json.dumps(info, indent=2))


def _stats(export: Export, spec: Spec, feature: dict[str, Any]) -> dict[str, Any] | None:
    """For LeRobot's normalisation. Those of frames are from a sample, in 0..1 and shaped `[C, 1, 1]`."""
    selection, levels = export.selection, list(_QUANTILES.values())
    if feature["dtype"] in ("image", "video"):
        ends = np.cumsum(selection.lengths)
        steps = np.unique(np.linspace(0, ends[-1] - 1, _SAMPLED_FRAMES).astype(np.int64))
        episodes, column = np.searchsorted(ends, steps, "right"), cast(FrameColumn, export.selection.columns[spec.name])
        steps -= (ends - selection.lengths)[episodes]
        frames = (column.run(episode, step, step + 1)[0] for episode, step in zip(episodes, steps, strict=True))
        pictures = map(pixels.to_picture, frames)
        values = np.concatenate([each[::4, ::4].reshape(-1, *each.shape[2:] or [1]) for each in pictures]) / 255
        figures = [values.min(0), values.max(0), values.mean(0), values.std(0), *np.quantile(values, levels, 0)]
        shape, count = [-1, 1, 1], len(steps)
        figures = [np.broadcast_to(each, feature["shape"][2]) for each in figures]
    elif spec.is_image:
        return None
    else:
        found = Stats(selection, spec.name)
        figures = [found.min, found.max, found.mean, found.std, *found.quantile(levels)]
        shape, count = feature["shape"], int(np.max(found.count))
    keys = ("min", "max", "mean", "std", *_QUANTILES)
    return {key: np.reshape(each, shape).tolist() for key, each in zip(keys, figures, strict=True)} | {"count": [count]}
