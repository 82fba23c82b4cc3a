"""Finding the bags of a path. Each is an episode."""

import hashlib
import itertools
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rollstore.formats.bags.containers import MCAP, ROS1, SQLITE, ZSTD, Contents
from rollstore.formats.bags.episode import assemble, prefix
from rollstore.formats.bags.topics import Topics
from rollstore.formats.files import confined, in_order, inside, reading
from rollstore.formats.frames import digest
from rollstore.formats.interface import Episode, Record, Records, Request, Source
from rollstore.formats.recognition import refuse_pointer
from rollstore.formats.rollout import Rollout
from rollstore.schema.errors import InputError, require

SUFFIXES = ".mcap", ".bag", ".db3"
_METADATA, _ROOT_KEY = "metadata.yaml", "rosbag2_bagfile_information"
_MAX_METADATA = 16 << 20


def _head(path: Path, size: int) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(size)


def _layout(path: Path) -> str | None:
    """That of one bag."""
    if path.is_dir():
        is_bag = (path / _METADATA).is_file() and _ROOT_KEY.encode() in _head(path / _METADATA, 4096)
        return "rosbag2" if is_bag else None
    head = _head(path, len(SQLITE)) if path.is_file() else b""
    if head.startswith((MCAP, ROS1)):
        return "MCAP" if head.startswith(MCAP) else "ROS 1 bag"
    if head.startswith(ZSTD) and path.name.endswith((".db3.zstd", ".mcap.zstd")):
        return "rosbag2"
    return {".mcap": "MCAP", ".bag": "ROS 1 bag", ".db3": "rosbag2"}.get(path.suffix.lower()) if head else None


def _bags(path: Path) -> list[Path]:
    """In a folder, files go by their suffix, so that a folder of something else costs little."""
    if _layout(path):
        return [path]
    listed = path.glob("[!.]*") if path.is_dir() else ()
    named = (each for each in listed if each.name.lower().removesuffix(".zstd").endswith(SUFFIXES) or each.is_dir())
    return in_order(filter(_layout, named))


def detect(path: Path) -> bool:
    return bool(_bags(path))


def read(path: Path, request: Request) -> Source:
    bags = _bags(path)
    if bags != [path]:
        bags = [confined(path, bag.name) for bag in bags]
        for other in in_order(set(path.glob("[!.]*")).difference(bags)) if request.is_mine(0) else ():
            request.progress.note(f"{other.name} is no bag, and was left out")
    return Source(_records(path, bags, request), layout=", ".join(sorted({str(_layout(bag)) for bag in bags})))


def _records(source: Path, bags: list[Path], request: Request) -> Records:
    chosen = request.chosen(range(len(bags)), source)
    for done, number in enumerate(chosen, 1):
        with ExitStack() as files:  # The columns' temporary files last until the episode is stored.
            try:
                key = _key(_parts(bags[number])[0])
            except InputError:
                key = None  # Loading says what is wrong, as a bad record.
            load = partial(_load, bags[number], number, key, request, files)
            yield Record(str(bags[number]), load, done / len(chosen), key)


def _parts(bag: Path) -> tuple[list[Path], dict[str, Any]]:
    """A bag's files, and what rosbag2 says about them."""
    if not bag.is_dir():
        refuse_pointer(bag)
        return [bag], {}
    yaml, path = require("yaml", "ros"), inside(bag, _METADATA)
    if path.stat().st_size > _MAX_METADATA:
        raise InputError(f"{_METADATA} is over the limit of {_MAX_METADATA:,} bytes")
    with reading(_METADATA):
        try:
            about = yaml.load(path.read_bytes(), yaml.BaseLoader)[_ROOT_KEY]  # This loader makes only text.
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"cannot read {_METADATA}: {error}") from None
        # Early releases put the folder's name of that time in front.
        paths = [inside(bag, re.split(r"[/\\]", name)[-1]) for name in about["relative_file_paths"]]
    if absent := [each.name for each in paths if not each.is_file()]:
        raise InputError(f"{_METADATA} lists {', '.join(absent)}, which the folder does not have")
    return list(dict.fromkeys(paths)), about


def _key(paths: list[Path]) -> str:
    """It does not depend on what is left out. A database's log counts, since it may hold all the messages."""
    found = []
    for path in paths:
        log = path.with_name(f"{path.name}-wal")
        for each in (path, log) if log.is_file() and log.stat().st_size else (path,):
            with reading(each.name), each.open("rb") as file:
                found.append(hashlib.file_digest(file, "sha256").digest())
    return f"bag:{digest(*found)}"


def _load(bag: Path, number: int, key: str | None, request: Request, files: ExitStack) -> list[Episode]:
    (paths, about), field_map = _parts(bag), request.field_map
    contents = Contents(has_compressed_messages=str(about.get("compression_mode")).lower() == "message")
    found = itertools.chain.from_iterable(map(contents.messages, paths))
    topics = Topics(found, lambda topic: field_map.leaves_out(topic, prefix(topic)), files)
    notes = sorted(topics.notes) + [f"episode's attachment {name!r} was left out" for name in contents.attachments]
    if empty := in_order(contents.topics - topics.unread - topics.read.keys()):
        notes.append(f"episode has no messages on {', '.join(empty)}")
    if bag.is_dir() and (unlisted := [each.name for each in bag.iterdir() if _is_unlisted(each, paths)]):
        notes.append(f"episode's {_METADATA} does not list {', '.join(in_order(unlisted))}, which was left out")
    custom = about.get("custom_data")
    extras = {name: text for name, text in custom.items() if isinstance(text, str)} if isinstance(custom, dict) else {}
    extras |= {name: value for name, value in contents.metadata.items() if name != "rosbag2"}  # a copy of the YAML
    attributes = {"source": bag.resolve().name, "episode_index": number, "start_time_ns": topics.zero}
    unread = [*contents.topics, *map(prefix, contents.topics)]
    rollout = Rollout("bag", number, {}, attributes=attributes, extras=extras, notes=notes, unread=unread)
    rollout.key = key or _key(paths)
    return [assemble(topics, rollout, field_map, request.known_specs())]


def _is_unlisted(path: Path, listed: list[Path]) -> bool:
    return path.suffix in SUFFIXES and not any(each.name.startswith(path.name) for each in listed)
