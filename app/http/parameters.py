"""What several protocols read from a request, besides a prediction's inputs."""

from typing import Any

from starlette.requests import Request

from app.http.bodies import read_body
from app.http.forms import warn_of_repeats
from app.http.routing import server_of
from app.service.access import Access
from workers.formats import codec


def model_in(request: Request) -> tuple[str, str | None]:
    """The name in the path, and the version if it has one."""
    return request.path_params["model_name"], request.path_params.get("model_version")


def may_see_secrets(request: Request) -> bool:
    return server_of(request).keys.allows(Access.TRACEBACKS, request.headers.get("authorization"))


async def query_and_body(request: Request) -> dict[str, Any]:
    """The query's parameters, under those of a JSON body."""
    body = await read_body(request)
    warn_of_repeats([name for name, _ in request.query_params.multi_items()], request.scope["relight.id"])
    start = codec.text(body, "replace").lstrip()[:1]
    is_json = request.headers.get("content-type", "").lower().startswith("application/json")
    if not start or not (is_json or start == "{"):  # `curl -d` calls everything a form.
        return dict(request.query_params)
    return {**request.query_params, **codec.json_object(body, "The body is not valid JSON")}
