"""The views `idle_ends`, `gaps` and `duplicates`, which examine the store when a query reads them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rollstore.analysis.duplicates import duplicates
from rollstore.analysis.gaps import gaps
from rollstore.analysis.idle import idle_ends
from rollstore.query.scan import Scan, mentions
from rollstore.query.views import View
from rollstore.read.loading import load
from rollstore.read.selection import Selection
from rollstore.schema.layout import ramps


class _FindingsView(View):
    columns: dict[str, pa.DataType]

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan, self.columns)

    def _tables(self, episodes: np.ndarray, names: list[str]) -> Iterator[pa.Table]:
        yield pa.table(self._found(episodes), schema=self.schema)

    def _selection(self, episodes: np.ndarray) -> Selection:
        return load(self._scan.version, self._scan.index(episodes))

    def _found(self, episodes: np.ndarray) -> list[np.ndarray]:
        raise NotImplementedError


class _IdleEnds(_FindingsView):
    columns = dict.fromkeys(("id", "start", "stop"), pa.int64())

    def _found(self, episodes: np.ndarray) -> list[np.ndarray]:
        positions, starts, stops = idle_ends(selection := self._selection(episodes), self._scan.check_time).T
        return [selection.ids[positions], starts, stops]


class _Gaps(_FindingsView):
    columns = dict.fromkeys(("episode_id", "step"), pa.int64()) | {"clock": pa.string(), "seconds": pa.float64()}

    def _found(self, episodes: np.ndarray) -> list[np.ndarray]:
        found = gaps(selection := self._selection(episodes), self._scan.check_time)
        counts = found.stops - found.starts
        rows = found.take(np.arange(len(counts)).repeat(counts))
        return [selection.ids[rows.episodes], rows.starts + ramps(counts), rows.clocks, rows.seconds]


class _Duplicates(_FindingsView):
    columns = dict.fromkeys(("id", "original"), pa.int64())

    def _found(self, episodes: np.ndarray) -> list[np.ndarray]:
        """The original may be any episode, whichever ones the query asks about."""
        selection = self._selection(self._scan.visible)
        pairs = selection.ids[duplicates(selection, self._scan.version.recorded().specs, self._scan.check_time)]
        return list(pairs[np.isin(pairs[:, 0], self._scan.ids[episodes])].T)


def findings_views(scan: Scan, query: str) -> dict[str, View]:
    """Those that a query names."""
    kinds = {"idle_ends": _IdleEnds, "gaps": _Gaps, "duplicates": _Duplicates}
    return {name: kind(scan) for name, kind in kinds.items() if mentions(query.lower(), name)}
