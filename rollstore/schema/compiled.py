"""How every kernel is compiled: without the GIL, and cached on disk where that is possible."""

import glob
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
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
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            self._prepare_index()
            super().save_overload(sig, data)

    def _prepare_index(self) -> None:
        """numba numbers the files of a new index from 1 again, and lists each before it writes it.

        A file left from the old index could thus be run as another signature's code.
        """
        try:
            entries = self._cache_file._load_index()  # noqa: SLF001
        except Exception:
            entries = None
        if not entries:
            for path in Path(self.cache_path).glob(f"{glob.escape(self._impl.filename_base)}.*.nbc"):
                path.unlink(missing_ok=True)
        if entries is None:
            self.flush()


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError, OSError):  # Neither the installation nor the user's cache folder can be written.
        compiled._cache = _OptionalCache(function)  # noqa: SLF001
    return compiled


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel's inner loop, where a call would cost more than the work. It is cached with its callers."""
    return numba.njit(**_OPTIONS, forceinline=True)(function)
