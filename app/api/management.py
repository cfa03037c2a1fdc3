"""TorchServe's management API over HTTP. The work is in `app.service.management`."""

from starlette.requests import Request
from starlette.responses import Response

from app.http.parameters import may_see_secrets, model_in, query_and_body
from app.http.responses import json_response
from app.http.routing import Endpoint, Surface, server_of
from app.service import management as operations
from app.service.access import Access
from app.service.management import Inquiry, Outcome, Page, Registration, Scaling


async def list_models(request: Request) -> Response:
    """List the models by name, each with its default version's URL."""
    page = Page.parse(request.query_params)
    registry = server_of(request).registry
    return json_response(await operations.list_models(registry, page, secrets=may_see_secrets(request)))


async def describe_model(request: Request) -> Response:
    """Describe a model's settings, workers and last failures. The version `all` gives every version."""
    documents = await operations.describe(
        server_of(request).registry,
        *model_in(request),
        customized=Inquiry.parse(request.query_params).customized,
        secrets=may_see_secrets(request),
    )
    return json_response(documents)


async def register_model(request: Request) -> Response:
    """Register an archive. The parameters come from the query or a JSON body."""
    registry = server_of(request).registry
    operations.check_model_api(registry)
    asked = Registration.parse(await query_and_body(request))
    return _respond(await operations.register(registry, asked))


async def scale_model(request: Request) -> Response:
    """Set a model's number of workers. This also retries a model that failed to load."""
    asked = Scaling.parse(request.query_params)
    return _respond(await operations.scale(server_of(request).registry, *model_in(request), asked))


async def set_default_version(request: Request) -> Response:
    """Choose the version that answers requests which name none."""
    name, version = request.path_params["model_name"], request.path_params["model_version"]
    return _respond(await operations.set_default(server_of(request).registry, name, version))


async def unregister_model(request: Request) -> Response:
    """Unregister a model, and wait for the requests that it has accepted."""
    return _respond(await operations.unregister(server_of(request).registry, *model_in(request)))


def _respond(outcome: Outcome) -> Response:
    return json_response({"status": outcome.sentence}, 200 if outcome.finished else 202)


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
