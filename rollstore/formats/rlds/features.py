"""What `features.json` says of each key of a record."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollstore.formats.files import blaming, parse, read_json, reading
from rollstore.schema.errors import InputError, one_of
from rollstore.schema.field import is_storable, numpy_dtype

PICTURE, TEXT, NUMBERS = "picture", "text", "numbers"
MAX_ENTRY = 256 << 20  # bytes
Shape = tuple[int | None, ...]
_OLD_KINDS = {"FeaturesDict": "featuresDict", "Dataset": "sequence", "Scalar": "tensor", "BBoxFeature": "boundingBox"}


class Feature(NamedTuple):
    """kind: one of the three above, or else TFDS's name for a kind that is not read.

    lengths: those of the sequences that it lies in, the outermost first. None is a size that varies.
    """

    kind: str
    lengths: Shape
    shape: Shape = ()
    dtype: str = ""
    encoding: str = "none"

    @property
    def entry_shape(self) -> Shape:
        """The shape of one entry of the outermost sequence."""
        return (*self.lengths[1:], *self.shape)

    @property
    def is_ragged(self) -> bool:
        """Whether entries differ in their first size alone. Text has no shape in a store, so its lists are ragged."""
        shape = self.entry_shape
        if self.kind == TEXT:
            return len(shape) == 1
        return self.kind == NUMBERS and shape[:1] == (None,) and None not in shape[1:]

    @property
    def obstacle(self) -> str | None:
        """Why no field can hold it, if none can."""
        if self.kind not in (PICTURE, TEXT, NUMBERS):
            return f"is of the kind {self.kind}"
        if self.kind == PICTURE and len(self.lengths) > 1:
            return "has a list of pictures in each entry"
        if self.kind == PICTURE and self.dtype != "uint8" and self.shape[-1] != 1:
            return f"has pictures with several channels of {self.dtype}"
        is_nested = len(self.lengths) > 1 and None in self.entry_shape[1:]
        return "has lists within lists" if is_nested or (self.kind == TEXT and len(self.entry_shape) > 1) else None


def read_features(path: Path) -> dict[str, Feature]:
    described = read_json(path)
    with reading(path), blaming(path):
        return dict(_leaves(described, "", ()))


def _kind_of(node: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """Before version 4.5 TFDS named a class and gave its arguments, and for a while it gave those as JSON text."""
    name = str(node.get("pythonClassName") or node.get("type")).rpartition(".")[2]
    if "content" not in node and "jsonFeature" not in node:
        return next(((key, value) for key, value in node.items() if isinstance(value, dict)), (name, {}))
    content = node["content"] if "content" in node else node["jsonFeature"]["json"]
    content = parse(content) if isinstance(content, str) else content
    is_bare = name == "FeaturesDict" and all("type" in each or "pythonClassName" in each for each in content.values())
    return _OLD_KINDS.get(name, name[:1].lower() + name[1:]), {"features": content} if is_bare else content


def _leaves(node: Mapping[str, Any], key: str, lengths: Shape) -> Iterator[tuple[str, Feature]]:
    kind, content = _kind_of(node)
    if kind == "featuresDict":
        for name, inner in sorted(content.get("features", {}).items()):
            yield from _leaves(inner, f"{key}/{name}" if key else name, lengths)
    elif kind == "sequence":
        yield from _leaves(content["feature"], key, (*lengths, _size(content.get("length") or None)))
    else:
        with blaming(f"feature {key!r}"):
            feature = _feature(kind, content, lengths)
        yield key, feature


def _size(given: Any) -> int | None:
    return None if given is None or int(given) < 0 else int(given)


def _feature(kind: str, content: Mapping[str, Any], lengths: Shape) -> Feature:
    given = content.get("shape") or ()
    shape = tuple(map(_size, given.get("dimensions", ()) if isinstance(given, dict) else given))
    dtype = content.get("dtype")
    if kind == "text" or (kind == "tensor" and dtype in ("string", "str", "object")):
        return Feature(TEXT, lengths, shape)
    if kind == "classLabel":
        return Feature(NUMBERS, lengths, (), "int64")
    if kind == "boundingBox":
        return Feature(NUMBERS, lengths, (4,), "float32")
    if kind in ("image", "video") and "label" not in content:
        dtype = one_of("dtype", dtype or "uint8", ("uint8", "uint16", "float32"))
        return Feature(PICTURE, (*lengths, *shape[:1]) if kind == "video" else lengths, shape[-3:], dtype)
    is_samples = kind == "audio" and not content.get("fileFormat")
    if not (kind == "tensor" or is_samples) or not is_storable(numpy_dtype(str(dtype))):
        return Feature(f"{kind} ({dtype})" if dtype else kind, lengths)
    if math.prod(size or 1 for size in (*lengths[1:], *shape)) * numpy_dtype(dtype).itemsize > MAX_ENTRY:
        raise InputError(f"an entry of shape {shape} is over the limit of {MAX_ENTRY:,} bytes")
    encoding = one_of("encoding", str(content.get("encoding") or "none").lower(), ("none", "bytes", "zlib"))
    return Feature(NUMBERS, lengths, shape, str(dtype), encoding)
