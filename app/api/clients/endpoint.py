"""What these routes share: errors in the client's own format, and work that stops when the client leaves."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from app.api.clients.replies import Json, event, reply
from app.config.listen import Surface
from app.http.responses import error_response
from app.http.routing import Endpoint
from app.service.access import Access
from workers.errors import ClientLeft, ServingError

log = logging.getLogger("relight")

ErrorFormat = Callable[[ServingError], Json]


class ClientEndpoint(Endpoint):
    """`errors` renders every error, a wrong key's too."""

    def __init__(
        self,
        path: str,
        handler: Callable[[Request], Awaitable[Response]],
        errors: ErrorFormat,
        *,
        method: str = "POST",
        access: Access = Access.PREDICT,
    ) -> None:
        super().__init__(path, handler, methods=[method], surface=Surface.INFERENCE, access=access)
        self.errors = errors

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = _Connection(receive, send)
        try:
            with connection.waiting, contextlib.closing(connection):
                await super().handle(scope, connection.receive, connection.send)
            if not connection.responding:
                raise ClientLeft
        except ServingError as error:
            if connection.responding:
                # The response is left unfinished, so that it cannot look complete to any client.
                log.warning("Broke off a stream: %s", error.message, extra={"request": scope["relight.id"]})
                await send(
                    {"type": "http.response.body", "body": event(self.errors(error)), "more_body": True}
                )
                return
            response = reply(self.errors(error), error.status)
            for name, value in error_response(error, scope["path"]).headers.items():
                response.headers.setdefault(name, value)  # Such as Retry-After.
            await response(scope, receive, send)


class _Connection:
    """Cancels `waiting` if the client leaves after it has sent its body. That abandons the request's jobs."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.waiting = anyio.CancelScope()
        self.responding = False
        self._receive, self._send = receive, send
        self._watch: asyncio.Future[Message] | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if not message.get("more_body") and self._watch is None:
            self._watch = asyncio.ensure_future(self._receive())
            self._watch.add_done_callback(self._client_left)
        return message

    def _client_left(self, watch: asyncio.Future[Message]) -> None:
        if not watch.cancelled():
            self.waiting.cancel()

    async def send(self, message: Message) -> None:
        self.responding = True
        await self._send(message)

    def close(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
