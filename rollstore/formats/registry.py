"""The list of formats, and telling a source's format from its content."""

import warnings
from functools import partial
from pathlib import Path

from rollstore.formats import atropos, dumps, parquet, plugins, store
from rollstore.formats.bags import reader as bags
from rollstore.formats.chat import pairs
from rollstore.formats.chat import reader as chat
from rollstore.formats.chat import writer as chat_writer
from rollstore.formats.driver import Reader
from rollstore.formats.files import confined, in_order
from rollstore.formats.hdf5 import reader as hdf5
from rollstore.formats.interface import Format, Request, Source
from rollstore.formats.lerobot import reader as lerobot_reader
from rollstore.formats.lerobot import writer as lerobot_writer
from rollstore.formats.mapping import ROLES, FieldMap
from rollstore.formats.minari import reader as minari_reader
from rollstore.formats.minari import writer as minari_writer
from rollstore.formats.npz import reader as npz_reader
from rollstore.formats.recognition import refuse_pointer
from rollstore.formats.rlds import reader as rlds_reader
from rollstore.formats.tables import exported
from rollstore.formats.tables import reader as tables
from rollstore.formats.zarr import reader as zarr_reader
from rollstore.schema.errors import InputError
from rollstore.schema.spelling import argument
from rollstore.storage.database import MARKER
from rollstore.store import Store

_JSONL = ".jsonl", ".jsonl.gz"
# The first that detects a path reads it, and those of other packages come before these.
FORMATS = (
    Format("lerobot", lerobot_reader.detect, lerobot_reader.read, lerobot_writer.write, is_numbered=True),
    Format("rlds", rlds_reader.detect, rlds_reader.read, is_numbered=True),
    Format("hdf5", hdf5.detect, hdf5.read, is_numbered=True, roles=("episode",), suffixes=hdf5.SUFFIXES),
    Format("minari", minari_reader.detect, minari_reader.read, minari_writer.write, is_numbered=True),
    Format("npz", npz_reader.detect, npz_reader.read, is_numbered=True, roles=("episode",), suffixes=(".npz",)),
    Format("zarr", zarr_reader.detect, zarr_reader.read, is_numbered=True, suffixes=(".zarr", ".zarr.zip")),
    Format("parquet", exported.detect, exported.read, parquet.write, is_numbered=True),
    Format("bag", bags.detect, bags.read, is_numbered=True, roles=("step",), suffixes=bags.SUFFIXES),
    Format("chat in Parquet", chat.detect_parquet, chat.read, has_reward_columns=True),
    Format("trl", dumps.detect_trl, dumps.read_trl, has_reward_columns=True, suffixes=(".parquet",)),
    Format("table", tables.detect, tables.read, is_numbered=True, roles=ROLES, suffixes=tables.TEXT_SUFFIXES),
    Format("atropos", atropos.detect, atropos.read, atropos.write, suffixes=_JSONL),
    Format("verl", dumps.detect_verl, dumps.read_verl, has_reward_columns=True, suffixes=_JSONL),
    Format("chat", chat.detect, chat.read, chat_writer.write, has_reward_columns=True, suffixes=_JSONL),
    Format("pairs", write=pairs.write),
    Format("rollstore", write=store.write),  # It is read as a `Store`, since it need not be a local path.
)
SUFFIXES = tuple(dict.fromkeys(suffix for each in FORMATS for suffix in each.suffixes))


def readers_for(
    source: Path | Store, needs_numbers: bool, needs_rewards: bool, field_map: FieldMap, skip_bad: bool = False
) -> list[Reader]:
    """One reader, or one for each file of a folder."""
    if isinstance(source, Store):
        if needs_rewards or field_map:
            whole = f"a store is merged whole, so it takes neither {argument('map')} nor {argument('without')}"
            raise InputError(_no_rewards() if needs_rewards else whole)
        return [partial(_named, "rollstore", partial(store.read, source))]
    known = [*plugins.installed(), *FORMATS]
    found = _format_of(source, known)
    formats: dict[Path, Format | None] = {source: found} if found else {}
    unknown: dict[Path, InputError] = {}
    for path in () if found else _files(source):
        try:
            formats[path] = _format_of(path, known)
        except InputError as error:
            unknown[path] = error
    if unknown and not (skip_bad and formats):
        advice = f" ({argument('skip_bad', True)} goes on without such files)" if formats else ""
        raise InputError(f"{next(iter(unknown.values()))}{advice}")
    readers: list[Reader] = []
    for path, found in formats.items():
        if not found or not found.read:
            raise InputError(f"{path} is in no format that can be imported")
        if needs_rewards and not found.has_reward_columns:
            raise InputError(_no_rewards())
        if needs_numbers and not found.is_numbered:
            raise InputError(
                f"{argument('only')} picks episodes by their numbers, and this {found.name} source has none"
            )
        if needs_numbers and len(formats) > 1:
            raise InputError(f"{argument('only')} picks episodes of one file, and {source} has {len(formats)}")
        for role in (role for role in ROLES if field_map.role(role) and role not in found.roles):
            asked = argument("map", {role: field_map.role(role)})
            raise InputError(f"{asked} does not apply to {path}: a {found.name} source has its own {role}s")
        readers.append(partial(_named, found.name, partial(found.read, path), file="" if path == source else path.name))
    return readers + [partial(_bad, path, error) for path, error in unknown.items()]


def _bad(path: Path, error: InputError, request: Request) -> Source:
    return Source(request.bad(path, error))


def _named(name: str, read: Reader, request: Request, file: str = "") -> Source:
    source = read(request)
    source.layout, source.file = source.layout or name, file
    return source


def _format_of(path: Path, known: list[Format]) -> Format | None:
    refuse_pointer(path)
    return next((each for each in known if each.detect and each.detect(path)), None)


def _files(folder: Path) -> list[Path]:
    """Those of a folder that some format may read. Its Parquet files come last."""
    found = [path for path in folder.glob("[!.]*") if path.name.lower().endswith(SUFFIXES)]
    logs = [path for path in found if path.name.lower().endswith((*_JSONL, ".parquet"))]
    trajectories = chat.json_files(folder, warn=not found) if logs or not found else []
    if not found and trajectories:
        return trajectories
    if not found:
        inner = in_order(path for path in folder.glob("[!.]*") if path.is_dir())
        advice = f". Folders inside it are not searched: give the dataset's own, such as {inner[0]}" if inner else ""
        raise InputError(
            f"{folder} is no LeRobot dataset (meta/info.json), Minari dataset (data/metadata.json), RLDS dataset "
            f"(features.json), zarr group or store ({MARKER}), and holds no logs in .json and no files that end in "
            f"{', '.join(SUFFIXES)}{advice}"
        )
    datasets = [path for path in found if not path.name.lower().endswith(tables.TEXT_SUFFIXES)]
    # Beside logs, arrays are checkpoints and the like. Beside anything else, a CSV file is a list of labels.
    taken = logs or [confined(folder, path.name) for path in datasets or found]
    if others := in_order({path.name for path in found + trajectories} - {path.name for path in taken}):
        listed = ", ".join(others[:3]) + ", ..." * (len(others) > 3)
        warnings.warn(f"{folder} also has {listed}, of another kind; import such a file by its own path", stacklevel=2)
    found = taken
    filled = in_order(path for path in found if path.stat().st_size or len(found) == 1)
    return sorted(filled, key=lambda path: path.suffix.lower() == ".parquet")


def _no_rewards() -> str:
    logs = "TRL's and verl's logs, and of chat and agent logs"
    return f"{argument('rewards')} picks columns of {logs}; this source is none of them"
