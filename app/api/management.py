"""TorchServe's management API over HTTP. The work is in `app.registry.operations`."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from app.api.bodies import read_body
from app.api.responses import json_response
from app.api.routing import Endpoint, Surface, server_of
from app.keys import Access
from app.registry import operations
from app.registry.operations import Inquiry, Outcome, Page, Registration, Scaling
from workers.errors import BadRequest


async def list_models(request: Request) -> Response:
    """List the models by name, each with its default version's URL."""
    page = Page.parse(request.query_params)
    registry = server_of(request).registry
    return json_response(await operations.list_models(registry, page, secrets=may_see_secrets(request)))


async def describe_model(request: Request) -> Response:
    """Describe a model's settings, workers and last failures. The version `all` gives every version."""
    documents = await operations.describe(
        server_of(request).registry,
        *_model_in(request),
        customized=Inquiry.parse(request.query_params).customized,
        secrets=may_see_secrets(request),
    )
    return json_response(documents)


async def register_model(request: Request) -> Response:
    """Register an archive. The parameters come from the query or a JSON body."""
    registry = server_of(request).registry
    operations.check_model_api(registry)
    asked = Registration.parse({**request.query_params, **await json_body(request)})
    return _respond(await operations.register(registry, asked))


async def scale_model(request: Request) -> Response:
    """Set a model's number of workers. This also retries a model that failed to load."""
    asked = Scaling.parse(request.query_params)
    return _respond(await operations.scale(server_of(request).registry, *_model_in(request), asked))


async def set_default_version(request: Request) -> Response:
    """Choose the version that answers requests which name none."""
    name, version = request.path_params["model_name"], request.path_params["model_version"]
    return _respond(await operations.set_default(server_of(request).registry, name, version))


async def unregister_model(request: Request) -> Response:
    """Unregister a model, and wait for the requests that it has accepted."""
    return _respond(await operations.unregister(server_of(request).registry, *_model_in(request)))


def _model_in(request: Request) -> tuple[str, str | None]:
    return request.path_params["model_name"], request.path_params.get("model_version")


def may_see_secrets(request: Request) -> bool:
    return server_of(request).keys.allows(Access.TRACEBACKS, request.headers.get("authorization"))


def _respond(outcome: Outcome) -> Response:
    return json_response({"status": outcome.sentence}, 200 if outcome.finished else 202)


async def json_body(request: Request) -> Mapping[str, Any]:
    body = (await read_body(request)).strip()
    is_json = request.headers.get("content-type", "").lower().startswith("application/json")
    if not body or not (is_json or body.startswith(b"{")):  # `curl -d` calls everything a form.
        return {}
    try:
        values = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise BadRequest("The body must be a JSON object")
    return values


_MODEL = "/models/{model_name}"
_VERSION = "/models/{model_name}/{model_version}"

routes = [
    Endpoint(path, handler, methods=[method], surface=Surface.MANAGEMENT, access=access)
    for method, path, handler, access in [
        ("GET", "/models", list_models, Access.READ),
        ("POST", "/models", register_model, Access.CHANGE),
        ("GET", _MODEL, describe_model, Access.READ),
        ("PUT", _MODEL, scale_model, Access.CHANGE),
        ("DELETE", _MODEL, unregister_model, Access.CHANGE),
        ("GET", _VERSION, describe_model, Access.READ),
        ("PUT", _VERSION, scale_model, Access.CHANGE),
        ("DELETE", _VERSION, unregister_model, Access.CHANGE),
        ("PUT", f"{_VERSION}/set-default", set_default_version, Access.CHANGE),
    ]
]
