"""Pictures in a log, where they are data URLs."""

import base64

from rollstore.codecs.encoded import data_url


def is_picture(value: object) -> bool:
    return isinstance(value, str) and value.startswith("data:image/")


def is_exact(url: str) -> bool:
    """Whether the stored picture is enough to write the same URL again."""
    try:
        return data_url(base64.b64decode(url.partition(",")[2])) == url
    except ValueError:
        return False
