"""Clients that each send one request after another. They are bare, to leave the cores to the server."""

import asyncio
import time
from dataclasses import dataclass, field

import httptools

MAX_QUOTED_BYTES = 500  # Of an error's body.


@dataclass
class Load:
    elapsed_s: float = 0.0
    latencies_s: list[float] = field(default_factory=list)  # To the end of each reply, shortest first.
    error: str = ""  # The first, which ends the load.

    def percentile_ms(self, share: float) -> float:
        return 1000 * self.latencies_s[min(int(share * len(self.latencies_s)), len(self.latencies_s) - 1)]


class _Reply:
    """httptools calls these as it parses."""

    def __init__(self) -> None:
        self.complete, self.start = False, b""

    def on_body(self, body: bytes) -> None:
        self.start = self.start or body[:MAX_QUOTED_BYTES]

    def on_message_complete(self) -> None:
        self.complete = True


async def send_load(port: int, request: bytes, clients: int, seconds: float, limit_s: float) -> Load:
    """Each client sends at least once. `limit_s` is how long the last replies may take."""
    load, started = Load(), time.perf_counter()

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            while not load.error:
                sent, reply = time.perf_counter(), _Reply()
                parser = httptools.HttpResponseParser(reply)
                writer.write(request)
                while not reply.complete:
                    if not (data := await reader.read(2**16)):
                        raise ConnectionError("the server closed it before the reply's end")
                    parser.feed_data(data)
                if (status := parser.get_status_code()) >= 400:
                    text = " ".join(reply.start.decode(errors="replace").split())
                    load.error = load.error or f"It answered {status}: {text}"
                load.latencies_s.append((now := time.perf_counter()) - sent)
                if now - started >= seconds:
                    break
        finally:
            writer.close()

    try:
        async with asyncio.timeout(seconds + limit_s), asyncio.TaskGroup() as tasks:
            for _ in range(clients):
                tasks.create_task(client())
    except* TimeoutError:
        load.error = load.error or f"A reply had not ended after {limit_s:g} s"
    except* (OSError, httptools.HttpParserError) as errors:
        load.error = load.error or f"A connection failed: {errors.exceptions[0]}"
    load.elapsed_s = time.perf_counter() - started
    load.latencies_s.sort()
    return load
