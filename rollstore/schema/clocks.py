"""Which columns tell the time of an axis, and how often a clock ticks."""

from collections.abc import Iterable, Mapping

import numpy as np

from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, OBSERVATION, RAW, STEP, Spec

OTHER_ZERO = 3600  # seconds. Clocks further apart than this count from different zeros, whatever the tolerance.
_BURST = 20  # A gap this many times shorter than the long ones lies within a burst.


def holds_seconds(spec: Spec) -> bool:
    is_plain = spec.codec == RAW and spec.axis != EPISODE and not spec.ragged
    return is_plain and spec.dtype in ("float32", "float64") and spec.shape in ((), (1,))


def may_be_clock(spec: Spec) -> bool:
    return holds_seconds(spec) and (spec.is_clock or (spec.name == "timestamp" and spec.is_timed))


def check_one_each(specs: Iterable[Spec]) -> None:
    clocks: dict[str, str] = {}
    for spec in specs:
        if spec.is_clock and (other := clocks.setdefault(spec.axis, spec.name)) != spec.name:
            raise InputError(
                f"the {spec.axis} axis has the clock {other!r}, so {spec.name!r} cannot be one too; "
                "leave out clock=True, or give it and its fields another axis"
            )


def clocks_of(axis: str, specs: Mapping[str, Spec]) -> list[str]:
    """An episode goes by the first of these that it has. Steps and observations stand in for each other."""
    usable = {name: spec for name, spec in specs.items() if may_be_clock(spec)}
    declared = {spec.axis: name for name, spec in usable.items() if spec.is_clock}
    found = [declared.get(axis)]
    if axis in (STEP, OBSERVATION):
        usual = "timestamp" if "timestamp" in usable and usable["timestamp"].is_timed else None
        found += [declared.get(STEP), usual, declared.get(OBSERVATION)]
    return list(dict.fromkeys(filter(None, found)))


def period_of(gaps: np.ndarray) -> float:
    """The median gap, without those inside bursts. The few longest gaps may be pauses, so they set no scale."""
    gaps.sort()
    long = gaps[max(len(gaps) - 4 - len(gaps) // 50, 0)]
    first = int(gaps.searchsorted(long / _BURST))
    return float(gaps[(first + len(gaps) - 1) // 2])
