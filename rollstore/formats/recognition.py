"""Saying what a file is when it cannot be imported."""

import re
from pathlib import Path

from rollstore.schema.errors import InputError

IMPORTABLE = (
    "what can be imported is a LeRobot, Minari or RLDS folder, a store, HDF5, npz, zarr, MCAP and ROS bags, "
    "step tables (.csv, .tsv, Parquet), Atropos or verl JSONL, TRL's Parquet, "
    "and logs of chat, verifiers, NeMo Gym or ATIF"
)
POINTER_ADVICE = "run `git lfs pull` in its repository"
_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.github\.com/spec/")
_POINTER_BYTES = 1024  # Git LFS keeps every pointer below this size.
_ARCHIVE = "which must be unpacked first"
_SIGNATURES = {
    rb"\x89HDF": f"a gzipped HDF5 file, {_ARCHIVE}",
    rb"PK\x03\x04.{26}[^\0]*?\.pkl": "a PyTorch file, which holds a pickle and so is never loaded",
    rb"PK\x03\x04": f"a zip archive, {_ARCHIVE}",
    rb".{257}ustar": f"a tar archive, {_ARCHIVE}",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|\x04\x22\x4d\x18": f"a compressed file, {_ARCHIVE}",
    rb"\x93NUMPY": "a NumPy .npy file",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded",
    rb"PAR1": f"a gzipped Parquet file, {_ARCHIVE}",
    rb"ARROW1|\xff{4}": "an Arrow file",
    rb"\x89MCAP|#ROSBAG": "a bag that is gzipped or of an old version",
    rb"SQLite format 3": "an SQLite database",
    rb".{4}ftyp|\x1a\x45\xdf\xa3|RIFF.{4}AVI": "a video",
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF.{4}WEBP": "a picture",
    rb"%PDF": "a PDF document",
    rb".{4}\0{4}\{\x22": "a safetensors file",
    rb".{4}\0{4}.{4}\n": "a TFRecord file (only RLDS shards are read, under their own names, beside features.json)",
}


def is_pointer(path: Path) -> bool:
    """Whether a file is the few lines that a clone without Git LFS has in place of the content."""
    return path.is_file() and path.stat().st_size < _POINTER_BYTES and bool(_POINTER.match(path.read_bytes()))


def refuse_pointer(path: Path) -> None:
    if is_pointer(path):
        raise InputError(f"{path} is a Git LFS pointer, and not the file itself; {POINTER_ADVICE}")


def binary_kind(head: bytes) -> str | None:
    """What a file that begins so seems to be, or None if it is text."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    # The zeros of UTF-16 and UTF-32 are part of their letters.
    return "a binary file of an unknown kind" if re.search(rb"[\x01-\x08\x0e-\x19]|\0{4}", head) else None
