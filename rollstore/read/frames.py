"""Image columns: each needed frame is decoded once, straight into the batch."""

import hashlib
import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from rollstore import codecs
from rollstore.codecs import container, encoded, loops, pixels, planes
from rollstore.read import decoded, faults, keeping, memory, threads
from rollstore.read.announcing import announce_frames
from rollstore.read.columns import Column, ImageOptions
from rollstore.read.maps import Pages, Piece
from rollstore.schema.errors import InputError, RollstoreError, StorageError
from rollstore.schema.field import Spec
from rollstore.schema.layout import cut_at, merged

# Below this much decoded output for a chunk, handing it to a thread costs more than it saves.
_THREAD_BYTES = {"lossless": 1 << 20, "planes": 128 << 10, "jpeg": 32 << 10, "video": 0, "encoded": 16 << 10}
VARYING_BYTES = 1 << 20  # what a frame is taken to need where their sizes vary


def is_files(spec: Spec) -> bool:
    """Whether other formats get a column's entries as picture files, and not as numbers."""
    is_picture = spec.dtype == "uint8" and not spec.ragged and pixels.is_picture(spec.shape)
    return spec.codec == "encoded" or (spec.is_image and is_picture)


@dataclass(eq=False)
class FrameColumn(Column):
    """Frames are numbered end to end over all clips, a clip being a run of frames in one chunk.

    bases, lengths: for each episode, its first frame's number, and how many it has (-1: none).
    starts: for each clip, its first frame's number.
    clips: int32 `[n, 3]`: the chunk's page (-1: missing) and offset, and the clip's first frame in the chunk.

    The frames of a ragged field, like pictures of varying size, come as an array of objects.
    """

    spec: Spec
    bases: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray
    clips: np.ndarray
    pages: Pages = field()
    images: ImageOptions = field(default_factory=ImageOptions)
    numbering: bytes = field(default_factory=partial(os.urandom, 16))  # shared by the columns whose numbers agree

    @property
    def counts(self) -> np.ndarray:
        return self.lengths

    def take(self, episodes: np.ndarray) -> "FrameColumn":
        return replace(self, bases=self.bases[episodes], lengths=self.lengths[episodes])

    def cut(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "FrameColumn":
        return replace(self, bases=self.bases[episodes] + starts, lengths=stops - starts)

    def viewed(self, images: ImageOptions) -> "FrameColumn":
        return replace(self, images=images) if pixels.has_pixels(self.spec) else self

    @cached_property
    def identity(self) -> int:
        """The same in every process for columns that decode the same bytes for each number."""
        view = repr((self.images.size, self.images.is_stored_last)).encode()
        return int.from_bytes(hashlib.sha256(self.numbering + view).digest()[:8], signed=True)

    @cached_property
    def frame_bytes(self) -> int:
        """Of a frame as it is handed out."""
        shape = _decoded_shape(self.spec, self.images)
        return math.prod(shape) * self.spec.numpy.itemsize if shape else VARYING_BYTES

    @cached_property
    def _is_exact_picture(self) -> bool:
        return self.spec.codec == "lossless" and self.spec.format_version == 1

    def is_worth_keeping(self, reuse: int) -> bool:
        """Whether to keep decoded frames, if each is read by this many items."""
        is_chained = self.spec.codec == "video" or self._is_exact_picture
        return bool(_decoded_shape(self.spec, self.images)) and (reuse > 1 or is_chained)

    def is_heavy(self, frames: int, tasks: int) -> bool:
        """Whether threads pay for decoding this many frames in this many calls."""
        least = _THREAD_BYTES["planes" if self.spec.format_version > 1 else self.spec.codec]
        return bool(self.images.size) or (not self.spec.ragged and frames * self.frame_bytes >= tasks * least)

    def locate(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """`[N, 3]`: the page and offset of each frame's chunk, and its number in the chunk."""
        numbers = self.bases[episodes] + entries
        clip = np.searchsorted(self.starts, numbers, "right") - 1
        places = self.clips[clip].astype(np.int64)
        places[:, 2] += numbers - self.starts[clip]
        return places

    def parts(self, episode: int) -> Iterator[tuple[bytes, int, int, int]]:
        """An episode's clips as they are stored: the chunk, its number of frames, the first one used and the count."""
        number, stop = int(self.bases[episode]), int(self.bases[episode] + self.lengths[episode])
        while number < stop:
            clip = int(np.searchsorted(self.starts, number, "right"))
            page, offset, first = self.clips[clip - 1].tolist()
            count = min([stop, *self.starts[clip : clip + 1].tolist()]) - number
            chunk = bytes(self.chunks([(page, offset)])[0])
            self.check()
            with _decoding(self.spec):
                total = codecs.frame_count(self.spec.codec, memoryview(chunk))
                if first + count > total:
                    raise ValueError(f"the chunk has {total} frames, not {first + count}")
            yield chunk, total, first, count
            number += count

    def files(self, episode: int) -> Iterator[bytes]:
        """An episode's frames as picture files: as they came where they are kept so, or else PNG, or TIFF of floats."""
        codec = self.spec.codec
        for chunk, _, first, count in self.parts(episode):
            if codec == "encoded":
                yield chunk
                continue
            for start in range(first, first + count, 32):
                numbers = range(start, min(start + 32, first + count))
                with _decoding(self.spec):
                    if codec == "jpeg":
                        pictures: Iterable[Any] = [container.part(memoryview(chunk), frame) for frame in numbers]
                    else:
                        pictures = np.empty((len(numbers), *self.spec.shape), self.spec.numpy)
                        codecs.codec(codec).decode(memoryview(chunk), numbers, pictures, self.spec.shape)
                yield from map(encoded.to_bytes if self.spec.dtype == "uint8" else encoded.deep_file, pictures)

    def chunks(self, places: Collection[tuple[int, int]]) -> list[memoryview]:
        return [each.data for each in self.pages.slices(self._extents(places))]

    def _extents(self, places: Collection[tuple[int, int]]) -> list[Piece]:
        if any(page < 0 for page, _ in places):
            raise StorageError(f"{self.spec.label} refers to frames that are missing; run `rollstore verify`")
        return self.pages.extents(places)

    @cached_property
    def _edges(self) -> np.ndarray:
        """`starts`, and then a number beyond the last clip."""
        return np.append(self.starts, (self.bases + self.lengths).max(initial=self.starts.max(initial=0)))

    def announce(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        runs = merged(np.stack([starts, stops], 1) + self.bases[episodes, None])
        clips, skipped, counts = cut_at(self._edges, runs[:, 0], runs[:, 1])
        places = self.clips[clips] + skipped[:, None] * np.array([0, 0, 1])
        is_few, exists = 2 * counts < self._edges[clips + 1] - self._edges[clips], places[:, 0] >= 0
        announce_frames(self.pages, self.spec.codec, places[exists], counts[exists], is_few[exists])

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        images = self.images
        out, slots = _empty_frames(self.spec, entries, images), (entries >= 0).nonzero()[0]
        if (window := decoded.current.get()) and out.dtype != object:
            slots = keeping.fill(window, self, self.bases[episodes[slots]] + entries[slots], slots, out)
            if not len(slots):
                return _arranged(self.spec, out, images)
        episodes, entries = episodes[slots], entries[slots]
        is_bulk = self._is_exact_picture and not images.size and len(slots) and loops.are_compiled()
        if not (is_bulk and self._decode_in_bulk(episodes, entries, slots, out)):
            self._decode_by_chunk(episodes, entries, slots, out)
        return _arranged(self.spec, out, images)

    def _decode_in_bulk(self, episodes: np.ndarray, entries: np.ndarray, slots: np.ndarray, out: np.ndarray) -> bool:
        from rollstore.read import pictures  # numba takes a second to load

        numbers = self.bases[episodes] + entries
        wanted, places = np.empty((len(slots), 3), np.int64), np.empty((2, len(slots)), np.int64)
        count = pictures.by_chunk(numbers, numbers.argsort(), slots, self.starts, self.clips, wanted, places)
        decode = partial(pictures.decode, wanted=wanted, out=out)
        return count > 0 and self.pages.lend_blobs(places[0, :count], places[1, :count], decode)

    def _decode_by_chunk(self, episodes: np.ndarray, entries: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
        # chunk -> frame -> the slots that want it
        wanted: dict[tuple[int, int], dict[int, list[int]]] = {}
        for slot, (page, offset, frame) in zip(slots.tolist(), self.locate(episodes, entries).tolist(), strict=True):
            wanted.setdefault((page, offset), {}).setdefault(frame, []).append(slot)

        def decode(chunks: list[np.ndarray]) -> None:
            pairs = zip(chunks, wanted.values(), strict=True)
            tasks = [partial(_decode, self.spec, chunk.data, frames, out, self.images) for chunk, frames in pairs]
            with _decoding(self.spec):
                threads.run_all(tasks, self.is_heavy(len(slots), len(tasks)))

        self.pages.lend(self._extents(wanted), decode)

    def stretches(self, numbers: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> dict[int, keeping.Stretch]:
        """What to decode along with these frames, each within its bounds, by the first of them that it holds."""
        clips = np.searchsorted(self.starts, numbers, "right") - 1
        starts, stops = np.maximum(starts, self.starts[clips]), np.minimum(stops, self._edges[clips + 1])
        zeros = self.starts[clips] - self.clips[clips, 2]  # the number that each chunk's first frame would have
        places = list(map(tuple, self.clips[clips, :2].tolist()))
        distinct = list(dict.fromkeys(places))
        chunks, found = dict(zip(distinct, self.chunks(distinct), strict=True)), {}
        bounds, covered = np.stack([numbers, starts, stops, zeros], 1).tolist(), (-1, 0)
        for at in np.argsort(numbers).tolist():
            number, start, stop, zero = bounds[at]
            if (start, number) < covered:
                continue
            chunk = chunks[places[at]]
            with _decoding(self.spec):
                frames = codecs.together(self.spec.codec, chunk, number - zero, range(start - zero, stop - zero))
            found[at] = keeping.Stretch(zero + frames.start, zero + frames.stop, partial(self._decoded, chunk, frames))
            covered = start, found[at].stop
        return found

    def _decoded(self, chunk: memoryview, frames: range) -> np.ndarray:
        out = np.empty((len(frames), *_decoded_shape(self.spec, self.images)), self.spec.numpy)
        with _decoding(self.spec):
            _decode(self.spec, chunk, {frame: [slot] for slot, frame in enumerate(frames)}, out, self.images)
        if faults.happened:
            self.check()
        return out


@contextmanager
def _decoding(spec: Spec) -> Iterator[None]:
    """Each library has exceptions of its own for damage. A picture that a writer would refuse is damaged too."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RollstoreError) and not isinstance(error, InputError):
            raise
        raise StorageError(f"cannot decode {spec.label}: {error}; run `rollstore verify`") from error


def frames_in_memory(spec: Spec, frames: Sequence[Any], images: ImageOptions) -> np.ndarray:
    """As `FrameColumn.at`, for frames that are not stored yet: arrays, or picture files for the codec "encoded"."""
    images = images if pixels.has_pixels(spec) else ImageOptions()
    out = _empty_frames(spec, np.arange(len(frames)), images)
    for slot, frame in enumerate(frames):
        if spec.codec == "encoded":
            _decode(spec, memoryview(frame), {0: [slot]}, out, images)
        elif spec.ragged:
            out[slot] = frame.copy()
        else:
            out[slot] = pixels.resize(frame, images.size, has_channels_last(spec, images)) if images.size else frame
    return _arranged(spec, out, images)


def has_channels_last(spec: Spec, images: ImageOptions) -> bool:
    """Of the stored frames. What the user has said or declared counts before what the shape suggests."""
    if images.is_stored_last is not None and len(spec.shape) > 2:
        return images.is_stored_last
    return not spec.shape or _names_channels(spec) or pixels.channels_last(spec.shape)


def is_layout_guessed(spec: Spec, images: ImageOptions) -> bool:
    return images.is_stored_last is None and not _names_channels(spec) and pixels.is_guess(spec.shape)


def _names_channels(spec: Spec) -> bool:
    """`Field(names=)` names the last dimension, which therefore is no width. A picture's layout is fixed anyway."""
    return bool(spec.names) and len(spec.shape) > 2 and not pixels.is_picture(spec.shape)


def _shape(spec: Spec, images: ImageOptions) -> tuple[int, ...]:
    """Of a frame before it is resized. Pictures of varying size have none, unless they are resized, and then as RGB."""
    return spec.shape or ((*images.size, 3) if images.size else ())


def _decoded_shape(spec: Spec, images: ImageOptions) -> tuple[int, ...]:
    """Of a frame after it is resized, and none where they vary."""
    if spec.ragged or not (shape := _shape(spec, images)):
        return ()
    return pixels.resized_shape(shape, images.size, has_channels_last(spec, images))


def _empty_frames(spec: Spec, entries: np.ndarray, images: ImageOptions) -> np.ndarray:
    """Room for a frame for each entry, with the blank ones filled in."""
    if not (shape := _decoded_shape(spec, images)):
        return np.full(len(entries), None, object)
    shape = (len(entries), *shape)
    out = np.ndarray(shape, spec.numpy, memory.empty_bytes(math.prod(shape) * spec.numpy.itemsize))
    if len(blanks := (entries < 0).nonzero()[0]):
        out[blanks] = 0
    return out


def _decode(spec: Spec, chunk: memoryview, slots: dict[int, list[int]], out: np.ndarray, images: ImageOptions) -> None:
    """slots: for each frame of the chunk, the places in `out` that want it."""
    frames = sorted(slots)
    if spec.ragged:
        for frame in frames:
            out[slots[frame][0]] = planes.decode_ragged(container.part(chunk, frame), spec.numpy, spec.shape)
    elif out.dtype == object:
        out[slots[0][0]] = encoded.decode_any(chunk)
    elif spec.codec == "lossless" and images.size:  # the others resize as they decode
        full = np.empty((len(frames), *spec.shape), spec.numpy)
        codecs.codec(spec.codec).decode(chunk, frames, full)
        for frame, picture in zip(frames, full, strict=True):
            out[slots[frame][0]] = pixels.resize(picture, images.size, has_channels_last(spec, images))
    else:
        targets = [out[slots[frame][0]] for frame in frames]
        if images.size and len(spec.shape) == 3 and not has_channels_last(spec, images):
            targets = [np.moveaxis(target, 0, -1) for target in targets]  # A narrow one would pass for channels last.
        codecs.codec(spec.codec).decode(chunk, frames, targets, spec.shape)
    for first, *others in slots.values():
        for other in others:
            out[other] = out[first].copy() if out.dtype == object else out[first]


def _arranged(spec: Spec, frames: np.ndarray, images: ImageOptions) -> np.ndarray:
    """`[N, ...]` frames with their channels where `images` wants them."""
    if not images.channels_first:
        return frames
    if frames.dtype != object:
        return pixels.to_channels_first(frames, _shape(spec, images), has_channels_last(spec, images))
    for slot, picture in enumerate(frames):
        frames[slot] = None if picture is None else pixels.to_channels_first(picture, picture.shape, True)
    return frames
