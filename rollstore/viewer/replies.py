"""What every route answers with."""

import json
from typing import Any

from fastapi import Response

HEADERS = {
    # Scripts and styles come only from these routes.
    "content-security-policy": "default-src 'self'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


def json_reply(value: Any, status: int = 200) -> Response:
    """NaN and infinity, which strict JSON lacks, become the strings that JavaScript reads back."""
    strict = json.loads(json.dumps(value, default=_plain), parse_constant=str)
    return Response(json.dumps(strict), status, HEADERS, "application/json")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
