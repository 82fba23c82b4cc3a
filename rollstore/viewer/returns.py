"""The chart above the table."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

POINTS = 400


def curve(column: Callable[[str], pa.Array]) -> dict[str, Any]:
    """The episodes' finite returns, or their lengths if there are none."""
    for name in ("total_reward", "length"):
        values = column(name).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if (is_finite := np.isfinite(values)).any():
            break
    points = stretches(column("id").to_numpy()[is_finite], values[is_finite])
    return {"drawn": name, "points": points, "episodes": int(is_finite.sum()), "leftOut": int((~is_finite).sum())}


def stretches(ids: np.ndarray, values: np.ndarray) -> list[dict[str, Any]]:
    """Of each stretch of consecutive episodes the mean, and the extremes with the episodes that have them."""
    if not len(ids):
        return []
    count, points = min(len(ids), POINTS), []
    for own, some in zip(np.array_split(ids, count), np.array_split(values, count), strict=True):
        low, high = some.argmin(), some.argmax()
        extremes = {"low": {"id": own[low], "value": some[low]}, "high": {"id": own[high], "value": some[high]}}
        points.append({"first": own[0], "last": own[-1], "mean": (some / len(some)).sum(), **extremes})
    return points
