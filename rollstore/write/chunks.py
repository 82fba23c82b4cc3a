"""From frames to the rows of `media`: encoding them, and numbering the chunks so that equal ones are stored once."""

import hashlib
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rollstore import codecs
from rollstore.codecs import lossless
from rollstore.schema.errors import RollstoreError, StorageError
from rollstore.schema.field import Row, Spec
from rollstore.storage.records import DamagedJournal
from rollstore.write.blocks import Block, Chunk, Clips, Spilled
from rollstore.write.reports import Reports

# A digest is forgotten after an hour, because its chunk cannot be collected until then.
DIGESTS_KEPT, DIGEST_SECONDS = 200_000, 3600


class Frames(NamedTuple):
    """The encoder's job. source: frames, a chunk that is already encoded, or an open episode's block."""

    chunk: Chunk
    source: np.ndarray | list[np.ndarray] | bytes | Block
    spec: Spec | None
    quality: int | None


def cut(spec: Spec, entries: Any) -> Iterator[Any]:
    """A chunk's frames at a time."""
    if spec.ragged:
        return lossless.ragged_chunks(entries)
    size = codecs.codec(spec.codec).chunk_frames(spec.itemsize)
    return (entries[start : start + size] for start in range(0, len(entries), size))


def encode(job: Frames, reports: Reports) -> bytes | None:
    """A block keeps its chunk's content, in place of its frames. After a failure there is none."""
    chunk, source, spec, quality = job
    try:
        frames: Any = source.read() if isinstance(source, Block) else source
        if spec:
            frames = frames[0] if spec.codec == "encoded" else codecs.codec(spec.codec).encode(frames, quality)
            _advise(reports, spec, len(frames) // chunk.frames)
    except DamagedJournal:  # It was discarded. If not, its episode fails when it ends.
        return None
    except Exception as error:
        reports.add(error if isinstance(error, RollstoreError) else StorageError(f"cannot encode frames: {error}"))
        return None
    assert isinstance(frames, bytes)
    chunk.digest = hashlib.sha256(frames).digest()
    if isinstance(source, Block):
        chunk.content = frames
        source.entries = None
    return frames


def _advise(reports: Reports, spec: Spec, size: int) -> None:
    if spec.codec == "lossless" and spec.format_version == 1 and size > max(spec.itemsize / 3, 20_000):
        reports.advise(
            f"size of {spec.name}",
            f"{spec.label} takes {size:,} bytes a frame without loss. For camera frames, "
            "Field(codec='jpeg') is about ten times smaller, and Field(codec='video') smaller still",
        )


class ChunkIds:
    def __init__(self, first: int) -> None:
        self._next = first
        self._digests: OrderedDict[bytes, tuple[int, float]] = OrderedDict()
        self._live: weakref.WeakSet[Chunk] = weakref.WeakSet()

    def assign(self, chunk: Chunk) -> bool:
        """Give a chunk its id, and say whether that is a new one."""
        if is_new := chunk.digest not in self._digests:
            self._digests[chunk.digest] = self._next, time.monotonic()
            self._next += 1
        chunk.id = self._digests[chunk.digest][0]
        self._live.add(chunk)
        return is_new

    def forget(self) -> None:
        self._digests.clear()

    def floor(self) -> int:
        """The first chunk that an episode of this writer may yet refer to."""
        digests, expired = self._digests, time.monotonic() - DIGEST_SECONDS
        while digests and (len(digests) > DIGESTS_KEPT or next(iter(digests.values()))[1] < expired):
            digests.popitem(last=False)
        oldest = next(iter(digests.values()))[0] if digests else self._next
        return min([oldest, *(chunk.id for chunk in self._live)])


def chunks_of(row: Row) -> Iterator[tuple[str, Chunk]]:
    for name, (_, entries) in row.items():
        if isinstance(entries, Clips):
            yield from ((name, clip.chunk) for clip in entries.parts)
        elif isinstance(entries, Chunk):  # the reference to a shared value
            yield name, entries


def resolved(row: Row) -> Row:
    """The row with what it has spilled, and with its clips as references: chunk id, first frame, count."""
    waiting = {name: column for name, column in row.items() if isinstance(column[1], Clips | Spilled | Chunk)}
    for name, (spec, value) in waiting.items():
        if isinstance(value, Chunk):
            waiting[name] = spec, value.id
        else:
            waiting[name] = spec, _references(value) if spec.is_image else value.mapped()
    return row | waiting if waiting else row


def _references(clips: Clips) -> np.ndarray:
    return np.array([(clip.chunk.id, clip.first, clip.frames) for clip in clips.parts], np.int64).reshape(-1, 3)
