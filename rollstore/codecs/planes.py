"""The `lossless` codec for all but uint8 pictures: differences, zigzag, byte planes and zstd.

Values are taken as unsigned words, so floats keep every bit. Each word loses the one `lag` places before it, and
zigzag makes small differences of either sign small. Their high bytes, which are then mostly zero, are stored together.
A frame is its first dimension as a uint32, and a zstd frame of the lag, as one byte, and the planes.
"""

import math
import struct
from collections.abc import Sequence

import numpy as np

from rollstore.codecs import container, loops, zstd

MAX_RAGGED_BYTES = 256 << 20  # No shape bounds a ragged entry, so this limits what a damaged one can claim.
_ROWS = struct.Struct("<I")
_MAX_LAG = 255
_SAMPLE_WORDS, _SAMPLE_RUNS = 2048, 4


def encode(frames: np.ndarray | Sequence[np.ndarray]) -> bytes:
    """frames: `[n, rows, ...]`, or a list of arrays that differ in their rows."""
    lag = _best_lag(max(frames, key=len))
    if isinstance(frames, np.ndarray):
        # A call covers the whole chunk, since after each one this thread must win the GIL back.
        contents = list(_split(_words(frames).reshape(len(frames), -1), lag))
    else:
        contents = [_split(_words(frame)[None], lag)[0] for frame in frames]
    packed = zstd.compress_each([content.data for content in contents], level=1, has_checksum=True)
    return container.pack([_ROWS.pack(len(frame)) + part for frame, part in zip(frames, packed, strict=True)])


def _words(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).reshape(-1).view(f"u{values.itemsize}")


def _best_lag(frame: np.ndarray) -> int:
    """Depth is like its neighbour, a point like the row above it, and a mask is best left as it is (lag 0)."""
    words = _words(frame)
    if len(words) > _SAMPLE_RUNS * _SAMPLE_WORDS:
        runs = words[: len(words) - len(words) % _SAMPLE_RUNS].reshape(_SAMPLE_RUNS, -1)
        words = runs[:, -_SAMPLE_WORDS:].reshape(-1)
    lags = [0, 1, frame.shape[-1]] if frame.ndim > 1 and 1 < frame.shape[-1] <= _MAX_LAG else [0, 1]
    sizes = list(map(len, zstd.compress_each([_split(words[None], lag)[0].data for lag in lags], level=1)))
    return lags[sizes.index(min(sizes))]


def _split(words: np.ndarray, lag: int) -> np.ndarray:
    """For each row of words, the bytes to compress."""
    count, length, width = *words.shape, words.itemsize
    if lag:
        steps = np.empty(words.shape, f"i{width}")
        steps[:, :lag] = words[:, :lag]
        np.subtract(words[:, lag:], words[:, :-lag], out=steps.view(words.dtype)[:, lag:])
        signs = steps >> (8 * width - 1)
        steps += steps
        steps ^= signs
        words = steps
    contents = np.empty((count, 1 + length * width), np.uint8)
    contents[:, 0] = lag
    planes = contents[:, 1:].reshape(count, width, length)
    planes[...] = words.view(np.uint8).reshape(count, length, width).transpose(0, 2, 1)
    return contents


def decode(part: memoryview, out: np.ndarray) -> None:
    """One frame, into a contiguous array of its shape and dtype."""
    if (rows := _rows(part, out.nbytes // len(out))) != len(out):
        raise ValueError(f"a frame has {rows} rows, and its field's shape is {out.shape}")
    _fill(part, out)


def decode_ragged(part: memoryview, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """One frame `[rows, *shape]`."""
    row_bytes = dtype.itemsize * math.prod(shape)
    rows = _rows(part, row_bytes)
    if rows * row_bytes > min(MAX_RAGGED_BYTES, zstd.MAX_RATIO * len(part)):
        raise ValueError(f"a frame of {len(part)} bytes claims to have {rows:,} rows")
    out = np.empty((rows, *shape), dtype)
    _fill(part, out)
    return out


def _rows(part: memoryview, row_bytes: int) -> int:
    """A frame states its size twice, and nothing is allocated unless both agree."""
    if len(part) <= _ROWS.size:
        raise ValueError("a frame is cut short")
    rows: int = _ROWS.unpack_from(part)[0]
    if zstd.size_of(part[_ROWS.size :]) != 1 + rows * row_bytes:
        raise ValueError("a frame's size does not fit its field's shape")
    return rows


def _fill(part: memoryview, out: np.ndarray) -> None:
    content = zstd.expand(part[_ROWS.size :], 1 + out.nbytes)
    words = out.reshape(-1).view(f"u{out.itemsize}")
    planes = np.frombuffer(content, np.uint8)[1:].reshape(out.itemsize, len(words))
    loops.fastest(_join_planes, out.nbytes)(planes, content[0], words)
    if out.dtype == bool and words.max(initial=0) > 1:
        raise ValueError("a frame of bools holds another value")


def _join_planes(planes: np.ndarray, lag: int, words: np.ndarray) -> None:
    words[:] = planes[-1]
    for plane in planes[-2::-1]:
        words <<= 8
        words |= plane
    if lag:
        signs = np.negative(words & 1)
        words >>= 1
        words ^= signs
        for start in range(lag):
            np.cumsum(words[start::lag], dtype=words.dtype, out=words[start::lag])
