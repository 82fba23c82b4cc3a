"""What every importer shares: bad records, episodes that are already there, and frames that come encoded."""

import hashlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from rollstore import codecs
from rollstore.codecs import container, encoded, jpeg, pixels
from rollstore.formats.tally import Tally
from rollstore.schema.errors import InputError, ranges
from rollstore.schema.field import EPISODE, TEXT, Spec
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.pipeline import Clip, Clips
from rollstore.write.sink import Sink

_WARNINGS = 20
WHOLE = (0, 1)
Part = tuple[bytes, int, int, int]  # a chunk, how many frames it has, and the first and count of those that are used


class Stopped(Exception):
    """The import was interrupted, between two records."""


class Encoded(NamedTuple):
    """An image field as its source holds it. `parts` can be called more than once."""

    codec: str
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[Part]]


def from_files(files: Sequence[bytes]) -> Encoded:
    """Frames of one size, each a picture file. Their bytes are kept."""
    shapes = set(map(encoded.check, files))
    if len(shapes) != 1:
        raise InputError(f"expected frames of one size, got {sorted(shapes)}")
    (shape,) = shapes
    if not all(file.startswith(b"\xff\xd8") for file in files):
        return Encoded("encoded", shape, lambda: ((file, 1, 0, 1) for file in files))
    size = jpeg.chunk_frames(int(np.prod(shape)))
    groups = [files[start : start + size] for start in range(0, len(files), size)]
    return Encoded("jpeg", shape, lambda: ((container.pack(each), len(each), 0, len(each)) for each in groups))


def digest(*values: Any) -> str:
    """A key that follows from the content, so that it is the same after the source is moved or copied."""
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, Encoded):
            parts: Iterable[Any] = (_frames_of(value.codec, part[0]) for part in value.parts())
        elif isinstance(value, np.ndarray) and value.dtype != object:
            parts = [np.ascontiguousarray(value).reshape(-1).view(np.uint8)]
        else:
            parts = [value if isinstance(value, bytes) else ascii(value).encode()]
        for part in parts:
            total.update(len(part).to_bytes(8))
            total.update(part)
    return total.hexdigest()[:24]


def _frames_of(codec: str, chunk: bytes) -> bytes:
    """Of a video chunk only the packets, since the mp4 around them names the version of the library."""
    if codec != "video":
        return chunk
    _, table, file = codecs.codec(codec).unpack(memoryview(chunk))
    return b"".join(file[position : position + size] for position, size in table[:, :2].tolist())


class Intake:
    """only: the source's numbers of the episodes to take. share: take every `share[1]`-th record from `share[0]`."""

    def __init__(
        self,
        sink: Sink,
        tally: Tally,
        only: Collection[int] | None = None,
        skip_bad: bool = False,
        share: tuple[int, int] = WHOLE,
    ) -> None:
        self.sink, self.tally, self.only, self.skip_bad, self.share = sink, tally, only, skip_bad, share
        self.stopped = False

    def stop(self) -> None:
        self.stopped = True

    def note(self, text: str, count: int = 1) -> None:
        if count:
            self.tally.notes[text] += count

    def is_mine(self, number: int) -> bool:
        return number % self.share[1] == self.share[0]

    def chosen(self, numbers: Iterable[int], source: object) -> list[int]:
        return list(filter(self.is_mine, self.asked_for(numbers, source)))

    def asked_for(self, numbers: Iterable[int], source: object) -> list[int]:
        found = sorted(numbers)
        if self.only is not None and (unknown := sorted(set(self.only).difference(found))):
            raise InputError(f"{source} has no episode {ranges(unknown)}; it has {ranges(found) or 'none'}")
        return [number for number in found if self.only is None or number in self.only]

    @contextmanager
    def record(self, place: str) -> Iterator[None]:
        """Around the work on one record. If it is bad, that is an error that names `place`, or it is skipped."""
        if self.stopped:
            raise Stopped
        self.sink.check()
        try:
            yield
        except InputError as error:
            if not self.skip_bad:
                raise InputError(f"{place}: {error} (--skip-bad goes on without such records)") from None
            self.note("bad record skipped")
            if self.tally.notes["bad record skipped"] <= _WARNINGS:
                warnings.warn(f"skipped {place}: {error}", stacklevel=3)

    def has(self, key: str) -> bool:
        found = self.sink.find(key) is not None
        self.note("episode was already there", found)
        return found

    def group_id(self, key: str) -> int | str:
        """In the store's type. 52 bits, so that JSON readers keep it exact."""
        number, known = int(digest(key)[:13], 16), self.sink.catalog.known.get("group_id")
        return str(number) if known and known.codec == TEXT else number

    def draft(self, fields: Mapping[str, Any], **attributes: Any) -> EpisodeBuilder:
        draft = EpisodeBuilder(self.sink)
        ready = {
            name: self._shipped(name, each) if isinstance(each, Encoded) else each for name, each in fields.items()
        }
        draft.set(ready, attributes)
        return draft

    def offer(self, draft: EpisodeBuilder, name: str, value: Any) -> bool:
        """Keep a plain value as an attribute, if the name is free and the store's column can hold it."""
        if not isinstance(value, bool | int | float | str | np.generic) or name in draft.whole:
            return False
        try:
            if self.sink.catalog.axis(name, EPISODE) != EPISODE or name in ("metadata", "source_key", "group_id"):
                return False
            draft.set({}, {name: value})
        except InputError:
            return False
        return True

    def add(self, drafts: Sequence[EpisodeBuilder]) -> list[int]:
        ids = self.sink.submit(drafts)
        self.tally.episodes += len(drafts)
        self.tally.steps += sum(draft.length for draft in drafts)
        return ids

    def _shipped(self, name: str, frames: Encoded) -> Clips:
        """As they are, unless the store or the user has chosen another codec for the field."""
        catalog, pipeline = self.sink.catalog, self.sink.pipeline
        known, field = catalog.known.get(name), catalog.field(name)
        codec = known.codec if known else field.codec or (frames.shape and catalog.image_codec) or frames.codec
        if codec == frames.codec:
            clips = [Clip(pipeline.file(chunk, total), first, count) for chunk, total, first, count in frames.parts()]
            return Clips(codec, frames.shape, clips)
        is_lossy = codec in ("jpeg", "video")
        if not frames.shape or not (codec == "lossless" or (is_lossy and pixels.is_picture(frames.shape))):
            raise InputError(f"field {name!r}: frames of shape {frames.shape} cannot go from {frames.codec} to {codec}")
        self.note(f"episode had {name!r} converted from {frames.codec} to {codec}")
        spec = Spec(name, "", codec, "uint8", frames.shape)
        blocks = _decoded(name, frames, codecs.codec(codec).chunk_frames(spec.itemsize))
        return Clips(codec, frames.shape, [pipeline.frames(spec, block, field.quality) for block in blocks])


def _decoded(name: str, frames: Encoded, size: int) -> Iterator[np.ndarray]:
    """`size` frames at a time."""
    block, filled = np.empty((size, *frames.shape), np.uint8), 0
    for chunk, _, first, count in frames.parts():
        while count:
            some = min(count, size - filled)
            try:
                codecs.codec(frames.codec).decode(memoryview(chunk), range(first, first + some), block[filled:][:some])
            except Exception as error:
                raise InputError(f"field {name!r} cannot be decoded: {error}") from None
            first, count, filled = first + some, count - some, filled + some
            if filled == size:
                yield block
                block, filled = np.empty_like(block), 0
    if filled:
        yield block[:filled]
