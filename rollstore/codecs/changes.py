"""The `lossless` codec's inner loop, compiled."""

import numpy as np

from rollstore.schema.compiled import kernel


@kernel
def apply_changes(mask: np.ndarray, values: np.ndarray, words: np.ndarray) -> bool:
    """Put `values` into the words whose bit is set. False if there are not equally many of both."""
    used = 0
    for at in range(len(mask)):
        if mask[at]:
            for bit in range(8):
                if mask[at] << bit & 128:
                    if used == len(values) or 8 * at + bit >= len(words):
                        return False
                    words[8 * at + bit] = values[used]
                    used += 1
    return used == len(values)
