"""Announcing the chunks that hold some frames, and of a large chunk only the bytes that those frames need."""

from contextlib import suppress

import numpy as np

from rollstore import codecs
from rollstore.read.maps import Pages
from rollstore.schema.layout import merged, runs_in_pages, starts_of

LARGE_BYTES = 256 << 10  # From here on, it pays to wait for a chunk's table of frames, and then to read less.
_TABLE_BYTES = 8 << 10


def announce_frames(pages: Pages, codec: str, places: np.ndarray, counts: np.ndarray, is_few: np.ndarray) -> None:
    """places: `[n, 3]`, as from `FrameColumn.locate`, of the first of `counts` frames in a chunk.

    is_few: whether those are the smaller part of their chunk. From a bucket, a chunk always comes whole.
    """
    is_large = np.array([not page.remote and page.size > page.entries * LARGE_BYTES for page in pages.pages], bool)
    edges = starts_of(pages.places[:, 1])
    numbers = edges[places[:, 0]] + places[:, 1]
    is_part = is_few & is_large[places[:, 0]] & (numbers < edges[-1])
    if len(whole := merged(numbers[~is_part, None] + np.arange(2))):
        pages.announce_blobs(whole[:, :1] * np.arange(2), whole[:, 1] - whole[:, 0])
    if is_part.any():
        _announce_parts(pages, codec, places[is_part], counts[is_part])


def _announce_parts(pages: Pages, codec: str, places: np.ndarray, counts: np.ndarray) -> None:
    numbers, offsets, _ = runs_in_pages(pages.places[:, 1], places[:, 0], places[:, 1], 1)
    pieces = pages.extents(zip(numbers.tolist(), offsets.tolist(), strict=True))
    positions, sizes = np.array([piece[1:] for piece in pieces], np.int64).T
    pages.announce(np.column_stack([numbers, positions, np.minimum(sizes, _TABLE_BYTES)]))
    ranges = []
    rows = np.column_stack([numbers, positions, places[:, 2], counts]).tolist()
    for chunk, (number, position, first, count) in zip(pages.slices(pieces), rows, strict=True):
        with suppress(ValueError):  # Damage is for the read to report.
            needed = codecs.bytes_of(codec, chunk.data, range(first, first + count))
            ranges += [(number, position + start, stop - start) for start, stop in needed]
    pages.announce(np.array(ranges, np.int64).reshape(-1, 3))
