"""`Pages.extents`, compiled, for readers that take many chunks at once and by their addresses."""

import numpy as np

from rollstore.read.addresses import int64_at
from rollstore.schema.compiled import kernel

ADDRESS, SIZE, ENDS, ENTRIES, MODULUS = range(5)


@kernel
def find_blobs(table: np.ndarray, pages: np.ndarray, offsets: np.ndarray, extents: np.ndarray) -> None:
    """Fill in the address and the size of each. One that does not lie within its page gets the size 0."""
    for i in range(len(pages)):
        page, offset, start, stop = table[pages[i]], offsets[i], 0, 0
        if 0 <= offset < page[ENTRIES]:
            start = int64_at(page[ENDS] + 8 * offset - 8) % page[MODULUS] if offset else 0
            stop = int64_at(page[ENDS] + 8 * offset) % page[MODULUS]
        extents[i, 0], extents[i, 1] = page[ADDRESS] + start, stop - start if 0 <= start <= stop <= page[SIZE] else 0
