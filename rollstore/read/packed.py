"""Attributes that a selection of very many episodes keeps compressed, since most training never reads them."""

from functools import cached_property
from typing import Any

import numpy as np
import zstandard

from rollstore.read.columns import Column, ScalarColumn, compact_mask
from rollstore.schema.field import BUILTIN, ID, Spec


class PackedColumn(ScalarColumn):
    """An attribute that stays compressed until its `values` are asked for."""

    def __init__(self, spec: Spec, packed: bytes, present: np.ndarray) -> None:
        self.spec, self._packed, self.present = spec, packed, compact_mask(present)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedColumn, (self.spec, self._packed, self.present)

    @cached_property
    def values(self) -> np.ndarray:  # type: ignore[override]
        values = self.peek()
        values.flags.writeable = False
        return values

    def peek(self) -> np.ndarray:
        differences = np.frombuffer(zstandard.decompress(self._packed), np.int64)
        return differences.cumsum().view(self.spec.numpy)


def packed(column: Column) -> Column:
    """The column, compressed if it is one of the store's own attributes. Every batch reads the ids and flags."""
    spec = column.spec
    if not isinstance(column, ScalarColumn) or spec.name not in BUILTIN or spec == ID or spec.itemsize != 8:
        return column
    differences = np.diff(column.values.view(np.int64), prepend=0)  # They wrap around, so floats keep every bit.
    return PackedColumn(spec, zstandard.compress(differences.data, 1), column.present)
