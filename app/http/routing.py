"""Routes that know which listener they answer on, and which key they need."""

import re
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING, Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from app.config.listen import Surface, is_loopback
from app.service.access import Access
from workers.errors import ServingError

if TYPE_CHECKING:
    from app.server import Server

Handler = Callable[[Request], Awaitable[Response]]


class RouteNotFound(ServingError):
    status = 404
    wire_type = "ResourceNotFoundException"


class MethodNotAllowed(ServingError):
    status = 405
    wire_type = "MethodNotAllowedException"

    def __init__(self, message: str, allowed: Collection[str]) -> None:
        super().__init__(message, headers=[(b"allow", ", ".join(allowed).encode())])


class Endpoint(Route):
    """`handler` returns a response or raises a ServingError. Its docstring describes the route.

    `error_format` gives an error's JSON, on a route whose clients expect another server's. `as_job`
    answers in place of `handler` if the client prefers a job.
    """

    def __init__(
        self,
        path: str,
        handler: Handler,
        *,
        methods: Collection[str],
        surface: Surface,
        access: Access,
        error_format: Callable[[ServingError], Any] | None = None,
        as_job: Handler | None = None,
    ) -> None:
        super().__init__(path, handler, methods=methods)
        self.path_regex = re.compile(self.path_regex.pattern, re.DOTALL)  # A parameter may hold a newline.
        self.surface = surface
        self.access = access
        self.error_format = error_format
        self.as_job = as_job

    def handler_for(self, scope: Scope) -> Handler:
        return self.as_job if "relight.as_job" in scope and self.as_job else self.endpoint

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """Every parameter is text, so there is nothing to convert."""
        found = scope["type"] == "http" and self.path_regex.match(path_of(scope))
        if not found or not self.surface._value_ & surfaces_of(scope)._value_:  # `&` on flags is slow.
            return Match.NONE, {}
        match = Match.FULL if scope["method"] in (self.methods or ()) else Match.PARTIAL
        return match, {"path_params": found.groupdict()}

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in (self.methods or ()):
            routes = [route for route in scope["app"].routes if route.matches(scope)[0] is not Match.NONE]
            allowed = sorted({method for route in routes for method in getattr(route, "methods", None) or ()})
            raise MethodNotAllowed(f"This path takes {', '.join(allowed)}, not {scope['method']}", allowed)
        request = Request(scope, receive, send)
        server: Server = scope["relight.server"]
        if not server.keys.allows(self.access, None):
            server.keys.check(self.access, request.headers.get("authorization"))
        if self.access is Access.CHANGE:
            _refuse_foreign_origin(request, server)
        response = await self.handler_for(scope)(request)
        await response(scope, receive, send)


async def no_route(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "http":
        raise RouteNotFound("Nothing answers at this path on this port; /openapi.json lists what does")
    await send({"type": "websocket.close"})


def path_of(scope: Scope) -> str:
    """The path without a final slash, or the prefix that a proxy or an outer app has put before it."""
    path: str = scope["path"].rstrip("/")
    if (root := scope.get("root_path")) and f"{path}/".startswith(f"{root}/"):
        path = path.removeprefix(root)
    return path or "/"


def preferences(scope: Scope) -> dict[str, str]:
    """Those of the Prefer headers (RFC 7240), by their names in lower case."""
    items = ",".join(Headers(scope=scope).getlist("prefer")).split(",")
    pairs = (item.partition(";")[0].partition("=") for item in reversed(items))  # The first one counts.
    return {name.strip().lower(): value.strip(' \t"') for name, _, value in pairs}


def server_of(request: Request) -> "Server":
    server: Server = request.scope["relight.server"]
    return server


def surfaces_of(scope: Scope) -> Surface:
    """What answers on the listener that this request came through."""
    surfaces: Surface = scope.get("relight.surfaces") or scope["relight.server"].surfaces
    return surfaces


def refuse_foreign_host(scope: Scope, host: bytes) -> None:
    """For a Host that is not the server's. Where loopback is all that guards it, the call needs a key."""
    server: Server = scope["relight.server"]
    # A sidecar reaches a listener on every interface through loopback, with its client's Host.
    local = _came_by_loopback(scope) and not surfaces_of(scope) & server.exposed
    keyed = server.keys.is_key(Headers(scope=scope).get("authorization"))
    if (local or server.settings.allowed_hosts) and not keyed:
        raise ServingError(
            f"This server does not answer to the name {host.decode('latin-1')!r:.100} without a key. "
            "Use localhost or an IP address, or add the name to allowed_hosts",
            status=403,
        )


def _refuse_foreign_origin(request: Request, server: "Server") -> None:
    """A browser sends a simple POST from any page without asking first, so CORS alone is no guard."""
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    if origin is None or server.settings.cors_allowed_origin in ("*", origin):
        return
    # The pages of a name that points at 127.0.0.1 send a Host to match their Origin.
    relies_on_loopback = _came_by_loopback(request.scope) and server.keys.allows(Access.CHANGE, None)
    may_be_rebound = relies_on_loopback and host.encode("latin-1") not in server.hosts
    if origin.partition("://")[2] != host or may_be_rebound:
        raise ServingError(
            "A page from another origin may not change anything; see cors_allowed_origin", status=403
        )


def _came_by_loopback(scope: Scope) -> bool:
    """A Unix socket and a test client have no such address, and no browser reaches them."""
    return is_loopback((scope.get("server") or [""])[0])
