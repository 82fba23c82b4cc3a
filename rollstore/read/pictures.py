"""Decoding a batch of `lossless` pictures in a few calls. `codecs/lossless.py` is the plain way, and has the format.

Small pictures cost more in Python than in zstd. So kernels collect the zstd frames of many chunks, one call expands
them all, and a kernel puts the pictures together. None of these holds the GIL, so threads can share a batch.
"""

import math
from functools import partial

import numpy as np
import pyarrow as pa

from rollstore.codecs.changes import apply_changes
from rollstore.read import threads
from rollstore.read.addresses import int8_at, int32_at, memcpy
from rollstore.schema.compiled import kernel

_TASK_BYTES = 1 << 20  # of pictures, so that what is expanded is still in the processor's cache when it is used
_ZSTD = pa.Codec("zstd")  # Unlike zstandard's, it expands several frames in one call, into one buffer.


@kernel
def by_chunk(
    numbers: np.ndarray,
    order: np.ndarray,
    slots: np.ndarray,
    starts: np.ndarray,
    clips: np.ndarray,
    wanted: np.ndarray,
    places: np.ndarray,
) -> int:
    """Fill in `wanted` for frames of a `FrameColumn`. Returns the number of their chunks, or 0 if one is missing.

    order: sorts `numbers`. places: int64 `[2, n]`: gets the page and the offset of each chunk.
    """
    count = 0
    for i in range(len(order)):
        number = numbers[order[i]]
        clip = np.searchsorted(starts, number, "right") - 1
        if clip < 0 or clips[clip, 0] < 0:
            return 0
        if not count or clips[clip, 0] != places[0, count - 1] or clips[clip, 1] != places[1, count - 1]:
            places[0, count], places[1, count] = clips[clip, 0], clips[clip, 1]
            count += 1
        wanted[i, 0], wanted[i, 1], wanted[i, 2] = count - 1, clips[clip, 2] + number - starts[clip], slots[order[i]]
    return count


def decode(extents: np.ndarray, wanted: np.ndarray, out: np.ndarray) -> bool:
    """False if something is damaged. The plain way can then tell what.

    extents: int64 `[chunks, 2]`: the address and the size of each.
    wanted: int64 `[n, 3]`: a chunk's number, a frame of it, and the picture's slot in `out`. It is quickest in order.
    """
    size = out[0].nbytes
    words, step = out.reshape(len(out), size).view(f"u{math.gcd(size, 8)}"), max(_TASK_BYTES // size, 2)
    tasks = [partial(_decode, extents, wanted[at : at + step], words) for at in range(0, len(wanted), step)]
    try:
        threads.run_all(tasks, is_heavy=True)
    except (ValueError, OSError):
        return False
    return True


def _decode(extents: np.ndarray, wanted: np.ndarray, words: np.ndarray) -> None:
    parts, places = np.empty((2 * len(wanted), 2), np.int64), np.empty((len(wanted), 3), np.int64)
    count, packed_size, expanded_size = _plan(extents, wanted, words[0].nbytes, parts, places)
    if not count:
        raise ValueError
    packed = np.empty(packed_size, np.uint8)
    _join(parts[:count], packed)
    if not _put_together(np.frombuffer(_ZSTD.decompress(packed, expanded_size), np.uint8), places, wanted, words):
        raise ValueError


@kernel
def _plan(
    extents: np.ndarray, wanted: np.ndarray, size: int, parts: np.ndarray, places: np.ndarray
) -> tuple[int, int, int]:
    """List the zstd frames to expand. Returns their number, which is 0 for damage, and their bytes before and after.

    parts: gets the address and the length of each.
    places: gets, for each picture, where its chunk's first frame will lie, and where its own bytes start and stop.
    """
    count, packed, expanded, first, start = 0, 0, 0, -1, 0
    for i in range(len(wanted)):
        chunk, frame = wanted[i, 0], wanted[i, 1]
        is_new_chunk = i == 0 or chunk != wanted[i - 1, 0]
        if is_new_chunk:
            first = -1
        if is_new_chunk or frame != wanted[i - 1, 1]:
            address, length, own = _part(extents[chunk, 0], extents[chunk, 1], frame)
            if not 0 < own <= size:
                return 0, 0, 0
            if own < size and first < 0:  # It has only the changes since the first frame.
                parts[count, 0], parts[count, 1], whole = _part(extents[chunk, 0], extents[chunk, 1], 0)
                if whole != size:
                    return 0, 0, 0
                first = expanded
                count, packed, expanded = count + 1, packed + parts[count, 1], expanded + size
            parts[count, 0], parts[count, 1], start = address, length, expanded
            count, packed, expanded = count + 1, packed + length, expanded + own
            if frame == 0:
                first = start
        places[i, 0], places[i, 1], places[i, 2] = first, start, expanded
    return count, packed, expanded


@kernel
def _part(chunk: int, chunk_size: int, frame: int) -> tuple[int, int, int]:
    """As `container.part` and `zstd.size_of`: its address, its length, and what it expands to. Zeros for damage."""
    frames = int32_at(chunk) if chunk_size >= 4 else 0
    table = 4 * (frames + 1)
    if not 0 <= frame < frames or table > chunk_size:
        return 0, 0, 0
    start, stop = int32_at(chunk + 4 * frame) if frame else 0, int32_at(chunk + 4 * frame + 4)
    if not 0 <= start <= stop <= chunk_size - table:
        return 0, 0, 0
    return chunk + table + start, stop - start, _expanded_size(chunk + table + start, stop - start)


@kernel
def _expanded_size(part: int, length: int) -> int:
    """From a zstd frame's header (RFC 8878, 3.1.1.1), or 0 if it does not say. zstd holds the frame to it."""
    flags = int8_at(part + 4) & 255 if length > 4 else 0
    is_single_segment = flags >> 5 & 1
    start, width = 6 - is_single_segment + (0, 1, 2, 4)[flags & 3], (is_single_segment, 2, 4, 8)[flags >> 6]
    if start + width > length:
        return 0
    size = 0
    for at in range(width):
        size |= (int8_at(part + start + at) & 255) << 8 * at
    return size + 256 if width == 2 else size


@kernel
def _join(parts: np.ndarray, packed: np.ndarray) -> None:
    target = np.int64(packed.ctypes.data)
    for i in range(len(parts)):
        memcpy(target, parts[i, 0], parts[i, 1])
        target += parts[i, 1]


@kernel
def _put_together(expanded: np.ndarray, places: np.ndarray, wanted: np.ndarray, words: np.ndarray) -> bool:
    size, mask_size = words.shape[1] * words.itemsize, (words.shape[1] + 7) // 8
    for i in range(len(wanted)):
        first, start, stop, picture = places[i, 0], places[i, 1], places[i, 2], words[wanted[i, 2]]
        is_whole, values = stop - start == size, start + mask_size
        memcpy(np.int64(picture.ctypes.data), np.int64(expanded.ctypes.data) + (start if is_whole else first), size)
        if is_whole:
            continue
        if values > stop or (stop - values) % words.itemsize:
            return False
        if not apply_changes(expanded[start:values], expanded[values:stop].view(words.dtype), picture):
            return False
    return True
