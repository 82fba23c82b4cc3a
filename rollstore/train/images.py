"""`resize=` and `channels_first=`, as they apply to each image field."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollstore.codecs import pixels
from rollstore.read.columns import ImageOptions
from rollstore.read.frames import has_channels_last, is_layout_guessed
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import RAW, Spec

Size = Sequence[int]
Resize = Size | Mapping[str, Size] | None
LAYOUT_ADVICE = "to say where, give resize=(height, width, -1) or resize=(-1, height, width)"


def image_options(
    read: Mapping[str, Spec], resize: Resize, channels_first: bool, meant_by: Callable[[str], Mapping[str, Spec]]
) -> dict[str, ImageOptions]:
    """For each image among `read`. meant_by: the fields that a key of `resize` stands for."""
    sizes: dict[str, Any] = {} if isinstance(resize, Mapping) else dict.fromkeys(read, resize)
    for name, size in resize.items() if isinstance(resize, Mapping) else ():
        if not any(map(pixels.has_pixels, meant_by(name).values())):
            raise InputError(f"cannot resize {name!r}: {_why_not(meant_by(name).get(name))}")
        sizes |= dict.fromkeys(meant_by(name), size)
    images = {name: spec for name, spec in read.items() if pixels.has_pixels(spec)}
    return {name: _options(spec, sizes.get(name), bool(channels_first)) for name, spec in images.items()}


def _why_not(spec: Spec | None) -> str:
    problem = "it is not an image field"
    if spec and spec.is_image:
        return f"{problem}, since {spec.describe()} has no height and width"
    if spec and spec.codec == RAW and len(spec.shape) > 1 and pixels.has_pixels(replace(spec, codec="lossless")):
        return f"{problem}; to have it resized, record it with fields={{{spec.name!r}: Field(codec='lossless')}}"
    return problem


def _options(spec: Spec, given: Any, channels_first: bool) -> ImageOptions:
    size, is_last = _parsed(given)
    images = ImageOptions(size, channels_first, is_last)
    if is_last is not None and len(spec.shape) > 2 and pixels.is_picture(spec.shape):
        images = images._replace(is_stored_last=None)
        if is_last != has_channels_last(spec, images):
            raise InputError(f"resize={given!r} does not fit {spec.label}, which holds pictures of shape {spec.shape}")
    if (size or channels_first) and is_layout_guessed(spec, images):
        pixels.warn_of_guess(spec.label, spec.shape, LAYOUT_ADVICE)
    return images


def _parsed(size: Any) -> tuple[tuple[int, int] | None, bool | None]:
    """The height and width, and whether the channels come last, if a -1 marks their place."""
    if size is None:
        return None, None
    is_last = None
    if isinstance(size, Sequence) and len(size) == 3 and -1 in (size[0], size[2]):
        is_last = bool(size[2] == -1)
        size = size[:2] if is_last else size[1:]
    if not isinstance(size, Sequence) or len(size) != 2:
        raise InputError(f"resize takes (height, width), with -1 in the channels' place if need be, got {size!r}")
    return (whole_number("the height", size[0], 1), whole_number("the width", size[1], 1)), is_last


def hidden_layouts(read: Mapping[str, Spec], images: Mapping[str, ImageOptions]) -> dict[str, bool | None]:
    """Whether a batch has an image's channels last, where its shape or dtype does not show it. None: it has none."""
    layouts: dict[str, bool | None] = {}
    for name, options in images.items():
        spec = read[name]
        if len(spec.shape) < 2 and not options.size:
            continue  # Pictures of varying size come as a list.
        is_last = has_channels_last(spec, options)
        shape = pixels.resized_shape(spec.shape or (0, 0, 3), options.size, is_last)
        if options.channels_first:
            shape, is_last = (shape[-1], *shape[-3:-1]) if is_last else (1, *shape)[-3:], False
        if spec.dtype != "uint8" or pixels.is_guess(shape) or pixels.channels_last(shape) != is_last:
            layouts[name] = is_last if len(shape) > 2 else None
    return layouts
