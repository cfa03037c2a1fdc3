"""Routes that know which listener they answer on, and which key they need."""

import enum
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from app.service.access import Access
from workers.errors import ServingError

if TYPE_CHECKING:
    from app.server import Server


class Surface(enum.Flag):
    INFERENCE = enum.auto()
    MANAGEMENT = enum.auto()
    METRICS = enum.auto()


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
        self.surface = surface
        self.access = access

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """Every parameter is text, so there is nothing to convert."""
        path = scope["path"]
        if (root := scope.get("root_path")) and f"{path}/".startswith(f"{root}/"):
            path = path.removeprefix(root) or "/"
        found = scope["type"] == "http" and self.path_regex.match(path)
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
            _refuse_foreign_origin(request, server.settings.cors_allowed_origin)
        response = await self.endpoint(request)
        await response(scope, receive, send)


async def no_route(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "http":
        raise RouteNotFound("Nothing answers at this path on this port; /openapi.json lists what does")
    await send({"type": "websocket.close"})


def server_of(request: Request) -> "Server":
    server: Server = request.scope["relight.server"]
    return server


def surfaces_of(scope: Scope) -> Surface:
    """What answers on the listener that this request came through."""
    surfaces: Surface = scope.get("relight.surfaces") or scope["relight.server"].surfaces
    return surfaces


def _refuse_foreign_origin(request: Request, allowed: str) -> None:
    """A browser sends a simple POST from any page without asking first, so CORS alone is no guard."""
    origin = request.headers.get("origin")
    if (
        origin is None
        or allowed in ("*", origin)
        or origin.partition("://")[2] == request.headers.get("host")
    ):
        return
    raise ForeignOrigin("A page from another origin may not change anything; see cors_allowed_origin")
