"""Calls between models, the handler's side. The server's side is `app/service/calls.py`.

The server answers each JOB and each READ with one message, so a handler that reads slowly holds back the
model that it called. The server also ends a call that has run out of time, or that nobody waits for.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any

from relight import ModelError
from relight.models import Question
from workers import wire
from workers.errors import ServingError, Unavailable
from workers.failures import Failure
from workers.messages import Field, Reply, Request
from workers.outcome import Fault, Remedy

NO_SERVER = "there is no server to ask"

Answer = Future[Reply | ServingError]


def disconnected() -> Fault:
    """What ends a worker that can call no other model any longer."""
    message = "its connection to the server broke"
    failure = Failure(kind="death", type="Disconnected", message=message)
    return Fault(Remedy.REPLACE, f"Worker died: {message}", failure)


class ServerConnection:
    """One worker's way to the server. Any thread may use it, and each fork gets a socket of its own.

    `connect` returns a new socket to the server. `on_break` is to have the worker rebuilt.
    """

    def __init__(self, connect: Callable[[], socket.socket], on_break: Callable[[], None]) -> None:
        self.numbers = itertools.count()
        self._connect, self._on_break = connect, on_break
        self._lock = threading.Lock()
        self._link: wire.Link | None = None  # It is opened for the first call.
        self._waiting: dict[int, Answer] = {}
        self._has_server = False  # One that hangs up without ever answering takes no calls.
        self._pid = os.getpid()
        self._forks: dict[int, ServerConnection] = {}

    def for_this_process(self) -> "ServerConnection":
        if (pid := os.getpid()) == self._pid:
            return self
        return self._forks.setdefault(pid, ServerConnection(self._connect, self._on_break))

    def ask(self, kind: str, number: int, *content: Any) -> Answer:
        answer = Answer()
        answer.set_running_or_notify_cancel()  # So that cancelling its waiter does not cancel it.
        with self._lock:
            try:
                link = self._link = self._link or self._open()
            except OSError:
                self._on_break()
                answer.set_result(Unavailable(NO_SERVER))
                return answer
            self._waiting[number] = answer
        self._send(link, kind, number, *content)
        return answer

    def cancel(self, number: int) -> None:
        self._waiting.pop(number, None)
        if link := self._link:
            self._send(link, wire.CANCEL, number)

    def close(self) -> None:
        self._on_break = lambda: None
        if link := self._link:
            link.hang_up()

    def _open(self) -> wire.Link:
        link = wire.Link(self._connect())
        threading.Thread(target=self._read, args=[link], name="calls", daemon=True).start()
        return link

    def _send(self, link: wire.Link, *message: Any) -> None:
        try:
            link.send(*message)
        except OSError:
            self._lose(link)

    def _read(self, link: wire.Link) -> None:
        with contextlib.suppress(OSError, EOFError), contextlib.closing(link):
            try:
                while True:
                    kind, number, content = link.receive()
                    self._has_server = True
                    if answer := self._waiting.pop(number, None):
                        unpack = wire.unpack_result if kind == wire.REPLY else wire.unpack_error
                        answer.set_result(unpack(content))
            finally:
                self._lose(link)

    def _lose(self, link: wire.Link) -> None:
        with self._lock:
            if self._link is not link:
                return
            if self._has_server:
                self._on_break()
            link.hang_up()
            self._link = None
            with contextlib.suppress(KeyError):
                while True:
                    self._waiting.popitem()[1].set_result(Unavailable(NO_SERVER))


class Caller:
    """What `relight.model` uses. It calls on behalf of `requests`, of which a load has none."""

    def __init__(self, connection: ServerConnection) -> None:
        self.connection = connection
        self.requests: Sequence[Request] = ()

    def ask(self, question: Question) -> Generator[Any, None, None]:
        blocks_loop = asyncio._get_running_loop() is not None
        with contextlib.closing(_Call(self, question, blocks_loop)) as call:
            while answer := call.request_more():
                yield from call.values_in(answer.result())

    async def ask_async(self, question: Question) -> AsyncGenerator[Any, None]:
        with contextlib.closing(_Call(self, question, False)) as call:
            while answer := call.request_more():
                for value in call.values_in(await asyncio.wrap_future(answer)):
                    yield value


class _Call:
    def __init__(self, caller: Caller, question: Question, blocks_loop: bool) -> None:
        name, version, body, fields, streamed = self._question = question
        batch = caller.requests
        callers = max((each.callers for each in batch), key=len, default=())
        request = Request(batch[0].id if batch else "", fields_of(body, fields), callers=callers)
        model = str(name), None if version is None else str(version)
        self._connection = caller.connection.for_this_process()
        self._number = next(self._connection.numbers)
        self._read = wire.READ, self._number
        self._next: wire.Packed | None
        self._next = wire.JOB, self._number, model, wire.pack_request(request), streamed, blocks_loop

    def request_more(self) -> Answer | None:
        """None once the answer is complete."""
        if self._next is None:
            return None
        message, self._next = self._next, self._read
        return self._connection.ask(*message)

    def values_in(self, reply: Reply | ServingError) -> list[Any]:
        from workers.handling.native import results  # Most workers never need pydantic, which it imports.

        if not (isinstance(reply, Reply) and reply.more):
            self._next = None
        if isinstance(reply, ServingError) or reply.status >= 400:
            text = reply.body[:2000].decode(errors="replace") if isinstance(reply, Reply) else reply.message
            raise ModelError(reply.status, f"The call to the model {self._question.name} failed: {text}")
        if self._question.streamed:
            return results.decode_piece(reply.body, reply.content_type)
        return [results.decode(reply.body, reply.content_type)]

    def close(self) -> None:
        if self._next is self._read:
            self._connection.cancel(self._number)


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
