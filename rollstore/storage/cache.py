"""The cache folder, and keeping it within its size. Processes share it without locks.

Files are only ever removed whole. A process that has one mapped reads on, and lets go of it when it notices.
"""

import hashlib
import os
import time
from contextlib import suppress

from rollstore.schema.errors import InputError

DEFAULT_GB = 50
MIRROR, DECODED = ".mirror", ".arrow"
_DECODED_SECONDS = 86400  # A snapshot cannot make a decoded file again, so those are spared for a while.


def folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.environ.get("ROLLSTORE_CACHE") or os.path.join(home, "rollstore"))


def name_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def limit() -> int:
    given = os.environ.get("ROLLSTORE_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError, OverflowError):
        if (size := int(float(given) * 1e9)) > 0:
            return size
    raise InputError(f"ROLLSTORE_CACHE_GB must be a number above 0, got {given!r}")


class _Allowance:
    """What this process may still add before it looks at the whole folder again."""

    left = 0
    within: tuple[str, int] = "", 0
    removals = 0


def removals() -> int:
    """How many files this process has removed."""
    return _Allowance.removals


def make_room(size: int) -> None:
    """Call before adding `size` bytes. The files that were used longest ago go first."""
    home, most = within = folder(), limit()
    _Allowance.left -= size
    if _Allowance.left >= 0 and _Allowance.within == within:
        return
    os.makedirs(home, 0o700, exist_ok=True)
    files = []
    for entry in os.scandir(home):
        with suppress(FileNotFoundError):
            if entry.name.endswith((MIRROR, DECODED)):
                files.append((entry.stat().st_mtime, entry.stat().st_blocks * 512, entry.path))
    _Allowance.left, _Allowance.within = most // 256, within
    # A sixteenth of the limit is left free, which covers the allowances of 16 processes.
    excess = sum(taken for _, taken, _ in files) + size - most * 15 // 16
    for used, taken, path in sorted(files):
        if excess > 0 and (path.endswith(MIRROR) or used < time.time() - _DECODED_SECONDS):
            with suppress(FileNotFoundError):
                os.unlink(path)
            excess -= taken
            _Allowance.removals += 1
