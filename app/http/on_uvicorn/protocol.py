"""uvicorn's httptools protocol, with limits on a request's head and no lost bodies."""

import asyncio
import functools
import math
import sys
from collections.abc import Awaitable
from typing import Any, TypeVar

import httptools
import orjson
import uvicorn
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from workers.errors import ClientLeft

T = TypeVar("T")

MAX_HEAD_BYTES = 2**16  # It is checked after each read, so a head that ends within the next one passes.
MAX_PIPELINED = 1000  # Requests that wait on one connection. uvicorn would read on, and keep any number.
_LARGE_READ_BYTES = 2**16


def extend_protocol(config: uvicorn.Config, head_timeout_s: float) -> None:
    """Have one server use `HttpProtocol` for new connections, unless its user chose another parser."""
    if config.http_protocol_class is HttpToolsProtocol:
        config.http_protocol_class = functools.partial(HttpProtocol, head_timeout_s)  # type: ignore[assignment]


class HttpProtocol(HttpToolsProtocol):
    """uvicorn alone would keep headers of any size, and wait for ever while they trickle in."""

    def __init__(self, head_timeout_s: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._head_timeout_s = head_timeout_s
        self._head_bytes = 0  # This counts from the last piece of a body, so trailers are included.
        self._last_cycle, self._idle_since = self.cycle, self.loop.time()
        self._received = b""
        self._close_at = self._timer_at = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._waiting: asyncio.Task[Any] | None = None
        self._answering = self.cycle  # With pipelining, `cycle` is the last request that has arrived.

    async def unless_lost(self, work: Awaitable[T]) -> T:
        """Await `work`, or cancel it and raise ClientLeft if the connection is lost.

        The task itself is cancelled, since a cancel scope would cost a small request a twentieth of its time.
        """
        self._waiting = task = asyncio.current_task(self.loop)
        self.flow.resume_reading()  # A connection that is not read is never seen to close.
        try:
            return await work
        except asyncio.CancelledError:
            if task and self._waiting is None and not task.uncancel():
                raise ClientLeft from None
            raise
        finally:
            if self._waiting is task:
                self._waiting = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_slow()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._waiting:
            self._waiting.cancel()
            self._waiting = None
        if self.pipeline:  # uvicorn tells only the last request.
            self._answering.disconnected = True
            self._answering.message_event.set()
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._received, self._close_at = data, math.inf
        super().data_received(data)
        self._received = b""
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse_head()
        elif self.cycle is None or self.cycle.response_complete:
            self._close_if_slow()
        elif len(data) > _LARGE_READ_BYTES and self.cycle.more_body:
            # Tiny chunks are slow to parse, and uvloop would read on in this turn. `receive` resumes it.
            self.flow.pause_reading()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.pipeline:
            self._answering = self.cycle
        elif len(self.pipeline) > MAX_PIPELINED:
            raise OverflowError  # That stops the parser, and uvicorn then calls `send_400_response`.
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        if len(self.pipeline) > MAX_PIPELINED:
            msg = f"At most {MAX_PIPELINED} pipelined requests may wait on one connection."
        super().send_400_response(msg)

    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            self._answering = self.pipeline[-1][0] if self.pipeline else self.cycle
            super().on_response_complete()
            return
        self.server_state.total_requests += 1
        self.flow.resume_reading()
        self._close_if_silent_until(self.loop.time() + self.timeout_keep_alive)

    def _should_upgrade(self) -> bool:
        return any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        """Decline any other upgrade, and parse the request again without the offer.

        Java's HttpClient and `curl --http2` offer `Upgrade: h2c`, and httptools then skips the body.
        """
        stop = sys.exception()
        if super()._should_upgrade() or not isinstance(stop, httptools.HttpParserUpgrade):
            super().handle_websocket_upgrade()
            return
        head = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.scope["http_version"].encode())]
        head += [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._head_bytes = 0
        self.data_received(b"\r\n".join([*head, b"", self._received[stop.args[0] :]]))

    def _close_if_slow(self) -> None:
        """Limit the wait for a head, or for the rest of a body that was answered unread."""
        if self._last_cycle is not self.cycle:
            self._last_cycle, self._idle_since = self.cycle, self.loop.time()
        if (limit := self._idle_since + self._head_timeout_s) <= self.loop.time():
            self.transport.close()
        elif self in self.connections:  # Otherwise it has become a WebSocket, which may idle.
            self._close_if_silent_until(limit)

    def _close_if_silent_until(self, limit: float) -> None:
        """uvicorn makes and cancels a timer for each request. This one is left to run, and then set again."""
        self._close_at = limit
        if limit < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self.loop.call_at(limit, self._on_timer), limit

    def _on_timer(self) -> None:
        is_due, self._timer_at = self._close_at <= self._timer_at, math.inf
        if is_due:
            self.timeout_keep_alive_handler()
        else:
            self._close_if_silent_until(self._close_at)

    def _refuse_head(self) -> None:
        if not self.transport.is_closing() and (self.cycle is None or self.cycle.response_complete):
            message = f"The request line and headers are larger than the limit of {MAX_HEAD_BYTES} bytes"
            kind = "RequestHeaderFieldsTooLargeException"
            body = orjson.dumps({"code": 431, "type": kind, "message": message})
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[431] + head % len(body) + body)
        self.transport.close()
