"""Users' values as numpy arrays, without ever losing information."""

import itertools
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.schema.errors import InputError
from rollstore.schema.field import is_float, is_storable, numpy_dtype

_PLAIN = frozenset({bool, int, float})
_NESTING = (list, tuple, range)
_MOST_DIMENSIONS = 64


def as_array(value: Any) -> tuple[np.ndarray, bool]:
    """`value` as a numeric array, and whether it has plain Python numbers, which have no dtype of their own."""
    kinds = _leaf_types(value)
    try:
        array = np.asarray(value if kinds <= _PLAIN or kinds == {np.ndarray} else _unwrapped(value))
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError):
        raise InputError("expected numbers of one shape, got entries of different shapes or kinds") from None
    if not is_storable(array.dtype):
        got = "text" if array.dtype.kind in "US" else "a larger int" if kinds <= _PLAIN else _first_leaf(value)
        raise InputError(f"expected bool, integer or float values of at most 64 bits, got {got}")
    may_have_integers = kinds != {float} and not isinstance(value, np.ndarray | np.generic)
    if may_have_integers and array.dtype == np.float64 and (np.abs(array) >= 2.0**53).any():
        array = _with_exact_integers(array, value)
    array = array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array
    return array, not kinds or not kinds.isdisjoint(_PLAIN)


def _leaf_types(value: Any) -> set[type]:
    """The types of all that nested lists hold."""
    if not isinstance(value, _NESTING):
        return {type(value)}
    found: set[type] = set()
    level: Sequence[Any] = value
    for _ in range(_MOST_DIMENSIONS):
        kinds = set(map(type, level))
        nested = {kind for kind in kinds if issubclass(kind, _NESTING)}
        found |= kinds - nested
        if not nested:
            break
        level = list(itertools.chain.from_iterable(part for part in level if type(part) in nested))
    return found


def _unwrapped(value: Any) -> Any:
    """`value` as numpy can read it, though it has tensors that are on a GPU, need gradients or are bfloat16."""
    if isinstance(value, list | tuple):
        return [_unwrapped(part) for part in value]
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy().astype(numpy_dtype("bfloat16"))
        return value.numpy()
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.is_masked(value):
        raise InputError(
            "masked entries must be masked whole; fill this one, as by .filled(np.nan), or give its mask a field"
        )
    return value


def _with_exact_integers(floats: np.ndarray, value: Any) -> np.ndarray:
    """numpy reads `[1, 2**63]` and `[2**53 + 1, 0.5]` as floats, which can round the integers."""
    exact = _unwrapped(value).astype(object) if hasattr(value, "iloc") else _unwrapped(value)
    given = [each.item() if hasattr(each, "item") else each for each in np.array(exact, dtype=object).flat]
    if all(isinstance(number, int) for number in given):
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(given) and max(given) <= np.iinfo(dtype).max:
                return np.array(given, dtype).reshape(floats.shape)
    for number in given:
        if isinstance(number, int) and float(number) != number:
            raise InputError(f"no dtype holds both the integer {number} and the other values exactly")
    return floats


def as_sequence(entries: Any) -> Any:
    """A pandas Series or DataFrame as an array or a list, since its `[0]` goes by label. Anything else as it is."""
    if not hasattr(entries, "iloc"):
        return entries
    array = np.asarray(entries)
    return array.tolist() if array.dtype == object else as_array(entries)[0]


def as_reward(value: Any) -> Any:
    """One step's reward: a float, or else the vector that it is."""
    if isinstance(value, float) or (type(value) is int and abs(value) < 2**53):
        return float(value)
    if isinstance(value, numbers.Number) and not isinstance(value, numbers.Integral | complex | np.complexfloating):
        return float(value)  # type: ignore[arg-type]
    try:
        if isinstance(value, Mapping):
            raise InputError("expected a number or a vector, got a dict; give its parts as fields of their own")
        array, _ = as_array(value)
        return value if array.ndim else float(cast(array, False, np.dtype(np.float64)))
    except InputError as error:
        raise InputError(f"field 'reward': {error}") from None


def _first_leaf(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"dtype {value.dtype}"
    if isinstance(value, list | tuple) and value:
        return _first_leaf(next((part for part in value if not _leaf_types(part) <= _PLAIN), value[0]))
    return "None" if value is None else type(value).__name__


def cast(array: np.ndarray, may_round: bool, dtype: np.dtype) -> np.ndarray:
    """`array` in `dtype`, exactly. With `may_round` floats may be rounded, but not to infinity."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if may_round and array.dtype.kind == "f" and is_float(dtype):
            kept = np.isfinite(result) == np.isfinite(array)
        else:
            kept = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
            if is_float(dtype):
                kept = kept | (array != array)
            for floats, integers in ((array, result), (result, array)):
                if is_float(floats.dtype) and integers.dtype.kind in "iu":
                    # Some processors cast a float that is too large to the largest integer, which compares as equal.
                    kept = kept & (floats.astype(np.float64) < float(np.iinfo(integers.dtype).max + 1))
    if not kept.all():
        value = array[~kept].flat[0]
        raise InputError(
            f"expected dtype {dtype.name}, got {array.dtype.name} with the value {value}, which it cannot hold"
        )
    return result


def wider_dtypes(have: np.dtype, given: np.dtype) -> list[np.dtype]:
    """The dtypes that may hold values of both, best first. Whether a 64-bit integer fits depends on its value."""
    both = np.result_type(*(np.float32 if dtype.name == "bfloat16" else dtype for dtype in (have, given)))
    integers = [] if is_float(have) or is_float(given) or not is_float(both) else ["int64", "uint64"]
    return [dtype for dtype in (*map(numpy_dtype, integers), both) if dtype != have]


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
