"""What these routes share: finding their model, stopping when the client leaves, and writing the reply."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.forms import ClientForm, parse
from app.http.bodies import parse_json, read_body
from app.http.disconnects import unless_client_leaves
from app.http.responses import StreamedReply, model_response
from app.http.routing import path_of, server_of
from app.service.concurrency import MAX_INLINE_BYTES
from app.service.finding import Found, as_task_model, find_named
from app.service.tasks import Reported, TaskModel
from workers import messages
from workers.description import Json
from workers.errors import Header
from workers.formats import codec
from workers.handling.engine import COMPLETIONS, TASK_ROUTES
from workers.messages import Headers

_PLACEHOLDERS = ("dummy", "tgi")  # InferenceClient's and LiteLLM's names for a server's only model.
# Without the second, nginx would hold the events back until its buffer is full.
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]

_ForModel = Callable[[Request, Json, TaskModel], Awaitable[Response]]


class _Named(ClientForm):
    model: str | None = None


async def _read_json(request: Request) -> Json:
    """The bytes are kept too, since an engine gets them as they came."""
    body = request.scope["relight.json"] = await read_body(request)
    return await parse_json(body)


def with_body(
    handler: Callable[[Request, Any], Awaitable[Response]],
    read: Callable[[Request], Awaitable[Any]] = _read_json,
) -> Callable[[Request], Awaitable[Response]]:
    """`handler` is also given what `read` made of the body, and is cancelled if the client leaves."""

    @functools.wraps(handler)  # Its docstring describes the route.
    async def answer(request: Request) -> Response:
        body = await read(request)
        try:
            return await unless_client_leaves(request.receive, handler(request, body))
        finally:
            request.scope.pop("relight.json", None)  # An idle connection keeps its last scope.

    return answer


async def find(request: Request, name: str | None, *tasks: str) -> TaskModel:
    """The model that the path names, or the body's `name`, or the query. Otherwise it is the only one."""
    return await _as_task_model(request, await _find_named(request, name, tasks), tasks)


def for_task(task: str) -> Callable[[_ForModel], Callable[[Request, Json], Awaitable[Response]]]:
    """The decorated handler is also given the model of that task that the request names.

    An engine has these routes itself, so its requests are passed on and never reach the handler.
    """

    def decorate(handler: _ForModel) -> Callable[[Request, Json], Awaitable[Response]]:
        @functools.wraps(handler)  # Its docstring describes the route.
        async def answer(request: Request, values: Json) -> Response:
            found = await _find_named(request, name_in(values), (task,))
            if found.model.spec.command:
                return await _pass_on(request, values, found, task)
            return await handler(request, values, await _as_task_model(request, found, (task,)))

        return answer

    return decorate


def _find_named(request: Request, name: str | None, tasks: tuple[str, ...]) -> Awaitable[Found]:
    server = server_of(request)
    if name in _PLACEHOLDERS:
        taken = (each for model in server.registry.models() for each in (model.name, *model.spec.adapters))
        name = name if name in taken else None
    name = request.path_params.get("model_name") or name or request.query_params.get("model") or None
    return find_named(server.predictions, name, tasks)


def _as_task_model(request: Request, found: Found, tasks: tuple[str, ...]) -> Awaitable[TaskModel]:
    scope = request.scope
    caller = messages.Request(scope["relight.id"], [], scope["headers"], path=path_of(scope).lstrip("/"))
    return as_task_model(server_of(request).predictions, caller, found, tasks)


async def _pass_on(request: Request, values: Json, found: Found, task: str) -> Response:
    scope = request.scope
    route = COMPLETIONS if path_of(scope).endswith(COMPLETIONS) else TASK_ROUTES[task]
    body = messages.Field("body", scope.get("relight.json") or codec.compact(values), codec.JSON)
    work = messages.Request(scope["relight.id"], [body], scope["headers"], path=route)
    job, first = await server_of(request).predictions.submit(found.model.pool, work, found.version)
    return model_response(job, first, found.model.spec)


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
