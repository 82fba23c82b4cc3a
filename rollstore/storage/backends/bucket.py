"""A store's own small files in an S3 bucket, where conditional writes stand in for locks."""

import functools
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from rollstore.schema.errors import InputError
from rollstore.storage.backends import claims
from rollstore.storage.backends.folder import HOME, LEASES, Entry, Folder
from rollstore.storage.backends.mirror import Remote
from rollstore.storage.backends.s3 import Client, in_parallel


class Bucket:
    """It has the methods of `Folder`."""

    is_local = False
    maps_outlive_files = False
    orphan_seconds = 86400

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        # The address is not echoed, in case it has credentials in it.
        if not (match := re.fullmatch(r"(?i:s3)://([\w.-]+)((?:/[\w.=+,-]+)*)/*", uri, re.ASCII)) or "/." in uri:
            raise InputError(
                "expected a folder or s3://bucket/prefix, with letters, digits and . _ - = + , in the prefix; "
                "credentials go in the AWS variables or storage_options"
            )
        self.uri, self._prefix = f"s3://{match[1]}{match[2]}", f"{match[2]}/"[1:]
        self._client = Client(match[1], options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.uri, self._client)

    @functools.cached_property
    def options(self) -> dict[str, str]:
        return self._client.lance_options

    def path(self, name: str) -> str:
        return f"{self.uri}/{name}" if name else self.uri

    def each(self, work: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
        return in_parallel(work, items)

    def remote(self, name: str, size: int) -> Remote:
        return Remote(self._client, self._prefix + name, size)

    def read(self, name: str) -> bytes | None:
        found = self._client.get(self._prefix + name)
        return found.content if found else None

    def write(self, name: str, content: bytes) -> None:
        self.confirm_lock()
        self._client.put(self._prefix + name, content)

    def change(self, name: str, edit: Callable[[bytes | None], bytes | None]) -> None:
        for pause in claims.pauses():
            found = self._client.get(self._prefix + name)
            content = edit(found.content if found else None)
            if content is None or self._client.swap(self._prefix + name, content, found.etag if found else None):
                return
            time.sleep(pause)

    def names(self, name: str = "") -> list[str]:
        prefix = f"{self._prefix}{name}/" if name else self._prefix
        found = {key[len(prefix) :].rstrip("/") for key, _, _ in self._client.list(prefix, Delimiter="/")}
        return sorted(found - {""})

    def first(self, name: str) -> tuple[str, Entry] | None:
        """The first file below a folder, in one small request."""
        for key, size, modified in self._client.list(f"{self._prefix}{name}/", PaginationConfig={"PageSize": 1}):
            return key[len(self._prefix) :], Entry(size, modified)
        return None

    def stat(self, name: str) -> Entry | None:
        found = self._client.head(self._prefix + name)
        return Entry(*found) if found else None

    def files(self, name: str = "") -> dict[str, Entry]:
        listed = self._client.list(f"{self._prefix}{name}/" if name else self._prefix)
        return {key[len(self._prefix) :]: Entry(size, modified) for key, size, modified in listed if key[-1] != "/"}

    def remove(self, name: str) -> None:
        self._client.delete(self._prefix + name)

    def keep(self, name: str, copy: str) -> None:
        if self.stat(name):
            self._client.copy(self._prefix + name, self._prefix + copy)

    def sync(self, names: Iterable[str]) -> None:
        """An object is durable once it is written."""

    def prepare(self) -> None:
        """A bucket has no folders to make."""

    def _lock(self, name: str) -> claims.Lock:
        return claims.lock_of(self._client, f"{self._prefix}{HOME}/{name}.lock")

    def lock(self, name: str = "commit", wait: bool = True) -> AbstractContextManager[bool]:
        return self._lock(name).held(math.inf if wait else 0)

    def sole(self, name: str) -> AbstractContextManager[bool]:
        return self._lock(name).held(claims.LOCK_SECONDS + 3)  # by then a dead holder's has lapsed

    def confirm_lock(self) -> None:
        self._lock("commit").confirm()

    def now(self) -> float:
        """By the server's clock. Call with the commit lock held."""
        found = self._client.get(f"{self._prefix}{HOME}/commit.lock")
        return found.now if found else 0

    def lease(self, content: bytes) -> claims.Lease:
        return claims.Lease(self._client, f"{self._prefix}{LEASES}/{uuid.uuid4().hex}", content)

    def leases(self) -> list[bytes]:
        def content(name: str) -> bytes | None:
            found = self._client.get(key := f"{self._prefix}{LEASES}/{name}")
            if found and found.now - found.modified > claims.LEASE_SECONDS:
                self._client.delete(key)
                return None
            return found.content if found else None

        return [found for found in in_parallel(content, self.names(LEASES)) if found]


def _restored(uri: str, client: Client) -> Bucket:
    bucket = Bucket(uri, {})
    bucket._client = client
    return bucket


Home = Folder | Bucket


def is_url(path: object) -> bool:
    return isinstance(path, str) and re.match(r"[A-Za-z][\w+]*://", path) is not None


def home_at(path: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Home:
    if is_url(path):
        return Bucket(str(path), {} if options is None else options)
    if os.fspath(path).startswith("s3:/"):
        raise InputError("give an s3:// address as text: a Path drops one of its slashes")
    if options:
        raise InputError("storage_options are for stores at s3://bucket/prefix")
    return Folder(path)
