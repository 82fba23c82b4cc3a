"""What the rate limiters of one store share on one machine: their counts, and who is there to act or to learn.

A thread shows its role by a shared lock on that role's file. The lock goes with the thread, or with a killed process.
"""

import dataclasses
import os
import struct
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollstore import posix
from rollstore.storage import cache
from rollstore.storage.database import Database
from rollstore.storage.failures import reported

ACTOR, LEARNER = 0, 1
ROLES = ("actors", "learners")
_LAYOUT = struct.Struct("<dqq")
_PATIENCE_SECONDS = 1.0
_files: "weakref.WeakSet[LockFile]" = weakref.WeakSet()


def _close_inherited_files() -> None:
    """A forked child shares its parent's locks, and would make a dead actor or learner seem to live."""
    for file in list(_files):
        file.close()


posix.after_fork(_close_inherited_files)


class LockFile:
    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.close = weakref.finalize(self, os.close, self.number)
        self.close.atexit = False  # A buffer is closed at exit, and needs it then.
        self.is_held = False
        _files.add(self)

    def take(self, shared: bool) -> bool:
        self.is_held = self.close.alive and posix.lock(self.number, shared, wait=False)
        return self.is_held

    def release(self) -> None:
        if self.is_held and self.close.alive:
            posix.unlock(self.number)
        self.is_held = False


@dataclasses.dataclass
class Totals:
    balance: float  # how many steps the actors are ahead by; below 0, the learners are
    counts: list[int]  # by role: the steps added, and the items drawn


class Ledger:
    """Its methods are called under the buffer's lock."""

    def __init__(self, database: Database) -> None:
        self._home = database.folder.journals(database.confirm_identity())
        self._job = f"count the steps and samples of {database.folder.uri}"
        with reported(self._job):
            if self._home.is_relative_to(cache.folder()):
                os.makedirs(cache.folder(), 0o700, exist_ok=True)
            self._home.mkdir(parents=True, exist_ok=True)
            self._file = LockFile(self._home / "rate")
        self._opened = weakref.WeakSet([self._file])
        self._probes = [self.role_file(ACTOR), self.role_file(LEARNER)]
        self._patience = _PATIENCE_SECONDS

    @property
    def is_open(self) -> bool:
        return self._file.close.alive

    def role_file(self, role: int) -> LockFile:
        with reported(self._job):
            self._opened.add(file := LockFile(self._home / f"rate.{ROLES[role]}"))
        return file

    def has(self, role: int) -> bool:
        """Whether any thread holds the role. Ask, and take a role, only inside `totals`."""
        is_free = self._probes[role].take(shared=False)
        self._probes[role].release()
        return not is_free

    @contextmanager
    def totals(self) -> Iterator[Totals]:
        """Changes are written back. A process that is suspended with the lock stops nobody: counts may be lost then."""
        with reported(self._job):
            limit = time.monotonic() + self._patience
            while not self._file.take(shared=False) and time.monotonic() < limit:
                time.sleep(0.0002)
            self._patience = _PATIENCE_SECONDS if self._file.is_held else 0
            try:
                before = posix.read_at(self._file.number, _LAYOUT.size, 0).ljust(_LAYOUT.size, b"\0")
                balance, *counts = _LAYOUT.unpack(before)
                yield (totals := Totals(balance, counts))
                if (after := _LAYOUT.pack(totals.balance, *totals.counts)) != before:
                    posix.write_at(self._file.number, after, 0)
            finally:
                self._file.release()

    def close(self) -> None:
        for file in list(self._opened):
            file.close()
