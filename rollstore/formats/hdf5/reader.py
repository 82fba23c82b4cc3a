"""Telling an HDF5 file's layout from the keys inside it."""

import re
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from rollstore.formats.files import blaming
from rollstore.formats.hdf5 import aloha, d4rl, maniskill, robomimic
from rollstore.formats.hdf5.file import Node, guarded, opened, unpacked
from rollstore.formats.hdf5.groups import Layout, left_out, numbered_records
from rollstore.formats.interface import Records, Request, Source
from rollstore.formats.rollout import usual_name
from rollstore.schema.errors import InputError
from rollstore.schema.spelling import argument

SUFFIXES = aloha.SUFFIXES


def detect(path: Path) -> bool:
    if path.is_dir():
        return bool(aloha.files_of(path))
    if path.name == "main_data.hdf5":  # Minari's reader takes it.
        return False
    with guarded(path), path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(4) == b"\x89HDF"


def read(path: Path, request: Request) -> Source:
    with ExitStack() as stack:
        try:
            root = None if path.is_dir() else stack.enter_context(opened(path))
        except InputError as error:
            if not request.skip_bad:
                raise
            return Source(request.bad(path, error), layout="HDF5")
        with blaming(path):
            layout = _with_episodes(path, root, request) if root else aloha.read_folder(path, request)
            if layout and request.field_map.role("episode"):
                asked = argument("map", {"episode": request.field_map.role("episode")})
                raise InputError(f"{asked} does not apply: a {layout.name} source has its own episodes")
            if layout is None:
                assert root
                layout = d4rl.read(path, root, request)
        return Source(_records(layout, stack.pop_all(), request), layout.facts, layout=f"{layout.name} (HDF5)")


def _records(layout: Layout, file: ExitStack, request: Request) -> Records:
    with file:
        for note in layout.notes:
            request.progress.note(note, request.is_mine(0))
        yield from layout.records


def _with_episodes(path: Path, root: Node, request: Request) -> Layout | None:
    layouts = (robomimic.recognise, maniskill.recognise, aloha.recognise, _numbered_groups)
    return next(filter(None, (recognise(path, root, request) for recognise in layouts)), None)


def _numbered_groups(path: Path, root: Node, request: Request) -> Layout | None:
    """Any other file that has a group for each episode, such as `episode_0` or `data/0`."""
    if "action" in map(usual_name, root.members()):
        return None
    parent = root.child("data") if "data" in root.members() else root
    prefixes = Counter(found[1] for key in parent.members() if (found := re.fullmatch(r"(\D*)\d+", key)))
    keys = parent.numbered(prefixes.most_common(1)[0][0]) if prefixes else {}
    if 2 * len(keys) < len(parent.members()) or not keys or not parent.child(keys[min(keys)]).is_group:
        return None
    notes = left_out(parent, list(keys.values())) + (left_out(root, ["data"]) if parent is not root else [])
    notes.append(f"source's groups such as {keys[min(keys)]!r} are taken for its episodes")
    described = {name: unpacked(value) for name, value in (root.attributes() | parent.attributes()).items()}
    records = numbered_records(path, parent, keys, request, lambda *_: None)
    return Layout("a group for each episode", records, {"hdf5": described} if described else {}, notes)
