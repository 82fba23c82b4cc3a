"""Copying a smaller batch's rows to their places in a larger one, whose rows may be longer and wider."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore.read.addresses import memcpy, memset
from rollstore.schema.compiled import kernel

Rows = slice | np.ndarray
Shape = tuple[int, ...]


@kernel
def _place(
    out: np.ndarray, part: np.ndarray, rows: np.ndarray, offset: int, lines: int, size: int, stride: int, is_flags: bool
) -> bool:
    """out, part: uint8 `[rows, bytes]`. A row is `lines` of `size` bytes, which go `stride` apart from `offset` on.

    is_flags: `part` has one byte for each line, which fills it.
    """
    fits = offset >= 0 and offset + (lines - 1) * stride + size <= out.shape[1]
    if not fits or len(rows) != len(part) or part.shape[1] != lines * (1 if is_flags else size):
        return False
    source = np.int64(part.ctypes.data)
    for i in range(len(rows)):
        if not 0 <= rows[i] < len(out):
            return False
        target = np.int64(out.ctypes.data) + rows[i] * out.shape[1] + offset
        for line in range(lines):
            if is_flags:
                memset(target + line * stride, np.int64(part[i, line]), size)
            else:
                memcpy(target + line * stride, source + (i * lines + line) * size, size)
    return True


def place(out: np.ndarray, part: np.ndarray, rows: Rows, sizes: Shape, side: str) -> None:
    """Fill `sizes` of each of those rows. A mask may have fewer dimensions than that, and then holds for the rest."""
    is_flags = part.ndim < out.ndim
    # numpy is quick with long lines, and several times slower than a kernel with short ones.
    if type(rows) is np.ndarray and sizes and part.size and part.ndim >= len(sizes):
        lines = _lines(sizes, out.shape[1:], out.itemsize, side, is_flags)
        if lines and _place(_bytes(out), _bytes(np.ascontiguousarray(part)), rows, *lines, is_flags):
            return
    out[region(rows, sizes, out.shape[1:], side)] = part[(..., *[None] * (out.ndim - part.ndim))] if is_flags else part


def region(rows: Rows, sizes: Sequence[int], shape: Sequence[int], side: str) -> tuple[Any, ...]:
    """Only the second dimension, that of the steps, can be padded on the left."""
    if sizes and side == "left":
        return rows, slice(shape[0] - sizes[0], None), *map(slice, sizes[1:])
    return rows, *map(slice, sizes)


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ndarray((len(array), array.nbytes // len(array)), np.uint8, array)


@functools.lru_cache(4096)
def _lines(sizes: Shape, shape: Shape, itemsize: int, side: str, is_flags: bool) -> tuple[int, int, int, int] | None:
    """The offset, lines, size and stride for `_place`, or None if the lines would not be evenly spaced."""
    shorter = [dim for dim, size in enumerate(sizes) if size != shape[dim]]
    split = len(sizes) - 1 if is_flags else max(shorter, default=0)
    if sizes[1:split] != shape[1:split]:
        return None
    offset = (shape[0] - sizes[0]) * math.prod(shape[1:]) * itemsize if side == "left" else 0
    return offset, math.prod(sizes[:split]), math.prod(sizes[split:]) * itemsize, math.prod(shape[split:]) * itemsize
