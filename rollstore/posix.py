"""Every call that only POSIX has, and what differs between Linux and macOS."""

import ctypes
import errno
import fcntl
import mmap
import os
import platform
import resource
import signal
import stat
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
read_at = os.pread
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_size_t
# For kernels, which call `madvise` by its address.
MADVISE, WILL_NEED, PAGE_BYTES = ctypes.cast(_libc.madvise, ctypes.c_void_p).value, mmap.MADV_WILLNEED, mmap.PAGESIZE
LOAD, COLD = (22, 20) if sys.platform == "linux" else (None, None)  # MADV_POPULATE_READ and MADV_COLD


def write_at(file: int, content: bytes | memoryview, position: int) -> None:
    done = 0
    while done < len(content):
        done += os.pwrite(file, memoryview(content)[done:], position + done)


def sync(file: int) -> None:
    """Force a file or folder to disk. On macOS, `fsync` alone leaves it in the drive's cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # Network file systems lack it.
                raise
    os.fsync(file)


def begin_sync(file: int, position: int, size: int) -> None:
    """Start writing these bytes to disk, so that `sync` has less to wait for."""
    if sys.platform == "linux":
        _libc.sync_file_range(file, ctypes.c_int64(position), ctypes.c_int64(size), 2)  # SYNC_FILE_RANGE_WRITE


def sync_path(path: str | os.PathLike[str]) -> None:
    file = os.open(path, os.O_RDONLY)
    try:
        sync(file)
    finally:
        os.close(file)


def punch_hole(file: int, position: int, size: int) -> None:
    """Free these bytes' space. They read as zeros from now on, in maps too."""
    if sys.platform == "darwin":
        fcntl.fcntl(file, 99, struct.pack("IIqq", 0, 0, position, size))  # F_PUNCHHOLE
    elif _libc.fallocate(file, 3, ctypes.c_int64(position), ctypes.c_int64(size)):  # PUNCH_HOLE and KEEP_SIZE
        raise OSError("cannot punch a hole")


def lock(file: int, shared: bool = False, wait: bool = True) -> bool:
    """Whether the lock was taken. It lasts until `unlock`, or until every copy of the descriptor is closed."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def unlock(file: int) -> None:
    fcntl.flock(file, fcntl.LOCK_UN)


def after_fork(reset: Callable[[], object]) -> None:
    """Have every forked child call `reset` first."""
    os.register_at_fork(after_in_child=reset)


def around_fork(before: Callable[[], object], in_parent: Callable[[], object], in_child: Callable[[], object]) -> None:
    os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def hold_while_forking(lock: threading.Lock) -> None:
    """A fork then waits for the thread that has the lock, and so copies none of its work half done."""
    around_fork(lock.acquire, lock.release, lock.release)


def block_interrupts(blocked: bool) -> None:
    """While Ctrl-C is blocked it waits, in this thread and in the processes that it starts."""
    signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, [signal.SIGINT])


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


@contextmanager
def returning_memory() -> Iterator[None]:
    """Meanwhile, large blocks go back to the system when they are freed. glibc would keep tens of MB for each thread.

    Its limits cannot be read, so afterwards they are those at which it arrives by itself.
    """
    is_glibc = hasattr(_libc, "gnu_get_libc_version")
    try:
        if is_glibc:
            _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
            _libc.mallopt(_M_TRIM_THRESHOLD, 2 << 20)
        yield
    finally:
        if is_glibc:
            _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            _libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def trim_heap() -> None:
    """Give the memory that has been freed back to the system, where the C library can."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def use_huge_pages(mapped: np.ndarray, is_wanted: bool) -> None:
    """They speed up random reads of a map, but each is read from disk whole."""
    if sys.platform == "linux":
        advice = mmap.MADV_HUGEPAGE if is_wanted else mmap.MADV_NOHUGEPAGE
        _libc.madvise(ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(len(mapped)), advice)


def disk_reads() -> int:
    """The bytes that this process has had read from disk. On macOS it is a guess."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock * 512 if sys.platform == "linux" else usage.ru_majflt * PAGE_BYTES


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


_SA_SIGINFO, _MAP_FIXED = 4, 0x10
_SignalHandler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)


def survive_bus_errors(claim: Callable[[int], bool]) -> object:
    """On Linux, read zeros at each faulting address that `claim` accepts. The caller must keep the result alive."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return None
    previous = _SignalAction()

    def handle(number: int, info: "ctypes._Pointer[ctypes.c_size_t]", context: int) -> None:
        address = info[2]  # si_addr
        page, flags = address & -mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        size, offset = ctypes.c_size_t(mmap.PAGESIZE), ctypes.c_size_t(0)
        if not claim(address) or _libc.mmap(ctypes.c_void_p(page), size, mmap.PROT_READ, flags, -1, offset) != page:
            _libc.sigaction(number, ctypes.byref(previous), None)
            signal.raise_signal(number)

    handler = _SignalHandler(handle)
    action = _SignalAction(handler=ctypes.cast(handler, ctypes.c_void_p), flags=_SA_SIGINFO)
    _libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(previous))
    return handler


def memory_file() -> BinaryIO:
    """A file without a name, which goes with its last descriptor. On Linux it lies in memory, outside /dev/shm."""
    if sys.platform == "linux":
        return open(os.memfd_create("rollstore"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def file_of(process: int, descriptor: int, device: int, inode: int) -> BinaryIO:
    """A `memory_file` of another process. It raises `OSError` if that has closed it, and wherever /proc is lacking."""
    path = f"/proc/{process}/fd/{descriptor}"
    # The number may be another file's by now, and merely to open a pipe or a device can have effects.
    found = os.stat(path)
    if (found.st_dev, found.st_ino) == (device, inode) and stat.S_ISREG(found.st_mode) and not found.st_nlink:
        file = open(path, "r+b", buffering=0)  # noqa: SIM115
        if os.path.samestat(found, os.fstat(file.fileno())):
            return file
        file.close()
    raise FileNotFoundError(path)


def map_shared(file: int, size: int) -> int:
    """The address of a read-only map, which may be longer than the file. Unlike Python's, it holds no descriptor."""
    address: int = _libc.mmap(None, ctypes.c_size_t(size), mmap.PROT_READ, mmap.MAP_SHARED, file, ctypes.c_size_t(0))
    if address == ctypes.c_size_t(-1).value:
        raise OSError(f"cannot map {size:,} bytes")
    return address


def unmap(address: int, size: int) -> None:
    _libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size))
