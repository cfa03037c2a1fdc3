"""What every request passes through: its id, the common headers, CORS, counting, and errors."""

import logging
import sys
from collections.abc import Sequence

import anyio
from starlette.middleware import Middleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.config.settings import Settings, SettingsError
from app.http.pacing import Pacer
from app.http.responses import error_response
from app.http.routing import path_of, refuse_foreign_host
from app.http.sender import Sender
from app.server import Server
from app.tracing.records import current_record
from workers.errors import QueueFull, ServingError
from workers.messages import Headers

log = logging.getLogger("relight")

_NOT_STARTED = (
    "relight has not started, because its lifespan never ran. If it is mounted, give the outer app "
    "lifespan=relight_app.lifespan (see docs/embedding.md); otherwise turn on the server's lifespan"
)
_PREFLIGHT = b"access-control-request-method"
_NO_CACHE: Headers = [
    (b"pragma", b"no-cache"),
    (b"cache-control", b"no-cache, no-store, must-revalidate, private"),
    (b"expires", b"Thu, 01 Jan 1970 00:00:00 GMT"),
]


class Gateway:
    """The user's middleware runs between `__call__` and `_answer`, so it sees errors as responses."""

    def __init__(self, router: ASGIApp, middleware: Sequence[Middleware]) -> None:
        self._router = router
        self._app: ASGIApp = self._answer
        for cls, args, kwargs in reversed(middleware):
            self._app = cls(self._app, *args, **kwargs)
        if middleware:
            self._app = ServerErrorMiddleware(self._app)
        self._server: Server | None = None
        self._common: Headers = []
        self._pacer = Pacer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        try:
            scope["relight.server"] = server = scope["app"].state["server"]  # Far faster than by attribute.
        except KeyError:
            log.error(_NOT_STARTED)
            await error_response(ServingError(_NOT_STARTED), path_of(scope))(scope, receive, send)
            return
        if server is not self._server:
            self._server, self._common = server, _NO_CACHE + _cors_headers(server.settings)
        scope["path"] = scope["path"].rstrip("/") or "/"
        record = server.predictions.new_record(scope.get("method", ""), scope["path"], scope["headers"])
        scope["relight.id"], scope["relight.arrived"] = record.id, record.arrived
        sender = Sender(send, scope, record, server, self._common)
        token = current_record.set(record)
        try:
            await self._app(scope, receive, sender)
        finally:
            current_record.reset(token)
            status = record.final_status(scope.get("relight.status", 0), complete=sender.complete)
            record.log(status, always=server.settings.access_log)
            if server.predictions.tracer:
                record.route = getattr(scope.get("route"), "path", "")
            server.predictions.finish(record, status)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._start_and_stop(scope, receive, send)
            return
        try:
            if scope.get("method") == "OPTIONS" and _PREFLIGHT in dict(scope["headers"]):
                await Response()(scope, receive, send)  # Browsers send no key with these.
            else:
                refuse_foreign_host(scope, scope["relight.server"])
                await self._router(scope, receive, send)
            return
        except Exception as error:
            if not isinstance(error, ServingError):
                request_id = scope["relight.id"]
                log.exception("Failed to answer %s", scope["path"], extra={"request": request_id})
                error = ServingError(
                    f"The server met an unexpected {type(error).__name__} (request {request_id})"
                )
            # Once a response has begun, returning early drops the connection, so it cannot look complete.
            if "relight.status" in scope:
                return
            response, overloaded = error_response(error, path_of(scope)), isinstance(error, QueueFull)
        # The wait is out here, where the traceback no longer holds the request's body.
        if overloaded and scope.get("client") and (delay_s := self._pacer.delay_s(tuple(scope["client"]))):
            await anyio.sleep(delay_s)
        await response(scope, receive, send)

    async def _start_and_stop(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A wrong setting stops start-up with its own message, not with Starlette's traceback of it."""

        async def send_briefly(message: Message) -> None:
            error = sys.exception()
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]
            await send({**message, "message": str(error)} if isinstance(error, SettingsError) else message)

        await self._router(scope, receive, send_briefly)


def _cors_headers(settings: Settings) -> Headers:
    headers = {
        b"access-control-allow-origin": settings.cors_allowed_origin,
        b"access-control-allow-methods": settings.cors_allowed_methods,
        b"access-control-allow-headers": settings.cors_allowed_headers,
    }
    return [(name, value.encode()) for name, value in headers.items() if value]
