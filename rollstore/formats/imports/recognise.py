"""Telling a source's format from its content."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from rollstore.formats.imports import dumps, jsonl, lerobot, minari, stores
from rollstore.formats.imports.files import in_order
from rollstore.formats.imports.intake import Intake
from rollstore.schema.errors import InputError
from rollstore.storage.database import MARKER
from rollstore.store import Store

Importer = Callable[[Intake, Store], None]


def importer_for(source: Path | Store, picks_episodes: bool) -> Importer:
    """Whatever shows here does so before a store is made."""
    if isinstance(source, Store):
        return lambda intake, target: stores.copy(intake, source, target)
    read: Callable[[Intake], None]
    if (source / "meta/info.json").is_file():
        read = partial(lerobot.read, root=source)
    elif folder := minari.data_folder(source):
        read = partial(minari.read, folder=folder)
    else:
        paths = [source] if source.is_file() else _logs(source)
        if picks_episodes:
            raise InputError("--only picks episodes of LeRobot and Minari datasets and of stores; this source has none")
        tables = [path for path in paths if _is_parquet(path)]
        texts = [path for path in paths if path not in tables]
        for path in paths:
            (dumps.check_trl if path in tables else jsonl.reader_for)(path)

        def read(intake: Intake) -> None:
            jsonl.read(intake, texts)
            dumps.read_trl(intake, tables)

    return lambda intake, _: read(intake)


def is_store(path: Path) -> bool:
    return (path / MARKER).is_file()


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _logs(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("[!.]*") if path.name.lower().endswith((".jsonl", ".jsonl.gz", ".parquet"))]
    if not found:
        raise InputError(
            f"{folder} is no LeRobot dataset (meta/info.json), Minari dataset (data/metadata.json) or store "
            f"({MARKER}), and holds no JSONL or Parquet files"
        )
    return in_order(path for path in found if path.stat().st_size or len(found) == 1)
