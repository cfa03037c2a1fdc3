"""Calls between models, the handler's side. The server's side is `app/service/calls.py`.

A worker sends a `Query`, and then `NEXT` for each further piece, or `CANCEL`. The server answers each query
and each `NEXT` with one message, so a handler that reads slowly holds back the model that it called.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import math
import pickle
import socket
import struct
import threading
from collections.abc import AsyncGenerator, Generator
from typing import Any, NamedTuple

from relight import ModelError
from relight.models import Question
from ts.context import Context
from workers.errors import ClientLeft, Unavailable
from workers.messages import Field, Reply, Request
from workers.outcome import Fault, OpenLine, Remedy

NEXT, CANCEL = "next", "cancel"
LENGTH = struct.Struct("<Q")  # It comes before each message.
DEPARTURE_CHECK_S = 0.05  # How often a waiting handler looks whether its own clients are still there.
NO_SERVER = "there is no server to ask"

Answer = concurrent.futures.Future[Reply | Fault]


class Query(NamedTuple):
    name: str
    version: str | None
    request: Request  # Its callers do not yet include the model that asks.
    streamed: bool


def framed(key: int, message: object) -> bytes:
    data = pickle.dumps((key, message))
    return LENGTH.pack(len(data)) + data


class Line:
    """One worker's connection to the server, which is made when it is first needed. Any thread may use it."""

    def __init__(self, open_line: OpenLine) -> None:
        self.keys = itertools.count()
        self._open_line = open_line
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self._waiting: dict[int, Answer] = {}
        self._closed = False

    def send(self, key: int, message: Query | str) -> Answer:
        answer = self._waiting[key] = Answer()
        try:
            with self._lock:
                if self._socket is None:
                    self._socket = self._open_line()
                    threading.Thread(
                        target=self._read, args=[self._socket], name="calls", daemon=True
                    ).start()
                self._socket.sendall(framed(key, message))
        except OSError:
            self._closed = True
        if self._closed:
            self._fail_all()
        return answer

    def cancel(self, key: int) -> None:
        self.send(key, CANCEL)
        self._waiting.pop(key, None)

    def _read(self, line: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError, struct.error), line.makefile("rb") as file:
            while True:
                (size,) = LENGTH.unpack(file.read(LENGTH.size))
                self._settle(*pickle.loads(file.read(size)))
        self._closed = True
        self._fail_all()

    def _fail_all(self) -> None:
        for key in list(self._waiting):
            self._settle(key, Fault(Remedy.NONE, NO_SERVER, status=Unavailable.status))

    def _settle(self, key: int, message: Reply | Fault) -> None:
        if answer := self._waiting.pop(key, None):
            answer.set_result(message)


class Caller:
    """What `relight.model` uses. It asks on behalf of the requests that the context holds at the time."""

    def __init__(self, line: Line, context: Context) -> None:
        self.line = line
        self._context = context

    def ask(self, question: Question) -> Generator[Any, None, None]:
        with contextlib.closing(_Call(self.line, self._context, question)) as call:
            while answer := call.request_more():
                while not concurrent.futures.wait([answer], DEPARTURE_CHECK_S).done:
                    call.check_clients()
                yield from call.values_in(answer.result())

    async def ask_async(self, question: Question) -> AsyncGenerator[Any, None]:
        with contextlib.closing(_Call(self.line, self._context, question)) as call:
            while answer := call.request_more():
                awaited = asyncio.wrap_future(answer)
                while not (await asyncio.wait([awaited], timeout=DEPARTURE_CHECK_S))[0]:
                    call.check_clients()
                for value in call.values_in(answer.result()):
                    yield value


class _Call:
    def __init__(self, line: Line, context: Context, question: Question) -> None:
        self._line, self._key, self._question = line, next(line.keys), question
        self._channel = context.cl_socket
        exchanges: Any = context.request_processor if self._channel else ()  # A load has no requests.
        self._requests: list[Request] = [exchange.request for exchange in exchanges]
        self._next: Query | str | None = self._query()

    def request_more(self) -> Answer | None:
        """None once the answer is complete."""
        if self._next is None:
            return None
        self.check_clients()
        message, self._next = self._next, NEXT
        return self._line.send(self._key, message)

    def check_clients(self) -> None:
        if self._channel and all(map(self._channel.client_left, range(len(self._requests)))):
            raise ModelError(ClientLeft.status, "Nobody waits for this answer any longer")

    def values_in(self, reply: Reply | Fault) -> list[Any]:
        from workers.handling.native import results  # Most workers never need pydantic, which it imports.

        if isinstance(reply, Fault) or not reply.more:
            self._next = None
        if isinstance(reply, Fault) or reply.status >= 400:
            text = reply.message if isinstance(reply, Fault) else reply.body[:2000].decode(errors="replace")
            raise ModelError(reply.status, f"The call to the model {self._question.name} failed: {text}")
        if self._question.streamed:
            return results.decode_piece(reply.body, reply.content_type)
        return [results.decode(reply.body, reply.content_type)]

    def close(self) -> None:
        if self._next == NEXT:
            self._line.cancel(self._key)

    def _query(self) -> Query:
        """A call from a batch takes the first request's id, and lasts while any of them is waited for."""
        name, version, body, fields, streamed = self._question
        request = Request(
            self._requests[0].id if self._requests else "",
            fields_of(body, fields),
            callers=tuple(dict.fromkeys(model for each in self._requests for model in each.callers)),
            deadline=max((each.deadline for each in self._requests), default=math.inf),
            background=bool(self._requests) and all(each.background for each in self._requests),
        )
        return Query(str(name), None if version is None else str(version), request, streamed)


def fields_of(body: Any, named: dict[str, Any]) -> list[Field]:
    """A request's fields, for the arguments of `Model.predict`."""
    from workers.handling.native import results

    if body is None or isinstance(body, dict):
        body, named = {**(body or {}), **named}, {}
    fields = []
    for name, value in [("body", body), *named.items()]:
        data, content_type = results.encode(value)
        fields.append(Field(name, data, content_type.partition(";")[0], getattr(value, "filename", "")))
    return fields
