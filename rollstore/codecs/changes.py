"""The `lossless` codec's inner loops, compiled."""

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


@kernel
def join_planes(planes: np.ndarray, lag: int, words: np.ndarray) -> None:
    """planes: uint8 `[bytes of a word, words]`. Each step is a loop of its own, so that it can be vectorised."""
    count, word = len(words), words.dtype.type
    for at in range(count):
        words[at] = planes[-1, at]
    for plane in range(len(planes) - 2, -1, -1):
        for at in range(count):
            words[at] = word(words[at] << word(8)) | planes[plane, at]
    if lag:
        for at in range(count):
            words[at] = word(words[at] >> word(1)) ^ word(word(0) - (words[at] & word(1)))
    for start in range(lag):
        total, lane = word(0), words[start::lag]
        for at in range(len(lane)):
            total = word(total + lane[at])
            lane[at] = total
