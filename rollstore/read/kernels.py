"""Copying from mapped pages into batches. All raw addresses are in this module.

A page table has a row for each page: its address and its number of entries. Every copy is checked against it and
against the size of the output, so a damaged row table gives an error and never a read outside a map.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rollstore.read.compiled import kernel

_BYTES = ir.IntType(8).as_pointer()


def page_table(buffers: Sequence[np.ndarray], itemsize: int) -> np.ndarray:
    """The caller keeps `buffers` alive for as long as it uses the table."""
    return np.array([(buffer.ctypes.data, buffer.nbytes // itemsize) for buffer in buffers], np.int64).reshape(-1, 2)


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, builder.inttoptr(args[0], _BYTES), builder.inttoptr(args[1], _BYTES), args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        word = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTES), word(0), word(3), word(1)])

    return types.void(types.int64), generate


@kernel
def _copy(target: int, source: int, size: int) -> None:
    """A copy of a constant size is one instruction, and any other a call."""
    if size == 4:
        _memcpy(target, source, 4)
    elif size == 8:
        _memcpy(target, source, 8)
    else:
        _memcpy(target, source, size)


@kernel
def _copy_run(pages: np.ndarray, page: int, offset: int, count: int, itemsize: int, target: int) -> bool:
    """Copy `count` entries, from `offset` entries after the beginning of `page`."""
    while count > 0:
        if page < 0 or page >= len(pages) or offset < 0:
            return False
        here = min(count, pages[page, 1] - offset)
        if here > 0:
            _memcpy(target, pages[page, 0] + offset * itemsize, here * itemsize)
            target += here * itemsize
            count -= here
            offset += here
        offset -= pages[page, 1]
        page += 1
    return True


@kernel
def gather_windows(
    rows: np.ndarray,
    pages: np.ndarray,
    itemsize: int,
    episodes: np.ndarray,
    steps: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
    mask: np.ndarray,
) -> bool:
    """out[i, j] = entry steps[i] + offsets[j] of episodes[i], clamped to the episode. Zero if it has no entries.

    out: uint8, flat. mask: bool `[B, K]`, true where nothing was clamped.
    """
    batch, width = len(episodes), len(offsets)
    if len(steps) != batch or len(out) != batch * width * itemsize or mask.shape != (batch, width) or not width:
        return False
    consecutive = True
    for j in range(width):
        consecutive &= offsets[j] == offsets[0] + j
    # The reads are scattered and each misses the cache. Asking for all of them first lets the misses overlap.
    for i in range(batch):
        if not 0 <= episodes[i] < len(rows):
            return False
        _prefetch(np.int64(rows.ctypes.data) + episodes[i] * rows.strides[0])
    size = itemsize * width
    ahead = min(size if consecutive else itemsize, 256)
    for i in range(batch):
        page = rows[episodes[i], 0]
        if 0 <= page < len(pages):
            source = pages[page, 0] + (rows[episodes[i], 1] + steps[i] + offsets[0]) * itemsize
            for line in range(source & -64, source + ahead, 64):
                _prefetch(line)
    for i in range(batch):
        page, offset, count = rows[episodes[i], 0], rows[episodes[i], 1], rows[episodes[i], 2]
        target = np.int64(out.ctypes.data) + i * size
        first = steps[i] + offsets[0]
        if count <= 0:
            out[i * size : (i + 1) * size] = 0
            mask[i] = False
        elif consecutive and first >= 0 and first + width <= count:
            if 0 <= page < len(pages) and 0 <= offset <= pages[page, 1] - first - width:
                _copy(target, pages[page, 0] + (offset + first) * itemsize, size)
            elif not _copy_run(pages, page, offset + first, width, itemsize, target):
                return False
            for j in range(width):
                mask[i, j] = True
        else:
            for j in range(width):
                wanted = steps[i] + offsets[j]
                entry = min(max(wanted, 0), count - 1)
                mask[i, j] = entry == wanted
                if not _copy_run(pages, page, offset + entry, 1, itemsize, target + j * itemsize):
                    return False
    return True


@kernel
def gather_rows(
    rows: np.ndarray,
    pages: np.ndarray,
    itemsize: int,
    episodes: np.ndarray,
    places: np.ndarray,
    fill: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Copy each episode's entries to entry `places[i]` of `out`, and fill the gaps. Places ascend.

    fill: uint8, one entry. out: uint8, flat.
    """
    if len(places) != len(episodes) or len(fill) != itemsize:
        return False
    base, total, done = np.int64(out.ctypes.data), len(out) // itemsize, 0
    for i in range(len(episodes) + 1):
        place = places[i] if i < len(episodes) else total
        if not done <= place <= total:
            return False
        filled = 0
        while done + filled < place:  # one entry, then doubling what is there
            count = min(max(filled, 1), place - done - filled)
            source = base + done * itemsize if filled else np.int64(fill.ctypes.data)
            _memcpy(base + (done + filled) * itemsize, source, count * itemsize)
            filled += count
        if i < len(episodes):
            episode = episodes[i]
            if not 0 <= episode < len(rows):
                return False
            count = max(rows[episode, 2], 0)
            done = place + count
            if done > total or not _copy_run(
                pages, rows[episode, 0], rows[episode, 1], count, itemsize, base + place * itemsize
            ):
                return False
    return True
