"""What repairs have set aside: a folder for each, with the files that it took rows from and how to undo it."""

import json
import time
from collections import defaultdict
from typing import NamedTuple

from rollstore.schema.errors import StorageError
from rollstore.storage.backends.base import HOME, Backend

DAMAGED = f"{HOME}/damaged"


class Removal(NamedTuple):
    """What a repair took out of one version of a table: rows by address, and whole fragments.

    spared: the ids of the chunks or annotations that were left without an episode, which compaction must keep.
    """

    version: int
    rows: list[int]
    fragments: list[int]
    spared: list[int]


def new_folder() -> str:
    return f"{DAMAGED}/{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{time.time_ns() % 10**9:09d}"


def record(folder: Backend, home: str, removals: dict[str, Removal]) -> None:
    """Call with the commit lock held."""
    described = {name: removal._asdict() for name, removal in removals.items()}
    folder.write(f"{home}/undo.json", json.dumps(described).encode())


def repairs(folder: Backend) -> dict[str, dict[str, Removal]]:
    """The repairs that have not been undone, oldest first: each one's folder, and its removals by table."""
    found = {}
    for home in (f"{DAMAGED}/{name}" for name in folder.names(DAMAGED)):
        if (content := folder.read(f"{home}/undo.json")) is not None:
            try:
                found[home] = {name: Removal(**removal) for name, removal in json.loads(content).items()}
            except (ValueError, TypeError, AttributeError):
                raise StorageError(
                    f"{folder.path(home)}/undo.json cannot be read; removing it gives up its undo"
                ) from None
    return found


def spared(folder: Backend) -> dict[str, list[int]]:
    ids = defaultdict[str, list[int]](list)
    for removals in repairs(folder).values():
        for name, removal in removals.items():
            ids[name] += removal.spared
    return ids
