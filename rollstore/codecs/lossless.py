"""Exact frames. Those that are not uint8 pictures go to `planes`.

For a picture, zstd takes what differs from the chunk's first frame.
A frame is cut into words. One that mostly equals the first frame is stored as a bit per word that says
whether it changed, then the changed words. Any other frame is stored whole; its size tells the two apart.
Against XOR with the first frame this is smaller and leaves zstd a few kB to expand, not a whole frame.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
import zstandard

from rollstore.codecs import container, loops, planes, zstd

CHUNK_BYTES, CHUNK_FRAMES = 4 << 20, 32


def chunk_frames(frame_bytes: int) -> int:
    # Longer chunks drift from their first frame. Tiny frames get more, or the chunks' rows would outweigh them.
    return max(1, min(CHUNK_FRAMES if frame_bytes > 2048 else 256, CHUNK_BYTES // frame_bytes))


def is_full(count: int, size: int) -> bool:
    """Whether this many ragged entries, of this many bytes in all, make a chunk."""
    return count >= CHUNK_FRAMES or size >= CHUNK_BYTES


def ragged_chunks(entries: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
    chunk: list[np.ndarray] = []
    for entry in entries:
        chunk.append(entry)
        if is_full(len(chunk), sum(each.nbytes for each in chunk)):
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _is_picture(frame: np.ndarray) -> bool:
    return frame.dtype == np.uint8 and frame.ndim > 1


@cache
def _word(frame_bytes: int) -> np.dtype:
    return np.dtype(f"u{math.gcd(frame_bytes, 8)}")


def encode(frames: np.ndarray | list[np.ndarray], quality: int | None = None) -> bytes:
    """frames: `[n, ...]` of any dtype, or for a ragged field a list with a contiguous array for each entry.

    Every call here covers the whole chunk: after each one this thread must win the GIL back from the environment.
    """
    if isinstance(frames, list) or not _is_picture(frames[0]):
        return planes.encode(frames)
    words = frames.reshape(len(frames), -1).view(_word(frames[0].nbytes))
    changed = words != words[0]
    masks = np.packbits(changed, axis=1)
    where = np.flatnonzero(changed)
    values = words.reshape(-1)[where]
    edges = np.searchsorted(where, np.arange(len(words) + 1) * words.shape[1]).tolist()
    parts = []
    for index, (start, stop) in enumerate(itertools.pairwise(edges)):
        sparse = index and masks[index].nbytes + values[start:stop].nbytes < 0.75 * words[0].nbytes
        parts.append(masks[index].tobytes() + values[start:stop].tobytes() if sparse else words[index].tobytes())
    # Where there is little to compress, more effort is cheap, and its longer matches also expand faster.
    packed = zstd.compress_each(parts, level=5 if values.nbytes * 8 < words.nbytes else 3)
    if len(packed[0]) * 16 < len(parts[0]):
        # Every read expands the first frame. For a drawn one, this more than halves that.
        packed[0] = zstandard.ZstdCompressor(level=10).compress(parts[0])
    return container.pack(packed)


def decode(chunk: memoryview, frames: Sequence[int], out: Sequence[np.ndarray], shape: tuple[int, ...] = ()) -> None:
    if not _is_picture(out[0]):
        for frame, target in zip(frames, out, strict=True):
            planes.decode(container.part(chunk, frame), target)
        return
    size = out[0].nbytes
    word = _word(size)
    mask_bytes = (size // word.itemsize + 7) // 8
    first = None
    for frame, target in zip(frames, out, strict=True):
        words = target.reshape(-1).view(word)
        data = zstd.expand(container.part(chunk, frame), size)
        if len(data) == size:
            words[:] = whole = np.frombuffer(data, word)
            first = first if frame else whole
            continue
        if first is None:
            first = np.frombuffer(zstd.expand(container.part(chunk, 0), size), word)
            if first.nbytes != size:
                raise ValueError("a chunk's first frame is not whole")
        words[:] = first
        apply = loops.fastest(_apply_changes, size)  # A camera's frames are whole, and so never wait for numba.
        if not apply(np.frombuffer(data, np.uint8, mask_bytes), np.frombuffer(data, word, -1, mask_bytes), words):
            raise ValueError("a frame's changes do not match its mask")


def _apply_changes(mask: np.ndarray, values: np.ndarray, words: np.ndarray) -> bool:
    changed = np.flatnonzero(np.unpackbits(mask).view(bool))
    if len(changed) != len(values) or (len(changed) and changed[-1] >= len(words)):
        return False
    words[changed] = values
    return True
