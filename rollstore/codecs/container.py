"""Several encoded frames as one chunk: a uint32 count, a uint32 end offset for each, then their bytes."""

import struct
from collections.abc import Sequence
from itertools import accumulate


def pack(parts: Sequence[bytes]) -> bytes:
    return b"".join([struct.pack(f"<{len(parts) + 1}I", len(parts), *accumulate(map(len, parts))), *parts])


def count(chunk: memoryview) -> int:
    return int(struct.unpack_from("<I", chunk)[0])


def part(chunk: memoryview, index: int) -> memoryview:
    total = count(chunk)
    if not 0 <= index < total:
        raise ValueError(f"the chunk has {total} frames, not {index + 1}")
    start, stop = struct.unpack_from("<II", chunk, 4 * index)
    header = 4 * (total + 1)
    return chunk[header + (start if index else 0) : header + stop]
