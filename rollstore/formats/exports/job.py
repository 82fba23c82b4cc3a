"""What every exporter shares."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.formats.tally import Tally
from rollstore.read.frames import FrameColumn
from rollstore.read.selection import Selection
from rollstore.schema.field import Spec
from rollstore.schema.values import widened

_BOOKKEEPING = ("id", "length", "created_at", "source_key", "source")


@dataclass
class Job:
    snapshot: Selection
    out: Path
    tally: Tally
    fps: float | None

    @property
    def specs(self) -> dict[str, Spec]:
        """The columns that some selected episode has."""
        return {name: column.spec for name, column in self.snapshot.columns.items()}

    def positions(self, order: Iterable[int] | None = None) -> Iterator[int]:
        for position in range(len(self.snapshot)) if order is None else order:
            yield position
            self.tally.episodes += 1
            self.tally.steps += int(self.snapshot.lengths[position])
            self.tally.report(self.tally.episodes, len(self.snapshot))

    def note(self, text: str, count: int) -> None:
        if count:
            self.tally.notes[text] += int(count)

    def leave_out(self, written: Collection[str]) -> None:
        """Note each column that holds something and is not written."""
        for name, column in self.snapshot.columns.items():
            if name not in written and name not in _BOOKKEEPING:
                held = self.snapshot.scalars(name) if name in ("terminated", "truncated") else column.counts >= 0
                self.note(f"episode has {name!r}, which this format cannot hold", held.sum())

    def value(self, name: str, position: int) -> Any:
        return self.snapshot.value(name, position)

    def frames(self, name: str) -> FrameColumn:
        column = self.snapshot.column(name)
        assert isinstance(column, FrameColumn)
        return column


def nested(values: np.ndarray, fixed: bool) -> pa.Array:
    """`[n, *shape]` as n values, with a level of lists for each further dimension."""
    array = pa.array(widened(values).reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
        array = array if fixed else array.cast(pa.list_(array.type.value_type))
    return array
