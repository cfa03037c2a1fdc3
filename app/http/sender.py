"""How one response leaves: with the headers that every response has, and counted."""

import contextlib

from starlette.types import Message, Scope, Send

from app.http.on_uvicorn.shortcuts import ready_for_whole, write_whole
from app.server import Server
from app.service.access import Access
from app.tracing.records import RequestRecord
from workers.errors import ServingError
from workers.messages import Headers
from workers.spec import ModelSpec

MAX_JOINED_BYTES = 2**16  # Past it, copying the body costs more than a second write.


class Sender:
    """The `send` that the gateway passes on."""

    __slots__ = ("_common", "_record", "_scope", "_send", "_server", "complete")

    def __init__(
        self, send: Send, scope: Scope, record: RequestRecord, server: Server, common: Headers
    ) -> None:
        self._send = send
        self._scope = scope
        self._record = record
        self._server = server
        self._common = common
        self.complete = False

    async def __call__(self, message: Message) -> None:
        if message["type"] != "http.response.start":
            self.complete = not message.get("more_body")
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

    def _begin(self, status: int, headers: Headers) -> Headers:
        scope, record = self._scope, self._record
        scope["relight.status"] = status
        if status >= 400 and record.spec is None:
            record.spec = _model_in_path(scope, self._server)
        own = record.reply_headers()
        if record.spec and b"x-model-version" in dict(headers):
            del own[-1]  # The handler set its own, and its clients may count on that.
        self._server.metrics.response_sent(status, scope)
        return headers + own + self._common


def _model_in_path(scope: Scope, server: Server) -> ModelSpec | None:
    """Whose prediction this was to be, for one that was refused before its model was looked up."""
    named = scope.get("path_params", {})
    if getattr(scope.get("route"), "access", None) is Access.PREDICT and scope["method"] in ("POST", "PUT"):
        with contextlib.suppress(ServingError):
            return server.registry.get(named.get("model_name", ""), named.get("model_version")).spec
    return None
