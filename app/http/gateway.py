"""What every request passes through: its id, the common headers, CORS, counting, and errors."""

import logging
import random
import sys
import time

import anyio
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.config.settings import Settings, SettingsError
from app.http.on_uvicorn.shortcuts import write_in_one
from app.http.pacing import Pacer
from app.http.responses import error_response
from app.server import Server
from workers.errors import QueueFull, ServingError
from workers.messages import Headers

log = logging.getLogger("relight")

# Our own generator: a handler's `random.seed` cannot repeat ids, and unlike uuid4 it keeps the GIL.
_random = random.Random()
_NO_CACHE: Headers = [
    (b"pragma", b"no-cache"),
    (b"cache-control", b"no-cache, no-store, must-revalidate, private"),
    (b"expires", b"Thu, 01 Jan 1970 00:00:00 GMT"),
]


def new_request_id() -> str:
    """A version 4 UUID."""
    text = f"{_random.getrandbits(128):032x}"
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-a{text[17:20]}-{text[20:]}"


class Gateway:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._server: Server | None = None
        self._common: Headers = []
        self._common_lines = b""
        self._pacer = Pacer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._start_and_stop(scope, receive, send)
            return
        scope["relight.server"] = server = scope["app"].state.server
        if server is not self._server:
            self._server, self._common = server, _NO_CACHE + _cors_headers(server.settings)
            self._common_lines = b"".join(b"%s: %s\r\n" % header for header in self._common)
        scope["relight.id"] = request_id = new_request_id()
        scope["relight.arrived"] = time.monotonic()
        scope["path"] = scope["path"].rstrip("/") or "/"
        status = 0

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                own = b"x-request-id: %s\r\n%s" % (request_id.encode(), self._common_lines)
                if not (message.pop("relight.small", False) and write_in_one(send, own)):
                    message["headers"] = [
                        *message["headers"],
                        (b"x-request-id", request_id.encode()),
                        *self._common,
                    ]
                if "relight.body_read" not in scope and _has_header(scope, b"expect"):
                    # The client may be holding the body back, and its next request would be taken for it.
                    message["headers"].append((b"connection", b"close"))
                server.metrics.response_sent(status)
                if server.settings.access_log:
                    # Never the query, which may hold a signed URL.
                    log.info(
                        "%s %s %d", scope["method"], scope["path"], status, extra={"request": request_id}
                    )
            await send(message)

        try:
            if scope.get("method") == "OPTIONS" and _has_header(scope, b"access-control-request-method"):
                await Response()(scope, receive, send_with_headers)  # Browsers send no key with these.
            else:
                await self._app(scope, receive, send_with_headers)
        except Exception as error:
            if not isinstance(error, ServingError):
                log.exception("Failed to answer %s", scope["path"], extra={"request": request_id})
                error = ServingError(
                    f"The server met an unexpected {type(error).__name__} (request {request_id})"
                )
            # Once a response has begun, returning early drops the connection, so it cannot look complete.
            if status:
                return
            response, overloaded = error_response(error, scope["path"]), isinstance(error, QueueFull)
        else:
            return
        # Out here, where the traceback no longer holds the request's body.
        if overloaded and scope.get("client") and (delay_s := self._pacer.delay_s(tuple(scope["client"]))):
            await anyio.sleep(delay_s)
        await response(scope, receive, send_with_headers)

    async def _start_and_stop(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A wrong setting stops start-up with its own message, not with Starlette's traceback of it."""

        async def send_briefly(message: Message) -> None:
            error = sys.exception()
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]
            await send({**message, "message": str(error)} if isinstance(error, SettingsError) else message)

        await self._app(scope, receive, send_briefly)


def _cors_headers(settings: Settings) -> Headers:
    headers = {
        b"access-control-allow-origin": settings.cors_allowed_origin,
        b"access-control-allow-methods": settings.cors_allowed_methods,
        b"access-control-allow-headers": settings.cors_allowed_headers,
    }
    return [(name, value.encode()) for name, value in headers.items() if value]


def _has_header(scope: Scope, wanted: bytes) -> bool:
    return any(name == wanted for name, _ in scope["headers"])
