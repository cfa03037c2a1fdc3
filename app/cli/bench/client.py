"""A bare HTTP client, which leaves the cores to the server."""

import asyncio

import httptools

from workers.errors import ServingError

MAX_QUOTED_BYTES = 500  # Of an error's body.


class HttpClient:
    """Sends the same request each time that it is called, on one connection."""

    def __init__(self, port: int, request: bytes) -> None:
        self._port, self._request = port, request
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._complete, self._start_of_body = False, b""

    async def __call__(self) -> None:
        self._complete, self._start_of_body = False, b""
        parser = httptools.HttpResponseParser(self)
        try:
            if self._streams is None:
                self._streams = await asyncio.open_connection("127.0.0.1", self._port)
            reader, writer = self._streams
            writer.write(self._request)
            while not self._complete:
                if not (data := await reader.read(2**16)):
                    raise ConnectionError("the server closed it before the reply's end")
                parser.feed_data(data)
        except (OSError, httptools.HttpParserError) as error:
            raise ServingError(f"A connection failed: {error}") from None
        if (status := parser.get_status_code()) >= 400:
            text = " ".join(self._start_of_body.decode(errors="replace").split())
            raise ServingError(f"It answered {status}: {text}")

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()

    # httptools calls these as it parses.

    def on_body(self, body: bytes) -> None:
        self._start_of_body = self._start_of_body or body[:MAX_QUOTED_BYTES]

    def on_message_complete(self) -> None:
        self._complete = True
