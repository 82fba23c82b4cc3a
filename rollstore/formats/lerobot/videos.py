"""The video files of a LeRobot dataset: finding an episode's frames in them, and writing them."""

import io
import json
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from rollstore import codecs
from rollstore.formats.files import blaming, reading
from rollstore.formats.frames import Encoded, Part
from rollstore.formats.lerobot import depth
from rollstore.formats.lerobot.metadata import Metadata, is_depth
from rollstore.read.frames import FrameColumn
from rollstore.schema.errors import InputError

_JITTER = 0.1  # how far from a frame's time a timestamp may lie and still name it, in frames


class Stream(NamedTuple):
    """What an mp4 file says about its video. bits: of one channel. start: the time of the first frame."""

    pixel_format: str | None
    bits: int
    is_grey: bool
    start: float
    has_audio: bool


def describe_stream(file: IO[bytes]) -> Stream:
    file.seek(0)
    with codecs.codec("video").mp4.av.open(file, "r", format="mp4") as source:
        stream = source.streams.video[0]
        layout, start = stream.codec_context.format, float((stream.start_time or 0) * stream.time_base)
        bits = [part.bits for part in layout.components] if layout else [8, 8, 8]
        return Stream(layout and layout.name, max(bits), len(bits) == 1, start, bool(source.streams.audio))


class Footage(NamedTuple):
    """in_order: the frames from the episode's start, for its key."""

    frames: Encoded
    in_order: Encoded
    notes: list[str]


class Videos:
    def __init__(self, meta: Metadata) -> None:
        self._meta = meta
        self._last: dict[str, tuple[Path, Any, Stream]] = {}  # a v3 file holds many episodes

    def footage(self, episode: int, camera: str, times: np.ndarray) -> Footage:
        """times: the `timestamp` of each row."""
        video, meta, count = codecs.codec("video"), self._meta, len(times)
        path, first = meta.video_path(episode, camera), meta.first_frame(episode, camera)
        with blaming(path.relative_to(meta.root)):
            if self._last.get(camera, (None,))[0] != path:
                with meta.open_video(episode, camera) as file:
                    self._last[camera] = path, video.mp4.listing(file), describe_stream(file)
            _, listing, stream = self._last[camera]
            shown, notes = np.rint(listing.seconds * meta.fps), []
            offsets = _offsets(times * meta.fps, round(stream.start * meta.fps))
            if offsets is None or (len(shown) == count and not np.isin(first + offsets, shown).all()):
                offsets = np.arange(count)
                notes.append(f"episode's timestamps are not those of {camera!r}, so its frames were taken in order")
            elif offsets[-1] != count - 1:
                notes.append(f"episode's timestamps skip frames of {camera!r}, which were left out")
            wanted = first + offsets
            found = np.minimum(np.searchsorted(shown, wanted), len(shown) - 1)
            if not np.array_equal(shown[found], wanted) or (np.diff(shown[found[0] : found[-1] + 1]) == 0).any():
                raise InputError(
                    f"the episode needs frames {wanted[0]} to {wanted[-1]} at {meta.fps:g} fps, "
                    f"but it has {len(shown)} frames in {listing.seconds[-1]:.2f} seconds"
                )

        def encoded(numbers: np.ndarray) -> Encoded:
            def parts() -> Iterator[Part]:
                with reading(path), meta.open_video(episode, camera) as file:
                    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
                        yield from video.excerpt(file, listing.packets, int(run[0]), len(run))

            return Encoded("video", (listing.header["height"], listing.header["width"], 3), parts)

        in_order = encoded(np.searchsorted(shown, first) + np.arange(count))
        frames = encoded(found)
        if stream.bits > 8 and (stream.is_grey or is_depth(meta.features[camera])):
            frames = depth.from_video(camera, frames, stream.bits, meta.features[camera], notes)
        elif stream.bits > 8:
            notes.append(f"episode's video {camera!r} has {stream.bits} bits a channel, and is read with 8")
        elif is_depth(meta.features[camera]):
            notes.append(f"episode's video {camera!r} is marked as depth, but has 8 bits and is read as RGB")
        if stream.has_audio:
            notes.append(f"episode's audio track in {camera!r} was left out")
        return Footage(frames, in_order, notes)


def _offsets(times: np.ndarray, start: int) -> np.ndarray | None:
    """Each row's frame, counted from the episode's place in the file, or None if the times name no frames.

    LeRobot shows the frame at a row's timestamp. times, start: the timestamps and the video's own start, in frames.
    """
    frames = np.rint(times)
    is_in_range = bool(((frames >= 0) & (frames < 2**31)).all())
    if not is_in_range or (abs(times - frames) > _JITTER).any() or (np.diff(frames) < 1).any():
        return None
    return frames.astype(np.int64) - (start if 0 < start <= frames[0] else 0)


class Survey(NamedTuple):
    """What holds for some episode of a video field.

    skips_frames: its chunks have unused frames among its own, which a copy of them would show.
    is_reordered: it has B-frames. Files can be joined only if they all allow for those, or none does.
    """

    skips_frames: bool
    is_reordered: bool


def survey(column: FrameColumn) -> Survey:
    video, skips_frames, is_reordered = codecs.codec("video"), False, False
    for position in range(len(column.counts)):
        unused = []
        for chunk, total, first, count in column.parts(position):
            unused += [first, total - first - count]
            shown = video.unpack(memoryview(chunk))[1][:, video.mp4.FRAME]
            is_reordered |= bool((shown[1:] < shown[:-1]).any())
        skips_frames |= any(unused[1:-1])
    return Survey(skips_frames, is_reordered)


def copy_video(
    out: IO[bytes], column: FrameColumn, position: int, fps: float, is_reordered: bool
) -> tuple[int, dict[str, Any]]:
    """Write an episode's chunks as one file. Returns the number of its first frame there, and LeRobot's `info`."""
    video = codecs.codec("video")
    chunk, _, first, _ = next(column.parts(position))
    header, first_packets, first_content = video.unpack(memoryview(chunk))

    def runs() -> Iterator[tuple[IO[bytes], np.ndarray]]:
        count = 0
        for part in column.parts(position):
            _, table, content = video.unpack(memoryview(part[0]))
            yield io.BytesIO(content), table.astype(np.int64)
            count += len(table)
        # FFmpeg rounds the length of a file with B-frames to milliseconds, and LeRobot's merge adds lengths up to
        # find frames. So a key frame is repeated after the episode's end, until there is nothing to round.
        period = (1000 / Fraction(fps).limit_denominator(1001)).denominator
        for _ in range(-count % period if is_reordered else 0):
            yield io.BytesIO(first_content), first_packets[:1].astype(np.int64)

    video.mp4.remux(out, runs(), fps, in_order=not is_reordered)
    described = {name: value for name, value in json.loads(header).items() if name in ("height", "width", "codec")}
    described |= {"pix_fmt": describe_stream(io.BytesIO(first_content)).pixel_format, "fps": fps, "channels": 3}
    info = {f"video.{name}": value for name, value in described.items()}
    return first, info | {"has_audio": False, "is_depth_map": False}
