"""Reading LeRobot datasets, v2.0 to v3.0."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore import codecs
from rollstore.formats.arrow import entries
from rollstore.formats.files import blaming, inside, reading
from rollstore.formats.frames import Encoded, Part, digest, from_files
from rollstore.formats.interface import Candidate, Episode, Record, Records, Request, Source
from rollstore.formats.lerobot.metadata import Metadata, dimension_names
from rollstore.schema import names
from rollstore.schema.errors import InputError, ranges
from rollstore.schema.field import BUILTIN

_COUNTERS = ("episode_index", "frame_index", "index", "task_index")
_PLACES = re.compile(r"episode_index|length|dataset_(from|to)_index|(data|videos|meta|stats)/.*")


def detect(path: Path) -> bool:
    return (path / "meta/info.json").is_file()


def read(path: Path, request: Request) -> Source:
    meta = Metadata(path)
    return Source(_records(meta, request), {"fps": meta.fps, "lerobot": meta.info})


def _records(meta: Metadata, request: Request) -> Records:
    root, note = meta.root, request.progress.note
    chosen = request.chosen(meta.episodes, root)
    missing = {episode: path for episode in chosen if (path := meta.missing_file(episode))}
    if missing and not request.skip_bad:
        rest = [episode for episode in chosen if episode not in missing]
        advice = f"--only {ranges(rest, None).replace(' ', '')} takes the rest" if rest else "none is whole"
        raise InputError(
            f"{root} is a partial download: files are missing for {len(missing)} of {len(chosen)} episodes "
            f"({ranges(list(missing))}), such as {next(iter(missing.values())).relative_to(root)}; {advice}"
        )
    note("episode skipped, since its files are missing", len(missing))
    located, videos = [], _Videos(meta)

    def locate(episode: int) -> list[Episode]:
        with reading("its metadata"):
            meta.locate(episode)
        located.append(episode)
        return []

    # These records hold no episodes. They come first so that wrong metadata is refused before anything is written.
    for episode in chosen:
        if episode not in missing:
            yield Record(f"{root}, episode {episode}", partial(locate, episode), 0)
    note("episode has rows but is not listed, so it was left out", request.is_mine(0) and meta.unlisted())
    for done, episode in enumerate(located, 1):
        yield Record(f"{root}, episode {episode}", partial(_episode, meta, videos, episode), done / len(located))


class _Videos:
    def __init__(self, meta: Metadata) -> None:
        self._meta = meta
        self._last: dict[str, tuple[Path, Any]] = {}  # a v3 file holds many episodes

    def frames(self, episode: int, camera: str, count: int) -> Encoded:
        video, meta = codecs.codec("video"), self._meta
        path, first = meta.video_path(episode, camera), meta.first_frame(episode, camera)
        with blaming(path.relative_to(meta.root)):
            if self._last.get(camera, (None,))[0] != path:
                with path.open("rb") as file:
                    self._last[camera] = path, video.mp4.listing(file)
            listing = self._last[camera][1]
            shown = np.rint(listing.seconds * meta.fps)
            start = int(np.searchsorted(shown, first))
            if not np.array_equal(shown[start : start + count], np.arange(first, first + count)):
                raise InputError(
                    f"the episode needs frames {first} to {first + count - 1} at {meta.fps:g} fps, "
                    f"but it has {len(shown)} frames in {listing.seconds[-1]:.2f} seconds"
                )

        def parts() -> Iterator[Part]:
            with reading(path), path.open("rb") as file:
                yield from video.excerpt(file, listing.packets, start, count)

        return Encoded("video", (listing.header["height"], listing.header["width"], 3), parts)


def _name(feature: str, features: Any) -> str:
    if feature == "next.reward" and "reward" not in features:
        return "reward"
    is_taken = feature.lower() in names.RESERVED or feature in BUILTIN or feature == "task"
    return names.clean(f"lerobot.{feature}" if is_taken else feature)


def _values(meta: Metadata, column: pa.ChunkedArray, feature: dict[str, Any]) -> Any:
    if pa.types.is_struct(column.type) and feature.get("dtype", "image") == "image":
        pictures = column.to_pylist()
        return from_files([each.get("bytes") or inside(meta.root, each["path"]).read_bytes() for each in pictures])
    values = entries(column)
    if isinstance(values, np.ndarray) and (shape := feature.get("shape")):
        if values[0].size != np.prod(shape):
            raise InputError(f"expected shape {tuple(shape)}, got {values.shape[1:]}")
        return values.reshape(len(values), *([] if shape == [1] else shape))
    return values


def _episode(meta: Metadata, videos: _Videos, episode: int) -> list[Episode]:
    table = meta.table(*meta.locate(episode))
    fields: dict[str, Any] = {}
    labels: dict[str, Sequence[str] | None] = {}
    with reading("its rows"):
        table = table.sort_by("frame_index") if (np.diff(table["frame_index"].to_numpy()) < 0).any() else table
        if not np.array_equal(table["frame_index"].to_numpy(), np.arange(len(table))):
            raise InputError(f"field 'frame_index' does not count from 0 to {len(table) - 1}")
        tasks = [meta.tasks.get(index) for index in table["task_index"].to_pylist()]
    if None in tasks:
        raise InputError(f"field 'task_index': the metadata has no task {table['task_index'][tasks.index(None)]}")
    for feature in dict.fromkeys([*meta.features, *table.column_names]):
        if feature in _COUNTERS:
            continue
        name, described = _name(feature, meta.features), meta.features.get(feature, {})
        with blaming(f"field {feature!r}"):
            with reading("its values"):
                if feature in meta.cameras:
                    fields[name] = videos.frames(episode, feature, len(table))
                elif feature not in table.column_names:
                    raise InputError("the data file has no such column")
                else:
                    fields[name] = _values(meta, table[feature], described)
            if isinstance(fields[name], np.ndarray):
                labels[name] = dimension_names(described)
    key = f"lerobot:{digest(*fields, *fields.values(), tasks)}:{episode}"
    if len(set(tasks)) > 1:
        fields["step_task"] = tasks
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
    return [Episode(fields, attributes, extras, candidates, dimension_names=labels)]
