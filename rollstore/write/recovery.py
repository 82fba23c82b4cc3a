"""Storing the episodes that dead writers had open, each up to the last mark of its journal."""

import datetime
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import posix
from rollstore.schema.errors import RollstoreError
from rollstore.schema.field import EPISODE, INTERRUPTED, Spec, is_interrupted
from rollstore.schema.renames import is_dropped
from rollstore.storage import journals
from rollstore.storage.database import Database
from rollstore.storage.failures import reported
from rollstore.storage.records import Body, DamagedJournal, records
from rollstore.write.blocks import Block, Chunk, Clip, Clips, Saved, Spilled
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.catalog import Values
from rollstore.write.notes import merge_notes
from rollstore.write.registration import register
from rollstore.write.sink import Sink

PATIENCE_SECONDS = 5.0  # with a process that holds a lock, since opening a store must not hang on a suspended one


def recover(database: Database) -> None:
    """What cannot be stored now stays where it is, with a warning."""
    home = database.folder.journals(database.identity_at_opening)
    if not os.access(home, os.W_OK):
        return
    try:
        with reported(f"recover the open episodes in {home}"):
            if journals.abandoned(home):
                with patiently(lambda: _sole_recovery(home)) as is_ours:
                    for folder in journals.abandoned(home) if is_ours else ():
                        _recover_folder(database, folder)
    except RollstoreError as error:
        warnings.warn(f"{error}. The next process that opens the store tries again", stacklevel=3)


@contextmanager
def _sole_recovery(home: Path) -> Iterator[bool]:
    with (home / "recovery.lock").open("ab") as file:
        yield posix.lock(file.fileno(), wait=False)


@contextmanager
def patiently(lock: Callable[[], AbstractContextManager[bool]], seconds: float | None = None) -> Iterator[bool]:
    deadline = time.monotonic() + (seconds or PATIENCE_SECONDS)
    while True:
        with lock() as is_taken:
            if is_taken or time.monotonic() > deadline:
                yield is_taken
                return
        time.sleep(0.005)


def _recover_folder(database: Database, folder: Path) -> None:
    with journals.held_if_abandoned(folder) as is_abandoned:
        for path in journals.journals_in(folder) if is_abandoned else ():
            wait_for_commits(database)
            try:
                _recover(database, path)
            except (DamagedJournal, ValueError, KeyError, TypeError) as error:
                warnings.warn(
                    f"episode {journals.id_of(path)}, which was open at a crash, cannot be stored: {error}. "
                    f"It stays in {path}; remove that file to give it up",
                    stacklevel=4,
                )
    journals.tidy(folder)


def wait_for_commits(database: Database) -> None:
    """The lock is only tried here. Holding it throughout would keep live writers from committing."""
    with patiently(lambda: database.folder.sole("commit")) as is_free:
        if not is_free:
            raise RollstoreError(
                "the episodes that were open at a crash must wait, since a process holds the store's lock"
            )


def _recover(database: Database, path: Path) -> None:
    """The episode keeps its id, which shows whether an earlier recovery, or its writer, has stored it after all."""
    id = journals.id_of(path)
    if database.episodes.latest().lookup(np.array([id]))[0] < 0:
        contents = _Contents(path)
        if mark := contents.last_mark():
            _store(database, id, contents, mark)
        if damage := contents.damage:
            kept = Path(path.parent.parent, f"{path.parent.name}-{id}.damaged")
            path.rename(kept)
            steps = f"its first {mark['steps']:,} steps" if mark else "none of it"
            warnings.warn(f"{damage}, so of episode {id} {steps} could be recovered. It is now {kept}", stacklevel=5)
    database.episodes.sync_latest()
    journals.remove(path)


class _Contents:
    """A journal's marks, and its blocks by column and first entry."""

    def __init__(self, path: Path) -> None:
        self.damage: DamagedJournal | None = None
        self._context: dict[str, Any] = {}
        self._marks: list[dict[str, Any]] = []
        self._saved: dict[str, dict[int, list[Saved]]] = {}
        self._chunks: dict[str, dict[int, Chunk]] = {}
        for file in (path, *journals.frames_paths(path)):
            try:
                for said, body in records(file):
                    self._take(said, body)
            except DamagedJournal as damage:
                self.damage = self.damage or damage

    def _take(self, said: dict[str, Any], body: Body) -> None:
        if "mark" in said:
            self._marks.append(self._context | said)
        elif "context" in said:
            self._context = said["context"]
        elif "frames" in said:
            self._chunks.setdefault(said["column"], {})[said["block"]] = Chunk(said["frames"], content=body)
        else:
            saved = self._saved.setdefault(said["column"], {}).setdefault(said["block"], [])
            while saved and saved[-1].start >= said["start"]:  # An attribute was given again.
                saved.pop()
            saved.append(Saved(said["start"], said["stop"], said["dtype"], body))

    def blocks(self, spec: Spec, count: int) -> list[Block] | None:
        """Those with a column's first `count` entries, if none is lacking."""
        blocks, at = [], 0
        while at < count:
            block = Block(spec, at, None, chunk=self._chunks.get(spec.name, {}).get(at))
            block.saved = self._saved.get(spec.name, {}).get(at, [])
            block.count = min(block.chunk.frames if block.chunk else block.saved_count, count - at)
            if not block.count:
                return None
            blocks.append(block)
            at += block.count
        return blocks

    def last_mark(self) -> dict[str, Any] | None:
        """After a power cut, the files may lack what the latest marks count, which were never synced."""
        for mark in reversed(self._marks):
            if all(self.blocks(spec, count) is not None for spec, count in _columns(mark)):
                return mark
        return None


def _columns(mark: dict[str, Any]) -> Iterator[tuple[Spec, int]]:
    return zip(map(_spec, mark["columns"]), mark["counts"], strict=True)


def _spec(described: dict[str, Any]) -> Spec:
    lists: dict[str, Any] = {key: tuple(value) for key, value in described.items() if isinstance(value, list)}
    return Spec(**described | lists)


def _store(database: Database, id: int, contents: _Contents, mark: dict[str, Any]) -> None:
    database.reserve("episode", 0, {"episode": id + 1})  # The counter may have been lost.
    sink = Sink(database, facts=mark["facts"])
    try:
        sink.submit([_rebuilt(sink, id, contents, mark)])
        sink.flush()
    finally:
        sink.stop()  # If its commit has failed, it must not try again behind a later recovery's back.


def _rebuilt(sink: Sink, id: int, contents: _Contents, mark: dict[str, Any]) -> EpisodeBuilder:
    episode, images = EpisodeBuilder(sink), {}
    episode.id, episode.steps = id, mark["steps"]
    qualities = {}
    for journaled, count in _columns(mark):
        spec = sink.catalog.renames.followed_spec(journaled, mark.get("renames", 0))
        if is_dropped(spec.name):
            continue
        if spec.name in episode.whole:
            raise ValueError(f"it has {spec.name!r}, and another of its columns has been given that name since")
        spilled = Spilled(spec, contents.blocks(journaled, count) or [], count)
        if spec.is_image:
            images[spec.name], episode.whole[spec.name] = spilled.blocks, Values(spec, Clips.of(spec, []))
            qualities[spec.name] = mark["qualities"].get(journaled.name)
        else:
            episode.whole[spec.name] = Values(spec, spilled.read() if spec.axis == EPISODE else spilled)
    merge_notes(episode.whole)
    register(sink.catalog, dict(episode.whole))  # If that fails, no frames have been written in vain.
    for name, blocks in images.items():
        for block in blocks:
            episode.whole[name].entries.parts += _clips(sink, block, qualities[name])
    if "created_at" not in episode.whole:
        episode.set({}, {"created_at": datetime.datetime.fromtimestamp(mark["mark"], datetime.UTC)})
    if not mark["ended"]:
        _flag(sink, episode)
    return episode


def _clips(sink: Sink, block: Block, quality: int | None) -> list[Clip]:
    if block.chunk and isinstance(block.chunk.content, Body):
        return [Clip(sink.pipeline.file(block.chunk.content.read(), block.chunk.frames), 0, block.count)]
    return sink.pipeline.ship(block.spec, block.read(block.count), quality, copy=False).parts


def _flag(sink: Sink, episode: EpisodeBuilder) -> None:
    """Its `source_key` is changed, so that the run can be recorded again in full."""
    if key := episode.source_key:
        episode.set({}, {"source_key": f"{key} (interrupted, episode {episode.id})"})
    for flag in ("terminated", "truncated"):
        episode.whole.pop(flag, None)
    taken = [spec for name, spec in sink.catalog.known.items() if name.lower() == INTERRUPTED.name]
    if all(map(is_interrupted, taken)):
        episode.whole[INTERRUPTED.name] = Values(INTERRUPTED, np.ones(1, bool))
    else:
        warnings.warn(
            f"episode {episode.id} was interrupted, but the store's own {taken[0].label} hides that", stacklevel=7
        )
