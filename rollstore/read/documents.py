"""From stored text to what was given: strings, and documents with their pictures."""

from collections.abc import Iterable, Iterator
from typing import Any

from rollstore.codecs import inline
from rollstore.read.columns import Column
from rollstore.read.frames import FrameColumn
from rollstore.schema import documents


class Decoder:
    """Reads the pictures of some episodes only as far as their documents ask for them, and each once."""

    def __init__(self, pictures: Column | None, positions: Iterable[int]) -> None:
        self._files = _files(pictures, positions) if isinstance(pictures, FrameColumn) else None
        self._found: dict[str, bytes] = {}

    def decode(self, texts: Any) -> Any:
        """texts: an entry of a text column, or lists of them."""
        if isinstance(texts, list):
            return [self.decode(text) for text in texts]
        if not isinstance(texts, str) or (value := documents.loads(texts)) is texts:
            return texts
        return inline.restored(value, self._find) if self._files and "<image " in texts else value

    def as_text(self, texts: Any) -> Any:
        """As `decode`, but a document is JSON text, and its pictures are data URLs."""
        if isinstance(texts, list):
            return [self.as_text(text) for text in texts]
        if not isinstance(texts, str) or isinstance(value := documents.loads(texts), str):
            return value if isinstance(texts, str) else texts
        return inline.with_data_urls(texts.removesuffix(documents.MARK), self._find)

    def _find(self, digest: str) -> bytes | None:
        while digest not in self._found and self._files and (file := next(self._files, None)):
            self._found[inline.digest(file)] = file
        return self._found.get(digest)


def _files(pictures: FrameColumn, positions: Iterable[int]) -> Iterator[bytes]:
    for position in dict.fromkeys(positions):
        yield from pictures.files(position)
