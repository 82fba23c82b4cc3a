"""Reading LeRobot datasets, v2.0 to v3.0."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.formats.arrow import entries
from rollstore.formats.files import blaming, inside, reading
from rollstore.formats.frames import Encoded, digest, from_files
from rollstore.formats.interface import Candidate, Episode, Record, Records, Request, Source
from rollstore.formats.lerobot import depth
from rollstore.formats.lerobot.lance_layout import LanceMetadata, is_lance
from rollstore.formats.lerobot.metadata import Metadata, dimension_names
from rollstore.formats.lerobot.videos import Videos
from rollstore.formats.mapping import FieldMap
from rollstore.formats.progress import FILES_MISSING
from rollstore.formats.recognition import POINTER_ADVICE, is_pointer
from rollstore.schema import names
from rollstore.schema.errors import InputError, ranges
from rollstore.schema.field import BUILTIN
from rollstore.schema.spelling import argument, either

_COUNTERS = ("episode_index", "frame_index", "index", "task_index")
_ATTRIBUTES = ("task", "success", "terminated", "truncated", "episode_index", "source")
_PLACES = re.compile(r"episode_index|length|dataset_(from|to)_index|(data|videos|meta|stats)/.*")


def detect(path: Path) -> bool:
    return (path / "meta/info.json").is_file()


def read(path: Path, request: Request) -> Source:
    meta = (LanceMetadata if is_lance(path) else Metadata)(path, request.fetch)
    wanted = {name: each for name, each in meta.features.items() if not request.field_map.leaves_out(name)}
    depth.check_units(wanted, request.existing.facts if request.existing else {})
    return Source(_records(meta, request), {"fps": meta.fps, "lerobot": meta.info}, layout=meta.layout)


def _unwanted(meta: Metadata, episodes: Sequence[int], field_map: FieldMap) -> set[str]:
    """The features to leave out. A pattern that finds nothing is refused here, before any video is fetched."""
    if not field_map or not episodes:
        return set()
    features = [*meta.features, *meta.columns(episodes)]
    usual = {feature: _name(feature, meta.features) for feature in features if feature not in _COUNTERS}
    made = {name: name for name in ("step_task", "subtask") if name not in usual}
    plan = field_map.plan(usual | made, [*_COUNTERS, *_ATTRIBUTES, *meta.episodes[episodes[0]]])
    return set(usual).difference(*plan.values())


def _records(meta: Metadata, request: Request) -> Records:
    root, note = meta.root, request.progress.note
    chosen = request.chosen(meta.episodes, root)
    meta.fetch_rows(chosen)
    unwanted = _unwanted(meta, chosen, request.field_map)
    cameras = [camera for camera in meta.cameras if camera not in unwanted]
    meta.fetch_videos(chosen, cameras)
    missing = {episode: path for episode in chosen if (path := meta.missing_file(episode, cameras))}
    pointers = [path for path in missing.values() if is_pointer(path)]
    if missing and not request.skip_bad:
        rest = [episode for episode in chosen if episode not in missing]
        advice = f"{_only(rest)} takes the rest" if rest else "none is whole"
        if not any(meta.missing_file(episode, ()) for episode in missing):
            lacking = [camera for camera in cameras if any(meta.missing_file(each, [camera]) for each in missing)]
            advice += f", and {argument('without', lacking)} takes all without those videos"
        if pointers:
            advice += f". {pointers[0].relative_to(root)} is a Git LFS pointer; {POINTER_ADVICE}"
        raise InputError(
            f"{root} is a partial download: files are missing for {len(missing)} of {len(chosen)} episodes "
            f"({ranges(list(missing))}), such as {next(iter(missing.values())).relative_to(root)}; {advice}"
        )
    note(FILES_MISSING, len(missing))
    note(f"episode has a Git LFS pointer for a file; {POINTER_ADVICE}", len(pointers))
    for name in meta.unread() if request.is_mine(0) else ():
        note(f"{name} was left out")
    located, videos = [], Videos(meta)

    def locate(episode: int) -> list[Episode]:
        with reading("its metadata"):
            meta.locate(episode)
        located.append(episode)
        return []

    # These records hold no episodes. They come first so that wrong metadata is refused before anything is written.
    for episode in chosen:
        if episode not in missing:
            yield Record(f"{root}, episode {episode}", partial(locate, episode), 0)
    if request.is_mine(0):
        note("episode has rows but is not listed, so it was left out", meta.unlisted(fetch=request.only is None))
    for done, episode in enumerate(located, 1):
        load = partial(_episode, meta, videos, episode, unwanted)
        yield Record(f"{root}, episode {episode}", load, done / len(located))


def _name(feature: str, features: Any) -> str:
    if feature == "next.reward" and "reward" not in features:
        return "reward"
    is_taken = feature.lower() in names.RESERVED or feature in BUILTIN or feature == "task"
    return names.clean(f"lerobot.{feature}" if is_taken else feature)


def _pictures(meta: Metadata, feature: str, column: pa.ChunkedArray, notes: list[str]) -> tuple[Encoded, Encoded]:
    """The frames to store, and the files that the episode's key is made of."""
    cells = column.to_pylist()
    meta.fetch(meta.root / each["path"] for each in cells if not each.get("bytes"))
    files = [each.get("bytes") or inside(meta.root, each["path"]).read_bytes() for each in cells]
    if deep := depth.from_pictures(feature, files):
        return deep, Encoded("encoded", deep.shape, lambda: ((file, 1, 0, 1) for file in files))
    if files[0].startswith(b"\x89PNG") and files[0][24:25] == b"\x10":
        notes.append(f"episode's colour pictures {feature!r} have 16 bits a channel, and are read with 8")
    frames = from_files(files)
    return frames, frames


def _values(column: pa.ChunkedArray, feature: dict[str, Any]) -> Any:
    values = entries(column)
    if isinstance(values, np.ndarray) and (shape := feature.get("shape")):
        if values[0].size != np.prod(shape):
            raise InputError(f"expected shape {tuple(shape)}, got {values.shape[1:]}")
        return values.reshape(len(values), *([] if shape == [1] else shape))
    return values


def _rows(meta: Metadata, episode: int, notes: list[str]) -> pa.Table:
    table = meta.table(*meta.locate(episode))
    if "frame_index" not in table.column_names:
        notes.append("episode has no 'frame_index', so its rows were taken in order")
        return table
    table = table.sort_by("frame_index") if (np.diff(table["frame_index"].to_numpy()) < 0).any() else table
    if not np.array_equal(table["frame_index"].to_numpy(), np.arange(len(table))):
        raise InputError(f"field 'frame_index' does not count from 0 to {len(table) - 1}")
    return table


def _tasks(meta: Metadata, episode: int, table: pa.Table, notes: list[str]) -> Sequence[str | None]:
    """Each row's task."""
    if "task_index" in table.column_names:
        tasks = [meta.tasks.get(index) for index in table["task_index"].to_pylist()]
        if None in tasks:
            unknown = table["task_index"][tasks.index(None)]
            raise InputError(f"field 'task_index': the metadata has no task {unknown} in meta/tasks")
        return tasks
    if "task" in table.column_names and all(isinstance(task, str) for task in table["task"].to_pylist()):
        return table["task"].to_pylist()
    listed = meta.episodes[episode].get("tasks") or list(meta.tasks.values()) or [None]
    listed = [listed] if isinstance(listed, str) else list(dict.fromkeys(listed))
    if len(listed) > 1:
        raise InputError(f"its rows have no column 'task_index' to tell which of {len(listed)} tasks each one has")
    notes.append(f"episode has no 'task_index', so it got {'the one task that is listed' if listed[0] else 'no task'}")
    return listed * len(table)


def _subtasks(meta: Metadata, table: pa.Table, notes: list[str]) -> list[str]:
    subtasks = [meta.subtasks.get(index) for index in np.ravel(entries(table["subtask_index"])).tolist()]
    if None in subtasks:
        notes.append("episode has a 'subtask_index' that is not listed, so 'subtask' is empty there")
    return [subtask or "" for subtask in subtasks]


def _times(meta: Metadata, table: pa.Table) -> np.ndarray:
    if "timestamp" not in table.column_names:
        return np.arange(len(table)) / meta.fps
    times = np.ravel(entries(table["timestamp"]))
    return (
        times.astype(np.float64)
        if times.dtype.kind in "iuf" and len(times) == len(table)
        else np.full(len(table), np.nan)
    )


def _episode(meta: Metadata, videos: Videos, episode: int, unwanted: Collection[str]) -> list[Episode]:
    fields: dict[str, Any] = {}
    keyed: dict[str, Any] = {}  # What the key is made of must stay as it is, or an import would double episodes.
    labels: dict[str, Sequence[str] | None] = {}
    source_names: dict[str, str] = {}
    notes: list[str] = []
    with reading("its rows"):
        table = _rows(meta, episode, notes)
        tasks = _tasks(meta, episode, table, notes)
    for feature in dict.fromkeys([*meta.features, *table.column_names]):
        if feature in _COUNTERS:
            continue
        name, described = _name(feature, meta.features), meta.features.get(feature, {})
        is_struct = feature in table.column_names and pa.types.is_struct(table[feature].type)
        is_picture = is_struct and described.get("dtype", "image") == "image"
        source_names[name] = feature
        with blaming(f"field {feature!r}"), reading("its values"):
            if feature in unwanted:
                # Frames are not read. Any other column still counts for the key and the ends, if it is sound.
                if feature in table.column_names and feature not in meta.cameras and not is_picture:
                    with suppress(InputError):
                        fields[name] = keyed[name] = _values(table[feature], described)
            elif feature in meta.cameras:
                fields[name], keyed[name], remarks = videos.footage(episode, feature, _times(meta, table))
                notes += remarks
            elif is_picture:
                fields[name], keyed[name] = _pictures(meta, feature, table[feature], notes)
            elif feature in table.column_names:
                fields[name] = keyed[name] = _values(table[feature], described)
                if isinstance(fields[name], np.ndarray):
                    labels[name] = dimension_names(described)
            elif feature in meta.sounds:
                notes.append(f"episode's audio {feature!r} was left out")
            else:
                raise InputError(
                    f"the data file has no such column, and its dtype is {described['dtype']!r}, not 'video'"
                )
    key = f"lerobot:{digest(*keyed, *keyed.values(), tasks)}:{episode}"
    if len(set(tasks)) > 1:
        fields["step_task"] = tasks
    if meta.subtasks and "subtask_index" in table.column_names and "subtask" not in fields:
        fields["subtask"] = _subtasks(meta, table, notes)
    done, truncated = (np.ravel(fields.get(name, False))[-1] for name in ("next/done", "next/truncated"))
    ends = {"terminated": bool(done and not truncated), "truncated": bool(truncated)}
    origin = {"episode_index": episode, "source": meta.root.resolve().name, "source_key": key}
    attributes = {"task": tasks[0], **ends, **origin}
    row = meta.episodes[episode]
    extras = {name: value for name, value in row.items() if value is not None and not _PLACES.fullmatch(name)}
    if extras.get("tasks") == list(dict.fromkeys(tasks)):
        del extras["tasks"]
    candidates = [Candidate(name, value, replaces=name) for name, value in extras.items()]
    if "next/success" in fields:
        candidates.append(Candidate("success", bool(np.any(fields["next/success"]))))
    return [
        Episode(fields, attributes, extras, candidates, dimension_names=labels, notes=notes, source_names=source_names)
    ]


def _only(episodes: list[int]) -> str:
    """The argument that imports just these, ready to be pasted."""
    runs = ranges(episodes, None)
    listed = re.sub(r"(\d+)-(\d+)", lambda run: f"*range({run[1]}, {int(run[2]) + 1})", runs)
    return either(f"only=[{listed}]", f"--only {runs.replace(' ', '')}")
