"""What a store needs from the place where it lies. `Folder` and `Bucket` provide it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

from rollstore.schema.layout import RemoteFile
from rollstore.storage.backends.s3 import Item, Result

HOME = "_rollstore"  # for the files that are not Lance's
LEASES = f"{HOME}/leases"


class Entry(NamedTuple):
    size: int
    modified: float


class Lease(Protocol):
    """It tells clean-up what a reader or writer needs, until it is released or collected or its process dies."""

    def update(self, content: bytes) -> None:
        """The content must not shrink. Raises if the lease no longer protects anything."""

    def release(self) -> None: ...


class Backend(ABC):
    """Names are relative to the store, with slashes. Methods that are not abstract have the simplest case."""

    uri: str
    can_tear: bool  # A crash can tear a file that is not yet synced, so a version's number may be used again.
    lock_can_lapse: bool  # A process that stalls can lose its lock, and its writes can still arrive afterwards.
    maps_outlive_files: bool  # A mapped file stays readable after clean-up has removed it.
    replaced_seconds: float  # A version must stay this long after the next one is committed.
    orphan_seconds: float  # A data file that no version has is removed at this age.

    @property
    def options(self) -> dict[str, str] | None:
        """Lance's `storage_options`."""
        return None

    def path(self, name: str) -> str:
        return f"{self.uri}/{name}" if name else self.uri

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`map`, for work that waits for files."""
        return list(map(work, items))

    def remote(self, name: str, size: int) -> RemoteFile | None:
        """How to fetch a data file, unless it can be mapped where it is."""
        return None

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Replace a file durably: after a crash it has the old content or the new. Call with the commit lock held."""

    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Write a new file quickly. A crash can tear or lose it."""

    def change(self, name: str, edit: Callable[[bytes | None], bytes | None]) -> None:
        """Replace a file's content by what `edit` makes of it, unless that is None. It may be called again."""
        with self.lock():
            if (content := edit(self.read(name))) is not None:
                self.write(name, content)

    @abstractmethod
    def names(self, name: str = "") -> list[str]:
        """The files and folders directly in a folder, in order."""

    def first(self, name: str) -> str | None:
        return next(iter(self.names(name)), None)

    @abstractmethod
    def stat(self, name: str) -> Entry | None: ...

    @abstractmethod
    def files(self, name: str = "") -> dict[str, Entry]:
        """Every file below a folder."""

    @abstractmethod
    def remove(self, name: str) -> None: ...

    @abstractmethod
    def copy(self, name: str, to: str) -> None:
        """Copy a file that never changes, if it is there."""

    def sync(self, names: Iterable[str]) -> None:
        """Force files, and the folders that list them, to disk. Lance never does."""

    @abstractmethod
    def journals(self, identity: str) -> Path:
        """The local folder for the open episodes of the store that has this identity."""

    def log(self) -> Path | None:
        """The folder for a write-ahead log, if the store itself can have files that are appended to."""
        return None

    def prepare(self) -> None:
        """Make the folders that locks and leases need."""

    def creating(self, name: str) -> AbstractContextManager[str]:
        """Where Lance should write a new table, so that it appears as `name` whole or not at all."""
        return nullcontext(self.path(name))

    @abstractmethod
    def lock(self, name: str = "commit", wait: bool = True) -> AbstractContextManager[bool]:
        """Exclude other threads and processes. Re-entrant. Without `wait`, yields whether it was free."""

    def sole(self, name: str) -> AbstractContextManager[bool]:
        """Take a lock unless a live process has it, and yield whether it was taken."""
        return self.lock(name, wait=False)

    def confirm_lock(self) -> None:
        """Raise if the commit lock has lapsed."""

    def now(self) -> float:
        """The time by the clock that dates the files."""
        return time.time()

    @abstractmethod
    def lease(self, content: bytes) -> Lease:
        """It never waits."""

    @abstractmethod
    def leases(self) -> list[bytes]:
        """The content of every live lease. One that is being written may be incomplete."""
