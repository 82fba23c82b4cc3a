"""Pictures inside lists and dicts. Each is stored as a file, and a short placeholder takes its place in the text.

`<image HASH>` stands for the picture in base64, as in a data URL. `<image HASH bytes>` and `<image HASH PIL>` stand
for the file itself and for a PIL image.
"""

import base64
import hashlib
import io
import re
from collections.abc import Callable
from typing import Any

from PIL import Image

from rollstore.codecs import encoded
from rollstore.schema.errors import InputError

PLACEHOLDER = re.compile(r"<image ([0-9a-f]{24})(?: (bytes|PIL))?>")
_DATA_URL = re.compile(r"(?<=;base64,)[A-Za-z0-9+/]{32,}={0,2}")


def digest(picture: bytes) -> str:
    return hashlib.sha256(picture).hexdigest()[:24]


def placeholder(picture: bytes, kind: str = "") -> str:
    return f"<image {digest(picture)}{kind and ' '}{kind}>"


def _base64(picture: bytes) -> str:
    return base64.b64encode(picture).decode()


class Extractor:
    """Takes pictures out of values. It decodes each distinct one once, to check it."""

    def __init__(self) -> None:
        self._whole: set[str] = set()

    def _checked(self, value: Any) -> bytes:
        picture = encoded.to_bytes(value)
        if (key := digest(picture)) not in self._whole:
            encoded.check(picture)
            if len(self._whole) > 4096:
                self._whole.clear()
            self._whole.add(key)
        return picture

    def _marked(self, text: str, found: list[bytes]) -> str:
        try:
            picture = self._checked(text)
        except InputError:
            return text
        found.append(picture)
        # Base64 with line breaks could not be written again from the picture, so it stays too.
        return placeholder(picture) if len(text) == -(-len(picture) // 3) * 4 and _base64(picture) == text else text

    def take(self, value: Any, found: list[bytes], bare: bool = False) -> Any:
        """`value` with placeholders. bare: whether a text may be base64 without being a data URL."""
        if isinstance(value, str):
            if ";base64," in value:
                return _DATA_URL.sub(lambda match: self._marked(match[0], found), value)
            return self._marked(value, found) if bare and len(value) >= 32 else value
        if isinstance(value, list):
            return [self.take(part, found, bare) for part in value]
        if isinstance(value, dict):
            return {key: self.take(part, found, bare) for key, part in value.items()}
        if not encoded.looks_like_picture(value):
            return value
        found.append(picture := self._checked(value))
        return placeholder(picture, "PIL" if isinstance(value, Image.Image) else "bytes")


def restored(value: Any, find: Callable[[str], bytes | None]) -> Any:
    """`value` with its pictures as they were given. find: a picture by its digest. Other placeholders are just text."""
    if isinstance(value, list):
        return [restored(part, find) for part in value]
    if isinstance(value, dict):
        return {key: restored(part, find) for key, part in value.items()}
    if not isinstance(value, str) or "<image " not in value:
        return value
    if (whole := PLACEHOLDER.fullmatch(value)) and whole[2] and (picture := find(whole[1])):
        return picture if whole[2] == "bytes" else Image.open(io.BytesIO(picture), formats=encoded.FORMATS).copy()

    def text(match: re.Match[str]) -> str:
        file = None if match[2] else find(match[1])
        return _base64(file) if file else match[0]

    return PLACEHOLDER.sub(text, value)


def with_data_urls(text: str, find: Callable[[str], bytes | None]) -> str:
    """JSON text with each picture in base64, which is the one form that JSON can hold."""

    def written(match: re.Match[str]) -> str:
        if not (file := find(match[1])):
            return match[0]
        kind = "png" if file.startswith(b"\x89PNG") else "webp" if file.startswith(b"RIFF") else "jpeg"
        return f"data:image/{kind};base64," * bool(match[2]) + _base64(file)

    return PLACEHOLDER.sub(written, text)
