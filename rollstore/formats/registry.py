"""The list of formats, and telling a source's format from its content."""

from functools import partial
from pathlib import Path

from rollstore.formats import atropos, dumps, parquet, store
from rollstore.formats.driver import Reader
from rollstore.formats.files import in_order
from rollstore.formats.interface import Format
from rollstore.formats.lerobot import reader as lerobot_reader
from rollstore.formats.lerobot import writer as lerobot_writer
from rollstore.formats.minari import reader as minari_reader
from rollstore.formats.minari import writer as minari_writer
from rollstore.formats.recognition import refuse_pointer
from rollstore.schema.errors import InputError
from rollstore.storage.database import MARKER
from rollstore.store import Store

# The first that detects a path reads it.
FORMATS = (
    Format("lerobot", lerobot_reader.detect, lerobot_reader.read, lerobot_writer.write, is_numbered=True),
    Format("minari", minari_reader.detect, minari_reader.read, minari_writer.write, is_numbered=True),
    Format("trl", dumps.detect_trl, dumps.read_trl, has_reward_columns=True),
    Format("atropos", atropos.detect, atropos.read, atropos.write),
    Format("verl", dumps.detect_verl, dumps.read_verl, has_reward_columns=True),
    Format("parquet", write=parquet.write),
    Format("rollstore", write=store.write),  # It is read as a `Store`, since it need not be a local path.
)
_NO_REWARDS = "--reward picks columns of TRL's and verl's logs; this source is neither"


def readers_for(source: Path | Store, needs_numbers: bool, needs_rewards: bool) -> list[Reader]:
    """One reader, or one for each file of a folder of logs."""
    if isinstance(source, Store):
        if needs_rewards:
            raise InputError(_NO_REWARDS)
        return [partial(store.read, source)]
    found = _format_of(source)
    formats = {source: found} if found else {path: _format_of(path) for path in _logs(source)}
    readers: list[Reader] = []
    for path, found in formats.items():
        if not found or not found.read:
            raise InputError(f"{path} is in no format that can be imported")
        if needs_rewards and not found.has_reward_columns:
            raise InputError(_NO_REWARDS)
        if needs_numbers and not found.is_numbered:
            raise InputError("--only picks episodes of LeRobot and Minari datasets and of stores; this source has none")
        readers.append(partial(found.read, path))
    return readers


def _format_of(path: Path) -> Format | None:
    refuse_pointer(path)
    return next((each for each in FORMATS if each.detect and each.detect(path)), None)


def _logs(folder: Path) -> list[Path]:
    """A folder's JSONL files, and then its Parquet files."""
    found = [path for path in folder.glob("[!.]*") if path.name.lower().endswith((".jsonl", ".jsonl.gz", ".parquet"))]
    if not found:
        raise InputError(
            f"{folder} is no LeRobot dataset (meta/info.json), Minari dataset (data/metadata.json) or store "
            f"({MARKER}), and holds no JSONL or Parquet files"
        )
    filled = in_order(path for path in found if path.stat().st_size or len(found) == 1)
    return sorted(filled, key=lambda path: path.suffix.lower() == ".parquet")
