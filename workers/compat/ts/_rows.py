"""Where a handler's row holds the request's input."""

from typing import Any

PAYLOAD_NAMES = ("data", "body")  # The fields that stand for a whole request.


def payload(row: Any, default: Any = None) -> Any:
    """The input named `data` unless it is empty, else the body. Under an envelope a row may be the value."""
    if not isinstance(row, dict):
        return row
    return row.get("data") or row.get("body", row.get("data", default))
