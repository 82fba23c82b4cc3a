"""Every error that rollstore raises on purpose, and the checks that several folders share."""

import difflib
import importlib
import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any


class RollstoreError(Exception):
    """The base class of every error that rollstore raises on purpose. The message names the cause and the place."""


class InputError(RollstoreError, ValueError):
    """Data or an argument does not fit. Nothing was changed."""


class QueryError(RollstoreError):
    """SQL could not be run."""


class StorageError(RollstoreError):
    """The store could not be opened, read or written."""


def suggest(name: str, known: Iterable[str], or_all: bool = True) -> str:
    """The end of a message about an unknown name: the nearest known one, or else, with `or_all`, all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; there are: {', '.join(names)}" if names and or_all else ""


def ranges(numbers: Sequence[int], most: int | None = 20) -> str:
    """Ascending numbers as `1, 4-9`."""
    runs = [[at for _, at in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    return text + (f" and {sum(map(len, runs[most:])):,} more" if most and len(runs) > most else "")


def whole_number(name: str, value: Any, least: int) -> int:
    """An argument that must be an integer of at least `least`."""
    if type(value) is int and value >= least:  # A batch's size is checked at every draw, and the rest is slow.
        return value
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # a tensor, such as a part of a batch's key
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    """An argument that must be a finite number in a range."""
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most or math.isinf(value):
        span = f"of at least {least:g}" if math.isinf(most) else f"from {least:g} to {most:g}"
        raise InputError(f"{name} must be a number {span}, got {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    """An argument that must be one of a few words."""
    words = list(choices)
    if value not in words:
        raise InputError(f"{name} must be one of {', '.join(map(repr, words))}, got {value!r}")
    return str(value)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RollstoreError(f"this needs {module}, which is missing: pip install 'rollstore[{extra}]'") from error
