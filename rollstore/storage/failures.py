"""What Lance and the operating system raise, as `StorageError`."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rollstore.schema.errors import RollstoreError, StorageError

_RUST_LOCATION = re.compile(r",? (location: )?/\S+\.rs:\d+:\d+")


@contextmanager
def reported(doing: str) -> Iterator[None]:
    """`doing` completes the sentence "cannot ..."."""
    try:
        yield
    except (RollstoreError, KeyboardInterrupt, SystemExit, GeneratorExit, Warning):
        raise
    except BaseException as error:  # a panic in Lance is no Exception
        text = _RUST_LOCATION.sub("", str(error))
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in text:
            text = "the disk is full"
        raise StorageError(f"cannot {doing}: {text}") from error
