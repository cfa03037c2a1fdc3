"""What every request passes through: its record, the check of its Host, middleware and common headers."""

import contextlib
import logging
import sys
from collections.abc import Awaitable

import anyio.lowlevel
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.config.settings import Settings, SettingsError
from app.http.errors import ErrorMiddleware, error_response
from app.http.on_uvicorn.shortcuts import ready_for_whole, write_whole
from app.http.routing import preferences, refuse_foreign_host
from app.server import Server
from app.service.access import Access
from app.tracing.records import RequestRecord, current_record
from workers.errors import ServingError
from workers.messages import Headers
from workers.spec import ModelSpec

log = logging.getLogger("relight")

MAX_JOINED_BYTES = 2**16  # Past it, copying the body costs more than a second write.
MAX_WRITE_BYTES = 2**22  # TLS encrypts all that it is given at once, on the event loop.

_NOT_STARTED = (
    "relight has not started, because its lifespan never ran. If it is mounted, give the outer app "
    "lifespan=relight_app.lifespan (see docs/deployment.md); otherwise turn on the server's lifespan"
)
_PREFLIGHT = b"access-control-request-method"
_NO_CACHE: Headers = [
    (b"pragma", b"no-cache"),
    (b"cache-control", b"no-cache, no-store, must-revalidate, private"),
    (b"expires", b"Thu, 01 Jan 1970 00:00:00 GMT"),
]


class Gateway:
    """The app's whole middleware stack."""

    def __init__(self, app: Starlette) -> None:
        self._router = app.router.middleware_stack
        # The user's middleware sees the routes' errors as responses, and may raise errors of its own.
        self._app: ASGIApp = ErrorMiddleware(self._route, app.exception_handlers)
        for cls, args, kwargs in reversed(app.user_middleware):
            self._app = cls(self._app, *args, **kwargs)
        if app.user_middleware:
            self._app = ErrorMiddleware(self._app, app.exception_handlers)
        self._server: Server | None = None
        self._common: Headers = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        try:
            scope["relight.server"] = server = scope["app"].state["server"]  # Far faster than by attribute.
        except KeyError:
            log.error(_NOT_STARTED)
            await error_response(ServingError(_NOT_STARTED), scope)(scope, receive, send)
            return
        if server is not self._server:
            self._server, self._common = server, _NO_CACHE + _cors_headers(server.settings)
        record = server.predictions.new_record(scope.get("method", ""), scope["path"], scope["headers"])
        scope["relight.id"], scope["relight.arrived"] = record.id, record.arrived
        sender = Sender(send, scope, record, self._common)
        token = current_record.set(record)
        try:
            await self._app(scope, receive, sender)
        finally:
            current_record.reset(token)
            status = record.final_status(scope.get("relight.status", 0), sender.complete)
            if server.settings.access_log or (record.client_id and record.explains_failure(status)):
                record.log(status)
            if server.predictions.tracer:
                record.route = getattr(scope.get("route"), "path", "")
                record.scheme = scope.get("scheme", "http")
            server.predictions.finish(record, status)

    def _route(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            return self._start_and_stop(scope, receive, send)
        if scope.get("method") == "OPTIONS" and _PREFLIGHT in dict(scope["headers"]):
            return Response()(scope, receive, send)  # Browsers send no key with these.
        for name, value in scope["headers"]:
            if name == b"host" and value not in scope["relight.server"].hosts:
                refuse_foreign_host(scope, value)
            elif name == b"prefer" and "respond-async" in preferences(scope):
                scope["relight.as_job"] = True
        return self._router(scope, receive, send)

    async def _start_and_stop(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A wrong setting stops start-up with its own message, not with Starlette's traceback of it."""

        async def send_briefly(message: Message) -> None:
            error = sys.exception()
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]
            await send({**message, "message": str(error)} if isinstance(error, SettingsError) else message)

        await self._router(scope, receive, send_briefly)


class Sender:
    """The `send` that the gateway passes on. It adds the headers that every response has, and counts it."""

    __slots__ = ("_common", "_record", "_scope", "_send", "complete")

    def __init__(self, send: Send, scope: Scope, record: RequestRecord, common: Headers) -> None:
        self._send = send
        self._scope = scope
        self._record = record
        self._common = common
        self.complete = False

    async def __call__(self, message: Message) -> None:
        if message["type"] != "http.response.start":
            is_last = not message.get("more_body")
            if is_last and "relight.broken_off" in self._scope:
                return  # BaseHTTPMiddleware ends a stream that was left unfinished, as if it were whole.
            if len(message.get("body", b"")) > MAX_WRITE_BYTES:
                message = await self._send_all_but_the_end(message)
            self.complete = is_last
        else:
            message["headers"] = self._begin(message["status"], list(message.get("headers", ())))
            if "relight.body_read" not in self._scope and b"expect" in dict(self._scope["headers"]):
                # The client may be holding the body back, and its next request would be taken for it.
                message["headers"].append((b"connection", b"close"))
        await self._send(message)

    def whole(self, status: int, headers: Headers, body: bytes) -> bool:
        """Send a small response at once, if that can be done. The request's body has been read."""
        if len(body) <= MAX_JOINED_BYTES and (cycle := ready_for_whole(self._send)):
            write_whole(cycle, status, self._begin(status, headers), body)
            self.complete = True
        return self.complete

    async def _send_all_but_the_end(self, message: Message) -> Message:
        """Send a large body a slice at a time, and return the message for its last slice."""
        body = message["body"]
        *starts, last = range(0, len(body), MAX_WRITE_BYTES)
        for start in starts:
            await self._send({**message, "body": body[start : start + MAX_WRITE_BYTES], "more_body": True})
            await anyio.lowlevel.checkpoint()
        return {**message, "body": body[last:]}

    def _begin(self, status: int, headers: Headers) -> Headers:
        scope, record = self._scope, self._record
        scope["relight.status"] = status
        if status >= 400 and record.spec is None:
            record.spec = _model_in_path(scope)
        own = record.reply_headers()
        if record.spec and b"x-model-version" in dict(headers):
            del own[-1]  # The handler set its own, and its clients may count on that.
        scope["relight.server"].metrics.response_sent(status, scope)
        return headers + own + self._common


def _model_in_path(scope: Scope) -> ModelSpec | None:
    """The model of a prediction that was refused before its model was looked up."""
    server: Server = scope["relight.server"]
    named = scope.get("path_params", {})
    if getattr(scope.get("route"), "access", None) is Access.PREDICT and scope["method"] in ("POST", "PUT"):
        with contextlib.suppress(ServingError):
            return server.registry.get(named.get("model_name", ""), named.get("model_version")).spec
    return None


def _cors_headers(settings: Settings) -> Headers:
    headers = {
        b"access-control-allow-origin": settings.cors_allowed_origin,
        b"access-control-allow-methods": settings.cors_allowed_methods,
        b"access-control-allow-headers": settings.cors_allowed_headers,
    }
    return [(name, value.encode()) for name, value in headers.items() if value]
