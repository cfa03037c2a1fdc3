"""Savings on every small request that ASGI has no way to ask for.

Each says whether it applied. It does not on another host, with h11, or behind a middleware that wraps
`receive` or `send`, and the caller then goes the ordinary way.
"""

import asyncio
import functools
import weakref
from typing import Any

from starlette.types import Receive, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from workers.job import Job

MAX_JOINED_BYTES = 2**16  # Past it, copying the body costs more than a second write.

_CYCLE: Any = RequestResponseCycle  # Untyped, since we add to it.


def body_has_arrived(receive: Receive) -> bool:
    """Whether reading the body cannot block, and so needs no timer."""
    cycle: Any = getattr(receive, "__self__", None)
    return isinstance(cycle, _CYCLE) and not cycle.more_body


def abandon_on_disconnect(receive: Receive, job: Job) -> bool:
    """For a request whose body has been read. It saves waiting on `receive`, and cancelling that wait."""
    cycle: Any = getattr(receive, "__self__", None)
    if not isinstance(cycle, _CYCLE) or cycle.disconnected:
        return False
    _report_disconnects()
    cycle.job = weakref.ref(job)  # The cycle lasts until the next request, and the job's body should not.
    cycle.flow.resume_reading()  # A large body pauses it.
    return True


def write_in_one(send: Send, header_lines: bytes) -> bool:
    """Have the response's head, with these lines added unchecked, leave in one write with its whole body."""
    cycle: Any = getattr(send, "__self__", None)
    if not isinstance(cycle, _CYCLE) or cycle.scope["method"] == "HEAD":
        return False
    cycle.transport = _Joiner(cycle.transport, header_lines)
    return True


@functools.cache
def _report_disconnects() -> None:
    protocol: Any = HttpToolsProtocol
    lose = protocol.connection_lost

    def connection_lost(self: Any, error: Exception | None) -> None:
        if hasattr(self.cycle, "job") and (job := self.cycle.job()):
            job.abandon()
        lose(self, error)

    protocol.connection_lost = connection_lost


class _Joiner:
    """Stands in for the transport during one response: a head, and a body that is not empty."""

    __slots__ = ("_head", "_lines", "_transport")

    def __init__(self, transport: asyncio.Transport, lines: bytes) -> None:
        self._transport = transport
        self._lines = lines
        self._head = b""

    def write(self, data: bytes) -> None:
        if not self._head:
            self._head, _, data = data.partition(b"\r\n\r\n")
        if data:
            self._transport.write(b"".join((self._head, b"\r\n", self._lines, b"\r\n", data)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
