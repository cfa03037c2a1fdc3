"""What every call passes through: its id, its key, its messages, counting, and errors."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import anyio
import grpc
from google.protobuf.message import DecodeError

from app.api.grpc import schema
from app.api.grpc.errors import code_of, details_of, trailers_of
from app.api.grpc.schema import Fields, Message
from app.registry.model import Model
from app.server import Server
from app.service.access import Access
from app.tracing.records import RequestRecord, current_record
from workers import clock
from workers.errors import BadRequest, ClientLeft, ServingError, TimedOut
from workers.hub import cut_headers
from workers.messages import Headers, Reply

log = logging.getLogger("relight.grpc")


class Method(NamedTuple):
    """`run` takes the call, and its request unless the client streams. It returns the response's fields,
    or sends them if the server streams, and raises a ServingError to fail."""

    run: Callable[..., Awaitable[Fields | None]]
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
        return [
            (name.decode(), value.decode()) for name, value in self.record.reply_headers()
        ] + self.trailers

    def tell_of_cuts(self, reply: Reply) -> None:
        """Say in the trailers what HTTP says in headers: that an input was cut, and why a text ended."""
        self.trailers += trailers_of(cut_headers([reply]))

    async def find_model(self, request: Message) -> Model:
        if not request.model_name:
            raise BadRequest("The request names no model")
        return await self.server.predictions.find(request.model_name, request.model_version or None)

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
        return self.decode(data)

    def decode(self, data: bytes) -> Message:
        try:
            return self._route.request_class.FromString(data)
        except (DecodeError, UnicodeDecodeError):
            raise BadRequest(f"The message is not a valid {self._route.request_class.__name__}") from None

    def encode(self, fields: Fields) -> bytes:
        data: bytes = self._route.response_class(**fields).SerializeToString()
        return data

    async def send(self, fields: Fields) -> None:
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
        return ServingError(f"The server met an unexpected {type(error).__name__} (request {request_id})")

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
