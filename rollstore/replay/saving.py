"""When a buffer's priorities and written values go to the store."""

import atexit
import os
import time
from collections.abc import Callable

from rollstore.replay.contents import Contents
from rollstore.storage.database import Database

SAVE_SECONDS = 60.0


class Saver:
    """Its methods are called under the buffer's lock."""

    def __init__(self, database: Database, contents: Contents) -> None:
        self._database, self._contents = database, contents
        self._save_at = time.monotonic() + SAVE_SECONDS
        self._writer: int | None = None  # the process that has written values
        self._close: Callable[[], None] | None = None

    def save(self) -> None:
        self._save_at = time.monotonic() + SAVE_SECONDS
        if self._database.tag is None:
            self._contents.save_priorities()
            self._contents.save_written()

    def save_if_due(self) -> None:
        if time.monotonic() > self._save_at:
            self.save()

    def note_write(self, close: Callable[[], None]) -> None:
        """Written values are data, so they are saved though no other write follows, and by `close` at exit."""
        if self._writer is None and self._database.tag is None:
            self._writer, self._close = os.getpid(), close
            atexit.register(self._at_exit)
        self.save_if_due()

    def tend(self) -> None:
        """A forked process that only draws must not put its old values over its parent's."""
        if self._writer == os.getpid():
            self.save_if_due()

    def _at_exit(self) -> None:
        if self._close and self._writer == os.getpid():
            self._close()

    def close(self) -> None:
        self.save()
        self._writer = self._close = None
        atexit.unregister(self._at_exit)
