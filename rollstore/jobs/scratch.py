"""The hidden folder in which an export is written, and removing those that killed exports have left."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollstore import posix

_PREFIX, _LOCK = ".rollstore-export-", "lock"
_IDLE_SECONDS = 24 * 3600


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty folder. The lock beside it tells that its process lives, even while that is suspended."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It may be another user's, or another export may be removing it.
            _remove_if_abandoned(folder)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        claim, out = Path(name, "claim"), Path(name, "out")
        with claim.open("wb") as file:
            with suppress(OSError):  # On a file system without locks, the folder is judged by its age.
                posix.lock(file.fileno())
                claim.rename(claim.with_name(_LOCK))  # Only now, so that no one finds it before it is held.
            out.mkdir()
            yield out


def _remove_if_abandoned(folder: Path) -> None:
    if (folder / _LOCK).is_file():
        with (folder / _LOCK).open("r+b") as file:
            if posix.lock(file.fileno(), wait=False):
                shutil.rmtree(folder)
    # Without a lock, its export is just beginning or is of a version that takes none.
    elif all(time.time() - path.lstat().st_mtime > _IDLE_SECONDS for path in (folder, *folder.rglob("*"))):
        shutil.rmtree(folder)
