"""A store's own small files in an S3 bucket, where conditional writes stand in for locks."""

import functools
import itertools
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rollstore.schema.errors import InputError
from rollstore.storage import cache
from rollstore.storage.backends import s3_locks
from rollstore.storage.backends.base import HOME, LEASES, Backend, Entry
from rollstore.storage.backends.folder import Folder
from rollstore.storage.backends.mirror import Remote
from rollstore.storage.backends.s3 import Client, Item, Result, in_parallel

_FIRST_KEYS = 16  # This many are not in order by chance.


class Bucket(Backend):
    can_tear, lock_can_lapse, maps_outlive_files = False, True, False
    # A process that has stalled and lost the lock must still see every commit that its own could conflict with.
    replaced_seconds, orphan_seconds = 600, 86400

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        # The address is not echoed, in case it has credentials in it.
        if not (match := re.fullmatch(r"(?i:s3)://([\w.-]+)((?:/[\w.=+,-]+)*)/*", uri, re.ASCII)) or "/." in uri:
            raise InputError(
                "expected a folder or s3://bucket/prefix, with letters, digits and . _ - = + , in the prefix; "
                "credentials go in the AWS variables or storage_options"
            )
        self.uri, self._prefix = f"s3://{match[1]}{match[2]}", f"{match[2]}/"[1:]
        self._client = Client(match[1], options)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "options"}

    @functools.cached_property
    def options(self) -> dict[str, str]:
        return self._client.lance_options

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return in_parallel(work, items)

    def remote(self, name: str, size: int) -> Remote:
        return Remote(self._client, self._prefix + name, size)

    def read(self, name: str) -> bytes | None:
        found = self._client.get(self._prefix + name)
        return found.content if found else None

    def write(self, name: str, content: bytes) -> None:
        self.confirm_lock()
        self._client.put(self._prefix + name, content)

    def put(self, name: str, content: bytes) -> None:
        self._client.put(self._prefix + name, content)

    def change(self, name: str, edit: Callable[[bytes | None], bytes | None]) -> None:
        for pause in s3_locks.pauses():
            found = self._client.get(self._prefix + name)
            content = edit(found.content if found else None)
            if content is None or self._client.swap(self._prefix + name, content, found.etag if found else None):
                return
            time.sleep(pause)

    def names(self, name: str = "") -> list[str]:
        prefix = f"{self._prefix}{name}/" if name else self._prefix
        found = {key[len(prefix) :].rstrip("/") for key, _, _ in self._client.list(prefix, Delimiter="/")}
        return sorted(found - {""})

    def first(self, name: str) -> str | None:
        """In one small request, unless the server lists in no order, as S3 Express does."""
        listed = self._client.list(prefix := f"{self._prefix}{name}/", PaginationConfig={"PageSize": _FIRST_KEYS})
        keys = [key.removeprefix(prefix) for key, _, _ in itertools.islice(listed, _FIRST_KEYS)]
        is_enough = len(keys) < _FIRST_KEYS or keys == sorted(keys)
        return min(keys, default=None) if is_enough else super().first(name)

    def stat(self, name: str) -> Entry | None:
        found = self._client.head(self._prefix + name)
        return Entry(*found) if found else None

    def files(self, name: str = "") -> dict[str, Entry]:
        listed = self._client.list(f"{self._prefix}{name}/" if name else self._prefix)
        return {key[len(self._prefix) :]: Entry(size, modified) for key, size, modified in listed if key[-1] != "/"}

    def remove(self, name: str) -> None:
        self._client.delete(self._prefix + name)

    def copy(self, name: str, to: str) -> None:
        if self.stat(name):
            self._client.copy(self._prefix + name, self._prefix + to)

    def journals(self, identity: str) -> Path:
        """An object cannot be appended to, and nothing in a bucket tells that a process has died."""
        return Path(cache.folder(), "open", cache.name_of(f"{self.uri} {identity}"))

    def _lock(self, name: str) -> s3_locks.Lock:
        return s3_locks.lock_of(self._client, f"{self._prefix}{HOME}/{name}.lock")

    def lock(self, name: str = "commit", wait: bool = True) -> AbstractContextManager[bool]:
        return self._lock(name).held(math.inf if wait else 0)

    def sole(self, name: str) -> AbstractContextManager[bool]:
        return self._lock(name).held(s3_locks.LOCK_SECONDS + 3)  # By then a dead holder's lock has lapsed.

    def confirm_lock(self) -> None:
        self._lock("commit").confirm()

    def now(self) -> float:
        found = self._client.get(f"{self._prefix}{HOME}/commit.lock")
        return found.now if found else 0

    def lease(self, content: bytes) -> s3_locks.ObjectLease:
        return s3_locks.ObjectLease(self._client, f"{self._prefix}{LEASES}/{uuid.uuid4().hex}", content)

    def leases(self) -> list[bytes]:
        return [content for content in in_parallel(self._read_lease, self.names(LEASES)) if content]

    def _read_lease(self, name: str) -> bytes | None:
        found = self._client.get(key := f"{self._prefix}{LEASES}/{name}")
        if found and found.now - found.modified > s3_locks.LEASE_SECONDS:
            self._client.delete(key)
            return None
        return found.content if found else None


def is_url(path: object) -> bool:
    return isinstance(path, str) and re.match(r"[A-Za-z][\w+]*://", path) is not None


def backend_at(path: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Backend:
    if is_url(path):
        return Bucket(str(path), {} if options is None else options)
    if os.fspath(path).startswith("s3:/"):
        raise InputError("give an s3:// address as text: a Path drops one of its slashes")
    if options:
        raise InputError("storage_options are for stores at s3://bucket/prefix")
    return Folder(path)
