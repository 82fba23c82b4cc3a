"""The store's own small files in a local folder: synced writes, locks and leases."""

import os
import shutil
import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollstore import posix
from rollstore.storage.backends.base import HOME, LEASES, Backend, Entry

_locked: set[int] = set()
_threads = threading.local()


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would keep them alive if the parent were killed."""
    while _locked:
        os.close(_locked.pop())
    _threads.__dict__.clear()


posix.after_fork(_drop_inherited_locks)


class FileLease:
    """A file that counts for as long as some process holds a shared lock on it. The kernel ends it on death."""

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self._path = path
        self._file = os.open(path, flags, 0o666)
        self.release = weakref.finalize(self, _release, self._file, path)
        self.release.atexit = False  # Writers still commit at exit.
        # Until it is locked it looks dead, so clean-up may have taken it, or be about to.
        if not posix.lock(self._file, shared=True, wait=False) or not os.fstat(self._file).st_nlink:
            raise BlockingIOError

    def update(self, content: bytes) -> None:
        if not os.fstat(self._file).st_nlink:
            raise OSError("the store was removed or replaced while this process had it open")
        posix.write_at(self._file, content, 0)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _rejoin, (self._path,)


def _release(file: int, path: str) -> None:
    os.close(file)
    with suppress(OSError):
        _read_lease(path)


def _rejoin(path: str) -> FileLease | None:
    try:
        return FileLease(path)
    except OSError:
        return None


def _read_lease(path: str) -> bytes | None:
    """A live lease's content. A dead one is removed."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if not posix.lock(file.fileno(), wait=False):
            return file.read()
        os.unlink(path)
    return None


class Folder(Backend):
    can_tear, lock_can_lapse, maps_outlive_files = True, False, True
    replaced_seconds, orphan_seconds = 0, 3600

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.uri = os.path.abspath(os.path.expanduser(path))

    def read(self, name: str) -> bytes | None:
        try:
            with open(self.path(name), "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: bytes) -> None:
        scratch = self.path(f"{HOME}/scratch")
        with open(scratch, "wb") as file:
            file.write(content)
            file.flush()
            posix.sync(file.fileno())
        os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
        os.replace(scratch, self.path(name))
        self.sync([os.path.dirname(name)])

    def put(self, name: str, content: bytes) -> None:
        os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
        with open(self.path(name), "wb") as file:
            file.write(content)

    def names(self, name: str = "") -> list[str]:
        try:
            return sorted(os.listdir(self.path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def stat(self, name: str) -> Entry | None:
        try:
            status = os.stat(self.path(name))
        except FileNotFoundError:
            return None
        return Entry(status.st_size, status.st_mtime)

    def files(self, name: str = "") -> dict[str, Entry]:
        walk = os.walk(self.path(name))
        names = (os.path.join(top, file).removeprefix(f"{self.uri}/") for top, _, files in walk for file in files)
        return {file: entry for file in names if (entry := self.stat(file))}

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def copy(self, name: str, to: str) -> None:
        os.makedirs(os.path.dirname(self.path(to)), exist_ok=True)
        with suppress(FileNotFoundError, FileExistsError):
            try:
                os.link(self.path(name), self.path(to))
            except PermissionError:  # The file system has no hard links.
                shutil.copyfile(self.path(name), self.path(to))

    def sync(self, names: Iterable[str]) -> None:
        names = list(names)
        for name in dict.fromkeys([*names, *(os.path.dirname(name) for name in names if "." in name)]):
            posix.sync_path(self.path(name))

    def journals(self, identity: str) -> Path:
        return Path(self.path(f"{HOME}/open"))

    def log(self) -> Path:
        return Path(self.path(f"{HOME}/log"))

    def prepare(self) -> None:
        os.makedirs(self.path(LEASES), exist_ok=True)

    @contextmanager
    def creating(self, name: str) -> Iterator[str]:
        scratch = f"{HOME}/new-table"
        shutil.rmtree(self.path(scratch), ignore_errors=True)
        yield self.path(scratch)
        self.sync([*self.files(scratch), scratch])
        os.rename(self.path(scratch), self.path(name))
        self.sync([""])

    @contextmanager
    def lock(self, name: str = "commit", wait: bool = True) -> Iterator[bool]:
        path = self.path(f"{HOME}/{name}.lock")
        held = _threads.__dict__.setdefault("held", set())
        if path in held:
            yield True
            return
        try:
            file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # A copy of a store may have lost its empty folders.
            os.mkdir(self.path(HOME))
            file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _locked.add(file)
        try:
            if posix.lock(file, wait=wait):
                held.add(path)
            yield path in held
        finally:
            held.discard(path)
            _locked.discard(file)
            posix.unlock(file)
            os.close(file)

    def lease(self, content: bytes) -> FileLease:
        for name in () if os.path.isdir(self.path(LEASES)) else (HOME, LEASES):  # A copy may lack empty folders.
            with suppress(FileExistsError):
                os.mkdir(self.path(name))
        while True:
            with suppress(BlockingIOError):
                lease = FileLease(self.path(f"{LEASES}/{uuid.uuid4().hex}"), os.O_RDWR | os.O_CREAT | os.O_EXCL)
                lease.update(content)
                return lease

    def leases(self) -> list[bytes]:
        return [content for name in self.names(LEASES) if (content := _read_lease(self.path(f"{LEASES}/{name}")))]
