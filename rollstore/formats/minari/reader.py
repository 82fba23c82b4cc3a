"""Reading Minari datasets, in HDF5, Arrow or Parquet."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollstore.envs.spaces import compacted, leaf_spaces
from rollstore.formats.arrow import entries
from rollstore.formats.files import blaming, in_order, inside, parse, read_json, reading
from rollstore.formats.frames import Encoded, digest, from_files
from rollstore.formats.hdf5.file import opened, plain
from rollstore.formats.interface import Candidate, Episode, Record, Records, Request, Source
from rollstore.formats.progress import NOT_FOUND
from rollstore.schema import names
from rollstore.schema.arrow import one_array
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, STEP
from rollstore.schema.spelling import argument
from rollstore.schema.values import to_json

ROOTS = {"observations": "observation", "actions": "action", "rewards": "reward", "infos": "info"}
_HDF5 = "main_data.hdf5"
_DERIVED = re.compile(r"id|total_steps|rewards_(sum|mean|std|min|max)")
Loaded = tuple[dict[str, Any], dict[str, Any]]  # entries by flat name, and what Minari notes about the episode


def _data_folder(path: Path) -> Path | None:
    """path: the dataset's folder, its `data` folder, or a file in that."""
    folders = (path / "data", path, *([path.parent] if path.name in (_HDF5, "metadata.json") else []))
    return next((each for name in ("metadata.json", _HDF5) for each in folders if (each / name).is_file()), None)


def detect(path: Path) -> bool:
    folder = _data_folder(path)
    if folder == path and any(path.glob("*.jsonl*")):  # verifiers has a metadata.json beside its results too.
        return any(each.name == _HDF5 or each.name.isdigit() for each in path.iterdir())
    return folder is not None


def _described(folder: Path) -> tuple[Path, dict[str, Any]]:
    """The dataset's metadata, and the file that has it. Before Minari 0.5 that is the HDF5 file itself."""
    if (folder / "metadata.json").is_file():
        return folder / "metadata.json", read_json(inside(folder, "metadata.json"))
    with opened(inside(folder, _HDF5), "minari") as root, blaming(folder / _HDF5):
        described = {name: plain(value) for name, value in root.attributes().items()}
    if "total_episodes" not in described:
        raise InputError(f"{folder} has no metadata.json, and its {_HDF5} has no metadata as before Minari 0.5")
    return folder / _HDF5, parse(to_json(described))


def read(path: Path, request: Request) -> Source:
    folder = _data_folder(path) or path
    place, described = _described(folder)
    is_old = place.name == _HDF5
    facts: dict[str, Any] = {"minari": {key: value for key, value in described.items() if not key.endswith("_space")}}
    spaces: dict[str, Any] = {}
    with reading(place):
        for name in ("observation", "action"):
            if given := described.get(f"{name}_space"):
                with blaming(f"{place}: {name}_space"):
                    facts[f"{name}_space"] = space = compacted(parse(given) if isinstance(given, str) else given)
                spaces |= leaf_spaces(name, space)
    source = str(described.get("dataset_id") or folder.resolve().parent.name)

    def records() -> Records:
        with (_hdf5 if (folder / _HDF5).exists() else _tables)(folder) as (numbers, load):
            load = partial(_before_0_5, load) if is_old else load
            total = described.get("total_episodes")
            missing = max(total - len(numbers), 0) if isinstance(total, int) else 0
            if missing and request.only is None and not request.skip_bad:
                raise InputError(
                    f"{folder} has {len(numbers)} of its {total} episodes; {argument('skip_bad', True)} takes those"
                )
            chosen = request.chosen(numbers, folder)
            request.progress.note(NOT_FOUND, request.is_mine(0) and missing)
            for done, number in enumerate(chosen, 1):
                episode = partial(_episode, load, number, spaces, source)
                yield Record(f"{folder}, episode {number}", episode, done / len(chosen))

    layout = f"Minari {described.get('minari_version') or ''!s:.20}".strip()
    return Source(records(), facts, layout="Minari before 0.5 (HDF5)" if is_old else layout)


def _name(path: list[str]) -> str:
    return names.clean("/".join([ROOTS.get(path[0], path[0]), *(part.removeprefix("_index_") for part in path[1:])]))


def _source_name(name: str) -> str:
    root, slash, rest = name.partition("/")
    return next((theirs for theirs, ours in ROOTS.items() if ours == root), root) + slash + rest


@contextmanager
def _hdf5(folder: Path) -> Iterator[tuple[list[int], Callable[[int], Loaded]]]:
    def load(number: int) -> Loaded:
        group = root.child(keys[number])
        arrays = {path: member for path, member in group.walk().items() if not member.is_group}
        return {_name(path.split("/")): array.whole() for path, array in arrays.items()}, group.attributes()

    with opened(inside(folder, _HDF5), "minari") as root:
        with blaming(folder / _HDF5):
            keys = root.numbered("episode_")
        yield list(keys), load


def _before_0_5(load: Callable[[int], Loaded], number: int) -> Loaded:
    """Those versions write "None" for no seed, and some of them a reward as a vector of one."""
    given, notes = load(number)
    if np.shape(given["reward"])[1:] == (1,):
        given["reward"] = given["reward"][:, 0]
    return given, {name: value for name, value in notes.items() if (name, str(value)) != ("seed", "None")}


@contextmanager
def _tables(folder: Path) -> Iterator[tuple[list[int], Callable[[int], Loaded]]]:
    def walk(field: pa.Field, array: pa.Array, path: list[str], rows: int | None) -> Iterator[tuple[str, Any]]:
        if pa.types.is_struct(field.type):
            for inner, part in zip(field.type, array.flatten(), strict=True):
                yield from walk(inner, part, [*path, inner.name], rows)
            return
        with blaming(f"field {_name(path)!r}"):
            values = entries(array[:rows])
        if (shape := (field.metadata or {}).get(b"shape")) is not None:
            values = values.reshape(len(values), *(int(size) for size in shape.split(b",") if size))
        yield _name(path), values

    def load(number: int) -> Loaded:
        home = inside(folder, str(number))
        notes = read_json(inside(folder, f"{number}/metadata.json")) if (home / "metadata.json").exists() else {}
        paths = [inside(folder, path.relative_to(folder)) for path in in_order(home.glob("part-*"))]
        if not paths:
            raise InputError("its table is missing")
        table = pa.concat_tables(
            pq.ParquetFile(path).read() if path.suffix == ".parquet" else pa.ipc.open_file(path).read_all()
            for path in paths
        )
        steps = notes.get("total_steps", len(table) - 1)  # the other columns are padded to the observations' length
        if len(table) - steps not in (0, 1):
            raise InputError(f"its metadata says {steps} steps, but its table has {len(table)} rows")
        fields: dict[str, Any] = {}
        for field, column in zip(table.schema, table.columns, strict=True):
            rows = None if field.name in ("observations", "infos") else steps
            fields |= walk(field, one_array(column), [field.name], rows)
        return fields, notes

    yield [int(path.name) for path in folder.iterdir() if path.name.isdigit() and path.is_dir()], load


def _frames(values: Any, space: Mapping[str, Any]) -> list[bytes] | None:
    """Picture files, which come as bytes, as rows of varying length, or as a 2-D array if all are equally long."""
    if not len(values) or (isinstance(values, np.ndarray) and list(values.shape[1:]) == space.get("shape")):
        return None
    is_row = isinstance(values[0], np.ndarray) and values[0].ndim == 1 and values[0].dtype == np.uint8
    if not (is_row or isinstance(values[0], bytes)) or not bytes(values[0][:4]).startswith(
        (b"\xff\xd8\xff", b"\x89PNG")
    ):
        return None
    return [bytes(row) for row in values]


def _is_info(name: str) -> bool:
    return name.partition("/")[0] not in ("observation", "action", "reward")


def _arranged(given: dict[str, Any], notes: Mapping[str, Any], spaces: Mapping[str, Any]) -> tuple[dict, dict, dict]:
    """The fields, how the episode ended, and what fits no field."""
    steps, rest = len(given["reward"]), {}
    fields: dict[str, Any] = {}
    if notes.get("total_steps", steps) != steps:
        raise InputError(f"its metadata says {notes['total_steps']} steps, but it has {steps} rewards")
    ends = {}
    for name, key in (("terminated", "terminations"), ("truncated", "truncations")):
        flags = np.asarray(given.pop(key, [False])).reshape(-1)
        ends[name] = bool(flags[-1:].any())
        if flags[:-1].any():
            rest[key] = flags
    counts = {len(values) for name, values in given.items() if names.is_observation(name)}
    for name, values in given.items():
        space = spaces.get(name, {})
        is_sequence = isinstance(values, list) or np.ndim(values) > 0
        if _is_info(name) and not (is_sequence and len(values) in (steps, *counts)):
            rest[name] = values
        elif files := _frames(values, space):
            with blaming(f"field {name!r}"):
                fields[name] = from_files(files)
        elif isinstance(values, np.ndarray) and "shape" in space:
            fields[name] = values.reshape(len(values), *space["shape"])
        else:
            fields[name] = values
    return fields, ends, rest


class _Episode(Episode):
    def metadata(self, leftovers: dict[str, Any]) -> dict[str, Any] | None:
        for name, value in leftovers.items():
            try:
                to_json(value)
            except InputError:  # HDF5 has types that JSON lacks.
                leftovers[name] = repr(np.asarray(value).tolist())
        return super().metadata(leftovers)


def _episode(load: Callable[[int], Loaded], number: int, spaces: Mapping[str, Any], source: str) -> list[Episode]:
    with reading("the episode"):
        given, notes = load(number)
        fields, ends, extras = _arranged(given, notes, spaces)
        key = f"minari:{digest(*fields, *fields.values(), notes.get('seed') and int(notes['seed']))}:{number}"
    candidates = []
    for name in list(filter(_is_info, fields)):
        values = extras[name] = fields.pop(name)
        count = sum(part[3] for part in values.parts()) if isinstance(values, Encoded) else len(values)
        candidates.append(Candidate(name, values, name, OBSERVATION if count > len(fields["reward"]) else STEP))
    for name, value in notes.items():
        if name == "seed" and isinstance(value, int | np.integer) and value >= 0:
            value = np.uint64(value) if int(value) < 2**64 else int(value)
        if not _DERIVED.fullmatch(name) and value is not None:
            extras[name] = value
            if not name.startswith("options"):
                candidates.append(Candidate(name, value, replaces=name))
    attributes = ends | {"source": source, "episode_index": number, "source_key": key}
    spelled = {name: _source_name(name) for name in given}
    return [_Episode(fields, attributes, extras, candidates, source_names=spelled)]
