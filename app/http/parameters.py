"""What several protocols read from a request, besides a prediction's inputs."""

import json
from collections.abc import Iterable
from typing import Any

from starlette.requests import Request

from app.http.bodies import read_body
from app.http.routing import server_of
from app.service.access import Access
from workers.errors import BadRequest

MAX_JSON_BYTES = 2**16


def model_in(request: Request) -> tuple[str, str | None]:
    """The name in the path, and the version if it has one."""
    return request.path_params["model_name"], request.path_params.get("model_version")


def may_see_secrets(request: Request) -> bool:
    return server_of(request).keys.allows(Access.TRACEBACKS, request.headers.get("authorization"))


async def query_only(request: Request) -> dict[str, Any]:
    """The parameters of a change that, as in TorchServe, takes no body."""
    if (await read_body(request)).strip() not in (b"", b"{}"):
        raise BadRequest("This call takes no body; put its parameters in the query")
    return _agreeing(request.query_params.multi_items())


async def query_and_body(request: Request) -> dict[str, Any]:
    """The parameters of a change, from its query and its JSON body together."""
    return _agreeing([*request.query_params.multi_items(), *_members(await read_body(request)).items()])


async def body_only(request: Request) -> dict[str, Any]:
    """The JSON body of a change that takes no query."""
    for name in request.query_params:
        raise BadRequest(f"Unknown parameter {name!r:.100}; this call takes only a JSON body")
    return _members(await read_body(request))


def _members(body: bytes) -> dict[str, Any]:
    """The Content-Type says nothing, since `curl -d` calls everything a form."""
    if len(body) > MAX_JSON_BYTES:
        raise BadRequest(f"The JSON of a management call may have at most {MAX_JSON_BYTES} bytes")
    try:
        document = json.loads(body, object_pairs_hook=_agreeing) if body.strip() else {}
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise BadRequest("The body must be a JSON object")
    return document


def _agreeing(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A parameter may come twice only if it says the same, so that neither value is lost."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if value is None:
            values.setdefault(name, None)
        elif values.get(name) is None:
            values[name] = value
        elif _as_in_a_query(values[name]) != _as_in_a_query(value):
            raise BadRequest(f"Parameter {name!r:.100} is given more than once, with different values")
    return values


def _as_in_a_query(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
