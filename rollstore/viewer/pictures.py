"""The pictures of a conversation. Each comes from the store: an address in a message is never followed."""

import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rollstore.codecs import encoded, inline
from rollstore.codecs.pixels import has_pixels
from rollstore.display import alignment, film
from rollstore.read.frames import FrameColumn
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn
from rollstore.schema.documents import PICTURES
from rollstore.schema.sparse import MISSING, SIZE

_PLACEHOLDER = inline.PLACEHOLDER.pattern
IN_TEXT = re.compile(
    rf"(?:data:[\w/+.-]+;base64,)?{_PLACEHOLDER}|data:image/(?:png|jpe?g|webp);base64,[A-Za-z0-9+/]{{32,}}={{0,2}}"
)


class Entry(NamedTuple):
    field: str
    number: int


Picture = Entry | str  # Text is a data URL that was left in a message.


class Pictures:
    """Hands out an episode's pictures, and knows which of them have found no place in a message."""

    def __init__(self, one: Selection) -> None:
        streams = alignment.streams(one)
        columns = {name: column for name, column in one.columns.items() if has_pixels(column.spec)}
        self._one = one
        self._timed = [name for name, column in columns.items() if column.spec.is_timed]
        self._own = [
            name for name, column in columns.items() if not column.spec.is_timed and column.spec.axis not in streams
        ]
        self._by_digest: dict[str, Entry] | None = None
        self._placed: set[Entry] = set()
        self._waiting = deque(self._entries(name for name in self._own if name != PICTURES.name))

    def _entries(self, names: Iterable[str]) -> Iterator[Entry]:
        entries = (Entry(name, at) for name in names for at in range(self._one.columns[name].counts[0]))
        return filter(self._exists, entries)

    def _exists(self, entry: Entry) -> bool:
        column, at = self._one.columns[entry.field], entry.number
        if at >= column.counts[0]:
            return False
        return not isinstance(column, SparseColumn) or column.spans_between(0, at, at + 1)[0, SIZE] != MISSING

    def named(self, match: re.Match[str]) -> Picture | None:
        """What a match of `IN_TEXT` stands for. A placeholder that names no stored picture is only text."""
        if match[1] is None:
            return match[0]
        if self._by_digest is None:
            self._by_digest = {
                inline.digest(file): Entry(name, at)
                for name in self._own
                if isinstance(column := self._one.columns[name], FrameColumn) and column.spec.codec == "encoded"
                for at, file in enumerate(column.files(0))
            }
        if entry := self._by_digest.get(match[1]):
            self._placed.add(entry)
        return entry

    def next_own(self) -> Entry | None:
        """For a part that says only `{"type": "image"}`, which stands for the episode's pictures in their order."""
        if not self._waiting:
            return None
        self._placed.add(entry := self._waiting.popleft())
        return entry

    def at_step(self, step: int) -> list[Entry]:
        return [entry for name in self._timed if self._exists(entry := Entry(name, step))]

    def unplaced(self) -> list[Entry]:
        return [entry for entry in self._entries(self._own) if entry not in self._placed]


def file_of(one: Selection, picture: Picture) -> tuple[bytes, str]:
    """A picture's file, and its media type."""
    if isinstance(picture, str):
        encoded.check(content := encoded.to_bytes(picture))
        return content, encoded.media_type(content)
    column, file = one.column(picture.field), io.BytesIO()
    film.picture(column, 0, picture.number).save(file, "png", compress_level=1)
    return file.getvalue(), "image/png"
