"""How every kernel is compiled: without the GIL, and cached on disk where that is possible."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache

# Kernels allocate nothing, so they go without numba's runtime, whose atomic reference counts cost more than a copy.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


class _OptionalCache(FunctionCache):
    """The cache only saves time, so a full disk or a torn file there must not stop a read, as it does in numba's."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling a torn file can raise nearly anything.
            with suppress(OSError):
                self.flush()  # An empty index lets the kernel be saved again.
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError, OSError):  # Neither the installation nor the user's cache folder can be written.
        compiled._cache = _OptionalCache(function)  # noqa: SLF001
    return compiled
