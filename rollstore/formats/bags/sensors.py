"""The leaves of pictures, depth, point clouds and joint states, which mean more than their bytes."""

import io
import re
import struct
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rollstore.codecs import encoded
from rollstore.formats.bags.ros import short_name
from rollstore.schema.errors import InputError

IMAGE, DEPTH = "image", "depth"
_COLOURS = re.compile(r"(rgba?|bgra?|mono|bayer_[rgb]{4})(8|16)")
_MATRIX = re.compile(r"(8|16|32|64)([USF])C(\d*)")
_YUV = ("yuv422", "yuv422_yuy2", "uyvy", "yuyv")
_POINT_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?"), 1))
_PNG = b"\x89PNG"
_DEPTH_HEADER = struct.Struct("<iff")


class Frame(NamedTuple):
    pixels: np.ndarray


class Points(NamedTuple):
    rows: np.ndarray


class Joints(NamedTuple):
    names: tuple[str, ...]
    values: np.ndarray


def interpret(type: str, message: dict[str, Any], notes: set[str]) -> None:
    """Replace the members that hold a sensor's data. notes: each completes "the topic ..."."""
    if convert := _KINDS.get(short_name(type)):
        convert(message, notes)


def _raw_picture(message: dict[str, Any], notes: set[str]) -> None:
    encoding, data = message["encoding"], message["data"]
    height, width, step = (int(message[name]) for name in ("height", "width", "step"))
    if colours := _COLOURS.fullmatch(encoding):
        code, channels = f"u{int(colours[2]) // 8}", len(colours[1]) if encoding.startswith(("rgb", "bgr")) else 1
    elif matrix := _MATRIX.fullmatch(encoding):
        code, channels = f"{matrix[2].lower().replace('s', 'i')}{int(matrix[1]) // 8}", int(matrix[3] or 1)
    elif encoding in _YUV:
        code, channels = "u1", 2
    elif len(data):
        return notes.add(f"has the encoding {encoding!r}, so its pictures are kept as bytes")
    del message["data"]
    if not len(data):
        return None
    dtype = np.dtype((">" if message.get("is_bigendian") else "<") + code)
    pixel = channels * dtype.itemsize
    step = step or width * pixel
    if height * width > encoded.MAX_PIXELS:
        raise InputError(f"the picture is {width}x{height}, over the limit of {encoded.MAX_PIXELS:,} pixels")
    if step < width * pixel or not 0 < height * step <= len(data):
        raise InputError(f"{len(data):,} bytes in rows of {step:,} are no {width}x{height} picture in {encoding}")
    pixels: np.ndarray = np.ndarray((height, width, channels), dtype, data, 0, (step, pixel, dtype.itemsize))
    if encoding.startswith("bgr"):
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
        notes.add(f"is {encoding}, and its channels were put in RGB order")
    elif encoding in _YUV or encoding.startswith("bayer"):
        notes.add(f"is {encoding}, and is kept so, not converted to RGB")
    pixels = (pixels[..., 0] if channels == 1 else pixels).astype(code, copy=False)
    message[DEPTH if encoding in ("16UC1", "32FC1", "64FC1") else IMAGE] = Frame(pixels)
    return None


def _compressed_picture(message: dict[str, Any], notes: set[str]) -> None:
    format, file = message["format"], message["data"].tobytes()
    is_depth = "compressedDepth" in format or format.startswith("16UC1")
    if "compressedDepth" in format and file.startswith(_PNG, _DEPTH_HEADER.size):
        pixels = _deep_png(file[_DEPTH_HEADER.size :])
        if format.startswith("32FC1"):  # The levels are those of the inverse of the distance, and 0 is no reading.
            _, scale, shift = _DEPTH_HEADER.unpack_from(file)
            with np.errstate(divide="ignore", invalid="ignore"):
                pixels = np.where(pixels, scale / (pixels.astype(np.float32) - shift), np.float32("nan"))
        message[DEPTH] = Frame(pixels)
    elif file.startswith(_PNG) and file[24:26] == b"\x10\0":  # one channel of 16 bits
        message[DEPTH if is_depth else IMAGE] = Frame(_deep_png(file))
    elif file.startswith((_PNG, b"\xff\xd8", b"RIFF")):
        message[IMAGE] = file
        if file.startswith(_PNG) and file[24:25] == b"\x10":
            notes.add("has PNG files with several channels of 16 bits, which are kept, and read as their upper 8")
        # Many drivers put such a format on ordinary files, so it does not settle the order of the channels.
        if re.match(r"(rgb|bgr)a?(8|16);", format) and "compressed bgr" not in format:
            notes.add(f"has the format {format!r}, which ROS shows with red and blue swapped; its files are kept")
    elif file:
        return notes.add(f"has the format {format!r}, so its pictures are kept as bytes")
    del message["data"]
    return None


def _deep_png(file: bytes) -> np.ndarray:
    width, height = struct.unpack_from(">II", file, 16)
    if width * height > encoded.MAX_PIXELS:
        raise InputError(f"the picture is {width}x{height}, over the limit of {encoded.MAX_PIXELS:,} pixels")
    try:
        with Image.open(io.BytesIO(file), formats=["PNG"]) as image:
            return np.asarray(image, np.uint16)
    except (OSError, SyntaxError, EOFError):
        raise InputError("its PNG is damaged") from None


def _point_cloud(message: dict[str, Any], notes: set[str]) -> None:
    data, height, width, size = message.pop("data"), *(int(message[key]) for key in ("height", "width", "point_step"))
    step = int(message["row_step"]) if height > 1 else width * size
    if step < width * size or height * step > len(data) or height * width > len(data):
        raise InputError(f"{len(data):,} bytes in rows of {step:,} are not {width}x{height} points of {size} bytes")
    order, found = ">" if message["is_bigendian"] else "<", dict[str, np.ndarray]()
    for field in message.pop("fields"):
        name, offset, count = field["name"], int(field["offset"]), int(field["count"]) or 1
        if name in ("", "_"):  # PCL's padding
            continue
        if (code := _POINT_DTYPES.get(int(field["datatype"]))) is None or offset + count * np.dtype(
            code
        ).itemsize > size:
            raise InputError(f"its points' {name!r} has an unknown type, or lies outside their {size} bytes")
        dtype = np.dtype(order + code)
        strides = step, size, dtype.itemsize
        values: np.ndarray = np.ndarray((height, width, count), dtype, data, min(offset, len(data)), strides)
        values = values.astype(code, order="C").reshape(-1, count)
        if name in ("rgb", "rgba") and dtype.itemsize * count == 4:  # one word, 0xAARRGGBB
            values = values.view(np.uint8)[:, [2, 1, 0, 3][: len(name)]]
        found[name] = values[:, 0] if values.shape[1] == 1 else values
    if found.keys() >= set("xyz"):
        message["points"] = Points(np.stack([found.pop(name) for name in "xyz"], 1))
    message |= {f"point_{name}": Points(values) for name, values in found.items()}


def _joint_state(message: dict[str, Any], notes: set[str]) -> None:
    names = tuple(message["name"])
    given = {key: message.pop(key) for key in ("position", "velocity", "effort")}
    for key, values in given.items():
        if len(values) and len(values) == len(names) == len(set(names)):
            message[key] = Joints(names, values)
        elif len(values):
            message[f"unnamed_{key}"] = values
            notes.add(f"has messages without one name for each {key}, whose numbers are in 'unnamed_{key}'")
    if any(len(values) for values in given.values()) and not any(f"unnamed_{key}" in message for key in given):
        del message["name"]


_KINDS = {
    "sensor_msgs/Image": _raw_picture,
    "foxglove.RawImage": _raw_picture,
    "sensor_msgs/CompressedImage": _compressed_picture,
    "foxglove.CompressedImage": _compressed_picture,
    "sensor_msgs/PointCloud2": _point_cloud,
    "sensor_msgs/JointState": _joint_state,
}
