"""Finding an RLDS dataset's shards, and numbering the episodes in them."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rollstore.formats.files import confined, in_order, inside, read_json, reading
from rollstore.formats.frames import digest
from rollstore.formats.interface import Episode, Record, Records, Request, Source
from rollstore.formats.progress import FILES_MISSING
from rollstore.formats.recognition import POINTER_ADVICE, is_pointer
from rollstore.formats.rlds import tfrecord
from rollstore.formats.rlds.features import read_features
from rollstore.formats.rlds.steps import STEPS, Layout
from rollstore.schema.errors import InputError, ranges, require
from rollstore.schema.spelling import argument

FEATURES, INFO = "features.json", "dataset_info.json"
MAX_EPISODES = 50_000_000
_SHARD = re.compile(r"(?P<name>.+)-(?P<split>[^-]+)\.tfrecord-(?P<number>\d{5,6})-of-(?P<total>\d{5,6})")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


class _Shard(NamedTuple):
    """episodes: their numbers, which run on through all splits."""

    file: str
    split: str
    episodes: range


def _versions(path: Path) -> list[Path]:
    """The folders that a path may stand for, the newest last."""
    if not path.is_dir():
        return [path.parent] if _SHARD.fullmatch(path.name) else []
    folders = [path, *in_order(each for each in path.glob("*.*.*") if _VERSION.fullmatch(each.name))]
    return [each for each in folders if (each / FEATURES).is_file() or any(each.glob("*.tfrecord-*-of-*"))]


def detect(path: Path) -> bool:
    if not (versions := _versions(path)):
        return False
    if not (versions[-1] / FEATURES).is_file():
        raise InputError(f"{versions[-1]} lacks {FEATURES}, which alone says what its TFRecord files hold")
    require("google_crc32c", "rlds")
    return True


def read(path: Path, request: Request) -> Source:
    *older, folder = _versions(path)
    if older:
        inside(path, folder.name)
    features = read_features(inside(folder, FEATURES))
    if not any(key.startswith(STEPS) and feature.lengths for key, feature in features.items()):
        raise InputError(f"{folder} is a TFDS dataset without 'steps', so not RLDS (it has {', '.join(features)})")
    info = read_json(inside(folder, INFO)) if (folder / INFO).exists() else {}
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise InputError(f"{folder} is stored as {info['fileFormat']}, and only TFRecord files are read")
    with reading(folder / INFO):
        shards = _shards(folder, info)
    if not path.is_dir():
        shards = [shard for shard in shards if shard.file == path.name]
    if not shards:
        raise InputError(f"{path} is not listed in {INFO}" if path.is_file() else f"{folder} has no TFRecord files")
    layout = Layout(features, request.field_map)
    for note in (*layout.notes, *(f"version {each.name} was left out, as {folder.name} is newer" for each in older)):
        request.progress.note(note, request.is_mine(0))
    facts = {key: info[key] for key in ("name", "version", "description", "citation") if key in info}
    return Source(_records(folder, shards, layout, request), {"rlds": facts}, layout.specs(), layout="RLDS")


def _shards(folder: Path, info: dict[str, Any]) -> list[_Shard]:
    shards, first = [], 0
    for file, split, count in _listed(info) if info.get("splits") else _found(folder):
        if count < 0 or first + count > MAX_EPISODES:
            raise InputError(
                f"{folder / INFO} lists {count:,} episodes in {file}; the limit is {MAX_EPISODES:,} in all"
            )
        shards.append(_Shard(file, split, range(first, first := first + count)))
    return shards


def _listed(info: dict[str, Any]) -> Iterator[tuple[str, str, int]]:
    for split in info["splits"]:
        counts = split.get("shardLengths", ())
        for number, count in enumerate(counts):
            file = split.get("filepathTemplate") or "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
            parts = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
            parts |= {"SHARD_INDEX": f"{number:05}", "NUM_SHARDS": f"{len(counts):05}"}
            for name, value in (parts | {"SHARD_X_OF_Y": f"{number:05}-of-{len(counts):05}"}).items():
                file = file.replace(f"{{{name}}}", value)
            yield file, split["name"], int(count)


def _found(folder: Path) -> Iterator[tuple[str, str, int]]:
    """Without a list, the shards' names say how many there should be. A missing one has no episodes."""
    matches = filter(None, (_SHARD.fullmatch(path.name) for path in folder.iterdir()))
    for name, split, total in sorted({match.group("name", "split", "total") for match in matches}):
        for file in (f"{name}-{split}.tfrecord-{number:05}-of-{total}" for number in range(int(total))):
            yield file, split, len(tfrecord.frames(inside(folder, file))[0]) if (folder / file).exists() else 0


def _present(folder: Path, shards: list[_Shard], request: Request) -> list[_Shard]:
    """Those that are wanted and there."""
    if (only := request.only) is not None:
        request.asked_for((number for shard in shards for number in shard.episodes), folder)
        shards = [shard for shard in shards if any(number in only for number in shard.episodes)]
    with reading(folder):
        paths = {shard: confined(folder, shard.file) for shard in shards}
        missing = {shard for shard, path in paths.items() if not path.is_file() or is_pointer(path)}
    present = [shard for shard in shards if shard not in missing]
    if missing and not request.skip_bad:
        first = min(missing).file
        cause = f", a Git LFS pointer; {POINTER_ADVICE}" if (folder / first).is_file() else ""
        rest = ranges([number for shard in present for number in shard.episodes], 3)
        advice = f"; {argument('skip_bad', True)} takes the others, with episodes {rest}" if present else ""
        raise InputError(f"{folder} lacks {len(missing):,} of {len(shards):,} shards, such as {first}{cause}{advice}")
    if request.is_mine(0):
        request.progress.note("shard is missing", len(missing))
        request.progress.note(FILES_MISSING, sum(len(_wanted(shard, request)) for shard in missing))
    return present


def _wanted(shard: _Shard, request: Request) -> list[int]:
    return [number for number in shard.episodes if request.only is None or number in request.only]


def _records(folder: Path, shards: list[_Shard], layout: Layout, request: Request) -> Records:
    shards = _present(folder, shards, request)
    for at, shard in enumerate(shards):
        path, expected = inside(folder, shard.file), len(shard.episodes)
        frames, damage = tfrecord.frames(path)
        name = match["name"] if (match := _SHARD.fullmatch(path.name)) else folder.resolve().parent.name
        for number in filter(request.is_mine, _wanted(shard, request)):
            position, place = number - shard.episodes.start, f"{path}, episode {number}"
            done = (at + (position + 1) / expected) / len(shards)
            if position >= len(frames):
                yield Record(place, partial(_refuse, damage or f"the file ends after {len(frames):,} records"), done)
                continue
            # The checksum stands for the content, so a stored episode is passed over without being read.
            frame = frames[position]
            key = f"rlds:{digest(path.name, position, frame.size, frame.checksum)}"
            attributes = {"source": name, "split": shard.split, "episode_index": number}
            yield Record(place, partial(_load, path, frame, layout, key, attributes), done, key)
        has_more = len(frames) > expected or (damage and len(frames) == expected)
        if has_more and request.only is None and request.is_mine(0):
            cause = damage or f"it has {len(frames):,} records, and {INFO} lists {expected:,}"
            yield Record(f"{path}, after {expected:,} records", partial(_refuse, cause), (at + 1) / len(shards))


def _refuse(cause: str) -> list[Episode]:
    raise InputError(cause)


def _load(path: Path, frame: tfrecord.Frame, layout: Layout, key: str, attributes: dict[str, Any]) -> list[Episode]:
    with reading("the episode"):
        return [layout.episode(tfrecord.example(path, frame), key, attributes)]
