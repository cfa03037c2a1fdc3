"""Routes that only the owner can answer. A follower passes their requests on, after checking the key."""

import copy
import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from app.http.bodies import read_raw_body
from app.http.disconnects import unless_client_leaves
from app.http.replay import Replayed, capture, offline_request
from app.http.routing import Endpoint, Handler
from app.jobs.job import StoredReply
from app.processes.link import PeerLink
from app.server import Server
from app.service.access import Access

_MANAGING = (Access.READ, Access.METRICS, Access.CHANGE, Access.TOKEN)
_CARRIED = (
    *("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string"),
    *("headers", "client", "server", "path_params", "relight.id", "relight.arrived"),
    *("relight.as_job", "relight.surfaces"),
)


def to_owner(route: Endpoint, number: int, owner: Callable[[], Awaitable[PeerLink]]) -> Endpoint:
    """For a follower. `number` is the route's place in the table."""

    async def pass_on(request: Request) -> Response:
        body = await read_raw_body(request)
        scope = {name: request.scope[name] for name in _CARRIED if name in request.scope}
        link = await owner()
        return Replayed(await unless_client_leaves(request.receive, link.ask("http", number, scope, body)))

    is_the_owners = route.access in (*_MANAGING, Access.JOBS, Access.LIST_JOBS) or route.path.startswith(
        "/wfpredict/"
    )
    changed = _answering_with(route, pass_on) if is_the_owners else copy.copy(route)
    changed.as_job = route.as_job and pass_on
    return changed


def in_step(route: Endpoint, server: Server) -> Endpoint:
    """For the owner."""

    async def answer_for_all(request: Request) -> Response:
        response: Response = await server.in_step(route.access, lambda: route.endpoint(request))
        return response

    return _answering_with(route, answer_for_all) if route.access in _MANAGING else route


async def answer(
    server: Server, routes: list[Endpoint], number: int, scope: dict[str, Any], body: bytes
) -> StoredReply:
    """In the owner: run a request that a follower has passed on."""
    route = routes[number]
    request = offline_request(scope | {"relight.server": server, "route": route}, body)
    return await capture(await route.handler_for(scope)(request), request, math.inf)


def _answering_with(route: Endpoint, handler: Handler) -> Endpoint:
    changed = copy.copy(route)
    changed.endpoint = functools.wraps(route.endpoint)(handler)  # Its name and docstring describe the route.
    return changed
