"""A feature's values in a record, as a column with an entry for each step."""

import io
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from rollstore.codecs import encoded
from rollstore.formats.frames import exact_frames, from_files
from rollstore.formats.lerobot import depth
from rollstore.formats.rlds import tfrecord
from rollstore.formats.rlds.features import MAX_ENTRY, NUMBERS, PICTURE, TEXT, Feature
from rollstore.formats.rlds.tfrecord import BYTES, FLOATS, INTEGERS, Values
from rollstore.formats.rows import Rows
from rollstore.schema.errors import InputError
from rollstore.schema.field import is_float, numpy_dtype
from rollstore.schema.layout import starts_of
from rollstore.schema.sparse import Sparse

_INT64 = np.dtype(np.int64)


class _Files(Sequence[bytes]):
    """Picture files that are copied out of the record one at a time."""

    def __init__(self, parts: list[memoryview]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, at: Any) -> Any:
        return _Files(self._parts[at]) if isinstance(at, slice) else bytes(self._parts[at])


def column(record: Mapping[str, Values], key: str, feature: Feature, notes: list[str]) -> Any:
    """A feature that lies in no sequence has one entry."""
    is_nested = len(feature.lengths) > 1
    items = _items(record, key, "/ragged_flat_values" * is_nested, feature, notes)
    shape = feature.entry_shape
    if feature.kind == TEXT and shape and not is_nested:
        return _ragged(items, np.full(len(items) // (shape[0] or len(items) or 1), shape[0] or len(items)))
    if feature.is_ragged and not is_nested:
        rows = np.concatenate([np.empty((0, *shape[1:]), numpy_dtype(feature.dtype)), *items])  # type: ignore[type-var]
        return _ragged(rows, np.array([len(item) for item in items], np.int64))
    if not is_nested:
        return np.stack(items) if feature.kind == NUMBERS and isinstance(items, list) else items
    items = items.between(0, len(items)) if isinstance(items, Rows) else items
    if feature.is_ragged:
        return _ragged(items, tfrecord.numbers(_list(record, f"{key}/ragged_row_lengths_0", INTEGERS), _INT64))
    return items.reshape(-1, *shape)


def _ragged(rows: Any, sizes: np.ndarray) -> Sparse:
    if (sizes < 0).any() or sum(sizes.tolist()) != len(rows):
        raise InputError(f"its lengths do not add up to its {len(rows):,} values")
    return Sparse(rows, np.stack([starts_of(sizes)[:-1], sizes], 1))


def _list(record: Mapping[str, Values], key: str, kind: int) -> Values:
    values = record.get(key, Values(kind, []))
    if values.kind != kind:
        raise InputError("its values are not of the type that features.json gives")
    return values


def _items(record: Mapping[str, Values], key: str, suffix: str, feature: Feature, notes: list[str]) -> Any:
    """The values of all sequences, end to end. Tensors whose shape varies come as a list."""
    if feature.kind == PICTURE:
        return _pictures(key, _Files(_list(record, key, BYTES).parts), feature)
    if feature.kind == TEXT:
        return _texts(key, _list(record, key + suffix, BYTES).parts, notes)
    dtype, shape = numpy_dtype(feature.dtype), tuple(-1 if size is None else size for size in feature.shape)
    if feature.encoding == "none":
        flat = tfrecord.numbers(_list(record, key + suffix, FLOATS if is_float(dtype) else INTEGERS), dtype)
        if -1 in shape and feature.lengths:
            raise InputError("its size varies, and the record does not say where its entries end")
        return [flat.reshape(shape)] if -1 in shape else flat.reshape(-1, *shape)
    if shape.count(-1) > 1:
        sizes = tfrecord.numbers(_list(record, f"{key}/shape", INTEGERS), _INT64).reshape(-1, len(shape))
        return _tensors(_list(record, f"{key}/value", BYTES).parts, feature, sizes.tolist(), MAX_ENTRY)
    parts = _list(record, key + suffix, BYTES).parts
    if -1 in shape:
        return _tensors(parts, feature, [shape] * len(parts), MAX_ENTRY)
    size = math.prod(shape) * dtype.itemsize
    if suffix and size * len(parts) > MAX_ENTRY:
        raise InputError(f"it is over the limit of {MAX_ENTRY:,} bytes")

    def read(start: int, stop: int) -> np.ndarray:
        some = _tensors(parts[start:stop], feature, [shape] * (stop - start), size * (stop - start))
        return np.array(some, dtype).reshape(len(some), *shape)

    return Rows(read, len(parts), shape, dtype, repr(key))


def _tensors(parts: list[memoryview], feature: Feature, shapes: Sequence[Sequence[int]], most: int) -> list[np.ndarray]:
    """most: the bytes that they may expand to in all."""
    found, left = [], most
    for part, shape in zip(parts, shapes, strict=True):
        data: bytes | memoryview = part
        if feature.encoding == "zlib":
            try:
                data = (stream := zlib.decompressobj()).decompress(part, left + 1)
            except zlib.error as error:
                raise ValueError(str(error)) from None
            if (left := left - len(data)) < 0 or not stream.eof:
                raise ValueError(f"it is cut short, or expands to more than {most:,} bytes")
        found.append(np.frombuffer(data, numpy_dtype(feature.dtype)).reshape(shape))
    return found


def _texts(key: str, parts: list[memoryview], notes: list[str]) -> list[str]:
    try:
        return [str(part, "utf-8") for part in parts]
    except UnicodeDecodeError:
        notes.append(f"episode's {key!r} is not UTF-8, so each of its bytes became the character of that number")
        return [str(part, "latin-1") for part in parts]


def _pictures(key: str, files: _Files, feature: Feature) -> Any:
    if not files or (feature.dtype == "uint8" and (None in feature.shape or not feature.lengths)):
        return list(files)
    if feature.dtype == "uint8":
        return from_files(files)
    if feature.dtype == "uint16":
        if not (frames := depth.from_pictures(key, files)):
            raise InputError("expected PNG files with one channel of 16 bits")
        return frames
    # TFDS writes the four bytes of a float as the four channels of a PNG.
    shapes = set(map(encoded.check, files))
    if len(shapes) > 1 or min(shapes)[2:] != (4,):
        raise InputError(f"expected floats as PNG files of one size with four channels, got {sorted(shapes)}")

    def floats(file: bytes) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(file), formats=("PNG",))).view("<f4")[..., 0]

    return exact_frames(f"field {key!r}", min(shapes)[:2], np.dtype(np.float32), lambda: map(floats, files))
