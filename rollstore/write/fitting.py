"""Choosing the dtype in which a column takes new numbers, so that their order never decides whether it does."""

import dataclasses
import warnings
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from rollstore.schema.clocks import may_be_clock
from rollstore.schema.errors import InputError
from rollstore.schema.field import Spec, is_float
from rollstore.schema.values import cast, wider_dtypes
from rollstore.storage import widening
from rollstore.storage.database import Database

_MOST_BLUR = 1e-4  # seconds


class Fitting:
    """It only proposes a wider column. The store is changed once an episode that needs it is accepted."""

    def __init__(self, database: Database, flush: Callable[[], None]) -> None:
        """flush: commits the episodes that were accepted before, whose values must fit a wider column too."""
        self._database, self._flush = database, flush
        self.preferred: dict[str, np.dtype] = {}  # The dtypes of an environment's spaces.
        self.rounded: set[str] = set()  # The columns that have had their warning.
        self.proposed: set[Spec] = set()
        self._refused: set[Spec] = set()

    def fit(
        self, spec: Spec, array: np.ndarray, is_plain: bool, is_stored: bool, may_round: bool
    ) -> tuple[Spec, np.ndarray]:
        """The values, and their column: `spec` if it holds them exactly or is meant to round them, or a wider one."""
        have, given, name = spec.numpy, array.dtype, spec.name
        is_free = not is_stored and name not in self.preferred  # Nothing but its first values chose its dtype.
        is_narrowing = is_float(have) and given == np.float64 and (is_plain or have == np.float32)
        may_round = may_round and is_narrowing and not is_free and self.preferred.get(name, have) != np.float64
        may_round = may_round and not _blurs_times(spec, array)
        try:
            if is_free and is_float(given) and not is_float(have):
                raise InputError(f"expected dtype {have.name}, got {given.name}")
            return spec, cast(array, may_round and name in self.rounded, have)
        except InputError as error:
            refusal = error
        if may_round:
            with suppress(InputError):  # A value that would become infinite needs the wider column.
                rounded = cast(array, True, have)
                self._warn_of_rounding(spec)
                return spec, rounded
        for dtype in wider_dtypes(have, given):
            wider = dataclasses.replace(spec, dtype=dtype.name)
            try:
                values = cast(array, False, dtype)
            except InputError:
                continue
            if not is_stored or self._holds_stored(wider):
                self.proposed.add(wider)
                return wider, values
        raise InputError(f"{refusal}, and no other dtype holds both that and the column's other values")

    def _warn_of_rounding(self, spec: Spec) -> None:
        self.rounded.add(spec.name)
        warnings.warn(
            f"{spec.label} is stored as {spec.dtype}, so float64 values are rounded. To keep them exact, "
            "declare Field(dtype='float64') before the column is made",
            stacklevel=2,
        )

    def _holds_stored(self, wider: Spec) -> bool:
        if wider not in self.proposed and wider not in self._refused:
            self._flush()
            if not widening.can_hold(self._database, wider):
                self._refused.add(wider)
        return wider not in self._refused

    def widen(self, old: Spec, new: Spec) -> bool:
        """False if another writer has changed the column first."""
        self._flush()
        return widening.widen(self._database, old, new)


def _blurs_times(spec: Spec, times: np.ndarray) -> bool:
    """As float32, seconds since 1970 are two minutes apart."""
    with np.errstate(all="ignore"):
        return may_be_clock(spec) and bool((np.abs(times.astype(spec.numpy) - times) > _MOST_BLUR).any())
