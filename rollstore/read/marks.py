"""Whether the cache has the entries that a batch is about to read."""

import numpy as np

from rollstore.read.addresses import int8_at
from rollstore.schema.compiled import kernel

UNMAPPED, LOCAL = 0, -1  # in place of the address of a file's marks


@kernel
def are_marked(
    rows: np.ndarray,
    pages: np.ndarray,
    itemsize: int,
    episodes: np.ndarray,
    firsts: np.ndarray,
    lasts: np.ndarray,
    before: int,
    after: int,
) -> bool:
    """Whether the entries from `firsts + before` to `lasts + after`, clamped to their episodes, are all there.

    pages: for each, its position in its file, its number of entries, and the address of its file's marks.
    What lies outside the tables is left to the kernel that copies, which refuses it.
    """
    for i in range(min(len(episodes), len(firsts), len(lasts))):
        episode = episodes[i]
        if not 0 <= episode < len(rows) or rows[episode, 2] <= 0 or lasts[i] < firsts[i]:
            continue
        page, offset, end = np.int64(rows[episode, 0]), rows[episode, 1], rows[episode, 2] - 1
        first, last = offset + min(max(firsts[i] + before, 0), end), offset + min(max(lasts[i] + after, 0), end)
        while last >= 0 and 0 <= page < len(pages):
            position, entries, marks = pages[page, 0], pages[page, 1], pages[page, 2]
            if marks == UNMAPPED:
                return False
            if first < entries and marks != LOCAL:
                start, stop = position + max(first, 0) * itemsize, position + min(last + 1, entries) * itemsize
                for block in range(start >> 12, (stop + 4095) >> 12):  # A block has 4096 bytes.
                    if not int8_at(marks + block):
                        return False
            page, first, last = page + 1, first - entries, last - entries
    return True
