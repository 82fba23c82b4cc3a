"""LeRobot datasets, v2.0 to v3.0. LeRobot itself is not needed."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore import codecs
from rollstore.formats.imports.columns import entries
from rollstore.formats.imports.files import inside, reading
from rollstore.formats.imports.intake import Encoded, Intake, Part, digest, from_files
from rollstore.formats.imports.lerobot_layout import Layout, dimension_names
from rollstore.schema import names
from rollstore.schema.errors import InputError, ranges
from rollstore.schema.field import BUILTIN
from rollstore.write.catalog import default_axis

_COUNTERS = ("episode_index", "frame_index", "index", "task_index")
_PLACES = re.compile(r"episode_index|length|dataset_(from|to)_index|(data|videos|meta|stats)/.*")


def read(intake: Intake, root: Path) -> None:
    layout = Layout(root)
    chosen = intake.chosen(layout.episodes, root)
    missing = {episode: path for episode in chosen if (path := layout.missing_file(episode))}
    if missing and not intake.skip_bad:
        rest = [episode for episode in chosen if episode not in missing]
        advice = f"--only {ranges(rest, None).replace(' ', '')} takes the rest" if rest else "none is whole"
        raise InputError(
            f"{root} is a partial download: files are missing for {len(missing)} of {len(chosen)} episodes "
            f"({ranges(list(missing))}), such as {next(iter(missing.values())).relative_to(root)}; {advice}"
        )
    intake.note("episode skipped, since its files are missing", len(missing))
    places = {}
    for episode in chosen:  # first, so that wrong metadata is refused before anything is written
        if episode not in missing:
            with intake.record(f"{root}, episode {episode}"), reading("its metadata"):
                places[episode] = layout.locate(episode)[0]
    intake.note("episode has rows but is not listed, so it was left out", intake.share[0] == 0 and layout.unlisted())
    intake.sink.facts |= {"fps": layout.fps, "lerobot": layout.info}
    videos = _Videos(layout)
    for done, episode in enumerate(places):
        with intake.record(f"{root}, episode {episode}"):
            _add(intake, layout, videos, episode)
        intake.tally.report(done + 1, len(places))


class _Videos:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._last: dict[str, tuple[Path, Any]] = {}  # a v3 file holds many episodes

    def frames(self, episode: int, camera: str, count: int) -> Encoded:
        video, layout = codecs.codec("video"), self._layout
        path, first = layout.video_path(episode, camera), layout.first_frame(episode, camera)
        try:
            if self._last.get(camera, (None,))[0] != path:
                with path.open("rb") as file:
                    self._last[camera] = path, video.mp4.listing(file)
            listing = self._last[camera][1]
            shown = np.rint(listing.seconds * layout.fps)
            start = int(np.searchsorted(shown, first))
            if not np.array_equal(shown[start : start + count], np.arange(first, first + count)):
                raise InputError(
                    f"the episode needs frames {first} to {first + count - 1} at {layout.fps:g} fps, "
                    f"but it has {len(shown)} frames in {listing.seconds[-1]:.2f} seconds"
                )
        except InputError as error:
            raise InputError(f"{path.relative_to(layout.root)}: {error}") from None

        def parts() -> Iterator[Part]:
            with reading(path), path.open("rb") as file:
                yield from video.excerpt(file, listing.packets, start, count)

        return Encoded("video", (listing.header["height"], listing.header["width"], 3), parts)


def _name(feature: str, features: Any) -> str:
    if feature == "next.reward" and "reward" not in features:
        return "reward"
    is_taken = feature.lower() in names.RESERVED or feature in BUILTIN or feature == "task"
    return names.clean(f"lerobot.{feature}" if is_taken else feature)


def _values(layout: Layout, column: pa.ChunkedArray, feature: dict[str, Any]) -> Any:
    if pa.types.is_struct(column.type) and feature.get("dtype", "image") == "image":
        pictures = column.to_pylist()
        return from_files([each.get("bytes") or inside(layout.root, each["path"]).read_bytes() for each in pictures])
    values = entries(column)
    if isinstance(values, np.ndarray) and (shape := feature.get("shape")):
        if values[0].size != np.prod(shape):
            raise InputError(f"expected shape {tuple(shape)}, got {values.shape[1:]}")
        return values.reshape(len(values), *([] if shape == [1] else shape))
    return values


def _add(intake: Intake, layout: Layout, videos: _Videos, episode: int) -> None:
    table = layout.table(*layout.locate(episode))
    fields: dict[str, Any] = {}
    with reading("its rows"):
        table = table.sort_by("frame_index") if (np.diff(table["frame_index"].to_numpy()) < 0).any() else table
        if not np.array_equal(table["frame_index"].to_numpy(), np.arange(len(table))):
            raise InputError(f"field 'frame_index' does not count from 0 to {len(table) - 1}")
        tasks = [layout.tasks.get(index) for index in table["task_index"].to_pylist()]
    if None in tasks:
        raise InputError(f"field 'task_index': the metadata has no task {table['task_index'][tasks.index(None)]}")
    for feature in dict.fromkeys([*layout.features, *table.column_names]):
        if feature in _COUNTERS:
            continue
        name, described = _name(feature, layout.features), layout.features.get(feature, {})
        try:
            with reading("its values"):
                if feature in layout.cameras:
                    fields[name] = videos.frames(episode, feature, len(table))
                elif feature not in table.column_names:
                    raise InputError("the data file has no such column")
                else:
                    fields[name] = _values(layout, table[feature], described)
            if isinstance(fields[name], np.ndarray):
                intake.sink.catalog.suggest(name, default_axis(name), dimension_names(described))
        except InputError as error:
            raise InputError(f"field {feature!r}: {error}") from None
    key = f"lerobot:{digest(*fields, *fields.values(), tasks)}:{episode}"
    if intake.has(key):
        return
    done, truncated, success = (
        np.ravel(fields.get(f"next/{name}", False)) for name in ("done", "truncated", "success")
    )
    draft = intake.draft(
        fields | ({"step_task": tasks} if len(set(tasks)) > 1 else {}),
        task=tasks[0],
        terminated=bool(done[-1] and not truncated[-1]),
        truncated=bool(truncated[-1]),
        episode_index=episode,
        source=layout.root.resolve().name,
        source_key=key,
    )
    rest = {name: value for name, value in layout.episodes[episode].items() if not _PLACES.fullmatch(name)}
    if rest.get("tasks") == list(dict.fromkeys(tasks)):
        del rest["tasks"]
    rest = {name: value for name, value in rest.items() if value is not None and not intake.offer(draft, name, value)}
    if "next/success" in fields:
        intake.offer(draft, "success", bool(success.any()))
    for name in rest:
        intake.note(f"episode kept {name!r} in metadata")
    draft.set({}, {"metadata": rest or None})
    intake.add([draft])
