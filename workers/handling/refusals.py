"""The errors with which a handler answers on purpose: our `HTTPError`, and Starlette's `HTTPException`."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from relight import HTTPError
from workers.errors import BadRequest
from workers.failures import clip
from workers.handling.headers import is_valid
from workers.messages import Headers
from workers.outcome import Fault, Remedy

_OURS = {"content-length", "content-type", "transfer-encoding", "connection"}  # They describe our own body.


def refusal_of(error: Any, remedy: Remedy = Remedy.NONE) -> Fault | None:
    """The answer that an error stands for, or None if it is a failure."""
    if isinstance(error, HTTPError):
        return Fault(remedy, clip(error.message), status=error.status, headers=_headers(error.headers))
    # A handler that raises one has imported it.
    theirs: Any = getattr(sys.modules.get("starlette.exceptions"), "HTTPException", ())
    if isinstance(error, theirs) and error.status_code in range(300, 600) and error.status_code != 304:
        detail = error.detail if isinstance(error.detail, str) else json.dumps(error.detail, default=str)
        return Fault(remedy, clip(detail), status=int(error.status_code), headers=_headers(error.headers))
    return None


def refusal_by(error: BadRequest) -> Fault:
    """For a request that relight itself cannot read."""
    return Fault(Remedy.NONE, clip(error.message), status=error.status)


def first_refusal(results: Iterable[Any]) -> Fault | None:
    """A request with several items fails as a whole if one of them has failed."""
    failed = (each for each in results if isinstance(each, Exception | Fault))
    return next(
        filter(None, (each if isinstance(each, Fault) else refusal_of(each) for each in failed)), None
    )


def _headers(given: Mapping[str, Any] | None) -> Headers:
    """A header that HTTP does not allow is left out, since the status matters more to the client."""
    pairs = [(str(name).lower(), str(value).strip()) for name, value in (given or {}).items()]
    return [
        (name.encode(), value.encode(errors="replace"))
        for name, value in pairs
        if name not in _OURS and is_valid(name, value)
    ]
