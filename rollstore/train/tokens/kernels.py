"""Writing a batch's ids, labels and positions. Every array has the batch's rows end to end."""

import numpy as np

from rollstore.schema.compiled import kernel
from rollstore.train.padding import IGNORED


@kernel
def write_ids(
    values: np.ndarray, field: int, sizes: np.ndarray, places: np.ndarray, in_loss: np.ndarray, out: np.ndarray
) -> None:
    """One field's runs, which lie end to end in `values`. out: the ids and the labels."""
    done = 0
    for turn in range(len(sizes)):
        size, place = sizes[turn, field], places[turn, field]
        run, ids, labels = values[done : done + size], out[0][place : place + size], out[1][place : place + size]
        if in_loss[turn, field]:
            for at in range(size):
                ids[at] = labels[at] = run[at]
        else:
            for at in range(size):
                ids[at], labels[at] = run[at], IGNORED
        done += size


@kernel
def write_frame(starts: np.ndarray, lengths: np.ndarray, pad_id: int, is_packed: bool, out: np.ndarray) -> None:
    """The positions, and the padding. out: the ids, the labels, the positions and, unless packed, the mask."""
    for row in range(len(starts)):
        start, end = starts[row], starts[row] + lengths[row]
        stop = starts[row + 1] if row + 1 < len(starts) else len(out[0])
        out[1][start] = IGNORED  # Nothing predicts a first token, least of all the sequence before it.
        _count(out[2][start:end], 0, 1)
        _count(out[0][end:stop], pad_id, 0)
        _count(out[1][end:stop], IGNORED, 0)
        _count(out[2][end:stop], 0, 1 if is_packed else 0)
        if not is_packed:
            _count(out[3][start:end], 1, 0)
            _count(out[3][end:stop], 0, 0)


@kernel
def _count(out: np.ndarray, first: int, step: int) -> None:
    for at in range(len(out)):
        out[at] = first + at * step


@kernel
def place_pictures(
    is_image: np.ndarray, starts: np.ndarray, lengths: np.ndarray, grids: np.ndarray, edges: np.ndarray, out: np.ndarray
) -> int:
    """mRoPE's `[3, total]` positions. Row r has `grids[edges[r] : edges[r + 1]]`. Returns a misfit row, or -1.

    A picture's tokens count along its time, height and width, and text goes on after the largest of these.
    """
    for row in range(len(starts)):
        at, end, position, picture = starts[row], starts[row] + lengths[row], 0, edges[row]
        while at < end:
            if not is_image[at]:
                out[0, at] = out[1, at] = out[2, at] = position
                at, position = at + 1, position + 1
                continue
            size = 1
            while at + size < end and is_image[at + size]:
                size += 1
            if picture == edges[row + 1]:
                return row
            frames, height, width = grids[picture, 0], grids[picture, 1], grids[picture, 2]
            merge = max(int(np.sqrt(max(frames * height * width, 0) // size) + 0.5), 1)  # patches along a token's side
            if height % merge or width % merge or frames * height * width != size * merge * merge:
                return row
            height, width = height // merge, width // merge
            for token in range(size):
                out[0, at + token] = position + token // (height * width)
                out[1, at + token] = position + token // width % height
                out[2, at + token] = position + token % width
            at, position, picture = at + size, position + max(frames, height, width), picture + 1
        if picture != edges[row + 1]:
            return row
    return -1


@kernel
def continue_positions(
    stored: np.ndarray, exists: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray
) -> None:
    """`[3, total]` from stored `[total, 3]`. Text that has none, such as a completion, goes on after the largest."""
    for row in range(len(starts)):
        following = 0
        for at in range(starts[row], starts[row] + lengths[row]):
            for dim in range(3):
                out[dim, at] = stored[at, dim] if exists[at] else following
            following = max(following, out[0, at] + 1, out[1, at] + 1, out[2, at] + 1)
