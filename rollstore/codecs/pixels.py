"""The layout of frames: which dimension is the channel, and resizing."""

import numpy as np
from PIL import Image


def is_frame(dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    """Whether entries like these are images by default."""
    return dtype == np.uint8 and (len(shape) > 2 or (len(shape) == 2 and min(shape) >= 8))


def channels_last(shape: tuple[int, ...]) -> bool:
    """True for `[..., H, W, C]`. Everything else ends in `H, W`: grey frames, stacks and `[C, H, W]`."""
    return len(shape) > 2 and shape[-1] <= 4


def channel_axis(shape: tuple[int, ...]) -> int | None:
    return None if len(shape) == 2 else len(shape) - (1 if channels_last(shape) else 3)


def resized_shape(shape: tuple[int, ...], size: tuple[int, int] | None) -> tuple[int, ...]:
    if size is None:
        return shape
    return (*shape[:-3], *size, shape[-1]) if channels_last(shape) else (*shape[:-2], *size)


def resize(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bilinear with anti-aliasing, to `(height, width)`, in the frame's own layout."""
    if frame.ndim == 2 or (frame.ndim == 3 and frame.shape[-1] == 3):
        return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR))
    axis = -1 if frame.ndim == 3 and channels_last(frame.shape) else 0
    return np.stack([resize(part, size) for part in np.moveaxis(frame, axis, 0)], axis)


def is_picture(shape: tuple[int, ...]) -> bool:
    """Whether a frame is one grey or RGB picture, which is what JPEG and video can hold."""
    axis = channel_axis(shape) if len(shape) in (2, 3) else -1
    return axis is None or (axis >= 0 and shape[axis] in (1, 3))


def to_picture(frame: np.ndarray) -> np.ndarray:
    """One picture as `[H, W]` or `[H, W, C]`."""
    if frame.ndim == 3 and not channels_last(frame.shape):
        frame = np.moveaxis(frame, 0, -1)
    return frame[..., 0] if frame.shape[2:] == (1,) else frame


def to_channels_first(frames: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`[..., *shape]` with the channel before height and width. Grey frames gain a channel of 1."""
    if len(shape) == 2:
        return frames[..., None, :, :]
    return np.moveaxis(frames, -1, -3) if channels_last(shape) else frames
