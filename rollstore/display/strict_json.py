"""Stored values for readers of JSON other than Python."""

import decimal
import json
import math
from typing import Any


def strict(value: Any) -> Any:
    """A value that strict JSON can hold. NaN and infinity become the strings that JavaScript and Python read back."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, dict):
        return {str(key): strict(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [strict(part) for part in value]
    if hasattr(value, "tolist"):
        return strict(value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)
