"""A request's headers as a handler reads them, and the checks on a reply that a handler has shaped."""

import re
from collections.abc import Iterable
from typing import Any

from workers.messages import Headers, Reply

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
FRAMING = {"content-length", "transfer-encoding", "connection"}  # These are the server's to set.


class RequestHeaders(dict[str, Any]):
    """Keys read as they are usually spelt, such as Content-Type, and are found in any case."""

    def __missing__(self, key: str) -> Any:
        if isinstance(key, str):
            for name, value in self.items():
                if name.lower() == key.lower():
                    return value
        raise KeyError(key)

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


def combined(headers: Headers) -> dict[str, str]:
    """By lower-case name. The values of a repeated header are joined, as RFC 9110 section 5.3 has it."""
    values: dict[str, list[str]] = {}
    for name, value in headers:
        values.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
    return {name: ("; " if name == "cookie" else ", ").join(each) for name, each in values.items()}


def is_valid(name: str, value: str) -> bool:
    return bool(_HEADER_NAME.fullmatch(name)) and not _CONTROL.search(value)


def checked(reply: Reply, headers: Iterable[tuple[Any, Any]], max_size: int) -> Reply:
    """Add the handler's headers to the reply. Raises if its size, its status or a header cannot be sent."""
    if len(reply.body) > max_size:
        raise OverflowError(f"the reply is {len(reply.body)} bytes, and max_response_size is {max_size}")
    if not 200 <= reply.status <= 599:
        raise ValueError(f"{reply.status} is not an HTTP status that a reply can have")
    for name, value in headers:
        name, value = str(name).lower(), str(value).strip()
        if not is_valid(name, value):
            raise ValueError(f"the response header {name!r} holds characters that HTTP does not allow")
        if name == "content-type":
            reply.content_type = value
        elif name not in FRAMING:
            reply.headers.append((name.encode(), value.encode()))
    return reply
