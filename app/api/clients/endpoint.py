"""What these routes share: errors in the client's own format, and work that stops when the client leaves."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from app.config.listen import Surface
from app.http.bodies import read_json
from app.http.disconnects import unless_client_leaves
from app.http.routing import Endpoint, path_of, server_of
from app.service.access import Access
from app.service.tasks import TaskModel, find_for_task
from workers import messages
from workers.description import Json
from workers.errors import ServingError


def client_route(
    path: str,
    handler: Callable[[Request, Any], Awaitable[Response]],
    errors: Callable[[ServingError], Json],
    read: Callable[[Request], Awaitable[Any]] = read_json,
) -> Endpoint:
    """`handler` is given the request, and what `read` made of its body. `errors` renders every error."""

    @functools.wraps(handler)  # Its docstring describes the route.
    async def answer(request: Request) -> Response:
        body = await read(request)
        return await unless_client_leaves(request.receive, handler(request, body))

    return Endpoint(
        path, answer, methods=["POST"], surface=Surface.INFERENCE, access=Access.PREDICT, error_format=errors
    )


def client_query(
    path: str,
    handler: Callable[[Request], Awaitable[Response]],
    errors: Callable[[ServingError], Json],
    access: Access = Access.PREDICT,
) -> Endpoint:
    return Endpoint(
        path, handler, methods=["GET"], surface=Surface.INFERENCE, access=access, error_format=errors
    )


def find(request: Request, name: str | None, *tasks: str) -> Awaitable[TaskModel]:
    scope = request.scope
    caller = messages.Request(scope["relight.id"], [], scope["headers"], path=path_of(scope).lstrip("/"))
    return find_for_task(server_of(request).predictions, caller, name, *tasks)
