"""Pictures that arrive as PNG, JPEG or WebP. A chunk is the file, byte for byte."""

import base64
import binascii
import io
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from rollstore.codecs import pixels
from rollstore.schema.errors import InputError

FORMATS = ("PNG", "JPEG", "WEBP")
DEEP_DTYPES = ("uint16", "float16", "bfloat16", "float32")
_TYPES = {rb"\x89PNG": "image/png", rb"\xff\xd8": "image/jpeg", rb"GIF8": "image/gif", rb"RIFF.{4}WEBP": "image/webp"}
MAX_PIXELS = 64_000_000
_JPEG_PIXELS_A_BYTE = 4096  # eight times what a bit for each block gives


def looks_like_picture(value: Any) -> bool:
    """Whether a value is a picture without being declared one. Bare base64 could be text, so it is not."""
    if isinstance(value, str):
        return value.startswith("data:image/")
    return isinstance(value, bytes | bytearray | memoryview | Image.Image)


def to_bytes(value: Any) -> bytes:
    """The file that `value` is or holds. Decoded pictures (PIL images, arrays) become PNG."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
        value = Image.fromarray(pixels.to_picture(value))
    if isinstance(value, Image.Image):
        if value.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
            raise InputError(f"a picture in mode {value.mode} has no exact 8-bit form; convert it to RGB first")
        file = io.BytesIO()
        value.save(file, "PNG")
        value = file.getvalue()
    if isinstance(value, str):
        text = value.partition(",")[2] if value.startswith("data:") else value
        try:
            value = base64.b64decode("".join(text.split()), validate=True)
        except (binascii.Error, ValueError):
            raise InputError(f"expected a picture in base64 or a data URL, got {value[:40]!r}") from None
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InputError(f"expected a picture (bytes, base64, a data URL or a PIL image), got {type(value).__name__}")
    return bytes(value)


def media_type(content: bytes) -> str:
    return next((name for start, name in _TYPES.items() if re.match(start, content, re.S)), "application/octet-stream")


def data_url(content: bytes) -> str:
    return f"data:{media_type(content)};base64,{base64.b64encode(content).decode()}"


def deep_file(frame: np.ndarray) -> bytes:
    """An exact file of one channel in one of `DEEP_DTYPES`: a 16-bit PNG, or a TIFF of float32."""
    file, picture = io.BytesIO(), pixels.to_picture(frame)
    if picture.dtype == np.uint16:
        Image.fromarray(np.ascontiguousarray(picture)).save(file, "PNG", compress_level=3)
    else:
        Image.fromarray(np.ascontiguousarray(picture, np.float32)).save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


def check(data: bytes) -> tuple[int, ...]:
    """The shape that a picture decodes to. A damaged one is refused now, and not in the middle of training."""
    try:
        with warnings.catch_warnings(action="ignore"), _open(data) as image:
            shape = (image.height, image.width, Image.getmodebands(_mode(image)))
            image.draft(None, (1, 1))
            image.load()
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"the picture is over the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise InputError(f"expected a whole PNG, JPEG or WebP file, got bytes that begin {data[:8]!r}") from None
    return shape[:2] if shape[2] == 1 else shape


def _open(data: bytes | memoryview) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"the picture is {image.width}x{image.height}, over the limit of {MAX_PIXELS:,} pixels")
    if image.format == "JPEG" and image.width * image.height > _JPEG_PIXELS_A_BYTE * len(data):
        # The decoder would make up the rest in grey.
        raise InputError(f"the picture claims to be {image.width}x{image.height}, and has only {len(data):,} bytes")
    if image.mode.startswith(("I", "F")):
        raise InputError(
            "the picture has more than 8 bits a channel; store it as a uint16 array, with Field(codec='lossless')"
        )
    return image


def _mode(image: Image.Image) -> str:
    return "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"


def decode_any(chunk: memoryview) -> np.ndarray:
    """A picture at its own size: `[H, W]`, `[H, W, 3]` or `[H, W, 4]`."""
    with _open(chunk) as image:
        return np.array(image.convert(_mode(image)))


@cache
def _size_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    return pixels.to_picture(np.broadcast_to(0, shape)).shape[:2]


def check_size(height: int, width: int, shape: tuple[int, ...]) -> None:
    """Refuse a picture that is not of its field's size. Decoding would scale it to that without a word."""
    if shape and (height, width) != _size_of(shape):
        raise ValueError(f"a frame is {width}x{height}, and its field's shape is {shape}")


def decode(chunk: memoryview, frames: Sequence[int], out: Sequence[np.ndarray], shape: tuple[int, ...] = ()) -> None:
    target = pixels.to_picture(out[0])
    mode = "L" if target.ndim == 2 else "RGB" if target.shape[2] == 3 else "RGBA"
    size = (target.shape[1], target.shape[0])
    if mode == "RGB" and target.flags.c_contiguous and chunk[:2] == b"\xff\xd8":
        # The same pixels as Pillow's in half the time, since they go straight into the batch.
        with suppress(ValueError):
            if simplejpeg.decode_jpeg_header(chunk)[:3] == (size[1], size[0], "YCbCr"):
                check_size(size[1], size[0], shape)
                simplejpeg.decode_jpeg(chunk, buffer=target)
                return
    with _open(chunk) as file:
        check_size(file.height, file.width, shape)
        file.draft(mode, size)  # JPEG can decode straight to 1/2, 1/4 or 1/8 of its size
        image = file if file.mode == mode else file.convert(mode)
        target[...] = np.asarray(image if image.size == size else image.resize(size, Image.Resampling.BILINEAR))
