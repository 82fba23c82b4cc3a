"""Several encoded frames as one chunk: a uint32 count, a uint32 end offset for each, then their bytes.

Whatever is malformed raises `ValueError`.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

_COUNT, _ENDS = struct.Struct("<I"), struct.Struct("<II")


def pack(parts: Sequence[bytes]) -> bytes:
    return b"".join([struct.pack(f"<{len(parts) + 1}I", len(parts), *accumulate(map(len, parts))), *parts])


def count(chunk: memoryview) -> int:
    total: int = _COUNT.unpack_from(chunk)[0] if len(chunk) >= 4 else 0
    if 4 * (total + 1) > len(chunk):
        raise ValueError("a chunk is shorter than its table of frames")
    return total


def part(chunk: memoryview, index: int) -> memoryview:
    total = count(chunk)
    if not 0 <= index < total:
        raise ValueError(f"the chunk has {total} frames, not {index + 1}")
    start, stop = _ENDS.unpack_from(chunk, 4 * index)
    header = 4 * (total + 1)
    start, stop = header + (start if index else 0), header + stop
    if not start <= stop <= len(chunk):
        raise ValueError("a frame lies outside its chunk")
    return chunk[start:stop]


def bounds(chunk: memoryview, index: int) -> tuple[int, int]:
    """Where a part begins and ends."""
    size = len(part(chunk, index))
    stop = 4 * (count(chunk) + 1) + _ENDS.unpack_from(chunk, 4 * index)[1]
    return stop - size, stop


def video_parts(chunk: memoryview) -> tuple[bytes, np.ndarray, memoryview]:
    """A video chunk's header, table of packets, and mp4 file."""
    return bytes(part(chunk, 0)), np.frombuffer(part(chunk, 1), "<u4").reshape(-1, 4), part(chunk, 2)


def count_packets(chunk: memoryview) -> int:
    """It checks the whole table, for those who copy a video chunk. That needs no video library."""
    _, table, file = video_parts(chunk)
    positions, sizes, frames, is_key = table.astype(np.int64).T
    if not len(table) or not is_key[0] or (positions + sizes).max() > len(file) or not sizes.all():
        raise ValueError("a video's packets lie outside it, or do not begin with a key frame")
    if (np.sort(frames) != np.arange(len(table))).any():
        raise ValueError("a video does not have one packet for each frame")
    return len(table)


def key_frames(chunk: memoryview) -> list[int]:
    _, _, frames, is_key = video_parts(chunk)[1].T
    keys: list[int] = frames[is_key > 0].tolist()
    return keys


def packet_bounds(chunk: memoryview, wanted: range) -> tuple[int, int]:
    """Where in a video chunk the packets lie that these frames need."""
    positions, sizes, frames, is_key = video_parts(chunk)[1].astype(np.int64).T
    key = frames[(is_key > 0) & (frames <= wanted.start)].max()
    is_needed = (key <= frames) & (frames < wanted.stop)
    start, stop = bounds(chunk, 2)
    return min(start + positions[is_needed].min(), stop), min(start + (positions + sizes)[is_needed].max(), stop)
