"""A replay buffer: flat arrays in `data`, which `meta/episode_ends` cuts into episodes."""

import zipfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.formats.archive import first_name
from rollstore.formats.files import blaming
from rollstore.formats.frames import digest
from rollstore.formats.interface import Episode, Records, Request, Source
from rollstore.formats.rollout import Rollout, observed_names, to_episode
from rollstore.formats.rows import BLOCK_BYTES, Rows
from rollstore.formats.zarr.arrays import Array, arrays_of, as_bytes
from rollstore.formats.zarr.cameras import Cameras
from rollstore.formats.zarr.tree import ROOTS, Tree
from rollstore.schema.errors import InputError
from rollstore.schema.field import RAW, Spec
from rollstore.schema.spelling import argument

EPISODE_ENDS = "meta/episode_ends"
_FACT_VALUES = 1000


def detect(path: Path) -> bool:
    if first_name(path) is None:
        return any((path / name).is_file() for name in ROOTS)
    with suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        return any(name.rpartition("/")[2] in ROOTS for name in archive.namelist())
    return path.name.endswith(".zarr.zip")  # Reading it will say what is wrong.


def read(path: Path, request: Request) -> Source:
    with blaming(path), ExitStack() as stack:
        tree = stack.enter_context(closing(Tree(path)))
        buffer = _Buffer(tree, request)
        stack.pop_all()

    def records() -> Records:
        with closing(tree):
            yield from request.records(range(len(buffer.lengths)), path, buffer.episode)

    layout = "UMI" if "data/robot0_eef_pos" in tree.described and "data/action" not in tree.described else None
    facts = {"zarr": buffer.facts} if buffer.facts else {}
    return Source(records(), facts, buffer.clocks, layout=f"{layout or 'Diffusion Policy'} (zarr)")


class _Buffer:
    def __init__(self, tree: Tree, request: Request) -> None:
        self._source, self._map = tree.path.absolute().name, request.field_map
        self._note: Callable[[str], None] = lambda text: request.progress.note(text, request.is_mine(0))
        arrays = arrays_of(tree)
        data = {name.removeprefix("data/"): each for name, each in arrays.items() if name.startswith("data/")}
        if EPISODE_ENDS not in arrays or not data:
            raise InputError(
                f"a zarr store is read as a replay buffer, with arrays in data/ and {EPISODE_ENDS}, "
                f"and this one has {', '.join(arrays) or 'no arrays':.400}"
            )
        self._edges = _edges(arrays.pop(EPISODE_ENDS).rows())
        self.lengths = np.diff(self._edges).tolist()
        self._names = observed_names(data, ("timestamp", "stage"))
        self._unread = [each for name in data for each in (name, self._names[name])]
        self._arrays: dict[str, tuple[Array, Rows]] = {}
        self._columns: dict[str, Rows] = {}
        for name, array in data.items():
            self._take(name, array)
        self.facts, self._extras = _attributes(tree, arrays), dict[str, np.ndarray]()
        for name, array in arrays.items():
            if not name.startswith("data/"):
                self._take_metadata(array)
        self._cameras = Cameras(tree.path, self.lengths)
        self._axes: dict[str, str] = {}
        self.clocks: list[Spec] = []
        self._videos = [camera for camera in self._cameras.names if self._take_camera(camera)]
        if self._cameras.others:
            self._note(f"{self._cameras.others:,} files in videos/ are no episode's mp4, and were left out")

    def _take(self, name: str, array: Array) -> None:
        steps, is_wanted = int(self._edges[-1]), not self._map.leaves_out(name, self._names[name])
        if not array.is_plain:
            return self._note(f"{array.name!r} holds Python objects or records, which are never loaded")
        count = array.shape[0] if array.shape else 0
        if problem := array.obstacle or (count < steps and f"has {count:,} rows, and the episodes have {steps:,}"):
            if is_wanted:
                raise InputError(f"{array.name!r} {problem}; {argument('without', name)} leaves it out")
            return None
        rows = array.rows()
        self._arrays[name] = array, rows
        if not is_wanted:
            return None
        if count > steps:
            self._note(f"{array.name!r} has {count - steps:,} rows after the last episode's end, which were left out")
        if array.absent:
            self._note(f"{array.name!r} has no file for {array.absent:,} chunks, which zarr takes for its fill value")
        if pictures := as_bytes(rows.part(0, steps)):
            self._note(f"{array.name!r} is {rows.dtype} with only whole numbers in 0..255, so it became uint8")
        self._columns[name] = pictures or rows
        return None

    def _take_metadata(self, array: Array) -> None:
        name = array.name.removeprefix("meta/")
        rows = array.rows() if array.is_plain and not array.obstacle else None
        if self._map.leaves_out(name):
            self._unread.append(name)
        elif rows and array.shape[:1] == (len(self.lengths),) and len(rows) * rows.entry_bytes <= BLOCK_BYTES:
            self._extras[name] = rows.between(0, len(rows))
        elif rows and np.prod(array.shape) <= _FACT_VALUES:
            self.facts[array.name] = rows.between(0, len(rows)).reshape(array.shape).tolist()
        else:
            self._note(f"{array.name!r} is outside data/ and is no small array of numbers or text, so it was left out")

    def _take_camera(self, camera: str) -> bool:
        column, axis = f"videos/{camera}", f"camera_{camera}" if camera.isdigit() else camera
        axis = f"video_{camera}" if axis in self._names else axis
        self._names[column] = f"observation/{axis}"
        self._unread += [column, self._names[column], axis]
        if self._map.leaves_out(column, self._names[column], axis):
            return False
        if not self._cameras.follows_steps(camera):
            self._axes[column] = self._axes[f"{axis}_time"] = axis
            self.clocks.append(Spec(f"{axis}_time", axis, RAW, "float64", is_clock=True))
            start = "the first step's timestamp" if "timestamp" in self._arrays else "0, and the steps have none"
            self._note(f"{camera}.mp4 has not one frame a step, so it has its own clock, which starts at {start}")
        return True

    def episode(self, number: int) -> Episode:
        start, stop = self._edges[number : number + 2].tolist()
        if start == stop:
            raise InputError("it has no steps")
        columns, key = self._cut(start, stop)
        notes: list[str] = []
        for camera in self._videos:
            columns[f"videos/{camera}"], seconds = self._cameras.footage(number, camera, notes)
            if axis := self._axes.get(f"videos/{camera}"):
                times = self._arrays["timestamp"][1].between(start, start + 1) if "timestamp" in self._arrays else [0]
                columns[f"{axis}_time"] = seconds + float(np.ravel(times)[0])
        extras = {name: values[number : number + 1].tolist()[0] for name, values in self._extras.items()}
        attributes = {"source": self._source, "episode_index": number}
        rollout = Rollout("zarr", number, columns, self._names, attributes, extras, self._axes, notes=notes)
        rollout.unread, rollout.key = self._unread, f"zarr:{key}:{number}"
        return to_episode(rollout, self._map)

    def _cut(self, start: int, stop: int) -> tuple[dict[str, Any], str]:
        """An episode's columns and key. Of pictures only the first counts, so those that are left out cost little."""
        columns: dict[str, Any] = {name: rows.part(start, stop) for name, rows in self._columns.items()}
        marks = []
        for name, (array, rows) in self._arrays.items():
            is_small = len(rows.shape) < 3 and (stop - start) * rows.entry_bytes <= BLOCK_BYTES
            mark = rows.between(start, stop) if is_small else array.mark(start, rows)
            mark = mark.tolist() if rows.dtype.kind in "OU" else mark
            marks += [name, mark]
            if is_small and name in columns:
                columns[name] = mark
        return columns, digest(stop - start, *marks)


def _edges(ends: Rows) -> np.ndarray:
    if ends.shape or ends.dtype.kind not in "iu":
        raise InputError(f"{EPISODE_ENDS} needs one integer for each episode, and has {ends.dtype} {ends.shape}")
    edges = np.append(0, ends.between(0, len(ends)).astype(np.int64))
    if len(falls := np.flatnonzero(np.diff(edges) < 0)):
        raise InputError(f"{EPISODE_ENDS} must rise, but episode {falls[0]} ends at {edges[falls[0] + 1]}")
    return edges


def _attributes(tree: Tree, arrays: dict[str, Array]) -> dict[str, Any]:
    """What the store's writer has attached to its groups and arrays."""
    found = {}
    for name in ("", "data", "meta", *arrays):
        prefix = f"{name}/".lstrip("/")
        if attributes := tree.json(f"{prefix}.zattrs") or tree.json(f"{prefix}zarr.json").get("attributes"):
            found[f"{prefix}attributes"] = attributes
    return found
