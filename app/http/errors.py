"""The one place where an error becomes an HTTP response: by the app's exception handlers, or in JSON."""

import inspect
import logging
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException, WebSocketException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from app.http.routing import MethodNotAllowed, RouteNotFound, path_of
from workers.errors import QueueFull, ServingError, Unavailable, client_error_type, unexpected
from workers.formats import codec

log = logging.getLogger("relight")

_NEW_ROUTES = ("/v2/", "/console/")
_OURS = (b"content-type", b"content-length", b"content-encoding", b"transfer-encoding", b"connection")
_CATCH_ALL = (500, Exception)  # Starlette's two keys for the handler of unexpected exceptions.

FREE_REFUSALS = 3  # So many in a row on one connection are answered at once.
RETRY_AFTER_S = 1
MAX_CONNECTIONS = 10_000  # Only so many are remembered.


class ErrorMiddleware:
    """It does the work of Starlette's two error layers, which would wrap `send` for every request."""

    def __init__(self, app: ASGIApp, handlers: Mapping[Any, Any]) -> None:
        self._app = app
        usual = ExceptionMiddleware(app)
        self._handlers: dict[Any, Any] = {
            HTTPException: usual.http_exception,
            WebSocketException: usual.websocket_exception,
            **{key: handler for key, handler in handlers.items() if key not in _CATCH_ALL},
        }
        self._catch_all = handlers.get(500) or handlers.get(Exception)
        self._replaces_http_errors = HTTPException in handlers
        self._pacer = Pacer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routes that the user adds look here, by class and by status. An outer app may have left its own.
        scope["starlette.exception_handlers"] = self._handlers, self._handlers
        try:
            await self._app(scope, receive, send)
            return
        except Exception as raised:
            if scope["type"] == "lifespan":
                raise
            if not isinstance(raised, ServingError) and not self._handler_for(raised):
                log.exception("Failed to answer %s", scope["path"], extra={"request": scope["relight.id"]})
            # Once a response has begun, returning early drops the connection, so it cannot look complete.
            if "relight.status" in scope:
                return
            response = await self._response_to(raised, scope, receive, send)
            overloaded = isinstance(raised, QueueFull)
        # The wait is out here, where the traceback no longer holds the request's body.
        if overloaded and scope.get("client") and (delay_s := self._pacer.delay_s(tuple(scope["client"]))):
            await anyio.sleep(delay_s)
        if response is not None:
            await response(scope, receive, send)

    def _handler_for(self, error: Exception) -> Callable[..., Any] | None:
        status = error.status_code if isinstance(error, HTTPException) else None
        return next(filter(None, map(self._handlers.get, (status, *type(error).__mro__))), None)

    async def _response_to(self, error: Exception, scope: Scope, receive: Receive, send: Send) -> Any:
        known = error if isinstance(error, ServingError) else unexpected(error, scope["relight.id"])
        # A handler for a status expects an HTTPException, and Starlette's router raises one for these two.
        no_route = isinstance(error, RouteNotFound | MethodNotAllowed) and not self._handler_for(error)
        if known.status in self._handlers or (no_route and self._replaces_http_errors):
            error = HTTPException(known.status, known.message, _headers_for(known))
        if handler := self._handler_for(error) or (known.status == 500 and self._catch_all):
            connection = (Request if scope["type"] == "http" else WebSocket)(scope, receive, send)
            try:
                return await _call(handler, connection, error)
            except Exception:
                log.exception("An exception handler failed", extra={"request": scope["relight.id"]})
        return error_response(known, scope)


def error_response(error: ServingError, scope: Scope) -> Response:
    if own_format := getattr(scope.get("route"), "error_format", None):
        body = codec.compact(own_format(error))
        return Response(body, error.status, _headers_for(error), codec.JSON)
    document, path = error.document(), path_of(scope)
    # A handler's refusal has TorchServe's misleading type, which only TorchServe's own routes keep.
    if error.status < 500 and error.wire_type == ServingError.wire_type and path.startswith(_NEW_ROUTES):
        document["type"] = client_error_type(error.status)
    if path.startswith("/v2"):
        document["error"] = error.message  # Where clients of the Open Inference Protocol look.
    return Response(codec.dumps(document) + b"\n", error.status, _headers_for(error), codec.JSON)


def _headers_for(error: ServingError) -> Headers:
    headers = MutableHeaders(raw=[header for header in error.headers if header[0] not in _OURS])
    if isinstance(error, Unavailable):
        headers.setdefault("retry-after", str(RETRY_AFTER_S))
    elif error.status == 401:
        headers.setdefault("www-authenticate", "Bearer")
    return headers


async def _call(handler: Callable[..., Any], *arguments: object) -> Any:
    """As in Starlette, a handler that is not async runs in a thread."""
    is_async = inspect.iscoroutinefunction(handler)
    result = handler(*arguments) if is_async else await run_in_threadpool(handler, *arguments)
    return await result if inspect.isawaitable(result) else result


class Pacer:
    """Slows down a connection that ignores Retry-After, since a tight loop of refusals would take a core."""

    def __init__(self) -> None:
        # This holds how often in a row each connection was refused, and when it was last told.
        self._refused: dict[Hashable, tuple[int, float]] = {}

    def delay_s(self, connection: Hashable) -> float:
        """How long to hold back this refusal: 25 ms, then twice as long each time, up to Retry-After."""
        now = time.monotonic()
        count, told = self._refused.pop(connection, (0, now))
        count = min(count + 1, 20) if now - told < RETRY_AFTER_S else 1
        delay_s = min(0.025 * 2.0 ** (count - FREE_REFUSALS - 1), RETRY_AFTER_S) * (count > FREE_REFUSALS)
        self._refused[connection] = count, now + delay_s
        if len(self._refused) > MAX_CONNECTIONS:
            del self._refused[next(iter(self._refused))]
        return delay_s
