"""One HTTP exchange with an engine. httpx would cost several times as much for each streamed token.

Each request has a connection of its own. Closing that cancels the request, and none is ever sent again.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import httptools

from workers.handling.engine.process import EngineProcess
from workers.messages import Headers

MAX_HEAD_BYTES = 2**16
_READ_BYTES = 2**18


class Response:
    """Its methods raise ConnectionError if the engine breaks off, or does not speak HTTP."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.ended = False
        self._reader = reader
        self._parser = httptools.HttpResponseParser(self)
        self._parts: list[bytes] = []

    @property
    def ends_by_closing(self) -> bool:
        """Whether only the end of the connection marks the end of its body, as a crash would too."""
        return not self.headers.keys() & {b"content-length", b"transfer-encoding"}

    async def read_head(self) -> None:
        size = 0
        while not self.status:
            if size > MAX_HEAD_BYTES:
                raise ConnectionError(f"its headers are longer than {MAX_HEAD_BYTES} bytes")
            size += await self._receive()

    async def read(self) -> bytes:
        """As much of the body as has come. It is empty only at the end."""
        while not (self._parts or self.ended):
            await self._receive()
        parts, self._parts = self._parts, []
        return b"".join(parts)

    async def _receive(self) -> int:
        if data := await self._reader.read(_READ_BYTES):
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                raise ConnectionError(f"its reply is not valid HTTP: {error}") from None
        elif self.status and self.ends_by_closing:
            self.ended = True
        else:
            raise ConnectionError("it closed the connection before the end of its reply")
        return len(data)

    # The parser calls these. A status below 200 only announces the real reply.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_body(self, body: bytes) -> None:
        self._parts.append(body)

    def on_message_complete(self) -> None:
        self.ended = bool(self.status)


class Client:
    def __init__(self, engine: EngineProcess, key: str) -> None:
        self._engine = engine
        self._headers = [(b"host", b"localhost"), (b"connection", b"close")]
        self._headers += [(b"authorization", f"Bearer {key}".encode())] if key else []

    @contextlib.asynccontextmanager
    async def ask(self, route: str, body: bytes | None, headers: Headers) -> AsyncIterator[Response]:
        """POST the JSON, or GET if there is none. Raises OSError."""
        headers = [*self._headers, *headers]
        if body is not None:
            headers += (b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))
        start = f"{'GET' if body is None else 'POST'} /{route} HTTP/1.1".encode()
        reader, writer = await self._engine.connect()
        try:
            writer.write(b"\r\n".join([start, *map(b": ".join, headers), b"", body or b""]))
            await (response := Response(reader)).read_head()
            yield response
        finally:
            writer.transport.abort()
