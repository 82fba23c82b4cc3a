"""Users' values as numpy arrays, without ever losing information."""

import json
from typing import Any

import numpy as np

from rollstore.schema.errors import InputError
from rollstore.schema.field import is_float, is_storable, numpy_dtype


def as_array(value: Any) -> tuple[np.ndarray, bool]:
    """`value` as a numeric array, and whether it was plain Python numbers, which have no dtype of their own."""
    plain = _is_plain(value)
    try:
        array = _from_tensors(value)
    except (ValueError, TypeError, RuntimeError):
        raise InputError("expected numbers of one shape, got entries of different shapes or kinds") from None
    if not is_storable(array.dtype):
        got = "text" if array.dtype.kind in "US" else _first_leaf(value)
        raise InputError(f"expected bool, integer or float values of at most 64 bits, got {got}")
    if plain and array.dtype.kind == "f" and array.size and np.abs(array).max() >= 2.0**53:
        exact = np.array(value, dtype=object)
        if all(type(number) is int and 0 <= number < 2**64 for number in exact.flat):
            array = exact.astype(np.uint64)  # numpy reads [1, 2**63] as floats
    return array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array, plain


def _is_plain(value: Any) -> bool:
    while isinstance(value, list | tuple | range):
        if not len(value):
            return True
        value = value[0]
    return type(value) in (bool, int, float)


def _first_leaf(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"dtype {value.dtype}"
    if isinstance(value, list | tuple) and value:
        return _first_leaf(next((part for part in value if not _is_plain(part)), value[0]))
    return "None" if value is None else type(value).__name__


def _from_tensors(value: Any) -> np.ndarray:
    """`np.asarray`, which also takes tensors that are on a GPU, need gradients or are bfloat16."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy().astype(numpy_dtype("bfloat16"))
        return value.numpy()
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return np.array([_from_tensors(part) for part in value])
    return np.asarray(value)


def cast(array: np.ndarray, plain: bool, dtype: np.dtype) -> np.ndarray:
    """`array` in `dtype`. Only plain Python floats may be rounded, and then not to infinity."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if plain and array.dtype.kind == "f" and is_float(dtype):
            kept = np.isfinite(result) == np.isfinite(array)
        else:
            kept = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
            if is_float(dtype):
                kept = kept | (array != array)
    if not kept.all():
        value = array[~kept].flat[0]
        raise InputError(
            f"expected dtype {dtype.name}, got {array.dtype.name} with the value {value}, which it cannot hold"
        )
    return result


def widened(values: np.ndarray) -> np.ndarray:
    """bfloat16, which no outside format has, as the float32 that holds it exactly."""
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values


def as_text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"expected text, got {_first_leaf(value)}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
    return str(value)


def to_json(value: Any) -> str:
    """JSON text, with arrays as lists. NaN and infinity are written bare, as Python and DuckDB read them."""
    try:
        return json.dumps(value, default=_jsonable, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"cannot be written as JSON: {error}") from None


def _jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
