"""Camera frames as video. A chunk is a small mp4 file, after a header and a table of its packets.

With the table, a frame is decoded by handing a few packets to a decoder that is already open, and no file is opened.
"""

import io
import json
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from rollstore import posix
from rollstore.codecs import container, encoded, mp4, pixels
from rollstore.codecs.mp4 import FRAME, IS_KEY, SIZE, av
from rollstore.schema.layout import spans

QUALITY = 55  # x264's default rate factor
KEY_INTERVAL = 6  # a random frame costs the decoding of about half as many
CHUNK_BYTES = 2 << 20
DECODERS_KEPT = 8  # in each thread
_SMALL_PIXELS = 1 << 21

_threads = threading.local()
unpack = container.video_parts


def chunk_frames(frame_bytes: int) -> int:
    return KEY_INTERVAL * max(1, min(20, (24 << 20) // (frame_bytes * KEY_INTERVAL)))


def encode(frames: np.ndarray, quality: int | None = None) -> bytes:
    file = io.BytesIO()
    height, width = pixels.to_picture(frames[0]).shape[:2]
    options = {"crf": str(round(1 + (100 - (quality or QUALITY)) * 0.49)), "g": str(KEY_INTERVAL), "bf": "0"}
    with av.open(file, "w", format="mp4") as target:
        stream = target.add_stream("libx264", 30, options | {"preset": "veryfast", "tune": "fastdecode"})
        stream.width, stream.height = width, height
        stream.codec_context.thread_count = max(posix.cores() - 1, 1)  # One core is left to whoever takes the steps.
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        for frame in frames:
            picture = pixels.to_picture(frame)
            picture = np.repeat(picture[..., None], 3, 2) if picture.ndim == 2 else np.ascontiguousarray(picture)
            target.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        target.mux(stream.encode())
    return _chunk(file)


def _chunk(file: io.BytesIO) -> bytes:
    listing = mp4.listing(file)
    table = listing.packets.astype("<u4").tobytes()
    return container.pack([json.dumps(listing.header).encode(), table, file.getvalue()])


def excerpt(file: IO[bytes], packets: np.ndarray, first: int, count: int) -> Iterator[tuple[bytes, int, int, int]]:
    """Frames of an mp4 file as chunks, not re-encoded: each with its number of frames, and the first and the count
    of those that were asked for.
    """
    cuts = mp4.cuts(packets)
    cuts = cuts[np.searchsorted(cuts, first, "right") - 1 : np.searchsorted(cuts, first + count) + 1]
    for span in spans(np.add.reduceat(packets[: cuts[-1], SIZE], cuts[:-1]), CHUNK_BYTES):
        start, stop, out = int(cuts[span.start]), int(cuts[span.stop]), io.BytesIO()
        mp4.remux(out, [(file, packets[start:stop])], 30)
        yield _chunk(out), stop - start, max(first - start, 0), min(first + count, stop) - max(first, start)


def decode(chunk: memoryview, frames: Sequence[int], out: Sequence[np.ndarray], shape: tuple[int, ...] = ()) -> None:
    header, table, file = unpack(chunk)
    keys = np.flatnonzero(table[:, IS_KEY])
    if frames[-1] >= len(table):
        raise ValueError(f"the chunk has {len(table)} frames, not {frames[-1] + 1}")
    # Frames that begin at the same key frame are decoded in one run.
    starts = keys[np.searchsorted(table[keys, FRAME], frames, "right") - 1].tolist()
    runs: dict[int, dict[int, np.ndarray]] = {}
    for start, frame, target in zip(starts, frames, out, strict=True):
        runs.setdefault(start, {})[frame] = target
    # A decoder is kept only after it has done well, since what a damaged packet leaves in it would spoil later chunks.
    kept = _threads.__dict__.setdefault("decoders", OrderedDict())
    decoder, converter = kept.pop((header, shape), None) or _decoder(header, shape)
    is_sound = True
    for start, wanted in runs.items():
        decoder.flush_buffers()
        for picture in _pictures(decoder, file, table[start:], set(wanted)):
            is_sound = is_sound and not picture.is_corrupt
            if (found := wanted.pop(picture.pts, None)) is not None:
                _write(converter, picture, found)
            if not wanted:
                break
        else:
            raise ValueError(f"frame {min(wanted)} of a video is missing")
    if is_sound:
        kept[header, shape] = decoder, converter
    if len(kept) > DECODERS_KEPT:
        kept.popitem(last=False)


def levels(chunk: memoryview, first: int, count: int) -> Iterator[np.ndarray]:
    """uint16 `[H, W]`: the first channel of consecutive frames of more than 8 bits, with no conversion of range."""
    header, table, file = unpack(chunk)
    wanted = first
    for picture in _pictures(_decoder(header, ())[0], file, table, set(range(first, first + count))):
        if picture.pts == wanted < first + count and not picture.is_corrupt:
            plane = picture.planes[0]
            rows = np.frombuffer(plane, ">u2" if picture.format.is_big_endian else "<u2").reshape(plane.height, -1)
            yield rows[:, : plane.width].astype(np.uint16)
            wanted += 1
    if wanted != first + count:
        raise ValueError(f"frame {wanted} of a video is missing or damaged")


def _pictures(decoder: Any, file: memoryview, table: np.ndarray, frames: set[int]) -> Iterator[Any]:
    for row in table:
        position, size, frame, _ = row.tolist()
        if not position < position + size <= len(file):
            raise ValueError("a packet lies outside its video")
        packet = av.Packet(size)  # a copy, since decoders read a little past the end
        packet.update(file[position : position + size])
        packet.pts = frame
        yield from decoder.decode(packet)
        frames.discard(frame)
        if not frames:
            break
    yield from decoder.decode(None)


def _write(converter: Any, picture: Any, out: np.ndarray) -> None:
    target = pixels.to_picture(out)
    rgb = converter.reformat(picture, target.shape[1], target.shape[0], "rgb24", threads=1).to_ndarray()
    target[...] = rgb if target.ndim == 3 else rgb[..., 1]


def _decoder(header: bytes, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Decoders and converters start no threads of their own, so one that a forked worker inherits still works."""
    described = json.loads(header)
    encoded.check_size(described["height"], described["width"], shape)
    decoder = av.CodecContext.create(mp4.DECODERS[described["codec"]], "r")
    decoder.extradata, decoder.thread_count = bytes.fromhex(described["extradata"]) or None, 1
    for key in ("width", "height", "colorspace", "color_range"):
        setattr(decoder, key, described[key])
    # The stream states its size again, and the decoder believes it. The margin is for padding to whole blocks.
    decoder.options = {"max_pixels": str(max(4 * decoder.width * decoder.height, _SMALL_PIXELS))}
    return decoder, av.video.reformatter.VideoReformatter()
