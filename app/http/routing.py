"""Routes that know which listener they answer on, and which key they need."""

import re
from collections.abc import Awaitable, Callable, Collection
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from app.config.listen import Surface
from app.service.access import Access
from workers.errors import ServingError

if TYPE_CHECKING:
    from app.server import Server


class RouteNotFound(ServingError):
    status = 404
    wire_type = "ResourceNotFoundException"


class MethodNotAllowed(ServingError):
    status = 405
    wire_type = "MethodNotAllowedException"

    def __init__(self, message: str, allowed: Collection[str] = ()) -> None:
        super().__init__(message)
        self.allowed = allowed


class ForeignOrigin(ServingError):
    status = 403
    wire_type = "ForbiddenException"


class Endpoint(Route):
    """`handler` returns a response or raises a ServingError. Its docstring describes the route."""

    def __init__(
        self,
        path: str,
        handler: Callable[[Request], Awaitable[Response]],
        *,
        methods: Collection[str],
        surface: Surface,
        access: Access,
    ) -> None:
        super().__init__(path, handler, methods=methods)
        self.path_regex = re.compile(self.path_regex.pattern, re.DOTALL)  # A parameter may hold a newline.
        self.surface = surface
        self.access = access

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
            allowed = sorted({method for route in routes for method in route.methods})
            raise MethodNotAllowed(f"This path takes {', '.join(allowed)}, not {scope['method']}", allowed)
        request = Request(scope, receive, send)
        server: Server = scope["relight.server"]
        if not server.keys.allows(self.access, None):
            server.keys.check(self.access, request.headers.get("authorization"))
        if self.access is Access.CHANGE:
            _refuse_foreign_origin(request, server)
        response = await self.endpoint(request)
        await response(scope, receive, send)


async def no_route(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "http":
        raise RouteNotFound("Nothing answers at this path on this port; /openapi.json lists what does")
    await send({"type": "websocket.close"})


def path_of(scope: Scope) -> str:
    """The path without the prefix that a proxy, or an app that mounts this one, has put before it."""
    path: str = scope["path"]
    if (root := scope.get("root_path")) and f"{path}/".startswith(f"{root}/"):
        return path.removeprefix(root) or "/"
    return path


def server_of(request: Request) -> "Server":
    server: Server = request.scope["relight.server"]
    return server


def surfaces_of(scope: Scope) -> Surface:
    """What answers on the listener that this request came through."""
    surfaces: Surface = scope.get("relight.surfaces") or scope["relight.server"].surfaces
    return surfaces


def _refuse_foreign_origin(request: Request, server: "Server") -> None:
    """A browser sends a simple POST from any page without asking first, so CORS alone is no guard."""
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    if origin is None or server.settings.cors_allowed_origin in ("*", origin):
        return
    # Whoever owns a name can point it at 127.0.0.1, and its pages then send a Host to match their Origin.
    local = _ip_address((request.scope.get("server") or [""])[0])
    relies_on_loopback = local and local.is_loopback and server.keys.allows(Access.CHANGE, None)
    if origin.partition("://")[2] != host or (relies_on_loopback and not _needs_no_dns(host)):
        raise ForeignOrigin("A page from another origin may not change anything; see cors_allowed_origin")


def _needs_no_dns(host: str) -> bool:
    name = re.sub(r":\d+$", "", host).strip("[]").lower()
    return f".{name}".endswith(".localhost") or _ip_address(name) is not None


def _ip_address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text.removeprefix("::ffff:"))  # That is an IPv4 address on an IPv6 socket.
    except ValueError:
        return None
