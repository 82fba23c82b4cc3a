"""What Lance and the operating system raise, as `StorageError`."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rollstore.schema.errors import RollstoreError, StorageError
from rollstore.storage.backends import secrets

_RUST_LOCATION = re.compile(r",? (location: )?/\S+\.rs:\d+:\d+")
_NO_ACCESS = re.compile(
    r"\((os error (?!2\)|22\))\d+)\)|\[Errno (?!2\]|22\])\d+\]|Permission denied|Too many open files|the disk is full"
    r"|does not answer|the server answers (?!NoSuchKey|InvalidRange|404)|status code: (?!404|416)\d+"
    r"|HTTP error|malloc of size|[Oo]ut of memory"
)


def is_damage(error: BaseException) -> bool:
    """Whether a read failed for what the file holds, and not for want of permission, memory or a server."""
    is_memory = isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError)
    return not is_memory and not _NO_ACCESS.search(str(error))


@contextmanager
def reported(doing: str) -> Iterator[None]:
    """`doing` completes the sentence "cannot ..."."""
    try:
        yield
    except (RollstoreError, KeyboardInterrupt, SystemExit, GeneratorExit, Warning):
        raise
    except BaseException as error:  # A panic in Lance is not an Exception.
        text = _RUST_LOCATION.sub("", str(error))
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in text:
            text = "the disk is full"
        elif server := re.search(r"Error performing \w+ (https?://[^/\s]+).*error sending request", text, re.DOTALL):
            text = f"the server {server[1]} does not answer"
        is_harmless = secrets.hidden(str(error)) == str(error)  # A traceback prints the cause too.
        raise StorageError(f"cannot {doing}: {secrets.hidden(text)}") from (error if is_harmless else None)
