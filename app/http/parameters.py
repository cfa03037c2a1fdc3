"""What several protocols read from a request, besides a prediction's inputs."""

import json
from typing import Any

from starlette.requests import Request

from app.http.bodies import read_body
from app.http.routing import server_of
from app.service.access import Access
from workers.errors import BadRequest


def model_in(request: Request) -> tuple[str, str | None]:
    """The name in the path, and the version if it has one."""
    return request.path_params["model_name"], request.path_params.get("model_version")


def may_see_secrets(request: Request) -> bool:
    return server_of(request).keys.allows(Access.TRACEBACKS, request.headers.get("authorization"))


async def query_and_body(request: Request) -> dict[str, Any]:
    """The query's parameters, under those of a JSON body."""
    body = (await read_body(request)).strip()
    is_json = request.headers.get("content-type", "").lower().startswith("application/json")
    if not body or not (is_json or body.startswith(b"{")):  # `curl -d` calls everything a form.
        return dict(request.query_params)
    try:
        values = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise BadRequest("The body must be a JSON object")
    return {**request.query_params, **values}
