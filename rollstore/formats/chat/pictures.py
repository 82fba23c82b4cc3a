"""Pictures in a log, where they are data URLs."""

import base64
import re

_TYPES = {rb"\x89PNG": "image/png", rb"\xff\xd8": "image/jpeg", rb"GIF8": "image/gif", rb"RIFF.{4}WEBP": "image/webp"}


def data_url(content: bytes) -> str:
    kind = next((name for start, name in _TYPES.items() if re.match(start, content, re.S)), "application/octet-stream")
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def is_picture(value: object) -> bool:
    return isinstance(value, str) and value.startswith("data:image/")


def is_exact(url: str) -> bool:
    """Whether the stored picture is enough to write the same URL again."""
    try:
        return data_url(base64.b64decode(url.partition(",")[2])) == url
    except ValueError:
        return False
