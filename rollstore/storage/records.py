"""The files that journals are made of: records with checksums, which are only ever appended."""

import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rollstore import posix
from rollstore.schema.errors import StorageError
from rollstore.schema.values import to_json
from rollstore.storage.failures import reported

_SIZES = struct.Struct("<IQII")  # of the JSON and of the body, and then the CRC-32 of each
_CHECK = struct.Struct("<I")
_HEADER = _SIZES.size + _CHECK.size


class DamagedJournal(StorageError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"the journal {path} {problem}")
        self.path = path


class Body(NamedTuple):
    """Where a record's bytes lie."""

    path: Path
    position: int
    size: int
    crc: int

    def read(self) -> bytes:
        with reported(f"read {self.path}"):
            try:
                with self.path.open("rb") as file:
                    file.seek(self.position)
                    content = file.read(self.size)
            except FileNotFoundError:
                raise DamagedJournal(self.path, "is missing") from None
        if len(content) != self.size or zlib.crc32(content) != self.crc:
            raise DamagedJournal(self.path, f"is damaged at byte {self.position}")
        return content


class RecordFile:
    """It holds no descriptor, since a writer may have thousands. A write that fails leaves no record."""

    def __init__(self, path: Path) -> None:
        self.path, self.size, self._synced = path, 0, 0

    def append(self, said: Mapping[str, Any], body: bytes | memoryview = b"") -> Body:
        text, crc = to_json(said).encode(), zlib.crc32(body)
        sizes = _SIZES.pack(len(text), len(body), zlib.crc32(text), crc)
        head = sizes + _CHECK.pack(zlib.crc32(sizes)) + text
        file = os.open(self.path, os.O_WRONLY | (0 if self.size else os.O_CREAT), 0o666)
        try:
            posix.write_at(file, head, self.size)
            posix.write_at(file, body, self.size + len(head))
        except BaseException:
            with suppress(OSError):
                os.ftruncate(file, self.size)
            raise
        finally:
            os.close(file)
        self.size += len(head) + len(body)
        return Body(self.path, self.size - len(body), len(body), crc)

    def sync(self) -> None:
        if self._synced < self.size:
            posix.sync_path(self.path)
            if not self._synced:
                posix.sync_path(self.path.parent)
            self._synced = self.size

    @property
    def was_synced(self) -> bool:
        return self._synced > 0


def records(path: Path) -> Iterator[tuple[dict[str, Any], Body]]:
    """What each record says, and its body. One that is cut short, as by a crash, ends the file."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while len(header := file.read(_HEADER)) == _HEADER:
            damaged = DamagedJournal(path, f"is damaged at byte {file.tell() - _HEADER}")
            if _CHECK.pack(zlib.crc32(header[: _SIZES.size])) != header[_SIZES.size :]:
                raise damaged
            text_size, body_size, text_crc, crc = _SIZES.unpack_from(header)
            if file.tell() + text_size + body_size > size:
                return
            text, position = file.read(text_size), file.tell()
            if zlib.crc32(text) != text_crc or zlib.crc32(file.read(body_size)) != crc:
                raise damaged
            yield json.loads(text), Body(path, position, body_size, crc)
