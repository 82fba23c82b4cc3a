"""One open episode's journal: its entries and encoded chunks as they come, and marks that say which of them count.

Frames that wait for the encoder go to files of their own, each of which is removed once its chunk is in the journal.
"""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollstore import posix
from rollstore.schema.field import Spec
from rollstore.storage import journals
from rollstore.storage.records import RecordFile
from rollstore.write.blocks import Block, Saved, is_listed, to_bytes, weight
from rollstore.write.catalog import Values
from rollstore.write.tracks import Leaves, Track


class Progress(NamedTuple):
    """How far an episode has come."""

    steps: int
    leaves: Leaves
    whole: dict[str, Values]
    is_ended: bool = False


NO_PROGRESS = Progress(0, {}, {})


class Journal:
    """Its file is made when it is first saved, which a short episode never is."""

    def __init__(self, id: int, progress: Callable[[], Progress]) -> None:
        self.id, self._progress = id, progress
        self.marked_at = time.monotonic()  # Nothing that is not yet safe is older.
        self.ended: Progress | None = None
        self.is_wanted = True
        self._lock = threading.Lock()
        self._file: RecordFile | None = None
        self._frames: dict[Block, RecordFile] = {}
        self._files_made = 0
        self._done: dict[Track, int] = {}  # how many of a track's first blocks have left memory
        self._whole: dict[str, Values] = {}
        self._marked: dict[str, Any] = {}
        self._context: tuple[dict[str, Any], list[Spec]] = {}, []

    def progress(self) -> Progress:
        return self.ended or self._progress()

    def end(self, progress: Progress) -> None:
        """A small episode is left to its commit, which is due in time. Its tracks are not kept until then."""
        is_small = not self._file and all(len(track.blocks) == 1 for track, _ in progress.leaves.values())
        self.ended = NO_PROGRESS if is_small else progress

    def is_due(self, limit: float) -> bool:
        """limit: a time before which all should be safe. An episode that has a file gets its end into it at once."""
        if self.ended is None:
            return self.marked_at < limit
        if self._file:
            return self.ended.is_ended and not self._marked.get("ended")
        sealed = (block for track, _ in self.ended.leaves.values() for block in track.blocks[:-1])
        return self.marked_at < limit and any(block.awaits_encoder for block in sealed)

    def _blocks(self, progress: Progress) -> Iterator[tuple[Block, int]]:
        """Those that may still take up memory, and how many of their entries count."""
        for track, count in progress.leaves.values():
            done = self._done.get(track, 0)
            # For a moment after a block is sealed, none follows it.
            while done < len(track.blocks) and track.blocks[done].has_left_memory:
                done += 1
            self._done[track] = done
            yield from ((block, min(block.count, count - block.start)) for block in track.blocks[done:])

    def held(self) -> tuple[int, int]:
        """The bytes of sealed blocks in memory: those that are ready for the journal, and those to be encoded."""
        ready = waiting = 0
        for block, _ in self._blocks(self.progress()):
            if block.is_sealed and block.awaits_encoder:
                waiting += weight(block.entries)
            elif block.is_sealed:
                ready += weight(block.chunk.content if block.chunk else block.entries)
        return ready, waiting

    def spill(self, folder: Callable[[], Path], with_frames: bool) -> None:
        """Free the memory of sealed blocks. with_frames: also of those that wait for the encoder."""
        with self._lock:
            for block, count in self._blocks(self.progress()) if self.is_wanted else ():
                if count == block.count and (with_frames or not block.awaits_encoder):
                    self._save(self._open(folder), block, count)
                    if block.saved_count == count:
                        block.entries = None
            self._remove_encoded()

    def mark(self, folder: Callable[[], Path], context: Callable[[Progress], dict[str, Any]], sync: bool) -> None:
        """Make all entries so far survive a kill, and with `sync` a power cut. context: what else recovery needs."""
        with self._lock:
            began, progress = time.monotonic(), self.progress()
            if self.is_wanted and (progress.steps or any(count for _, count in progress.leaves.values())):
                file = self._open(folder)
                for block, count in self._blocks(progress):
                    self._save(file, block, count)
                self._save_whole(file, progress.whole)
                self._save_mark(file, progress, context(progress))
                self._remove_encoded()
                for each in (*self._frames.values(), file) if sync else ():
                    each.sync()
            self.marked_at = began

    def _open(self, folder: Callable[[], Path]) -> RecordFile:
        self._file = self._file or RecordFile(journals.journal_path(folder(), self.id))
        return self._file

    def _save(self, file: RecordFile, block: Block, count: int) -> None:
        entries, chunk = block.entries, block.chunk  # The encoder gives a chunk its content, and then drops these.
        said = {"column": block.spec.name, "block": block.start}
        if chunk and isinstance(chunk.content, bytes):
            chunk.content = file.append(said | {"frames": block.count}, chunk.content)
        elif entries is None or block.has_left_memory:
            return
        elif not chunk and count == block.count:  # It is written whole, so that its pieces need not be remembered.
            block.saved, block.entries = [_append(file, said, block.spec, entries, 0, count)], None
        elif (start := block.saved_count) < count:
            saved = _append(self._frames_file(file, block) if chunk else file, said, block.spec, entries, start, count)
            block.saved = [*block.saved, saved] if chunk else [saved]

    def _frames_file(self, file: RecordFile, block: Block) -> RecordFile:
        if block not in self._frames:
            self._files_made += 1
            self._frames[block] = RecordFile(journals.frames_path(file.path, self._files_made))
        return self._frames[block]

    def _save_whole(self, file: RecordFile, whole: dict[str, Values]) -> None:
        for name, (spec, entries) in whole.items():
            if self._whole.get(name) is not whole[name]:
                entries = entries if is_listed(spec) else np.asarray(entries, spec.numpy)
                _append(file, {"column": name, "block": 0}, spec, entries, 0, len(entries))
                self._whole[name], self._marked = whole[name], {}

    def _save_mark(self, file: RecordFile, progress: Progress, context: dict[str, Any]) -> None:
        columns = [(track.spec, count) for track, count in progress.leaves.values()]
        columns += [(spec, len(entries)) for spec, entries in progress.whole.values()]
        specs = [spec for spec, _ in columns]
        if (context, specs) != self._context:
            file.append({"context": context | {"columns": list(map(_described, specs))}})
            self._context, self._marked = (context, specs), {}
        said = {"steps": progress.steps, "ended": progress.is_ended, "counts": [count for _, count in columns]}
        if said != self._marked:
            file.append({"mark": time.time(), **said})
            self._marked = said

    def _remove_encoded(self) -> None:
        for block in [block for block in self._frames if block.has_left_memory]:
            if self._frames[block].was_synced and self._file:
                self._file.sync()
            self._frames.pop(block).path.unlink(missing_ok=True)
            block.saved = []

    def remove(self, for_good: bool) -> None:
        """for_good: no stored episode shows that the journal is void, so not even a power cut may bring it back."""
        self.is_wanted = False
        with self._lock:
            if self._file:
                journals.remove(self._file.path, [file.path for file in self._frames.values()])
                if for_good and self._file.was_synced and self._file.path.parent.exists():
                    posix.sync_path(self._file.path.parent)


def _append(file: RecordFile, said: dict[str, Any], spec: Spec, entries: Any, start: int, stop: int) -> Saved:
    dtype = entries.dtype.name if isinstance(entries, np.ndarray) else spec.dtype
    body = file.append(said | {"start": start, "stop": stop, "dtype": dtype}, to_bytes(spec, entries[start:stop]))
    return Saved(start, stop, dtype, body)


def _described(spec: Spec) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(spec).items() if value}
