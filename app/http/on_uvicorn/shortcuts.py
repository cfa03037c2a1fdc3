"""Savings on every small request that ASGI has no way to ask for.

Each says whether it applied. It does not on another host, with h11, or behind a middleware that wraps
`receive` or `send`, and the caller then goes the ordinary way.
"""

from typing import Any

from starlette.types import Receive, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from app.http.on_uvicorn.protocol import HttpProtocol
from workers.messages import Headers


def take_whole_body(receive: Receive) -> bytes | None:
    """The body, if all of it has arrived. Reading it then needs no timer."""
    cycle: Any = getattr(receive, "__self__", None)
    if not isinstance(cycle, RequestResponseCycle) or cycle.more_body or cycle.disconnected:
        return None
    body, cycle.body = bytes(cycle.body), bytearray()
    cycle.waiting_for_100_continue = False
    cycle.message_event.clear()
    cycle.flow.resume_reading()  # A large body pauses it.
    return body


def connection_of(receive: Receive) -> HttpProtocol | None:
    """The request's connection, which notices its own loss with no task waiting on `receive`."""
    cycle: Any = getattr(receive, "__self__", None)
    protocol = isinstance(cycle, RequestResponseCycle) and getattr(cycle.on_response, "__self__", None)
    return protocol if isinstance(protocol, HttpProtocol) and not cycle.disconnected else None


def ready_for_whole(send: Send) -> RequestResponseCycle | None:
    """What to give `write_whole`, if the response needs none of the care that `send` would take."""
    cycle: Any = getattr(send, "__self__", None)
    if not isinstance(cycle, RequestResponseCycle) or not cycle.keep_alive or cycle.access_log:
        return None
    needs_care = cycle.disconnected or cycle.flow.write_paused or cycle.scope["method"] == "HEAD"
    return None if needs_care else cycle


def write_whole(cycle: RequestResponseCycle, status: int, headers: Headers, body: bytes) -> None:
    """Send a response in one write. Its headers give its length, and are not checked again."""
    head = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
    cycle.transport.write(b"".join((STATUS_LINE[status], head, b"\r\n\r\n", body)))
    cycle.response_started = cycle.response_complete = True
    cycle.message_event.set()
    cycle.on_response()
