"""LeRobot's depth: video of quantised levels, and pictures of 16-bit integers or floats."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from rollstore import codecs
from rollstore.codecs import encoded, pixels
from rollstore.formats.frames import Encoded, exact_frames
from rollstore.formats.lerobot.metadata import is_depth
from rollstore.schema.errors import InputError, number, one_of
from rollstore.schema.field import Spec

_BITS = 12
# What LeRobot takes where a dataset does not say. The distances are in metres, whatever the depth's own unit.
_QUANTISER = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_MODES = {"I;16": "uint16", "I;16L": "uint16", "I;16B": "uint16", "I": "int32", "F": "float32"}


def _info(feature: Mapping[str, Any]) -> Mapping[str, Any]:
    return info if isinstance(info := feature.get("info"), dict) else {}


def _unit(feature: Mapping[str, Any]) -> str | None:
    """That of an imported feature's values, if it is known. The levels of other video than 12-bit have none."""
    info = _info(feature)
    is_quantised = feature.get("dtype") == "video" and is_depth(feature) and "12" in str(info.get("video.pix_fmt", 12))
    return info.get("depth_unit") or ("mm" if is_quantised else None)


def check_units(features: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """Metres and millimetres may both be float32, and nothing would tell them apart in one field."""
    for name, feature in features.items():
        for imported in imports(facts, name):
            if (ours := _unit(imported)) and (theirs := _unit(feature)) and ours != theirs:
                raise InputError(
                    f"the depth {name!r} is in {theirs!r}, and the store has it in {ours!r}; use another store"
                )


def imports(facts: Mapping[str, Any], name: str) -> list[Mapping[str, Any]]:
    """How each dataset that was imported into a store described a feature."""
    datasets = [each.get("lerobot") for each in (facts, *(facts.get("variants") or ())) if isinstance(each, dict)]
    return [found for each in datasets if isinstance(each, dict) and (found := each.get("features", {}).get(name))]


def from_video(camera: str, video: Encoded, bits: int, feature: Mapping[str, Any], notes: list[str]) -> Encoded:
    """One channel `[H, W]`, as the distances that its levels stand for, or else as the levels themselves."""
    if is_depth(feature) and bits == _BITS:
        table = _distances(_info(feature))
        if any(_info(feature).get(f"video.{name}") is None for name in _QUANTISER):
            notes.append(f"episode's depth video {camera!r} does not say all about its scale, so LeRobot's was used")
    else:
        table = np.arange(1 << 16, dtype=np.uint16)
        notes.append(f"episode's video {camera!r} is not LeRobot's 12-bit depth, so its {bits}-bit levels were kept")

    def frames() -> Iterator[np.ndarray]:
        for chunk, _, first, count in video.parts():
            yield from map(table.take, codecs.codec("video").levels(memoryview(chunk), first, count))

    return exact_frames(f"field {camera!r}", video.shape[:2], table.dtype, frames)


def _distances(info: Mapping[str, Any]) -> np.ndarray:
    """What each level stands for. Millimetres are uint16, unless rounding them would merge two levels."""
    given = _QUANTISER | {name: info[f"video.{name}"] for name in _QUANTISER if info.get(f"video.{name}") is not None}
    near, far, shift = (number(f"video.{name}", given[name], -math.inf) for name in ("depth_min", "depth_max", "shift"))
    if not near < far or (given["use_log"] and near + shift <= 0):
        raise InputError(f"its depth cannot go from {near:g} to {far:g} metres with a shift of {shift:g}")
    low, high = (math.log(near + shift), math.log(far + shift)) if given["use_log"] else (near, far)
    # LeRobot reckons in float32, which decides how some of the levels round.
    metres = np.arange(1 << _BITS, dtype=np.float32) * ((high - low) / ((1 << _BITS) - 1)) + low
    if given["use_log"]:
        metres = np.exp(metres, dtype=np.float64).astype(np.float32) - shift
    metres = np.clip(metres, near, far)
    if one_of("depth_unit", info.get("depth_unit") or "mm", ("m", "mm")) == "m":
        return metres
    rounded = np.rint(metres * 1000)
    is_exact = np.diff(rounded).all() and rounded[0] >= 0 and rounded[-1] < 1 << 16
    return rounded.astype(np.uint16) if is_exact else metres * 1000


def _opened(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(file), formats=("PNG", "TIFF"))


def _kind(file: bytes) -> tuple[tuple[int, int], str] | None:
    """The shape and dtype of a picture that has one channel of more than 8 bits."""
    try:
        with _opened(file) as image:
            dtype = "uint16" if (image.format, image.mode) == ("PNG", "I") else _MODES.get(image.mode)
            return ((image.height, image.width), dtype) if dtype else None
    except (OSError, ValueError, Image.DecompressionBombError):
        return None  # The reader of ordinary pictures says what is wrong with it.


def from_pictures(feature: str, files: Sequence[bytes]) -> Encoded | None:
    """None if these are ordinary pictures."""
    if not (kind := _kind(files[0])):
        return None
    shape, dtype = kind
    if math.prod(shape) > encoded.MAX_PIXELS:
        raise InputError(f"the picture is {shape[1]}x{shape[0]}, over the limit of {encoded.MAX_PIXELS:,} pixels")
    if (odd := next((at for at, file in enumerate(files) if _kind(file) != kind), None)) is not None:
        raise InputError(f"frame {odd} is not a picture of {dtype} and shape {shape}, as the first one is")
    return exact_frames(
        f"field {feature!r}", shape, np.dtype(dtype), lambda: (np.asarray(_opened(file), dtype) for file in files)
    )


def described(spec: Spec, imported: Mapping[str, Any], note: Callable[[str], None]) -> dict[str, Any] | None:
    """The feature of a field that goes out as depth pictures, or None. imported: its feature in a source, if any.

    LeRobot rescales depth by its unit, so frames are not called depth for their dtype alone.
    """
    is_imported = imported.get("dtype") in ("image", "video")
    if not pixels.has_pixels(spec) or spec.dtype not in encoded.DEEP_DTYPES or not pixels.is_picture(spec.shape):
        return None
    shape = pixels.to_picture(np.broadcast_to(0, spec.shape)).shape
    if len(shape) != 2 or not (is_imported or "depth" in spec.name.lower()):
        return None
    unit = _unit(imported)
    if not is_imported:
        unit = "mm" if spec.dtype == "uint16" else "m"
        note(f"depth {spec.name!r} is {spec.dtype}, so its depth_unit was set to {unit!r}, as LeRobot would")
    info = {"is_depth_map": True} | ({"depth_unit": unit} if unit else {})
    return {"dtype": "image", "shape": [*shape, 1], "names": ["height", "width", "channels"], "info": info}
