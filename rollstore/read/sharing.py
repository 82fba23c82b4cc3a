"""Memory files that one process owns, and that others read and write during a batch.

Fresh pages are costly, so a file that is done with is taken again, under a new token, which is its first bytes.
Other processes hold a shared lock while they use a file, and then check its token. It is taken again, or emptied,
only under an exclusive lock.
"""

import os
import weakref
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from rollstore import posix

HEAD = 16  # the token's size
_ABANDONED = bytes(HEAD)


class Address(NamedTuple):
    """How to reach a file. The numbers can be used again, and the token cannot."""

    token: bytes
    process: int
    descriptor: int
    device: int
    inode: int
    size: int


class _Map:
    def __init__(self, descriptor: int, room: int) -> None:
        self.base, self.room = posix.map_shared(descriptor, room), room
        self.close = weakref.finalize(self, posix.unmap, self.base, room)
        self.close.atexit = False
        _open.add(self)


class _Handle:
    def __init__(self, file: BinaryIO, is_own: bool) -> None:
        self.descriptor, self.close = file.fileno(), weakref.finalize(self, _close, file, os.getpid(), is_own)
        self.close.atexit = False
        _open.add(self)


def _close(file: BinaryIO, process: int, is_own: bool) -> None:
    """An idle worker's map would hold on to the memory, so the last user of an abandoned file empties it."""
    with file, suppress(OSError):
        if process == os.getpid():
            if is_own:
                posix.write_at(file.fileno(), _ABANDONED, 0)
            posix.unlock(file.fileno())
            if posix.read_at(file.fileno(), HEAD, 0) == _ABANDONED and posix.lock(file.fileno(), wait=False):
                file.truncate(0)


class SharedFile:
    """It keeps its token until the last reference goes, so no thread loses it in use. It is mapped at `base`."""

    def __init__(self, address: Address, handle: _Handle, mapped: _Map) -> None:
        self.address, self.base, self._handle, self._map = address, mapped.base, handle, mapped

    def read(self, position: int, size: int) -> bytes:
        return posix.read_at(self._handle.descriptor, size, position) if self._handle.close.alive else b""

    def write(self, position: int, content: bytes | memoryview) -> None:
        posix.write_at(self._handle.descriptor, content, position)


class SharedFiles:
    """The owner's files. Those that are not in use go with it."""

    def __init__(self) -> None:
        self._spare: deque[tuple[_Handle, _Map]] = deque()

    def take(self, size: int, content: bytes) -> SharedFile:
        """A file of `size` bytes, with `content` after its token. The rest is whatever it held before."""
        (handle, mapped), token = self._vacant(size), os.urandom(HEAD)
        posix.write_at(handle.descriptor, token + content, 0)
        os.ftruncate(handle.descriptor, size)
        posix.unlock(handle.descriptor)
        found = os.fstat(handle.descriptor)
        address = Address(token, os.getpid(), handle.descriptor, found.st_dev, found.st_ino, size)
        file = _own[token] = SharedFile(address, handle, mapped)
        weakref.finalize(file, self._spare.append, (handle, mapped)).atexit = False
        return file

    def _vacant(self, size: int) -> tuple[_Handle, _Map]:
        while self._spare:
            handle, mapped = self._spare.popleft()
            if handle.close.alive and size <= mapped.room and posix.lock(handle.descriptor, wait=False):
                return handle, mapped
        handle = _Handle(posix.memory_file(), True)
        return handle, _Map(handle.descriptor, 2 * size)


_open: weakref.WeakSet[_Handle | _Map] = weakref.WeakSet()
_own: weakref.WeakValueDictionary[bytes, SharedFile] = weakref.WeakValueDictionary()  # by token
_maps: dict[Address, _Map] = {}  # of other processes' files. Mapping them for each batch costs more than the copying.


def _close_inherited() -> None:
    _own.clear()
    _maps.clear()
    for each in list(_open):
        each.close()


posix.after_fork(_close_inherited)


def reach(address: Address) -> SharedFile | None:
    """The file, if it still has that token."""
    if address.process == os.getpid():
        return _own.get(address.token)
    with suppress(OSError):
        handle = _Handle(posix.file_of(address.process, address.descriptor, address.device, address.inode), False)
        is_locked = posix.lock(handle.descriptor, shared=True, wait=False)
        if is_locked and posix.read_at(handle.descriptor, HEAD, 0) == address.token:
            mapped = _maps[address] = _maps.get(address) or _Map(handle.descriptor, address.size)
            return SharedFile(address, handle, mapped)
    return None


def keep_only(addresses: Collection[Address]) -> None:
    """Let go of the maps of all other files that were reached."""
    for address in _maps.copy().keys() - addresses:
        _maps.pop(address, None)
