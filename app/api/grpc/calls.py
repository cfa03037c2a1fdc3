"""What every call passes through: its id, its key, its messages, counting, and errors."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import anyio
import grpc
from google.protobuf.message import DecodeError

from app.api.grpc import schema
from app.api.grpc.errors import code_of, details_of, trailers_of
from app.api.grpc.schema import Fields, Message
from app.api.grpc.sizes import check_parts
from app.registry.model import Model
from app.server import Server
from app.service.access import Access
from app.service.concurrency import MAX_INLINE_BYTES, off_loop_if_large
from app.tracing.records import RequestRecord, current_record
from workers import clock
from workers.errors import BadRequest, ClientLeft, ServingError, TimedOut, Unavailable, unexpected
from workers.hub import cut_headers
from workers.messages import Headers, Reply

log = logging.getLogger("relight.grpc")
MAX_UNANSWERED = 32  # Requests of one call that streams them. Past it nothing more is read.


class Method(NamedTuple):
    """`run` takes the call, and its request unless the client streams. It returns the response's fields,
    or sends them if the server streams, and raises a ServingError to fail."""

    run: Callable[..., Awaitable[Fields | bytes | None]]
    access: Access


class Service(NamedTuple):
    name: str  # As in the .proto file.
    methods: Mapping[str, Method]
    aliases: tuple[str, ...] = ()


class BoundMethod:
    """One method on one server. `closing` is set when that server takes no more calls."""

    def __init__(self, server: Server, closing: anyio.Event, name: str, method: Method) -> None:
        described = schema.pool.FindMethodByName(name)
        self.server = server
        self.closing = closing
        self.name = name
        self.method = method
        self.request_class = schema.message_class(described.input_type.full_name)
        self.response_class = schema.message_class(described.output_type.full_name)
        self.client_streams: bool = described.client_streaming
        self.server_streams: bool = described.server_streaming

    def handler(self) -> "grpc.RpcMethodHandler[Any, Any]":
        # The wire is the same for one request as for a stream. Reading it ourselves puts the key
        # before the upload, and a time limit on it.
        if self.server_streams:
            return grpc.stream_stream_rpc_method_handler(self._answer)
        return grpc.stream_unary_rpc_method_handler(self._answer)

    async def _answer(self, _requests: object, context: Any) -> bytes | None:
        call = Rpc(self, context)
        current_record.set(call.record)  # Each call has a task of its own.
        status = ClientLeft.status  # Cancelling a call, or its deadline, cancels this task.
        try:
            self.server.keys.check(self.method.access, call.authorization)
            arguments = [] if self.client_streams else [await call.read_only_request()]
            fields = await self.server.in_step(self.method.access, lambda: self.method.run(call, *arguments))
            response = None if fields is None else call.encode(fields)
            context.set_trailing_metadata(call.all_trailers())
            status = 200
            return response
        except Exception as raised:
            error = call.explain(raised, call.id)
            status = error.status
        finally:
            call.count(status, call.record)
        await call.fail(error)
        return None


class Rpc:
    def __init__(self, route: BoundMethod, context: Any) -> None:
        self.server = route.server
        self.closing = route.closing
        self.trailers: list[tuple[str, str]] = []
        self.largest_request = 0  # In bytes. Asking a message for its size would serialize it.
        # Binary metadata, whose names end in -bin, has no form as a header.
        metadata = [(key, value) for key, value in context.invocation_metadata() if isinstance(value, str)]
        self.authorization = dict(metadata).get("authorization")
        self.headers: Headers = [(key.encode(), value.encode(errors="replace")) for key, value in metadata]
        self._route = route
        self.record = self.new_record()
        self.id = self.record.id
        self._context = context
        self._writing = anyio.Lock(fast_acquire=True)  # gRPC takes one write at a time.

    def new_record(self) -> RequestRecord:
        return self.server.predictions.new_record("gRPC", self._route.name, self.headers)

    def all_trailers(self) -> list[tuple[str, str]]:
        own = [(name.decode(), value.decode()) for name, value in self.record.reply_headers()]
        return own + self.trailers

    def tell_of_cuts(self, reply: Reply) -> None:
        """Say in the trailers what HTTP says in headers: that an input was cut, and why a text ended."""
        self.trailers += trailers_of(cut_headers([reply]))

    async def find_model(self, request: Message) -> Model:
        return await self.server.predictions.find(*model_in(request))

    async def read(self) -> bytes | None:
        """The next message, or None once the client has sent its last."""
        data = await self._context.read()
        return data if isinstance(data, bytes) else None

    async def read_only_request(self) -> Message:
        limit_s = self.server.settings.upload_timeout
        try:
            with clock.fail_after(limit_s):
                data = await self.read()
        except TimeoutError:
            message = f"The request did not arrive within upload_timeout ({limit_s:g} s)"
            raise TimedOut(message, status=408) from None
        if data is None:
            raise BadRequest("The call ended without a request")
        return await self.decode(data)

    async def decode(self, data: bytes) -> Message:
        if len(data) > MAX_INLINE_BYTES and self._route.method.access is not Access.PREDICT:
            raise BadRequest(f"A message for this method may have at most {MAX_INLINE_BYTES} bytes")
        self.largest_request = max(self.largest_request, len(data))
        return await off_loop_if_large(len(data), self._parse, data)

    def _parse(self, data: bytes) -> Message:
        if len(data) > MAX_INLINE_BYTES:
            check_parts(data, self._route.request_class.DESCRIPTOR)
        try:
            return self._route.request_class.FromString(data)
        except (DecodeError, UnicodeDecodeError):
            raise BadRequest(f"The message is not a valid {self._route.request_class.__name__}") from None

    def encode(self, fields: Fields | bytes) -> bytes:
        """Bytes are a response that was encoded already, off the event loop."""
        if isinstance(fields, bytes):
            return fields
        data: bytes = self._route.response_class(**fields).SerializeToString()
        return data

    async def send(self, fields: Fields | bytes) -> None:
        """Waits while the client is not reading."""
        data = self.encode(fields)
        async with self._writing:
            try:
                await self._context.write(data)
            except (grpc.aio.BaseError, asyncio.InvalidStateError):
                raise ClientLeft from None

    async def fail(self, error: ServingError) -> None:
        # Several statuses share each of gRPC's codes.
        trailers = (*self.all_trailers(), ("x-http-status", str(error.status)), *trailers_of(error.headers))
        try:
            await self._context.abort(code_of(error), details_of(error), trailers)
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None  # The client has gone; gRPC would log anything else.

    def explain(self, error: Exception, request_id: str) -> ServingError:
        """What the client may know of an error. The log gets the rest."""
        if isinstance(error, ServingError):
            return error
        log.error("Failed to answer %s", self._route.name, exc_info=error, extra={"request": request_id})
        return unexpected(error, request_id)

    def count(self, status: int, record: RequestRecord) -> None:
        """`status` is what HTTP would have answered."""
        self.server.metrics.response_sent(status, self._scope() if self.server.metrics.logs_access else None)
        if status == 200 and record.job is not None:  # The handler may have set another status below 400.
            status = record.job.status
        if self.server.settings.access_log or record.explains_failure(status):
            record.log(status)
        self.server.predictions.finish(record, status)

    def _scope(self) -> dict[str, Any]:
        """What the access log reads of an ASGI scope."""
        host, _, port = unquote(self._context.peer() or "").partition(":")[2].rpartition(":")
        client = (host, port) if port.isdigit() else None
        call = {"method": "gRPC", "path": "/".join(self._route.name.rsplit(".", 1)), "http_version": "2.0"}
        return call | {"client": client, "relight.arrived": self.record.arrived}


def model_in(request: Message) -> tuple[str, str | None]:
    if not request.model_name:
        raise BadRequest("The request names no model")
    return request.model_name, request.model_version or None


async def answer_each(
    call: Rpc,
    lane_of: Callable[[Message], str | None],
    answer: Callable[[Rpc, Message, str], Awaitable[None]],
    refusal: Callable[[Message | None, ServingError], Fields],
) -> None:
    """Serve a call on which both sides stream, until the client has sent its last or the server closes.

    Requests in one lane run one after another, in order. Lanes overlap, so they can share a batch, and
    `lane_of` gives None for a request that need not wait for any other. `answer` sends the replies to a
    request, and is given its id. A failure ends nothing: `refusal` is the reply to that request, or to None
    for an unreadable one.
    """
    room = anyio.Semaphore(MAX_UNANSWERED)
    locks: weakref.WeakValueDictionary[str, anyio.Lock] = weakref.WeakValueDictionary()  # By lane.

    async def serve(request: Message | BadRequest, lane: str | None) -> None:
        async with contextlib.nullcontext() if lane is None else locks.setdefault(lane, anyio.Lock()):
            current_record.set(record := call.new_record())  # Each request has a task of its own.
            status = ClientLeft.status
            try:
                if isinstance(request, BadRequest):
                    raise request
                await answer(call, request, record.id)
                status = 200
            except Exception as raised:
                error = call.explain(raised, record.id)
                status = error.status
                with contextlib.suppress(ClientLeft):
                    await call.send(refusal(None if request is raised else request, error))
            finally:
                call.count(status, record)
        room.release()

    async def stop_reading_on_closing() -> None:
        await call.closing.wait()
        reading.cancel_scope.cancel()

    async with anyio.create_task_group() as serving, anyio.create_task_group() as reading:
        reading.start_soon(stop_reading_on_closing)
        while True:
            await room.acquire()
            if (data := await call.read()) is None:
                reading.cancel_scope.cancel()
                return
            try:
                request = await call.decode(data)
                serving.start_soon(serve, request, lane_of(request))
            except BadRequest as error:
                serving.start_soon(serve, error, "")
    raise Unavailable("The server is shutting down")
