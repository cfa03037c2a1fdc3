"""Routes that only the owner can answer. A follower passes their requests on, after checking the key."""

import copy
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message

from app.http.bodies import read_raw_body
from app.http.disconnects import unless_client_leaves
from app.http.routing import Endpoint
from app.processes.link import PeerLink
from app.server import Server
from app.service.access import Access
from workers.messages import Headers

_MANAGING = (Access.READ, Access.METRICS, Access.CHANGE, Access.TOKEN)
_CARRIED = (
    *("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string"),
    *("headers", "client", "server", "path_params", "relight.id", "relight.arrived"),
)

Answer = tuple[int, Headers, bytes]


def to_owner(route: Endpoint, number: int, owner: Callable[[], Awaitable[PeerLink]]) -> Endpoint:
    """For a follower. `number` is the route's place in the table."""
    if route.access not in _MANAGING and not route.path.startswith("/wfpredict/"):
        return route

    async def pass_on(request: Request) -> Response:
        body = await read_raw_body(request)
        scope = {name: request.scope[name] for name in _CARRIED if name in request.scope}
        link = await owner()
        answer: Answer = await unless_client_leaves(request.receive, link.ask("http", number, scope, body))
        response = Response(answer[2], answer[0])
        response.raw_headers = answer[1]
        return response

    return _answering_with(route, pass_on)


def in_step(route: Endpoint, server: Server) -> Endpoint:
    """For the owner."""

    async def answer_for_all(request: Request) -> Response:
        response: Response = await server.in_step(route.access, lambda: route.endpoint(request))
        return response

    return _answering_with(route, answer_for_all) if route.access in _MANAGING else route


async def answer(
    server: Server, routes: list[Endpoint], number: int, scope: dict[str, Any], body: bytes
) -> Answer:
    """In the owner: run a request that a follower has passed on."""
    unread: list[Message] = [{"type": "http.request", "body": body}]
    sent: list[Message] = []

    async def receive() -> Message:
        if not unread:
            await anyio.sleep_forever()  # If the client leaves, the follower cancels us.
        return unread.pop()

    async def send(message: Message) -> None:
        sent.append(message)

    scope["relight.server"] = server
    response = await routes[number].endpoint(Request(scope, receive, send))
    await response(scope, receive, send)
    return sent[0]["status"], sent[0]["headers"], b"".join(part.get("body", b"") for part in sent[1:])


def _answering_with(route: Endpoint, handler: Callable[[Request], Awaitable[Response]]) -> Endpoint:
    changed = copy.copy(route)
    changed.endpoint = functools.wraps(route.endpoint)(handler)  # Its name and docstring describe the route.
    return changed
