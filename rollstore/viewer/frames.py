"""Frames as picture files for the browser, many at a time."""

import io
from typing import Any

import numpy as np
from PIL import Image

from rollstore.codecs import container, pixels
from rollstore.display import film
from rollstore.read.columns import Column
from rollstore.read.frames import FrameColumn
from rollstore.read.sparse import existing
from rollstore.schema.errors import StorageError
from rollstore.schema.field import Spec
from rollstore.viewer.curves import places_of

_DECODED_BYTES, _SAMPLES = 32 << 20, 8
_SMALL_PIXELS = 100_000  # Up to here, PNG is fast enough for playing.
_LEAST_SIDE = 48  # A smaller array that was not declared as an image is a table of numbers.
# From near to far. No colour is close to black, which stands for a pixel without a reading.
_COLOURS = np.array([[70, 60, 200], [30, 160, 250], [40, 225, 150], [220, 235, 50], [250, 140, 30], [200, 30, 20]])
_SHADES = [np.interp(np.linspace(0, len(_COLOURS) - 1, 255), range(len(_COLOURS)), part) for part in _COLOURS.T]
_PALETTE = bytes(3) + np.stack(_SHADES, 1).round().astype(np.uint8).tobytes()


def is_camera(spec: Spec) -> bool:
    """Depth is stored as a plain array unless it was declared, and is a picture all the same."""
    if spec.is_image or spec.ragged or spec.names or not pixels.is_picture(spec.shape):
        return pixels.has_pixels(spec)
    shorter, longer = sorted(_flat_shape(spec)[:2])
    return shorter >= _LEAST_SIDE and longer <= 4 * shorter


def _flat_shape(spec: Spec) -> tuple[int, ...]:
    """Pictures of varying size are taken to be as a usual camera's."""
    return film.flat(np.broadcast_to(0, spec.shape)).shape if spec.shape else (480, 640, 3)


def aspect(spec: Spec) -> float:
    height, width = _flat_shape(spec)[:2]
    return width / height


def depth_range(column: Column) -> dict[str, Any] | None:
    """If a field is depth or the like, the range that its colours span. It is one for the whole episode, so that
    a colour keeps its meaning, and is taken from some frames without their outliers.
    """
    spec, values = column.spec, existing(column)
    if spec.dtype == "uint8" or len(_flat_shape(spec)) != 2:
        return None
    count, readings = max(int(values.counts[0]), 0), [np.zeros(0)]
    for entry in np.unique(np.linspace(0, count - 1, min(count, _SAMPLES)).astype(int)).tolist():
        frame = film.flat(values.run(0, entry, entry + 1)[0]).astype(np.float64)
        read = frame[_is_read(frame)]
        readings.append(read[:: len(read) // 20_000 + 1])
    column.check()
    read = np.concatenate(readings)
    low, high = np.quantile(read, [0.01, 0.99], method="nearest") if len(read) else (0, 1)
    return {"low": low, "high": high, "colours": _COLOURS}


def _is_read(frame: np.ndarray) -> np.ndarray:
    is_read: np.ndarray = np.isfinite(frame) & (frame != 0)
    return is_read


def files(column: Column, entries: np.ndarray, depth: tuple[float, float] | None, is_exact: bool) -> list[bytes]:
    """A missing frame is empty. Neighbours are decoded in one pass, so video needs no seek for each.

    is_exact: whether no frame may lose anything on its way. Large ones are otherwise sent as JPEG.
    """
    values, places = existing(column), places_of(column, entries)
    found, slots = [b""] * len(entries), np.flatnonzero(places >= 0)
    frame_bytes = values.frame_bytes if isinstance(values, FrameColumn) else column.spec.itemsize
    most = max(_DECODED_BYTES // frame_bytes, 1)
    for start in range(0, len(slots), most):
        some = slots[start : start + most]
        if isinstance(values, FrameColumn) and column.spec.codec == "jpeg":
            made = _stored(values, places[some])
        else:
            decoded = values.at(np.zeros(len(some), np.int64), places[some])
            made = [_file(_picture(frame, bool(column.spec.shape), depth), is_exact) for frame in decoded]
        for slot, file in zip(some.tolist(), made, strict=True):
            found[slot] = file
    column.check()
    return found


def _stored(values: FrameColumn, entries: np.ndarray) -> list[bytes]:
    """JPEG files go to the browser as they are."""
    places = values.locate(np.zeros(len(entries), np.int64), entries).tolist()
    distinct = list(dict.fromkeys((page, offset) for page, offset, _ in places))
    chunks = dict(zip(distinct, values.chunks(distinct), strict=True))
    try:
        return [bytes(container.part(chunks[page, offset], frame)) for page, offset, frame in places]
    except ValueError as error:
        raise StorageError(f"cannot decode {values.spec.label}: {error}; run `rollstore verify`") from None


def _picture(frame: np.ndarray, has_shape: bool, depth: tuple[float, float] | None) -> Image.Image:
    if not depth:
        return film.viewable(frame) if has_shape else Image.fromarray(frame)
    (low, high), frame = depth, film.flat(frame)
    with np.errstate(all="ignore"):
        values: np.ndarray = frame.astype(np.float32 if frame.itemsize <= 4 else np.float64)
        shades = ((values - low) * (254 / (high - low or 1)) + 1.5).clip(1, 255).astype(np.uint8)
    picture = Image.fromarray(np.ascontiguousarray(shades * _is_read(values)))
    picture.putpalette(_PALETTE)
    return picture


def _file(picture: Image.Image, is_exact: bool) -> bytes:
    file = io.BytesIO()
    if is_exact or picture.mode not in ("RGB", "L") or picture.width * picture.height <= _SMALL_PIXELS:
        picture.save(file, "png", compress_level=1)
    else:
        picture.save(file, "jpeg", quality=90)
    return file.getvalue()
