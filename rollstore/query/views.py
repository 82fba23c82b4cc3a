"""Views as Arrow datasets that read only the columns a query names, and the one with a row for each episode."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset

from rollstore.query import cells
from rollstore.query.scan import Scan, batches, mentions
from rollstore.schema.field import BUILTIN, EPISODE, INTERRUPTED, TEXT, is_interrupted
from rollstore.schema.rates import FPS, holds_rates

_TRIMMED = ("trimmed_start", "trimmed_end")


class View(pyarrow.dataset.Dataset):
    """DuckDB calls `scanner` with the columns and the filter of each scan."""

    def __init__(self, scan: Scan, fields: dict[str, pa.DataType]) -> None:
        self._scan = scan
        self._schema = pa.schema(fields)
        self.failure: Exception | None = None

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def scanner(self, columns: list[str] | None = None, filter: Any = None, **_: Any) -> Any:
        names = list(self._schema.names if columns is None else columns)
        schema = pa.schema([self._schema.field(name) for name in names])
        # DuckDB only asks a scanner for its reader. Arrow's own would read dozens of batches ahead, whatever the limit.
        return SimpleNamespace(
            to_reader=lambda: pa.RecordBatchReader.from_batches(schema, self._batches(names, filter))
        )

    def _batches(self, names: list[str], condition: Any) -> Iterator[pa.RecordBatch]:
        try:
            episodes = self._scan.visible
            # An expression does not list its columns, but it prints their names.
            tested = (
                [] if condition is None else [name for name in self._schema.names if mentions(str(condition), name)]
            )
            if condition is not None and (keys := self._episode_keys(episodes, tested)) is not None:
                self._scan.note_nan(keys, pa.chunked_array([self._scan.ids[episodes]]))
                kept = keys.append_column("`row`", pa.array(episodes)).filter(condition)
                episodes, condition, tested = kept["`row`"].to_numpy(), None, []
            elif condition is not None:
                episodes = self._pinned(episodes, condition)
            needed = list(dict.fromkeys([*names, *tested, self._schema.names[0]]))
            for table in self._tables(episodes, needed):
                self._scan.note_nan(table, table[self._schema.names[0]])
                yield from (table if condition is None else table.filter(condition)).select(names).to_batches()
        except Exception as error:
            self.failure = error  # DuckDB would hand it on as text, with a traceback inside
            raise

    def _pinned(self, episodes: np.ndarray, condition: Any) -> np.ndarray:
        """A condition such as `episode_id = 3 and step < 10` needs only one episode."""
        id = pyarrow.dataset.get_partition_keys(condition).get(self._schema.names[0])
        return episodes[self._scan.ids[episodes] == id] if isinstance(id, int) else episodes

    def _episode_keys(self, episodes: np.ndarray, names: list[str]) -> pa.Table | None:
        """A row for each episode, if a filter on `names` can pick episodes before their arrays are read."""
        key = self._schema.names[0]  # Every view begins with the episode's id.
        return pa.table({key: self._scan.ids[episodes]}) if names == [key] else None

    def _tables(self, episodes: np.ndarray, names: list[str]) -> Iterator[pa.Table]:
        """The rows of these episodes, a few MB at a time."""
        raise NotImplementedError


class EpisodesView(View):
    def __init__(self, scan: Scan) -> None:
        specs = scan.specs
        added = (specs[name] for name in scan.annotations if name not in scan.recorded)
        self._means = {spec.name for spec in added if spec.is_timed and spec.codec != TEXT and not spec.shape}
        fields = {name: cells.entry_type(specs[name]) for name in BUILTIN} | {"start": pa.int64(), "stop": pa.int64()}
        for name, spec in sorted(specs.items(), key=lambda item: item[1].axis != EPISODE):
            is_list = spec.axis != EPISODE or spec.is_image
            fields[name] = pa.large_list(cells.entry_type(spec)) if is_list else cells.entry_type(spec)
        fields |= dict.fromkeys(self._means, pa.float64()) | dict.fromkeys(scan.as_files, cells.FILES)
        fields |= {name: field.type for name, field in scan.recorded.items() if name not in specs}
        self._tells_interrupted = _tells_interrupted(scan)
        if self._tells_interrupted:
            fields[INTERRUPTED.name] = pa.bool_()
        self._default_rate = _default_rate(scan)
        if self._default_rate:
            fields[FPS.name] = pa.float64()
        self._trimmed = [name for name in _TRIMMED if scan.version.has_trims and _is_unused(scan, name)]
        super().__init__(scan, fields | dict.fromkeys(self._trimmed, pa.int64()))

    def _episode_keys(self, episodes: np.ndarray, names: list[str]) -> pa.Table | None:
        return pa.table(self.read(episodes, names or ["id"])) if all(map(self._scan.is_light, names)) else None

    def _tables(self, episodes: np.ndarray, names: list[str]) -> Iterator[pa.Table]:
        return (pa.table(self.read(episodes[batch], names)) for batch in batches(self._scan.sizes(episodes, names)))

    def read(self, episodes: np.ndarray, names: list[str]) -> dict[str, pa.Array]:
        scan = self._scan
        columns = scan.read(episodes, [name for name in names if name in scan.specs or name in scan.recorded])
        for name, array in columns.items():
            if name in scan.as_files:
                columns[name] = cells.files(scan.mapped(episodes, [name]), name)
            elif name in self._means:
                columns[name] = cells.mean(scan.specs[name], array)
            elif spec := scan.specs.get(name):
                columns[name] = cells.whole(spec, array, scan.spans(episodes, name))
        for name, shift in (("start", 0), ("stop", 1)):
            if name in names:
                columns[name] = pa.array(scan.starts[episodes + shift])
        if asked := [name for name in self._trimmed if name in names]:
            hidden = scan.version.trimmed(scan.index(episodes))
            columns |= {name: pa.array(hidden[:, _TRIMMED.index(name)]) for name in asked}
        if self._tells_interrupted and INTERRUPTED.name in names:
            stored = columns.get(INTERRUPTED.name, pa.nulls(len(episodes), pa.bool_()))
            columns[INTERRUPTED.name] = stored.fill_null(False)
        if self._default_rate and FPS.name in names:
            own = columns.get(FPS.name, pa.nulls(len(episodes)))
            columns[FPS.name] = own.cast(pa.float64(), safe=False).fill_null(self._default_rate)
        return columns


def _tells_interrupted(scan: Scan) -> bool:
    """Whether `interrupted` is the store's own. A user's column of that name, in any case, is left as it is."""
    spec = scan.specs.get(INTERRUPTED.name)
    return is_interrupted(spec) if spec else _is_unused(scan, INTERRUPTED.name)


def _is_unused(scan: Scan, name: str) -> bool:
    return name not in {each.lower() for each in (*scan.specs, *scan.recorded)}


def _default_rate(scan: Scan) -> float | None:
    """The `fps` of episodes that do not say, if it is known and the name means nothing else."""
    rates, spec = scan.version.default_rates, scan.specs.get(FPS.name)
    is_free = holds_rates(spec) if spec else _is_unused(scan, FPS.name)
    if len(rates) != 1 or not is_free:
        return None
    # A user's own column that every episode fills keeps its type.
    index = scan.version.episodes.index
    return None if spec and not scan.version.read(index, [FPS.name])[FPS.name].null_count else float(rates[0])
