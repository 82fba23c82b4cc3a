"""Checking rows against their checksums one at a time, in bounded memory and without Lance, so in workers too."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rollstore.schema.errors import StorageError
from rollstore.schema.layout import COUNT, Layout, Page

_READ_BYTES = 4 << 20


class RowChecks(NamedTuple):
    """remainders: what `columns` must add up to in each row. pending: whether a row is yet to be seen intact.

    columns: each one's first name, layout, bytes in an entry (0 for text and chunks), and whether a row is a list.
    """

    remainders: np.ndarray
    pending: np.ndarray
    columns: list[tuple[bytes, Layout, int, bool]]

    def holds(self, row: int) -> bool:
        if self.pending[row]:
            try:
                total = sum(_crc(*column, row) for column in self.columns)
            except (ValueError, IndexError, FileNotFoundError):  # An offset or a file is not what it should be.
                return False
            self.pending[row] = total % 2**32 != self.remainders[row]
        return not self.pending[row]


def _crc(name: bytes, layout: Layout, width: int, is_list: bool, row: int) -> int:
    if layout.rows[row, COUNT] < 0:
        return 0
    crc = zlib.crc32(name)
    for content in pieces(layout, width, is_list, row):
        crc = zlib.crc32(content, crc)
    return crc


def pieces(layout: Layout, width: int, is_list: bool, row: int) -> Iterator[bytes]:
    """A row's bytes, a few MB at a time."""
    number, start, count = layout.rows[row].tolist()
    stop = start + count
    while start < stop:
        page = layout.pages[number]
        if start < page.entries:
            yield from _contents(page, start, min(stop, page.entries), width, is_list)
        number, start, stop = number + 1, max(start - page.entries, 0), stop - page.entries


def _contents(page: Page, start: int, stop: int, width: int, is_list: bool) -> Iterator[bytes]:
    """The bytes of some of a page's entries, as the checksum covers them."""
    if width:
        for at in range(start * width, stop * width, _READ_BYTES):
            yield _read(page, page.position + at, min(stop * width - at, _READ_BYTES))
        return
    before = min(start, 1)  # An entry begins where the one before it ends.
    ends = np.frombuffer(_read(page, page.ends + 8 * (start - before), 8 * (stop - start + before)), np.int64)
    edges = np.concatenate([[0] * (1 - before), ends % page.modulus]).astype(np.int64)
    if (np.diff(edges) < 0).any() or edges[-1] > page.size:
        raise ValueError("offsets are out of order")
    content = _read(page, page.position + int(edges[0]), int(edges[-1] - edges[0]))
    yield np.insert(np.frombuffer(content, np.uint8), edges[1:] - edges[0], 0xFF).tobytes() if is_list else content


def _read(page: Page, position: int, size: int) -> bytes:
    if page.remote:
        return page.remote.read(position, position + size)
    with open(page.path, "rb") as file:
        file.seek(position)
        return file.read(size)


class Referred(NamedTuple):
    """Chunks or shared values. The episode in row r refers to those numbered `which[starts[r] : starts[r + 1]]`."""

    checks: RowChecks
    which: np.ndarray
    starts: np.ndarray

    def holds(self, row: int) -> bool:
        return all(map(self.checks.holds, self.which[self.starts[row] : self.starts[row + 1]].tolist()))


@dataclass(frozen=True)
class EpisodeChecks:
    """Episode e has the row `rows[e]`."""

    uri: str
    ids: np.ndarray
    rows: np.ndarray
    episodes: RowChecks
    referred: list[Referred]
    pending: np.ndarray  # by row

    def take(self, positions: np.ndarray) -> "EpisodeChecks":
        return replace(self, rows=self.rows[positions])

    def check(self, positions: np.ndarray | slice) -> None:
        """Raise unless these episodes and all that they refer to are as they were written. Each is read only once."""
        rows = self.rows[positions]
        for row in rows[self.pending[rows]].tolist():
            try:
                is_intact = self.episodes.holds(row) and all(each.holds(row) for each in self.referred)
            except OSError as error:
                raise StorageError(f"cannot read episode {self.ids[row]} of {self.uri}: {error}") from None
            if not is_intact:
                raise StorageError(f"episode {self.ids[row]} of {self.uri} fails its checksum; run `rollstore verify`")
            self.pending[row] = False
