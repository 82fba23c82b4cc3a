"""Copying from mapped pages into batches.

A page table has a row for each page: its address and its number of entries. Every copy is checked against it and
against the size of the output, so a damaged row table gives an error and never a read outside a map.
"""

from collections.abc import Sequence

import numpy as np

from rollstore.read.addresses import int32_at, int64_at, memcpy, memset, prefetch, prefetch_to_l2
from rollstore.schema.compiled import inlined, kernel

_AHEAD = 12  # items whose memory is on its way while one is copied
_AT_ONCE = 256  # items whose windows are asked for together; the processor remembers the pages of no more
_HEAD = 256  # the bytes of each window that are asked for before any is copied
_OBJECT_HEADER = object.__basicsize__  # the bytes that every Python object begins with


def page_table(buffers: Sequence[np.ndarray], itemsize: int) -> np.ndarray:
    """The caller keeps `buffers` alive for as long as it uses the table."""
    return np.array([(buffer.ctypes.data, buffer.nbytes // itemsize) for buffer in buffers], np.int64).reshape(-1, 2)


@inlined
def _copy(target: int, source: int, size: int) -> None:
    """A copy of a constant size is an instruction, and any other a call. So a small one is two overlapping parts."""
    if size > 128:
        memcpy(target, source, size)
    elif size >= 64:
        memcpy(target, source, 64)
        memcpy(target + size - 64, source + size - 64, 64)
    elif size >= 32:
        memcpy(target, source, 32)
        memcpy(target + size - 32, source + size - 32, 32)
    elif size >= 16:
        memcpy(target, source, 16)
        memcpy(target + size - 16, source + size - 16, 16)
    elif size >= 8:
        memcpy(target, source, 8)
        memcpy(target + size - 8, source + size - 8, 8)
    elif size >= 4:
        memcpy(target, source, 4)
        memcpy(target + size - 4, source + size - 4, 4)
    else:
        memcpy(target, source, size)


@kernel
def copy_each(targets: np.ndarray, sources: np.ndarray, size: int) -> None:
    """Between addresses that the caller has worked out itself, and not from a store's tables."""
    for at in range(len(targets)):
        _copy(targets[at], sources[at], size)


@kernel
def _copy_run(pages: int, page_count: int, page: int, offset: int, count: int, itemsize: int, target: int) -> bool:
    """Copy `count` entries, from `offset` entries after the beginning of `page`. pages: the page table's address."""
    while count > 0:
        if page < 0 or page >= page_count or offset < 0:
            return False
        entries = int64_at(pages + 16 * page + 8)
        here = min(count, entries - offset)
        if here > 0:
            memcpy(target, int64_at(pages + 16 * page) + offset * itemsize, here * itemsize)
            target += here * itemsize
            count -= here
            offset += here
        offset -= entries
        page += 1
    return True


ROWS, ROW_COUNT, PAGES, PAGE_COUNT, ITEMSIZE, OFFSETS, WIDTH, IS_RUN, IS_LATER, OUT, MASK = range(11)


def window_job(
    rows: np.ndarray, pages: np.ndarray, itemsize: int, offsets: np.ndarray, later: bool, out: int, mask: int
) -> list[int]:
    """A row of `jobs` for `gather_windows`. The caller keeps the arrays alive, unchanged in size, while it is used."""
    for array, dtype, tail in ((rows, np.int32, (3,)), (pages, np.int64, (2,)), (offsets, np.int64, ())):
        assert array.dtype == dtype and array.shape[1:] == tail and array.flags.c_contiguous
    assert len(offsets)
    assert _data_of(id(offsets)) == offsets.ctypes.data  # A numpy that lays out arrays otherwise must not get further.
    places = [rows.ctypes.data, len(rows), pages.ctypes.data, len(pages), itemsize, offsets.ctypes.data, len(offsets)]
    return [*places, bool((np.diff(offsets) == 1).all()), later, out, mask]


@kernel
def _data_of(array: int) -> int:
    """Where the values of the array with this `id` lie. It is `PyArray_DATA`, which is part of numpy's ABI."""
    return int64_at(array + _OBJECT_HEADER)


@kernel
def gather_windows(
    jobs: np.ndarray, episodes: np.ndarray, steps: np.ndarray, later: np.ndarray, outs: np.ndarray, sources: np.ndarray
) -> int:
    """For each job, out[i, j] = entry steps[i] + offsets[j] of episodes[i], clamped to it; zero if it has none.

    A job that IS_LATER takes `later` for `steps`. Its mask is true where nothing was clamped.
    outs: the `id` of each output, which the caller has made to fit its job. So one compiled kernel serves any number
    of arrays, of any dtype and shape. sources: room for `[jobs, items]` addresses. Returns a job that failed, or -1.
    """
    batch = len(episodes)
    if len(steps) != batch or len(later) != batch or sources.shape != (len(jobs), batch):
        return 0
    # The reads are scattered and each misses the cache. Asking for many of them first lets the misses overlap.
    for start in range(0, batch, _AT_ONCE):
        some = slice(start, min(start + _AT_ONCE, batch))
        for job in range(len(jobs)):
            for episode in episodes[some]:
                if not 0 <= episode < jobs[job, ROW_COUNT]:
                    return job
                prefetch(jobs[job, ROWS] + 12 * episode)
        for job in range(len(jobs)):
            at = later if jobs[job, IS_LATER] else steps
            _find_runs(jobs[job], episodes[some], at[some], sources[job, some])
        for job in range(len(jobs)):
            at = later if jobs[job, IS_LATER] else steps
            if not _copy_windows(jobs[job], episodes[some], at[some], sources[job, some], outs, start):
                return job
    return -1


@kernel
def _copy_windows(
    job: np.ndarray, episodes: np.ndarray, steps: np.ndarray, sources: np.ndarray, outs: np.ndarray, first: int
) -> bool:
    """Into the rows of the job's outputs from `first` on."""
    width, size = job[WIDTH], job[ITEMSIZE] * job[WIDTH]
    target = _data_of(outs[job[OUT]]) + first * size
    mask = _data_of(outs[job[MASK]]) + first * width if job[MASK] >= 0 else 0
    if mask:
        memset(mask, 1, len(episodes) * width)
    if _copy_runs(target, sources, size):
        return True
    for i in range(len(episodes)):
        own_mask = mask + i * width if mask else 0
        if not sources[i] and not _copy_clamped(job, episodes[i], steps[i], target + i * size, own_mask):
            return False
    return True


@kernel
def _find_runs(job: np.ndarray, episodes: np.ndarray, steps: np.ndarray, sources: np.ndarray) -> None:
    """The address of each window that is one run of bytes in one page, and 0 for the others."""
    rows, pages, page_count, itemsize, width = job[ROWS], job[PAGES], job[PAGE_COUNT], job[ITEMSIZE], job[WIDTH]
    shift, is_run, head = int64_at(job[OFFSETS]), job[IS_RUN], min(itemsize * width, _HEAD)
    for i in range(len(episodes)):
        row, first, source = rows + 12 * episodes[i], steps[i] + shift, 0
        page, offset = int32_at(row), int32_at(row + 4)
        fits = is_run and first >= 0 and first + width <= int32_at(row + 8) and 0 <= page < page_count
        if fits and 0 <= offset <= int64_at(pages + 16 * page + 8) - first - width:
            source = int64_at(pages + 16 * page) + (offset + first) * itemsize
            _ask_for(source, head)
        sources[i] = source


@inlined
def _ask_for(source: int, size: int) -> None:
    prefetch_to_l2(source)
    prefetch_to_l2(source + size - 1)
    if size > 65:  # It may touch more than two cache lines.
        for line in range(64, size - 1, 64):
            prefetch_to_l2(source + line)


@kernel
def _copy_runs(target: int, sources: np.ndarray, size: int) -> bool:
    """Copy `size` bytes from each address but 0, end to end. Returns whether that was all of them."""
    is_all = True
    for i in range(len(sources)):
        if size > _HEAD and i + 2 < len(sources) and sources[i + 2]:  # the rest of a long run, shortly before its turn
            for line in range(_HEAD, min(size, 4096), 64):
                prefetch(sources[i + 2] + line)
        if sources[i]:
            _copy(target + i * size, sources[i], size)
        else:
            is_all = False
    return is_all


@kernel
def _copy_clamped(job: np.ndarray, episode: int, step: int, target: int, mask: int) -> bool:
    row, itemsize = job[ROWS] + 12 * episode, job[ITEMSIZE]
    page, offset, count = int32_at(row), int32_at(row + 4), int32_at(row + 8)
    for j in range(job[WIDTH]):
        wanted = step + int64_at(job[OFFSETS] + 8 * j)
        entry = min(max(wanted, 0), count - 1)
        if mask and (entry != wanted or count <= 0):
            memset(mask + j, 0, 1)
        if count <= 0:
            memset(target + j * itemsize, 0, itemsize)
        elif not _copy_run(job[PAGES], job[PAGE_COUNT], page, offset + entry, 1, itemsize, target + j * itemsize):
            return False
    return True


@kernel
def _fill(target: int, count: int, entry: np.ndarray) -> None:
    itemsize, filled = len(entry), 0
    is_even = True
    for byte in entry:
        is_even &= byte == entry[0]
    if is_even:
        memset(target, entry[0], count * itemsize)
    while not is_even and filled < count:  # one entry, then doubling what is there
        some = min(max(filled, 1), count - filled)
        memcpy(target + filled * itemsize, target if filled else np.int64(entry.ctypes.data), some * itemsize)
        filled += some


@kernel
def gather_runs(
    rows: np.ndarray,
    pages: np.ndarray,
    episodes: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
    width: int,
    fill: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Row i of `out` gets `counts[i]` entries of an episode from `firsts[i]` on, and is filled up to `width`.

    fill: uint8, one entry. out: uint8, flat.
    """
    itemsize, table, batch = len(fill), np.int64(pages.ctypes.data), len(episodes)
    if len(firsts) != batch or len(counts) != batch or len(out) != batch * width * itemsize or not itemsize:
        return False
    for i in range(batch):
        episode, first, count = episodes[i], firsts[i], counts[i]
        if not (0 <= episode < len(rows) and 0 <= count <= width and 0 <= first <= max(rows[episode, 2], 0) - count):
            return False
        target = np.int64(out.ctypes.data) + i * width * itemsize
        if not _copy_run(table, len(pages), rows[episode, 0], rows[episode, 1] + first, count, itemsize, target):
            return False
        _fill(target + count * itemsize, width - count, fill)
    return True


@kernel
def gather_rows(
    rows: np.ndarray, pages: np.ndarray, episodes: np.ndarray, places: np.ndarray, fill: np.ndarray, out: np.ndarray
) -> bool:
    """Copy each episode's entries to entry `places[i]` of `out`, and fill the gaps. Places ascend.

    fill: uint8, one entry. out: uint8, flat.
    """
    itemsize, table = len(fill), np.int64(pages.ctypes.data)
    if len(places) != len(episodes) or not itemsize:
        return False
    for episode in episodes:
        if not 0 <= episode < len(rows):
            return False
    base, total, done = np.int64(out.ctypes.data), len(out) // itemsize, 0
    for i in range(len(episodes)):
        page, offset, count = rows[episodes[i], 0], rows[episodes[i], 1], max(rows[episodes[i], 2], 0)
        if not done <= places[i] <= total - count:
            return False
        following = episodes[min(i + 1, len(episodes) - 1)]
        if 0 <= rows[following, 0] < len(pages):  # on its way while this one is copied
            source = pages[rows[following, 0], 0] + rows[following, 1] * itemsize
            for line in range(0, min(rows[following, 2] * itemsize, 4096), 64):
                prefetch(source + line)
        _fill(base + done * itemsize, places[i] - done, fill)
        if not _copy_run(table, len(pages), page, offset, count, itemsize, base + places[i] * itemsize):
            return False
        done = places[i] + count
    _fill(base + done * itemsize, total - done, fill)
    return True


@kernel
def gather_entries(
    rows: np.ndarray, pages: np.ndarray, itemsize: int, episodes: np.ndarray, entries: np.ndarray, out: np.ndarray
) -> bool:
    """out[i, j] = entry entries[i, j] of episodes[i], and zero for entry -1. out: uint8, flat."""
    batch, width = entries.shape
    table, target = np.int64(pages.ctypes.data), np.int64(out.ctypes.data)
    if len(episodes) != batch or len(out) != batch * width * itemsize or not width:
        return False
    for i in range(-_AHEAD, batch):
        coming = i + _AHEAD
        if coming < batch:
            if not 0 <= episodes[coming] < len(rows):
                return False
            source = _in_one_page(rows, pages, itemsize, episodes[coming])
            if source:
                prefetch(source + (entries[coming, width - 1] + 1) * itemsize - 1)
                for j in range(width):
                    prefetch(source + entries[coming, j] * itemsize)
        if i < 0:
            continue
        page, offset, count = rows[episodes[i], 0], rows[episodes[i], 1], rows[episodes[i], 2]
        source = _in_one_page(rows, pages, itemsize, episodes[i])
        first, strays = entries[i, 0], 0
        for j in range(width):
            strays |= entries[i, j] - first - j
        if source and not strays and 0 <= first <= count - width:
            _copy(target, source + first * itemsize, width * itemsize)
            target += width * itemsize
            continue
        for j in range(width):
            entry = entries[i, j]
            if source and 0 <= entry < count:
                _copy(target, source + entry * itemsize, itemsize)
            elif entry < 0:
                memset(target, 0, itemsize)
            elif entry >= count or not _copy_run(table, len(pages), page, offset + entry, 1, itemsize, target):
                return False
            target += itemsize
    return True


@kernel
def _in_one_page(rows: np.ndarray, pages: np.ndarray, itemsize: int, episode: int) -> int:
    """The address of an episode's entries, or 0 unless one page has them all."""
    page, offset, count = rows[episode, 0], rows[episode, 1], rows[episode, 2]
    fits = 0 <= page < len(pages) and 0 <= offset <= pages[page, 1] - count
    return pages[page, 0] + offset * itemsize if fits else 0
