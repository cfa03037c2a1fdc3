"""What these routes share: finding their model, and work that stops when the client leaves."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from app.http.bodies import read_json
from app.http.disconnects import unless_client_leaves
from app.http.routing import path_of, server_of
from app.service.tasks import TaskModel, find_for_task
from workers import messages


def with_body(
    handler: Callable[[Request, Any], Awaitable[Response]],
    read: Callable[[Request], Awaitable[Any]] = read_json,
) -> Callable[[Request], Awaitable[Response]]:
    """`handler` is also given what `read` made of the body, and is cancelled if the client leaves."""

    @functools.wraps(handler)  # Its docstring describes the route.
    async def answer(request: Request) -> Response:
        body = await read(request)
        return await unless_client_leaves(request.receive, handler(request, body))

    return answer


def find(request: Request, name: str | None, *tasks: str) -> Awaitable[TaskModel]:
    scope = request.scope
    caller = messages.Request(scope["relight.id"], [], scope["headers"], path=path_of(scope).lstrip("/"))
    return find_for_task(server_of(request).predictions, caller, name, *tasks)
