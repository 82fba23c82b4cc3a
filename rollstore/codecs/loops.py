"""Choosing between an inner loop in numpy and the same one compiled."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

WORTH_BYTES = 400 << 20  # By then the slower loops have cost about the second that numba takes to load.
_decoded = 0  # Threads may lose each other's additions, which only delays the change.


def fastest(plain: Callable[..., Any], size: int) -> Callable[..., Any]:
    """The loop that is to decode `size` more bytes: `plain`, or the kernel of its name in `changes`."""
    global _decoded
    _decoded += size
    return _compiled(plain.__name__) if are_compiled() else plain


def are_compiled() -> bool:
    return _decoded > WORTH_BYTES or "numba" in sys.modules


@cache
def _compiled(name: str) -> Callable[..., Any]:
    from rollstore.codecs import changes

    kernel: Callable[..., Any] = getattr(changes, name.removeprefix("_"))
    return kernel
