"""The files of a zarr store, which is a folder or a zip file."""

import os
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollstore.formats.archive import checked, unzipping
from rollstore.formats.files import MAX_LINE, Line, blaming, inside
from rollstore.schema.errors import InputError

DESCRIPTIONS = (".zarray", "zarr.json")
ROOTS = (".zgroup", *DESCRIPTIONS)


class Tree:
    """described: for each folder that has one, the file that describes it. The root is ''."""

    def __init__(self, path: Path) -> None:
        self.path, self._prefix = path, ""
        with unzipping(path):
            self._zip = zipfile.ZipFile(path) if path.is_file() else None
        if self._zip:
            self._prefix = _root_of(self._zip.namelist())
        self.described: dict[str, str] = {}
        self._files: Counter[str] = Counter()
        for name in self._names():
            folder, _, last = name.rpartition("/")
            if last in DESCRIPTIONS:
                self.described[folder] = name
            elif last[:1].isdigit() or last[:1] == "c":
                self._files[folder] += 1

    def _names(self) -> Iterator[str]:
        if self._zip:
            names = dict.fromkeys(self._zip.namelist())  # A chunk that was written again is listed again.
            yield from (name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix))
            return
        for folder, folders, files in os.walk(self.path):
            base = Path(folder).relative_to(self.path)
            if linked := next((each for each in folders if Path(folder, each).is_symlink()), None):
                raise InputError(f"{base / linked} is a link to a folder, which could lead outside {self.path}")
            yield from (f"{base}/{name}".removeprefix("./") for name in files)

    def chunks_in(self, array: str) -> int:
        return sum(count for folder, count in self._files.items() if f"{folder}/".startswith(f"{array}/"))

    def read(self, name: str, most: int) -> bytes | None:
        """None if there is no such file."""
        data: bytes | None
        with unzipping(name):
            try:
                if self._zip:
                    member = checked(self._zip.getinfo(self._prefix + name), self.path.stat().st_size)
                    with self._zip.open(member) as file:
                        data = file.read(min(member.file_size, most) + 1)
                else:
                    path = inside(self.path, name)
                    if path.is_symlink() and not path.exists():
                        raise InputError(f"{name} is a link to a file that is not there")
                    data = path.read_bytes() if path.stat().st_size <= most else None
            except (KeyError, FileNotFoundError):
                return None
        if data is None or len(data) > most:
            raise InputError(f"{name} is over its limit of {most:,} bytes")
        return data

    def json(self, name: str) -> dict[str, Any]:
        data = self.read(name, MAX_LINE)
        with blaming(name):
            return {} if data is None else Line(1, data.decode("utf-8-sig", "surrogateescape"), 0).parsed()

    def close(self) -> None:
        if self._zip:
            self._zip.close()


def _root_of(names: list[str]) -> str:
    """People zip the store's folder as often as its content."""
    folders = {name.removesuffix(last) for name in names if (last := name.rpartition("/")[2]) in ROOTS}
    root = min(folders, key=len, default="")
    if not all(folder.startswith(root) for folder in folders) or any(name.endswith(".mp4") for name in names):
        raise InputError("it holds videos or several stores, so it must be unpacked first")
    return root
