"""The layout of frames: which dimension is the channel, and resizing."""

import warnings

import numpy as np
from PIL import Image

from rollstore.schema.field import Spec


def is_frame(dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    """Whether entries like these are images by default."""
    return dtype == np.uint8 and (len(shape) > 2 or (len(shape) == 2 and min(shape) >= 8))


def has_pixels(spec: Spec) -> bool:
    """Whether a field's entries have a height and a width, as depth and masks do and point clouds do not."""
    if not spec.is_image or spec.format_version == 1:
        return spec.is_image
    if spec.ragged or len(spec.shape) < 2 or (spec.names and len(spec.shape) == 2):
        return False
    height, width = spec.shape[-3:-1] if spec.names or channels_last(spec.shape) else spec.shape[-2:]
    # A lidar's range image can be very wide. What is very tall, or has only a few long rows, is a list of points.
    return min(height, width) > 4 and height <= 8 * width and (height >= 16 or width <= 8 * height)


def channels_last(shape: tuple[int, ...]) -> bool:
    """True for `[..., H, W, C]`. Everything else ends in `H, W`: grey frames, stacks and `[C, H, W]`.

    The first rule, for up to 4 channels, is part of the stored format: JPEG and video are encoded by it.
    """
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    if min(first, last) <= 4:
        return last <= 4
    if (first == middle) != (middle == last):  # The two equal sides are those of a square picture.
        return first == middle
    return last < first


def is_guess(shape: tuple[int, ...]) -> bool:
    """Whether `channels_last` has no better reason for its answer than that one end is somewhat smaller."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    few, many = sorted((first, last))
    return few > 4 and (first == middle) == (middle == last) and 4 * few > min(middle, many)


def warn_of_guess(label: str, shape: tuple[int, ...], remedy: str) -> None:
    end = "last" if channels_last(shape) else "first"
    warnings.warn(
        f"the shape {shape} of {label} does not show where its channels are, so they are taken to be {end}; {remedy}",
        stacklevel=3,
    )


def channel_axis(shape: tuple[int, ...], is_last: bool) -> int | None:
    return None if len(shape) == 2 else len(shape) - (1 if is_last else 3)


def resized_shape(shape: tuple[int, ...], size: tuple[int, int] | None, is_last: bool) -> tuple[int, ...]:
    if size is None:
        return shape
    return (*shape[:-3], *size, shape[-1]) if is_last else (*shape[:-2], *size)


def resize(frame: np.ndarray, size: tuple[int, int], is_last: bool) -> np.ndarray:
    """To `(height, width)`, in the frame's own layout. uint8 is bilinear with anti-aliasing.

    Any other dtype takes the nearest pixel, since the mean of two depths or labels is neither.
    """
    if frame.dtype != np.uint8:
        axis = frame.ndim - (3 if is_last else 2)
        rows, columns = _nearest(frame.shape[axis], size[0]), _nearest(frame.shape[axis + 1], size[1])
        return frame.take(rows, axis).take(columns, axis + 1)
    if frame.ndim == 2 or (is_last and frame.shape[2:] == (3,)):
        return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR))
    axis = -1 if frame.ndim == 3 and is_last else 0
    return np.stack([resize(part, size, is_last) for part in np.moveaxis(frame, axis, 0)], axis)


def _nearest(old: int, new: int) -> np.ndarray:
    """For each new pixel, the old one under its centre, and the later one where it falls between two."""
    return np.arange(1, 2 * new, 2) * old // (2 * new)


def is_picture(shape: tuple[int, ...]) -> bool:
    """Whether a frame is one grey or RGB picture, which is what JPEG and video can hold."""
    axis = channel_axis(shape, channels_last(shape)) if len(shape) in (2, 3) else -1
    return axis is None or (axis >= 0 and shape[axis] in (1, 3))


def to_picture(frame: np.ndarray) -> np.ndarray:
    """One picture as `[H, W]` or `[H, W, C]`."""
    if frame.ndim == 3 and not channels_last(frame.shape):
        frame = np.moveaxis(frame, 0, -1)
    return frame[..., 0] if frame.shape[2:] == (1,) else frame


def to_channels_first(frames: np.ndarray, shape: tuple[int, ...], is_last: bool) -> np.ndarray:
    """`[..., *shape]` with the channel before height and width. Grey frames gain a channel of 1."""
    if len(shape) == 2:
        return frames[..., None, :, :]
    return np.moveaxis(frames, -1, -3) if is_last else frames
