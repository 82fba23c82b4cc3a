"""The thread that encodes the frames of open episodes. Their chunks stay with them until they end."""

import threading
import time
from collections.abc import Callable, Iterable

from rollstore.write.blocks import Block, Chunk, weight
from rollstore.write.chunks import Frames, encode
from rollstore.write.reports import Reports

_POLL_SECONDS = 0.013
_POLLING_SECONDS = 10  # after the last block


class BlockEncoder:
    def __init__(
        self, reports: Reports, start: Callable[[Callable[[], None]], threading.Thread], on_done: Callable[[], None]
    ) -> None:
        self._reports, self._start, self._on_done = reports, start, on_done
        self._jobs: dict[Chunk, Frames] = {}  # in order, until they are done
        self._state = threading.Condition()
        self._thread: threading.Thread | None = None
        self._polls_until, self._stopping = 0.0, False

    def give(self, block: Block, quality: int | None) -> None:
        """It never waits."""
        assert block.chunk
        with self._state:
            self._jobs[block.chunk] = Frames(block.chunk, block, block.spec, quality)
            self._thread = self._thread or self._start(self._encode_blocks)
            # A thread that is woken now would take the core, or the GIL, from the step that is under way.
            if time.monotonic() > self._polls_until:
                self._state.notify_all()
            self._polls_until = time.monotonic() + _POLLING_SECONDS

    def wait(self, most: int) -> None:
        """Until no more than this many bytes of frames are left."""
        with self._state:
            while self._thread and self._thread.is_alive() and self._backlog() > most:
                self._state.notify_all()
                self._state.wait(1)

    def _backlog(self) -> int:
        return sum(weight(job.source.entries) for job in self._jobs.values() if isinstance(job.source, Block))

    def has_any(self, chunks: Iterable[Chunk]) -> bool:
        return bool(self._jobs) and any(chunk in self._jobs for chunk in chunks)

    def drop(self, blocks: Iterable[Block]) -> None:
        with self._state:
            for block in blocks:
                if block.chunk:
                    self._jobs.pop(block.chunk, None)

    def _encode_blocks(self) -> None:
        while True:
            with self._state:
                while not self._jobs and not self._stopping:
                    self._state.wait(_POLL_SECONDS if time.monotonic() < self._polls_until + 1 else None)
                if self._stopping:
                    return
                job = next(iter(self._jobs.values()))
            encode(job, self._reports)
            with self._state:
                self._jobs.pop(job.chunk, None)
                self._state.notify_all()
            del job
            self._on_done()

    def stop(self) -> None:
        with self._state:
            self._stopping = True
            self._state.notify_all()
        if self._thread:
            self._thread.join()
        self._jobs.clear()
