"""How every kernel is compiled: without the GIL, and cached on disk where that is possible."""

from collections.abc import Callable
from typing import Any

import numba

# Kernels allocate nothing, so they go without numba's runtime, whose atomic reference counts cost more than a copy.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # neither the installation nor the user's cache folder can be written
        return numba.njit(**_OPTIONS)(function)
