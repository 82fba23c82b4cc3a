"""Zip files, which hold npz arrays and UMI's zarr stores. Nothing is unpacked to disk."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollstore.formats.files import reading
from rollstore.schema.errors import InputError

MAX_RATIO = 1100  # Deflate cannot do better than 1,032 to 1.
_HEADER = re.compile(rb"PK\x03\x04.{22}(..)..", re.DOTALL)


def first_name(path: Path) -> str | None:
    """The name of a zip file's first member, which a file that is cut short still has. None for any other path."""
    if not path.is_file():
        return None
    with reading(path), path.open("rb") as file:
        header = _HEADER.match(file.read(30))
        return file.read(int.from_bytes(header[1], "little")).decode(errors="replace") if header else None


@contextmanager
def unzipping(what: object) -> Iterator[None]:
    """Around calls of `zipfile` and `zlib`."""
    try:
        with reading(what):
            yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"cannot read {what}, which may be damaged or cut short: {error}") from None


def checked(member: zipfile.ZipInfo, archive_bytes: int) -> zipfile.ZipInfo:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{member.filename} is compressed by another method than deflate; unpack the zip file first")
    if member.file_size > MAX_RATIO * min(member.compress_size, archive_bytes):
        raise InputError(f"{member.filename} claims {member.file_size:,} bytes, far more than the file holds")
    return member
