"""Second copies of the small files that say what a store holds: manifests, lists of deleted rows, and tags.

Rows have checksums and these files have none. A copy is made once its original is durable, so it shows what was
acknowledged, tells whether the original is still as it was, and lets a repair put it back. A copy begins with a
CRC-32 of the original's name and content, since it is not synced; one that fails it is ignored.
"""

import zlib
from contextlib import suppress

from rollstore.schema.errors import StorageError
from rollstore.storage.backends.base import HOME, Backend

COPIES, TAGS = f"{HOME}/copies", f"{HOME}/tags.json"


def place_of(name: str) -> str:
    """Where a file's copy lies. It is named so that no tool takes the folder for a Lance table."""
    return f"{COPIES}/{name.removeprefix(f'{HOME}/').replace('.lance/_', '/', 1)}"


def _sealed(name: str, content: bytes) -> bytes:
    return zlib.crc32(name.encode() + content).to_bytes(4, "little") + content


def write(folder: Backend, name: str, content: bytes) -> None:
    """Make or replace the copy of a file that changes, durably."""
    folder.write(place_of(name), _sealed(name, content))


def make(folder: Backend, name: str) -> None:
    """The original is committed by now, so a failure only leaves it without a copy."""
    with suppress(OSError):
        if (content := folder.read(name)) is not None:
            folder.put(place_of(name), _sealed(name, content))


def read(folder: Backend, name: str) -> bytes | None:
    content = folder.read(place_of(name)) or b""
    return content[4:] if len(content) > 4 and _sealed(name, content[4:]) == content else None


def problem(folder: Backend, name: str) -> str | None:
    """What is wrong with a file that should be there and equal its copy, if it has one."""
    return _difference(folder, name, read(folder, name))


def _difference(folder: Backend, name: str, copy: bytes | None) -> str | None:
    if copy is None or (content := folder.read(name)) == copy:
        return None
    return f"{name} {'is missing' if content is None else 'has changed since it was written'}"


def check(folder: Backend, name: str) -> bool:
    """Raise if a file differs from its copy. False if it has none."""
    if found := _difference(folder, name, copy := read(folder, name)):
        raise damaged(folder, found)
    return copy is not None


def damaged(folder: Backend, problem: str) -> StorageError:
    return StorageError(f"{folder.uri} is damaged, so run `rollstore verify`: {problem}")
