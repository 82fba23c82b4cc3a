"""ALOHA's recordings: a file for each episode."""

import re
from contextlib import ExitStack, suppress
from pathlib import Path

from rollstore.formats.files import in_order, inside
from rollstore.formats.frames import Encoded
from rollstore.formats.hdf5.file import Node, opened
from rollstore.formats.hdf5.groups import Layout, finished, rollout_of
from rollstore.formats.interface import Episode, Records, Request
from rollstore.schema.errors import InputError

NAME = "ALOHA"
SUFFIXES = (".hdf5", ".h5")
_FILE = re.compile(r"episode_(\d{1,18})")


def _is_episode(root: Node) -> bool:
    members = set(root.members())
    is_flat = not members.isdisjoint(("terminals", "timeouts"))
    return {"action", "observations"} <= members and not is_flat and root.child("observations").is_group


def _number(path: Path) -> int | None:
    return int(found[1]) if (found := _FILE.fullmatch(path.stem)) else None


def files_of(folder: Path) -> dict[int, str]:
    """A folder's files by their numbers, if all of its HDF5 files are numbered episodes."""
    paths = in_order(path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)
    found = {number: path.name for path in paths if (number := _number(path)) is not None}
    if len(found) < len(paths):
        return {}
    for name in found.values():
        # A damaged file is a bad record, so the next one decides.
        with suppress(InputError), opened(inside(folder, name)) as root:
            return found if _is_episode(root) else {}
    return found


def recognise(path: Path, root: Node, request: Request) -> Layout | None:
    if not _is_episode(root):
        return None
    numbers = [_number(path) or 0]
    return Layout(NAME, request.records(numbers, path, lambda number: _episode(path, root, number, request)))


def read_folder(folder: Path, request: Request) -> Layout:
    files = files_of(folder)

    def records() -> Records:
        # An episode's arrays are read while it is stored, so its file stays open until the next one is loaded.
        with ExitStack() as stack:

            def load(number: int) -> Episode:
                stack.close()
                path = inside(folder, files[number])
                return _episode(path, stack.enter_context(opened(path)), number, request)

            yield from request.records(files, folder, load)

    return Layout(NAME, records())


def _episode(path: Path, root: Node, number: int, request: Request) -> Episode:
    rollout = rollout_of(root, number, path.absolute().parent.name, request.field_map)
    if any(isinstance(values, Encoded) for values in rollout.columns.values()):
        # The files tell their own lengths. This array does not say which of its rows is which camera's.
        rollout.columns.pop("compress_len", None)
        rollout.unread = [*rollout.unread, "compress_len"]
        rollout.notes.append(
            "episode's pictures are kept as they are encoded, without their padding and 'compress_len'; "
            "ALOHA's recorder encodes them with red and blue swapped"
        )
    for name in ("task", "language_instruction", "instruction", "language_raw"):
        value = rollout.extras.get(name, rollout.columns.get(name))
        if isinstance(text := value[0] if isinstance(value, list) and len(value) == 1 else value, str):
            rollout.extras.pop(name, None)
            rollout.columns.pop(name, None)
            rollout.attributes["task"] = text
            break
    return finished(rollout, request.field_map)
