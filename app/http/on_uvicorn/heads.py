"""Limits on what comes before and around a request's body. With httptools, uvicorn has none.

It would keep headers of any size in memory, and a connection open for ever while they trickle in. Under
`uvicorn app.main:app` we cannot choose another parser, so we mend this one.
"""

import functools
from typing import Any

import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

MAX_HEAD_BYTES = 2**16  # Checked after each read, so a head that ends within the next one still passes.

_protocol: Any = HttpToolsProtocol


def limit_heads(timeout_s: float) -> None:
    _protocol.head_timeout_s = timeout_s
    _mend()


@functools.cache
def _mend() -> None:
    connect, receive = _protocol.connection_made, _protocol.data_received
    take_body, complete = _protocol.on_body, _protocol.on_message_complete

    def connection_made(self: Any, transport: Any) -> None:
        connect(self, transport)
        self.head_bytes = 0  # Read since the last piece of a body, so trailers count too.
        self.waiting_since = (None, self.loop.time())  # The last request, and when the wait after it began.
        _close_if_slow(self)

    def data_received(self: Any, data: bytes) -> None:
        self.head_bytes += len(data)
        receive(self, data)
        if self.head_bytes > MAX_HEAD_BYTES:
            _refuse(self)
        elif self.cycle is None or self.cycle.response_complete:
            _close_if_slow(self)

    def on_body(self: Any, body: bytes) -> None:
        self.head_bytes = 0
        take_body(self, body)

    def on_message_complete(self: Any) -> None:
        self.head_bytes = 0
        complete(self)

    for method in connection_made, data_received, on_body, on_message_complete:
        setattr(_protocol, method.__name__, method)


def _close_if_slow(connection: Any) -> None:
    """No request is being served: this is a head, or the rest of a body that was answered unread."""
    if connection.waiting_since[0] is not connection.cycle:
        connection.waiting_since = (connection.cycle, connection.loop.time())
    left_s = connection.waiting_since[1] + connection.head_timeout_s - connection.loop.time()
    # In the place of uvicorn's idle timer, which it cancels on every read.
    connection._unset_keepalive_if_required()
    if left_s > 0:
        close = connection.timeout_keep_alive_handler
        connection.timeout_keep_alive_task = connection.loop.call_later(left_s, close)
    else:
        connection.transport.close()


def _refuse(connection: Any) -> None:
    if connection.transport.is_closing():
        return
    if connection.cycle is None or connection.cycle.response_complete:
        message = f"The request line and headers are larger than the limit of {MAX_HEAD_BYTES} bytes"
        body = orjson.dumps({"code": 431, "type": "RequestHeaderFieldsTooLargeException", "message": message})
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(
            body
        )
        connection.transport.write(STATUS_LINE[431] + head + body)
    connection.transport.close()
