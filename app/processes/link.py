"""Messages between two server processes.

All that one pass of the event loop sends is pickled into one frame. Both ends run only our own code.
"""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable
from typing import Any, cast

from workers import wire
from workers.errors import ProcessLost, ServingError, unexpected

log = logging.getLogger("relight")


class PeerLink(asyncio.Protocol):
    """A message is a name and arguments, for the other side's handler of that name. Event loop only."""

    def __init__(self, index: int, on_close: Callable[[], None]) -> None:
        self.index = index  # Of the process at the other end.
        self.handlers: dict[str, Callable[..., Any]] = {
            "ask": self._on_ask,
            "answer": self._on_answer,
            "never mind": self._on_never_mind,
        }
        self.closed = False
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._outgoing: list[tuple[Any, ...]] = []
        self._incoming = bytearray()
        self._keys = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}

    def send(self, *message: Any) -> None:
        if not self._outgoing:
            self._loop.call_soon(self.flush)
        self._outgoing.append(message)

    async def ask(self, name: str, *args: Any) -> Any:
        """Return what the async handler returns, or raise its ServingError. Cancelling reaches it too."""
        if self.closed:
            raise ProcessLost
        key = next(self._keys)
        self._asked[key] = self._loop.create_future()
        self.send("ask", key, name, args)
        try:
            return await self._asked[key]
        finally:
            if self._asked.pop(key).cancelled():
                self.send("never mind", key)

    def flush(self) -> None:
        if self._transport is None:
            return
        messages, self._outgoing = self._outgoing, []
        if messages and not self._transport.is_closing():
            self._transport.write(wire.frame(pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)))

    def close(self) -> None:
        self.flush()
        if self._transport is not None:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.flush()

    def data_received(self, data: bytes) -> None:
        handlers = self.handlers
        self._incoming += data
        for payload in wire.take_payloads(self._incoming):
            for message in pickle.loads(payload):
                try:
                    handlers[message[0]](*message[1:])
                except Exception:  # Raising would close the link, and nothing would open it again.
                    log.exception("Failed on the message %r from server process %d", message[0], self.index)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        for answer in self._asked.values():
            if not answer.done():
                answer.set_exception(ProcessLost())
        for task in self._answering.values():
            task.cancel()
        self._on_close()

    def _on_ask(self, key: int, name: str, args: tuple[Any, ...]) -> None:
        self._answering[key] = task = self._loop.create_task(self._answer(key, self.handlers[name](*args)))
        task.add_done_callback(lambda _: self._answering.pop(key))

    async def _answer(self, key: int, answering: Awaitable[object]) -> None:
        try:
            self.send("answer", key, await answering, None)
        except ServingError as error:
            self.send("answer", key, None, wire.pack_error(error))
        except Exception as error:
            log.exception("Failed to answer for server process %d", self.index)
            self.send("answer", key, None, wire.pack_error(unexpected(error)))

    def _on_answer(self, key: int, value: object, error: wire.Packed | None) -> None:
        if (answer := self._asked.get(key)) and not answer.done():
            answer.set_exception(wire.unpack_error(error)) if error else answer.set_result(value)

    def _on_never_mind(self, key: int) -> None:
        if task := self._answering.get(key):
            task.cancel()
