import errno
import os
from types import SimpleNamespace

import pytest

from rollstore import posix


@pytest.mark.parametrize(
    ("failure", "expected"), [(None, ["full"]), (errno.ENOTSUP, ["full", "plain"]), (errno.EIO, ["full", "raised"])]
)
def test_macos_empties_the_drives_cache_where_the_file_system_can(monkeypatch, failure, expected):
    calls = []

    def control(file, command):
        assert (file, command) == (7, 51)
        calls.append("full")
        if failure:
            raise OSError(failure, os.strerror(failure))

    monkeypatch.setattr(posix, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=control))
    monkeypatch.setattr(os, "fsync", lambda file: calls.append("plain"))
    try:
        posix.sync(7)
    except OSError:
        calls.append("raised")
    assert calls == expected
