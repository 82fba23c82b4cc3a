"""The thread that writes a sink's journals: often enough for `flush_seconds`, and whenever memory fills up."""

import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollstore.read.memory import Buffers
from rollstore.schema.errors import StorageError
from rollstore.schema.values import to_json
from rollstore.storage import cache, journals
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.write.blocks import Block, weight
from rollstore.write.catalog import Catalog
from rollstore.write.journal import Journal, Progress
from rollstore.write.pipeline import ENCODE_BACKLOG, Pipeline

READY_BYTES = 16 << 20  # More sealed blocks than this go to the journals at once.
WAITING_BYTES = 96 << 20  # With more frames than this waiting for the encoder, they go there too.
MOST_BYTES = 256 << 20  # Above this neither the encoder nor the disk keeps up, so steps wait.
SPARE_DISK = 1 << 30  # Frames that wait never take this last part of the disk.
_SHORTEST_SECONDS, _SPARE_BUFFERS = 0.01, 12


class Spiller:
    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        pipeline: Pipeline,
        facts: Callable[[], dict[str, Any]],
        is_live: bool,
    ) -> None:
        """is_live: steps come at the world's pace, and must not wait for the encoder."""
        self._database, self._catalog, self._pipeline = database, catalog, pipeline
        self._facts, self._is_live, self._reports = facts, is_live, pipeline.reports
        self._renames = len(catalog.renames)  # A recovery follows those that come later.
        self._is_scratch = not pipeline.commits_itself  # A task that dies is run again, so nothing is recovered.
        self._period = 3600 if self._is_scratch else min(pipeline.flush_seconds / 2, 3600)
        self.buffers = Buffers(_SPARE_BUFFERS)  # Fresh pages would be most of the cost of a step with frames.
        self._journals: dict[int, Journal] = {}
        self._state, self._writing = threading.Condition(), threading.Lock()
        self._sealed = self._freed = self._looked = 0  # bytes so far, and how many had been sealed at the last look
        self._folder: journals.WriterFolder | None = None
        self._thread: threading.Thread | None = None
        self.failure: StorageError | None = None
        self._reported: StorageError | None = None
        self._stopping = False

    def watch(self, id: int, progress: Callable[[], Progress]) -> None:
        self._journals.setdefault(id, Journal(id, progress))
        if not self._thread:
            with self._state:
                self._thread = self._thread or self._pipeline.start(self._write_journals, is_vital=False)

    def unsafe_since(self, id: int) -> float | None:
        """When the oldest step that the journal lacks may have come."""
        return journal.marked_at if not self._is_scratch and (journal := self._journals.get(id)) else None

    def take(self, block: Block) -> None:
        """A sealed block, which is to leave memory."""
        size = weight(block.entries)
        if block.chunk:
            self._pipeline.blocks.give(block, self._catalog.field(block.spec.name).quality)
            if not self._is_live:
                self._pipeline.blocks.wait(ENCODE_BACKLOG)
        with self._state:
            self._sealed += size
            if self._sealed - self._looked > READY_BYTES:
                self._state.notify_all()
            while self._is_full and not self.failure and self._thread and self._thread.is_alive():
                self._reports.advise("slow", "steps have to wait, since neither the encoder nor the disk keeps up")
                self._state.notify_all()
                self._state.wait(0.05)

    @property
    def _is_full(self) -> bool:
        return self._sealed - self._freed > MOST_BYTES

    def check(self) -> None:
        """While journals cannot be written, full memory refuses more."""
        if self.failure and self._is_full:
            raise self.failure

    def end(self, id: int, progress: Progress) -> None:
        """The episode now waits for its commit."""
        if journal := self._journals.get(id):
            journal.end(progress)

    def discard(self, id: int) -> None:
        if journal := self._journals.get(id):
            self._pipeline.blocks.drop(
                block for track, _ in journal.progress().leaves.values() for block in track.blocks
            )
            with reported(f"remove the journal of episode {id}"):
                journal.remove(for_good=True)
            self._journals.pop(id, None)

    def abandon(self, id: int) -> None:
        if journal := self._journals.pop(id, None):
            with suppress(StorageError):
                self._mark([journal], sync=True)
            journal.is_wanted = False

    def forget(self, committed: Iterable[int]) -> None:
        for id in committed if self._journals else ():
            if journal := self._journals.pop(id, None):
                with suppress(OSError):  # Recovery would find the episode stored.
                    journal.remove(for_good=False)

    def flush(self) -> None:
        """The episodes that have ended are left to their commit."""
        try:
            self._mark([each for each in list(self._journals.values()) if not each.ended], sync=True)
        finally:
            self._reports.withdraw(self._reported)  # This call has the newer word.
        self.failure = None

    def _mark(self, chosen: list[Journal], sync: bool) -> None:
        for journal in chosen:
            with self._writing, reported(f"write the journal of episode {journal.id} of {self._database.folder.uri}"):
                journal.mark(self._own_folder, self._context, sync)

    def _context(self, progress: Progress) -> dict[str, Any]:
        qualities = {name: self._catalog.field(name).quality for name in (*progress.leaves, *progress.whole)}
        return {
            "facts": json.loads(to_json(self._facts())),
            "qualities": {name: value for name, value in qualities.items() if value},
        } | ({"renames": self._renames} if self._renames else {})

    def _own_folder(self) -> Path:
        if not self._folder:
            home = self._database.folder.journals(self._database.confirm_identity())
            if self._is_scratch:
                home = Path(cache.folder(), "scratch")
                for folder in journals.abandoned(home):
                    journals.tidy(folder, always=True)
            if home.is_relative_to(cache.folder()):
                os.makedirs(cache.folder(), 0o700, exist_ok=True)
            self._folder = journals.WriterFolder(home)
        return self._folder.path

    def _write_journals(self) -> None:
        while True:
            with self._state:
                if self._sealed - self._looked <= READY_BYTES and not self._stopping:
                    self._state.wait(1 if self.failure else max(self._period / 5, _SHORTEST_SECONDS))
                if self._stopping:
                    return
            try:
                self._make_room()
                limit = time.monotonic() - self._period
                self._mark([each for each in list(self._journals.values()) if each.is_due(limit)], sync=False)
                if self.failure:
                    self._reports.withdraw(self._reported)
                    self.failure = None
            except StorageError as error:
                failure = StorageError(f"{error}. Its steps are kept in memory; flush() tries again")
                if not self.failure:
                    self._reports.add(failure)
                    self._reported = failure
                self.failure = failure

    def _make_room(self) -> None:
        sealed = self._looked = self._sealed
        if sealed == self._freed:
            return
        with self._writing:
            held = {journal: journal.held() for journal in list(self._journals.values())}
            ready, waiting = sum(each for each, _ in held.values()), sum(each for _, each in held.values())
            self._freed = sealed - ready - waiting
            with reported(f"write a journal of {self._database.folder.uri}"):
                is_behind = waiting > WAITING_BYTES and shutil.disk_usage(self._own_folder()).free > SPARE_DISK
                if is_behind:
                    self._reports.advise(
                        "behind",
                        f"the encoder does not keep up, so frames wait in {self._own_folder()}. None is lost, "
                        "but they take disk space until it catches up; codec='jpeg' is the quickest",
                    )
                for journal, (own, frames) in held.items():
                    if (own and ready > READY_BYTES) or (frames and is_behind):
                        journal.spill(self._own_folder, is_behind)
                        self._freed += own + frames - sum(journal.held())
        with self._state:
            self._state.notify_all()

    def stop(self) -> None:
        with self._state:
            self._stopping = True
            self._state.notify_all()
        if self._thread:
            self._thread.join()
        self._journals.clear()
        self.buffers.clear()
        if self._folder:
            self._folder.close()
