"""Array columns, and gathering windows of several in one kernel call, so that their cache misses overlap."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rollstore.read import memory
from rollstore.read.columns import HERE, MappedColumn
from rollstore.read.maps import Piece, Result
from rollstore.schema.errors import StorageError
from rollstore.schema.field import Spec
from rollstore.schema.layout import OFFSET, PAGE, runs_in_pages
from rollstore.storage.blocks import BLOCK

_BOOL, _BYTE, _ADDRESS = np.dtype(np.bool_), np.dtype(np.uint8), np.dtype(np.int64)


@cache
def _kernels() -> ModuleType:
    from rollstore.read import kernels  # numba takes a second to load

    return kernels


class ArrayColumn(MappedColumn):
    """Numbers of a fixed shape, which kernels copy straight from the maps."""

    is_remote = False

    def fetching(self, reaches: Sequence["Reach"], read: Callable[[list["ArrayColumn"]], Result]) -> Result:
        """What `read` makes of a column for each reach, from which kernels can gather it. It may be called again.

        If any of the columns is remote, this must be one that is.
        """
        return read([reach.column for reach in reaches])

    def whole(self, episodes: np.ndarray) -> "Reach":
        return Reach(self, episodes, np.zeros(len(episodes), np.int64), np.full(len(episodes), 2**31))

    def lasting(self) -> "ArrayColumn":
        """A column whose `table` kernels can read at any time."""
        return self

    @cached_property
    def table(self) -> np.ndarray:
        return _kernels().page_table(self.pages.buffers, self.spec.itemsize)

    def announce(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        self.pages.announce(self.ranges(episodes, starts, stops))

    def ranges(
        self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray, table: np.ndarray | None = None
    ) -> np.ndarray:
        """The bytes of these runs of entries, as `Pages.announce` takes them. With a page table, as addresses."""
        rows, size = self.rows[episodes], self.spec.itemsize
        origins, entries = (self.pages.places if table is None else table).T
        pages, offsets, counts = runs_in_pages(entries, rows[:, PAGE], rows[:, OFFSET] + starts, stops - starts)
        return np.column_stack([pages, origins[pages] + offsets * size, counts * size])

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        values, mask = self.window(episodes, entries, HERE)
        values[~mask] = 0
        return values[:, 0]

    def window(self, episodes: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        out: dict[str, np.ndarray] = {}
        WindowGather([Window("values", self, offsets, "mask")]).gather(out, episodes, steps, steps)
        return out["values"], out["mask"]

    def picked(self, episodes: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, None]:
        spec = self.spec
        out = np.empty(entries.size * spec.itemsize, _BYTE)
        if not _kernels().gather_entries(self.rows, self.table, spec.itemsize, episodes, entries, out):
            raise self.damaged()
        return np.ndarray(entries.shape + spec.shape, spec.numpy, out), None

    def spread(self, episodes: np.ndarray, places: np.ndarray, total: int, fill: Any = 0) -> np.ndarray:
        spec = self.spec
        out = memory.empty_bytes(total * spec.itemsize)
        if not _kernels().gather_rows(self.rows, self.table, episodes, places, _entry(spec, fill), out):
            raise self.damaged()
        return np.ndarray((total, *spec.shape), spec.numpy, out)

    def runs(self, episodes: np.ndarray, firsts: np.ndarray, counts: np.ndarray, width: int, fill: Any) -> np.ndarray:
        """`[N, width, ...]`: `counts` consecutive entries of each episode from `firsts` on, and then `fill`."""
        spec = self.spec
        out = memory.empty_bytes(len(episodes) * width * spec.itemsize)
        if not _kernels().gather_runs(self.rows, self.table, episodes, firsts, counts, width, _entry(spec, fill), out):
            raise self.damaged()
        return np.ndarray((len(episodes), width, *spec.shape), spec.numpy, out)

    def run(self, episode: int, start: int, stop: int) -> np.ndarray:
        out = np.concatenate([np.empty(0, np.uint8), *self.pages.slices(self.pieces(episode, start, stop))])
        return np.ndarray((stop - start, *self.spec.shape), self.spec.numpy, out)

    def pieces(self, episode: int, start: int, stop: int) -> list[Piece]:
        number, offset, _ = self.rows[episode].tolist()
        size, pieces, start, stop = self.spec.itemsize, [], offset + start, offset + stop
        while start < stop:
            if number >= len(self.pages.pages):
                raise self.damaged()
            page = self.pages.pages[number]
            if start < page.entries:
                pieces.append((page, page.position + start * size, (min(stop, page.entries) - start) * size))
            number, start, stop = number + 1, max(start - page.entries, 0), stop - page.entries
        return pieces

    def damaged(self) -> StorageError:
        return StorageError(f"{self.spec.label} points outside its files; run `rollstore verify`")


class Reach(NamedTuple):
    """In each episode, the entries from `firsts + before` to `lasts + after`, clamped to it. None if last < first."""

    column: ArrayColumn
    episodes: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray
    before: int = 0
    after: int = 0


@lru_cache(256)
def _entry(spec: Spec, fill: Any) -> np.ndarray:
    return np.full(spec.itemsize // spec.numpy.itemsize, fill, spec.numpy).view(np.uint8)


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
    shape: tuple[int, ...]  # of an item
    dtype: np.dtype


def _jobs(windows: Sequence[Window]) -> tuple[np.ndarray, list[_Output]]:
    jobs, outputs = [], list[_Output]()
    for name, column, offsets, mask, is_later, is_flat in windows:
        spec, time = column.spec, () if is_flat else (len(offsets),)
        output = _Output(name, time + spec.shape, spec.numpy)
        assert math.prod(output.shape) * output.dtype.itemsize == len(offsets) * spec.itemsize  # The kernel trusts it.
        places = len(outputs), len(outputs) + 1 if mask else -1
        jobs.append(_kernels().window_job(column.rows, column.table, spec.itemsize, offsets, is_later, *places))
        outputs += [output, _Output(mask, time, _BOOL)] if mask else [output]
    return np.array(jobs, np.int64), outputs


def _clusters(window: Window) -> list[tuple[int, int]]:
    """The first and last of each group of offsets. Between two groups lies a block or more that need not be fetched."""
    offsets = np.unique(window.offsets)
    is_apart = (np.diff(offsets) - 1) * window.column.spec.itemsize >= BLOCK
    firsts, lasts = offsets[np.append(True, is_apart)], offsets[np.append(is_apart, True)]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


class WindowGather:
    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows
        # The arrays whose addresses the jobs hold. A replay buffer replaces its columns' now and then.
        self._held: list[tuple[ArrayColumn, Any, Any]] = [(each.column, None, None) for each in windows]
        self._remote = next((each.column for each in windows if each.column.is_remote), None)
        self._extremes: list[tuple[ArrayColumn, bool, int, int]] = []
        self._places: list[int] = []  # where each window's extremes begin
        for each in windows if self._remote else ():
            self._places.append(len(self._extremes))
            self._extremes += [(each.column, each.is_later, *extremes) for extremes in _clusters(each)]
        self._local: tuple[list[ArrayColumn], WindowGather | None] = [], None

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowGather, (self._windows,)

    def _plan(self) -> None:
        self._jobs, self._outputs = _jobs(self._windows)
        self._held = [(each.column, each.column.rows, each.column.table) for each in self._windows]

    def _over(self, columns: list[ArrayColumn]) -> "WindowGather":
        known, gather = self._local
        if gather is None or columns != known:
            places = zip(self._windows, self._places, strict=True)
            gather = WindowGather([each._replace(column=columns[place]) for each, place in places])
            self._local = columns, gather
        return gather

    def gather(self, out: dict[str, np.ndarray], episodes: np.ndarray, steps: np.ndarray, later: np.ndarray) -> None:
        if not self._windows:
            return None
        if self._remote:
            reaches = [
                Reach(column, episodes, (around := later if is_later else steps), around, before, after)
                for column, is_later, before, after in self._extremes
            ]
            return self._remote.fetching(reaches, lambda local: self._over(local).gather(out, episodes, steps, later))
        for column, rows, table in self._held:
            if column.rows is not rows or column.table is not table:
                self._plan()
                break
        batch, arrays = len(episodes), []
        for name, shape, dtype in self._outputs:
            out[name] = array = np.empty((batch, *shape), dtype)
            arrays.append(array)
        outs = np.fromiter(map(id, arrays), _ADDRESS, len(arrays))
        sources = np.empty((len(self._windows), batch), _ADDRESS)
        if (failed := _kernels().gather_windows(self._jobs, episodes, steps, later, outs, sources)) >= 0:
            raise self._windows[failed].column.damaged()
