"""What these routes share: finding their model, stopping when the client leaves, and writing the reply."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.forms import ClientForm, parse
from app.http.bodies import read_json
from app.http.disconnects import unless_client_leaves
from app.http.responses import StreamedReply
from app.http.routing import path_of, server_of
from app.service.concurrency import MAX_INLINE_BYTES
from app.service.finding import find_for_task
from app.service.tasks import Reported, TaskModel
from workers import messages
from workers.description import Json
from workers.errors import Header
from workers.formats import codec
from workers.messages import Headers

_PLACEHOLDERS = ("dummy", "tgi")  # InferenceClient's and LiteLLM's names for a server's only model.
# Without the second, nginx would hold the events back until its buffer is full.
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]

_ForModel = Callable[[Request, Json, TaskModel], Awaitable[Response]]


class _Named(ClientForm):
    model: str | None = None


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
    """The model that the path names, or the body's `name`, or the query. Otherwise it is the only one."""
    scope, server = request.scope, server_of(request)
    if name in _PLACEHOLDERS and all(model.name != name for model in server.registry.models()):
        name = None
    name = request.path_params.get("model_name") or name or request.query_params.get("model") or None
    caller = messages.Request(scope["relight.id"], [], scope["headers"], path=path_of(scope).lstrip("/"))
    return find_for_task(server.predictions, caller, name, *tasks)


def for_task(task: str) -> Callable[[_ForModel], Callable[[Request, Json], Awaitable[Response]]]:
    """The decorated handler is also given the model of that task that the request names."""

    def decorate(handler: _ForModel) -> Callable[[Request, Json], Awaitable[Response]]:
        @functools.wraps(handler)  # Its docstring describes the route.
        async def answer(request: Request, values: Json) -> Response:
            return await handler(request, values, await find(request, name_in(values), task))

        return answer

    return decorate


def name_in(values: Json) -> str | None:
    return parse(_Named, {"model": values.get("model")}).model


def reply(document: Any, headers: Headers | None = None) -> Response:
    return _json_reply(codec.compact(document), headers or [])


async def model_reply(document: Any, usage: Reported, *headers: Header) -> Response:
    """For a document that grows with the model's answer. It also says whether anything was cut."""
    if usage.size <= MAX_INLINE_BYTES:
        body = codec.compact(document)
    else:
        body = await anyio.to_thread.run_sync(codec.compact_in_turns, document)
    return _json_reply(body, [*headers, *usage.cut_headers])


def _json_reply(body: bytes, headers: Headers) -> Response:
    response = Response(body, media_type=codec.JSON)
    response.raw_headers += headers
    return response


async def event_stream(events: AsyncGenerator[bytes, None], model: TaskModel) -> Response:
    return StreamedReply(await anext(events), events, model.model.spec, _EVENT_HEADERS.copy())
