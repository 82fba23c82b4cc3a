"""Image codecs, a file each.

Each has `decode(chunk, frames, out, shape)`, which writes the chunk's `frames` (ascending) into the arrays `out`.
`shape` is the field's, if it has one. Frames of another size are damaged, and are refused before they take up memory.
Those that take arrays also have `encode(frames, quality)` and `chunk_frames(frame_bytes)`.
"""

import importlib
from functools import cache
from types import ModuleType

from rollstore.codecs import container
from rollstore.schema.errors import StorageError
from rollstore.schema.field import IMAGE_CODECS


@cache
def codec(name: str) -> ModuleType:
    if name not in IMAGE_CODECS:
        raise StorageError(f"the store names the unknown codec {name!r}")
    return importlib.import_module(f"rollstore.codecs.{name}")


def frame_count(name: str, chunk: memoryview) -> int:
    if name == "video":
        return container.count_packets(chunk)
    return 1 if name == "encoded" else container.count(chunk)


def together(name: str, chunk: memoryview, frame: int, within: range) -> range:
    """The frames to decode along with this one. In a video, they are those that need the same key frame."""
    if name != "video":
        return within
    keys = container.key_frames(chunk)
    start = max((key for key in keys if within.start < key <= frame), default=within.start)
    return range(start, min((key for key in keys if frame < key < within.stop), default=within.stop))


def bytes_of(name: str, chunk: memoryview, frames: range) -> list[tuple[int, int]]:
    """The starts and stops of what decoding these frames reads of a chunk that holds several, beside its tables."""
    if name == "video":
        return [container.packet_bounds(chunk, frames)]
    own = container.bounds(chunk, frames[0])[0], container.bounds(chunk, frames[-1])[1]
    return [own, container.bounds(chunk, 0)] if name == "lossless" else [own]
