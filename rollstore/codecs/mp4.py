"""Listing an mp4 file's packets, and copying some of them into another without decoding them."""

import io
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import IO, Any, NamedTuple

import numpy as np

from rollstore.codecs.encoded import MAX_PIXELS
from rollstore.schema.errors import InputError, require

av = require("av", "video")

DECODERS = {"av1": "libdav1d", "h264": "h264", "hevc": "hevc", "vp9": "vp9", "mpeg4": "mpeg4"}
POSITION, SIZE, FRAME, IS_KEY = range(4)
_REORDER = 16  # no codec shows a frame more than this many packets after it is decoded


class Listing(NamedTuple):
    """packets: int64 `[n, 4]` in decoding order: position, size, the frame's number as shown, whether it is a key.
    seconds: when each frame is shown, by its number. header: what a decoder must be told.
    """

    packets: np.ndarray
    seconds: np.ndarray
    header: dict[str, Any]


def _opened(file: IO[bytes]) -> Any:
    file.seek(0)
    return av.open(file, "r", format="mp4")  # never guessed: a playlist could name other files or hosts


def listing(file: IO[bytes]) -> Listing:
    size = file.seek(0, io.SEEK_END)
    try:
        with _opened(file) as source:
            if not source.streams.video or source.streams.video[0].codec_context is None:
                raise InputError("it holds no video that can be decoded")
            stream = source.streams.video[0]
            context = stream.codec_context
            header = {
                "codec": context.codec.canonical_name,
                "extradata": (context.extradata or b"").hex(),
                **{key: int(getattr(context, key)) for key in ("width", "height", "colorspace", "color_range")},
            }
            if header["codec"] not in DECODERS:
                raise InputError(f"its codec is {header['codec']}, and not one of {', '.join(DECODERS)}")
            if context.width * context.height > MAX_PIXELS:
                raise InputError(f"its frames are over the limit of {MAX_PIXELS:,} pixels")
            rows = [
                (packet.pos, packet.size, packet.pts, packet.is_keyframe, packet.is_discard)
                for packet in source.demux(stream)
                if packet.size and packet.pts is not None and not packet.is_corrupt and packet.pos + packet.size <= size
            ]
            tick = float(stream.time_base)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"it is not a whole mp4 file ({error.strerror})") from None
    packets = np.array(rows, np.int64).reshape(-1, 5)
    if not len(packets) or not packets[0, IS_KEY] or packets[:, -1].all():
        raise InputError("it has no frames, or does not begin with a key frame")
    times = packets[:, FRAME].copy()
    packets[np.argsort(times, kind="stable"), FRAME] = np.arange(len(packets))
    return Listing(packets[:, :4].copy(), (np.sort(times) - times[packets[:, -1] == 0].min()) * tick, header)


def cuts(packets: np.ndarray) -> np.ndarray:
    """Where the packets can be cut into parts that decode alone: each such key frame, and the end."""
    closed = np.maximum.accumulate(packets[:, FRAME])[:-1] == np.arange(len(packets) - 1)
    first = packets[1:, FRAME] == np.arange(1, len(packets))
    return np.concatenate([[0], np.flatnonzero(closed & first & (packets[1:, IS_KEY] > 0)) + 1, [len(packets)]])


def remux(out: IO[bytes], parts: Iterable[tuple[IO[bytes], np.ndarray]], fps: float, in_order: bool = False) -> None:
    """Write runs of packets, each between two `cuts` of a file, one after another. All need the same header.

    in_order: whether it is known that no frame is shown after one that is decoded later.
    """
    tick, done, stream = 1 / Fraction(fps).limit_denominator(1001), 0, None
    with av.open(out, "w", format="mp4") as target:
        for file, packets in parts:
            if stream is None:
                with _opened(file) as source:
                    stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
                    stream.time_base = tick
                may_reorder = (np.diff(packets[:, FRAME]) < 0).any() or stream.codec_context.name != "libdav1d"
                delay = _REORDER if may_reorder and not in_order else 0
            first = int(packets[:, FRAME].min())
            for data, (_, _, frame, is_key) in zip(_read(file, packets), packets.tolist(), strict=True):
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, tick, bool(is_key)
                packet.pts, packet.dts, packet.duration = done + frame - first, done - delay, 1
                target.mux(packet)
                done, first = done + 1, first + 1


def _read(file: IO[bytes], packets: np.ndarray) -> Iterator[bytes]:
    for position, size in packets[:, :2].tolist():
        file.seek(position)
        yield file.read(size)
