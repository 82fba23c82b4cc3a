"""Locks and leases in a bucket. No kernel notices that their holder has died, so they are renewed and can lapse."""

import atexit
import itertools
import random
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rollstore import posix
from rollstore.storage.backends.s3 import Client

LOCK_SECONDS = 15
LEASE_SECONDS, _LEASE_RENEWAL = 86400, 1800
_HELD, _FREE = b"held ", b"free "
_jitter = random.SystemRandom()  # Drawing from the global generator would disturb the user's seed.


def pauses() -> Iterator[float]:
    return (_jitter.uniform(0.005, min(0.02 * turn, 0.25)) for turn in itertools.count(1))


def _start(renewing: threading.Thread) -> None:
    with suppress(RuntimeError):  # Python 3.12 starts no thread at exit. Nothing held that briefly needs renewal.
        renewing.start()


class Lock:
    """An object that says "held" or "free", and changes only by conditional writes.

    So a holder that was too slow learns at its next write, at the latest on release, that another has taken over.
    """

    def __init__(self, client: Client, key: str) -> None:
        self._client, self._key = client, key
        self._turn = threading.RLock()  # This process's threads queue here, and not at the server.
        self._writing = threading.Lock()
        self._depth, self._renewed, self._is_probed = 0, 0.0, False
        self._etag: str | None = None  # of this process's last write, unless the lock has been lost since

    @contextmanager
    def held(self, patience: float) -> Iterator[bool]:
        """Yields whether it was free within `patience` seconds. Re-entrant."""
        if not self._turn.acquire(timeout=min(patience, threading.TIMEOUT_MAX)):
            yield False
            return
        self._depth += 1
        try:
            if self._depth > 1:
                yield True
            elif not self._acquire(time.monotonic() + patience):
                yield False
            else:
                done = threading.Event()
                _start(threading.Thread(target=self._renew, args=(done,), name="rollstore_lock", daemon=True))
                try:
                    self._probe()
                    yield True
                except BaseException:
                    with suppress(OSError):
                        self._release(done)
                    raise
                self._release(done)
        finally:
            self._depth -= 1
            self._turn.release()

    def _write(self, state: bytes, over: str | None) -> bool:
        content, began = state + uuid.uuid4().hex.encode(), time.time()
        etag = self._client.swap(self._key, content, over)
        if etag is None and (found := self._client.get(self._key)) and found.content == content:
            etag = found.etag  # The request was sent twice, and the first one worked.
        self._etag, self._renewed = etag, began
        return etag is not None

    def _acquire(self, deadline: float) -> bool:
        for pause in pauses():
            found = self._client.get(self._key)
            is_held = found and found.content.startswith(_HELD) and found.now - found.modified <= LOCK_SECONDS
            is_ours = found and found.etag == self._etag  # The server was away when we wanted to release it.
            if (is_ours or not is_held) and self._write(_HELD, found.etag if found else None):
                return True
            if time.monotonic() > deadline:
                break
            time.sleep(pause)
        return False

    def _probe(self) -> None:
        """Once, try two writes whose conditions are false, to see that the server refuses them."""
        with self._writing:
            for etag in () if self._is_probed else (None, '"0"'):
                if written := self._client.swap(self._key, _FREE, etag):
                    self._etag = written
                    raise PermissionError("the server ignores conditional writes, without which writing is not safe")
            self._is_probed = True

    def _renew(self, done: threading.Event) -> None:
        while not done.wait(LOCK_SECONDS / 5):
            with self._writing, suppress(OSError):
                if not done.is_set() and self._etag:
                    self._write(_HELD, self._etag)

    def confirm(self) -> None:
        """Raise unless the lock is ours for some seconds yet."""
        with self._writing:
            if self._etag and time.time() - self._renewed > LOCK_SECONDS / 2:
                self._write(_HELD, self._etag)
            if not self._etag:
                raise _lost()

    def _release(self, done: threading.Event) -> None:
        with self._writing:
            done.set()
            was_fresh = time.time() - self._renewed < LOCK_SECONDS / 2
            if not self._etag:
                raise _lost()
            is_released = self._client.swap(self._key, _FREE + uuid.uuid4().hex.encode(), self._etag)
            # If the lock cannot have lapsed, a refusal means that the request was sent twice.
            if not is_released and not (was_fresh and time.time() - self._renewed < LOCK_SECONDS - 2):
                raise _lost()


def _lost() -> OSError:
    return OSError(f"this process stalled for over {LOCK_SECONDS} seconds, and another took its lock")


_locks: dict[tuple[Any, ...], Lock] = {}
posix.after_fork(_locks.clear)


def lock_of(client: Client, key: str) -> Lock:
    name = client.identity, key
    return _locks.get(name) or _locks.setdefault(name, Lock(client, key))


class ObjectLease:
    """An object that counts until it has not been written for `LEASE_SECONDS`. Copies in workers rely on this one."""

    def __init__(self, client: Client, key: str, content: bytes) -> None:
        self._renewer = _Renewer(client, key, content)
        self.update = self._renewer.update
        self.release = weakref.finalize(self, self._renewer.ended.set)  # A finalizer must not make a request.
        self.release.atexit = False  # Writers still commit at exit.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Renewer(threading.Thread):
    def __init__(self, client: Client, key: str, content: bytes) -> None:
        super().__init__(name="rollstore_lease", daemon=True)
        self._client, self._key, self._content, self._renewed = client, key, content, time.time()
        self._writing, self.ended = threading.Lock(), threading.Event()
        client.put(key, content)
        _start(self)

    def update(self, content: bytes | None = None) -> None:
        """Raises if the lease has lapsed, since clean-up may then have taken what it protected."""
        with self._writing:
            content, age = content or self._content, time.time() - self._renewed
            if age > LEASE_SECONDS / 2 and not self._client.head(self._key):
                raise OSError("this process was out of touch for over a day, so its lease has lapsed; start it again")
            if content != self._content or age > _LEASE_RENEWAL / 2:
                self._client.put(self._key, content)
                self._content, self._renewed = content, time.time()

    def run(self) -> None:
        while not self.ended.wait(_LEASE_RENEWAL):
            with suppress(OSError):
                self.update()
        with suppress(OSError):
            self._client.delete(self._key)


@atexit.register
def _end_leases() -> None:
    renewers = [thread for thread in threading.enumerate() if isinstance(thread, _Renewer)]
    for renewer in renewers:
        renewer.ended.set()
    for renewer in renewers:
        renewer.join(5)
