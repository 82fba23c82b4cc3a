"""Windows of several array columns in one kernel call, so that their cache misses overlap."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollstore.read.columns import ArrayColumn
from rollstore.read.kernels import OUTPUTS, gather_windows, window_job

_BOOL, _BYTE, _ADDRESS = np.dtype(np.bool_), np.dtype(np.uint8), np.dtype(np.int64)
_UNUSED = np.empty(0, np.uint8)


class Window(NamedTuple):
    """What to gather under `name`, and under which name to put its mask, if at all.

    is_later: around the later of an item's two steps. is_flat: `[B, ...]` and not `[B, 1, ...]`.
    """

    name: str
    column: ArrayColumn
    offsets: np.ndarray
    mask: str | None = None
    is_later: bool = False
    is_flat: bool = False


class _Output(NamedTuple):
    name: str
    size: int  # bytes an item
    shape: tuple[int, ...]
    dtype: np.dtype


class Bundle:
    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows
        self._calls: list[tuple[np.ndarray, list[_Output], list[Window]]] = []
        # The arrays whose addresses the calls hold. A replay buffer replaces its columns' now and then.
        self._held: list[tuple[ArrayColumn, Any, Any]] = [(each.column, None, None) for each in windows]
        self._is_remote = any(each.column.is_remote for each in windows)
        self._local: tuple[list[ArrayColumn], Bundle | None] = [], None

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundle, (self._windows,)

    def _plan(self) -> None:
        calls: list[tuple[list[list[int]], list[_Output], list[Window]]] = []
        for each in self._windows:
            if not calls or len(calls[-1][1]) + 1 + bool(each.mask) > OUTPUTS:
                calls.append(([], [], []))
            jobs, outputs, windows = calls[-1]
            column, spec, width = each.column, each.column.spec, len(each.offsets)
            places = len(outputs), len(outputs) + 1 if each.mask else -1
            jobs.append(window_job(column.rows, column.table, spec.itemsize, each.offsets, each.is_later, *places))
            time = () if each.is_flat else (width,)
            outputs.append(_Output(each.name, width * spec.itemsize, time + spec.shape, spec.numpy))
            outputs += [_Output(each.mask, width, time, _BOOL)] if each.mask else []
            windows.append(each)
        self._calls = [(np.array(jobs, np.int64), *rest) for jobs, *rest in calls]  # type: ignore[misc]
        self._held = [(each.column, each.column.rows, each.column.table) for each in self._windows]

    def _fetched(self, episodes: np.ndarray) -> "Bundle":
        local = {column: column.local(episodes) for column in {each.column for each in self._windows}}
        columns, (known, bundle) = [local[each.column] for each in self._windows], self._local
        if bundle is None or columns != known:
            bundle = Bundle([each._replace(column=local[each.column]) for each in self._windows])
            self._local = columns, bundle
        return bundle

    def gather(self, out: dict[str, np.ndarray], episodes: np.ndarray, steps: np.ndarray, later: np.ndarray) -> None:
        if self._is_remote:
            return self._fetched(episodes).gather(out, episodes, steps, later)
        for column, rows, table in self._held:
            if column.rows is not rows or column.table is not table:
                self._plan()
                break
        batch = len(episodes)
        for jobs, outputs, windows in self._calls:
            flats = [_UNUSED] * OUTPUTS
            for at, (name, size, shape, dtype) in enumerate(outputs):
                flats[at] = flat = np.empty(batch * size, _BYTE)
                out[name] = np.ndarray((batch, *shape), dtype, flat)
            failed = gather_windows(jobs, episodes, steps, later, tuple(flats), np.empty(len(jobs) * batch, _ADDRESS))
            if failed >= 0:
                raise windows[failed].column.damaged()
