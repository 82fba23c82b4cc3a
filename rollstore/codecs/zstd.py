"""zstd frames, a chunk's worth at a time, and never expanded beyond a limit."""

import threading
from collections.abc import Sequence

import zstandard

MAX_RATIO = 1 << 15  # A block of 128 kB takes at least four bytes.
_threads = threading.local()


def compress_each(parts: Sequence[bytes | memoryview], level: int, has_checksum: bool = False) -> list[bytes]:
    """In one call where zstandard can, so that the GIL is given up only once."""
    compressor = zstandard.ZstdCompressor(level=level, write_checksum=has_checksum)
    if "multi_compress_to_buffer" not in zstandard.backend_features:
        return [compressor.compress(part) for part in parts]
    buffers = compressor.multi_compress_to_buffer(list(parts))
    return [buffers[index].tobytes() for index in range(len(parts))]


def size_of(part: memoryview) -> int:
    """The size that a frame claims to expand to, or -1."""
    return zstandard.frame_content_size(part)


def expand(part: memoryview, limit: int) -> bytes:
    if not 0 <= size_of(part) <= limit:
        raise ValueError("a frame is larger than its field's shape")
    try:
        decompressor = _threads.decompressor
    except AttributeError:
        decompressor = _threads.decompressor = zstandard.ZstdDecompressor()
    return decompressor.decompress(part)
