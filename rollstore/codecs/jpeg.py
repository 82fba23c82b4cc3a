"""Lossy camera frames, each a JPEG file of its own."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from rollstore.codecs import container, encoded, pixels

QUALITY = 90


def chunk_frames(frame_bytes: int) -> int:
    return max(1, min(64, (16 << 20) // frame_bytes))


def encode(frames: np.ndarray, quality: int | None = None) -> bytes:
    parts = []
    for frame in frames:
        file = io.BytesIO()
        Image.fromarray(pixels.to_picture(frame)).save(file, "JPEG", quality=quality or QUALITY)
        parts.append(file.getvalue())
    return container.pack(parts)


def decode(chunk: memoryview, frames: Sequence[int], out: Sequence[np.ndarray], shape: tuple[int, ...] = ()) -> None:
    for frame, target in zip(frames, out, strict=True):
        encoded.decode(container.part(chunk, frame), [0], [target], shape)
