"""What leases say. Clean-up spares whatever they name."""

import json
import os
import sys
from typing import NamedTuple

from rollstore.storage.backends.base import Backend


class Claim(NamedTuple):
    """A reader names the `versions` that it reads, and a writer the first `chunk` that it may yet refer to.

    since: from when on other processes have been writing files for this writer to commit.
    A replay buffer names no versions at all, and so only keeps the columns from being renamed.
    A claim with neither is a reader's who is still choosing, and so may come to need any version.
    """

    versions: dict[str, int] | None = None
    chunk: int | None = None
    since: float | None = None
    holder: str = "a process"

    @property
    def is_choosing(self) -> bool:
        return self.versions is None and self.chunk is None

    @property
    def relies_on_names(self) -> bool:
        return self.chunk is not None or self.versions == {}


def content(versions: dict[str, int] | None = None, chunk: int | None = None, since: float | None = None) -> bytes:
    program = os.path.basename(sys.argv[0])[:40] if sys.argv else ""  # Its arguments could hold secrets.
    claim = Claim(versions, chunk, since, f"process {os.getpid()} ({program or 'python'})")
    said = {key: value for key, value in claim._asdict().items() if value is not None}
    return json.dumps(said).encode().ljust(512)  # A lease's content must never shrink.


def read(folder: Backend) -> list[Claim]:
    claims = []
    for written in folder.leases():
        try:
            claims.append(Claim(**json.loads(written)))
        except (ValueError, TypeError):  # It is being written just now.
            claims.append(Claim())
    return claims
