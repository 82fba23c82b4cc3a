"""Frames that come encoded, and keys that follow from a source's content."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollstore import codecs
from rollstore.codecs import container, encoded, jpeg, lossless, pixels
from rollstore.formats.progress import Progress
from rollstore.schema.errors import InputError
from rollstore.schema.field import Spec
from rollstore.write.blocks import Clip, Clips
from rollstore.write.sink import Sink

Part = tuple[bytes, int, int, int]  # a chunk, how many frames it has, and the first and count of those that are used


class Encoded(NamedTuple):
    """An image field as its source holds it. `parts` can be called more than once."""

    codec: str
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[Part]]
    dtype: str = "uint8"
    ragged: bool = False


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


def exact_frames(label: str, shape: tuple[int, ...], dtype: np.dtype, frames: Callable[[], Iterable[Any]]) -> Encoded:
    """Frames are decoded and encoded a chunk at a time, so a long episode is never whole in memory."""

    def parts() -> Iterator[Part]:
        source, size = iter(frames()), lossless.chunk_frames(dtype.itemsize * math.prod(shape))
        try:
            while block := list(itertools.islice(source, size)):
                yield lossless.encode(np.stack(block)), len(block), 0, len(block)
        except Exception as error:  # FFmpeg and Pillow each have many exceptions for damage.
            raise InputError(f"{label} cannot be decoded: {error}") from None

    return Encoded("lossless", shape, parts, dtype.name)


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


def group_id(key: str) -> int:
    """A number of 52 bits, so that JSON readers keep it exact."""
    return int(digest(key)[:13], 16)


def _frames_of(codec: str, chunk: bytes) -> bytes:
    """Of a video chunk only the packets, since the mp4 around them names the version of the library."""
    if codec != "video":
        return chunk
    _, table, file = codecs.codec(codec).unpack(memoryview(chunk))
    return b"".join(file[position : position + size] for position, size in table[:, :2].tolist())


def to_clips(sink: Sink, name: str, frames: Encoded, progress: Progress) -> Clips:
    """The frames as they are, unless the store or the user has chosen another codec for the field."""
    catalog, pipeline = sink.catalog, sink.pipeline
    known, field = catalog.known.get(name), catalog.field(name)
    is_picture = frames.dtype == "uint8" and len(frames.shape) > 1 and not frames.ragged
    codec = known.codec if known else field.codec or (is_picture and catalog.image_codec) or frames.codec
    if codec == frames.codec:
        clips = [Clip(pipeline.file(chunk, total), first, count) for chunk, total, first, count in frames.parts()]
        return Clips(codec, frames.shape, clips, frames.dtype, frames.ragged)
    is_lossy = codec in ("jpeg", "video")
    if frames.codec == "lossless" and not is_picture:
        raise InputError(
            f"field {name!r}: {frames.dtype} of shape {frames.shape} stays lossless, and cannot go to {codec}"
        )
    if not frames.shape or not (codec == "lossless" or (is_lossy and pixels.is_picture(frames.shape))):
        raise InputError(f"field {name!r}: frames of shape {frames.shape} cannot go from {frames.codec} to {codec}")
    progress.note(f"episode had {name!r} converted from {frames.codec} to {codec}")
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
