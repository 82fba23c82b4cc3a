"""The type of a new column, from its declaration and its first values."""

from dataclasses import replace
from typing import Any

import numpy as np

from rollstore import codecs
from rollstore.codecs import encoded, pixels
from rollstore.schema.documents import LISTS, Stored
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, RAW, TEXT, Field, Spec, numpy_dtype
from rollstore.schema.values import as_array
from rollstore.write.documents import is_document
from rollstore.write.pictures import Pictures


def typed(
    column: Spec, entries: Any, field: Field, preferred: np.dtype | None, pictures: Pictures, image_codec: str | None
) -> Spec | None:
    """`column` with its codec, dtype and shape, or None if empty lists do not show them.

    preferred: the dtype of an environment's space. image_codec: the one that was chosen for pictures.
    """
    first = entries[0] if len(entries) else None
    if _are_documents(column, entries, field):
        return replace(column, codec=TEXT, names=None, is_document=True)
    may_be_picture = field.codec is None and not field.ragged
    if field.codec == "encoded" or (may_be_picture and encoded.looks_like_picture(first)):
        return replace(column, codec="encoded", dtype="uint8", names=None)
    if isinstance(first, str):
        return replace(column, codec=TEXT, names=None)
    array, is_plain = as_array(entries)
    if is_plain and not array.size and (field.dtype is None or array.ndim == 1):
        return None
    dtype, shape = array.dtype, array.shape[1:]
    if field.dtype is not None:
        dtype = numpy_dtype(field.dtype)
    elif field.clock or (is_plain and column.name == "reward"):  # The first values are often the integer 0.
        dtype = np.dtype(np.float64)
    elif preferred is not None and not pixels.is_frame(dtype, shape) and not pixels.is_frame(preferred, shape):
        dtype = preferred  # Only the values say whether a field is an image.
    codec = field.codec or RAW
    if may_be_picture and pixels.is_frame(dtype, shape):
        codec = pictures.codec(column.name, shape, image_codec)
    spec = replace(column, codec=codec, dtype=dtype.name, shape=shape, is_declared=field.dtype is not None)
    _check(spec)
    if codec == RAW and field.codec is None and spec.axis != EPISODE and len(array):
        pictures.hint(spec.name, array if field.ragged else array[0])
    return spec


def _are_documents(column: Spec, entries: Any, field: Field) -> bool:
    """The first entry that is not an empty list decides, unless numbers or pictures are declared."""
    if not isinstance(entries, list) or not entries:
        return False
    first = next((entry for entry in entries if not isinstance(entry, list) or entry), [])
    if isinstance(first, Stored):
        return is_document(first)
    is_empty = isinstance(first, list) and not first and column.name in LISTS and not field.ragged
    return (is_empty or is_document(first)) and field.codec in (None, RAW) and field.dtype is None


def _check(spec: Spec) -> None:
    codec, shape = spec.codec, spec.shape
    if 0 in shape:
        raise InputError(f"entries of shape {shape} hold nothing")
    if codec == "lossless" and not shape and not spec.ragged:
        raise InputError("codec 'lossless' takes entries of at least one dimension, got single numbers")
    if codec in ("jpeg", "video") and (spec.dtype != "uint8" or len(shape) < 2):
        raise InputError(f"codec {codec!r} takes uint8 frames, got {spec.dtype} of shape {shape}")
    if codec in ("jpeg", "video") and not pixels.is_picture(shape):
        raise InputError(f"codec {codec!r} takes grey or RGB frames, got shape {shape}")
    if codec != RAW:
        codecs.codec(codec)  # A missing extra is reported now.
    if spec.names is not None and len(spec.names) != (shape[-1] if shape else 1):
        raise InputError(f"{len(spec.names)} names were declared for entries of shape {shape}")
    if spec.is_clock and shape:
        raise InputError(f"a clock has one number an entry, got shape {shape}")
