"""The store's own small files in a local folder: synced writes, locks and leases."""

import fcntl
import os
import shutil
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

HOME = "_rollstore"
LEASES = f"{HOME}/leases"

_locked: set[int] = set()
_threads = threading.local()


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would keep them alive if the parent were killed."""
    while _locked:
        os.close(_locked.pop())
    _threads.__dict__.clear()


os.register_at_fork(after_in_child=_drop_inherited_locks)


class Entry(NamedTuple):
    size: int
    modified: float


class Lease:
    """A file that counts for as long as some process holds a shared lock on it. The kernel ends it on death."""

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self._path = path
        self._file = os.open(path, flags, 0o666)
        self.release = weakref.finalize(self, _release, self._file, path)
        self.release.atexit = False  # writers still commit at exit
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def update(self, content: bytes) -> None:
        """Call with the commit lock held. The content must not shrink."""
        os.pwrite(self._file, content, 0)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _rejoin, (self._path,)


def _release(file: int, path: str) -> None:
    os.close(file)
    with suppress(OSError):
        _read_lease(path)


def _rejoin(path: str) -> Lease | None:
    try:
        return Lease(path)
    except OSError:
        return None


def _read_lease(path: str) -> bytes | None:
    """A live lease's content. A dead one is removed."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
        os.unlink(path)
    return None


class Folder:
    """Names are relative to the store, with slashes."""

    is_local = True
    maps_outlive_files = True  # a mapped file stays readable after clean-up has removed it
    options = None
    orphan_seconds = 3600  # a data file that no version has is removed at this age

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.uri = os.path.abspath(os.path.expanduser(path))

    def path(self, name: str) -> str:
        return f"{self.uri}/{name}" if name else self.uri

    def each(self, work: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
        """`map`, for work that waits for files. A bucket does it on threads."""
        return map(work, items)

    def remote(self, name: str, size: int) -> None:
        """Files are mapped where they are."""

    def read(self, name: str) -> bytes | None:
        try:
            with open(self.path(name), "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: bytes) -> None:
        """Replace a file durably: after a crash it has the old content or the new. Call with the commit lock held."""
        scratch = self.path(f"{HOME}/scratch")
        with open(scratch, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
        os.replace(scratch, self.path(name))
        self.sync([os.path.dirname(name)])

    def change(self, name: str, edit: Callable[[bytes | None], bytes | None]) -> None:
        """Replace a file's content by what `edit` makes of it, unless that is None. It may be called again."""
        with self.lock():
            if (content := edit(self.read(name))) is not None:
                self.write(name, content)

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
        """Every file below a folder."""
        paths = (os.path.join(top, file) for top, _, files in os.walk(self.path(name)) for file in files)
        names = (os.path.relpath(path, self.uri) for path in paths)
        return {file: entry for file in names if (entry := self.stat(file))}

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def keep(self, name: str, copy: str) -> None:
        """Give a file a second name, if it is there."""
        os.makedirs(os.path.dirname(self.path(copy)), exist_ok=True)
        with suppress(FileNotFoundError, FileExistsError):
            try:
                os.link(self.path(name), self.path(copy))
            except PermissionError:  # a file system without hard links
                shutil.copyfile(self.path(name), self.path(copy))

    def sync(self, names: Iterable[str]) -> None:
        """Force files, and the folders that list them, to disk. Lance never does."""
        names = list(names)
        for name in dict.fromkeys([*names, *(os.path.dirname(name) for name in names if "." in name)]):
            file = os.open(self.path(name), os.O_RDONLY)
            try:
                os.fsync(file)
            finally:
                os.close(file)

    def prepare(self) -> None:
        os.makedirs(self.path(LEASES), exist_ok=True)

    @contextmanager
    def lock(self, name: str = "commit", wait: bool = True) -> Iterator[bool]:
        """Exclude other threads and processes. Re-entrant. Without `wait`, yields whether it was free."""
        path = self.path(f"{HOME}/{name}.lock")
        held = _threads.__dict__.setdefault("held", set())
        if path in held:
            yield True
            return
        try:
            file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # copies of a store lose its empty folders
            os.mkdir(self.path(HOME))
            file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _locked.add(file)
        try:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held.add(path)
            yield path in held
        finally:
            held.discard(path)
            _locked.discard(file)
            fcntl.flock(file, fcntl.LOCK_UN)
            os.close(file)

    def sole(self, name: str) -> AbstractContextManager[bool]:
        """A lock, unless a live process has it."""
        return self.lock(name, wait=False)

    def confirm_lock(self) -> None:
        """The kernel never takes a lock from a live process."""

    def lease(self, content: bytes) -> Lease:
        """Call with the commit lock held."""
        self.prepare()
        lease = Lease(self.path(f"{LEASES}/{uuid.uuid4().hex}"), os.O_RDWR | os.O_CREAT | os.O_EXCL)
        lease.update(content)
        return lease

    def leases(self) -> list[bytes]:
        """The content of every live lease. Call with the commit lock held."""
        return [content for name in self.names(LEASES) if (content := _read_lease(self.path(f"{LEASES}/{name}")))]
