"""An OpenAPI description: the routes give the paths and summaries, and pydantic models the schemas."""

import inspect
import re
from collections.abc import Iterator

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from app.api.openapi import models
from app.api.openapi.details import ERROR, load_details
from app.config.listen import Surface
from app.http.responses import json_response
from app.http.routing import Endpoint, server_of, surfaces_of
from app.registry.model import Model
from app.service.access import Access, Keys
from workers import __version__
from workers.description import Json

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")  # HEAD goes without saying.
_ABOUT = "A PyTorch model server that speaks TorchServe's API. This describes the routes of one listener."
_PARAMETER = re.compile(r"\{(\w+)\}")


async def describe_api(request: Request) -> Response:
    """The routes of this listener, as OpenAPI."""
    document = await _document(request)
    if _may_list_models(request):
        registry = server_of(request).registry
        for model in sorted(registry.models(), key=lambda model: model.name):
            _add_model(document, model, registry.is_default(model), "/predictions/{model_name}")
    return json_response(document)


async def describe_predictions(request: Request) -> Response:
    """How to call one model, as OpenAPI."""
    return await _describe_model(request, "/predictions/")


async def describe_management(request: Request) -> Response:
    """How to manage one model, as OpenAPI."""
    return await _describe_model(request, "/models/")


async def _describe_model(request: Request, prefix: str) -> Response:
    params = request.path_params
    model = server_of(request).registry.get(params["model_name"], params.get("model_version"))
    document = await _document(request, prefix, model.name)
    _add_model(document, model, "model_version" not in params, f"/predictions/{model.name}")
    return json_response(document)


def _add_model(document: Json, model: Model, is_default: bool, like: str) -> None:
    """Give a model whose types are known an operation of its own, made from the one at the path `like`."""
    if like in document["paths"]:
        path, generic = models.path_of(model, is_default), document["paths"][like]["post"]
        if operation := models.operation_for(model, path, generic, document["components"]["schemas"]):
            document["paths"].setdefault(path, {})["post"] = operation


def _may_list_models(request: Request) -> bool:
    """Whether this listener takes predictions, and would give this caller the models' names."""
    surfaces, authorization = surfaces_of(request.scope), request.headers.get("authorization")
    needed = [Access.PREDICT, Access.READ] if Surface.MANAGEMENT in surfaces else [Access.PREDICT]
    keys = server_of(request).keys
    return Surface.INFERENCE in surfaces and any(keys.allows(access, authorization) for access in needed)


async def _document(request: Request, prefix: str = "/", model_name: str = "{model_name}") -> Json:
    """Describe the paths under `prefix`, for any model or for one."""
    details = await anyio.to_thread.run_sync(load_details)
    paths: dict[str, Json] = {}
    for method, endpoint in _reachable(request):
        path = endpoint.path_format.replace("{model_name}", model_name)
        if endpoint.path.startswith(prefix):
            operation = _operation(endpoint, method, path, details, server_of(request).keys)
            paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "relight", "version": __version__, "description": _ABOUT},
        "servers": [{"url": request.scope.get("root_path") or "/"}],
        "paths": paths,
        "components": details["components"] | {"schemas": dict(details["components"]["schemas"])},
    }


def _reachable(request: Request) -> Iterator[tuple[str, Endpoint]]:
    """Each method of each endpoint on this listener, unless an earlier endpoint takes all its requests."""
    earlier: dict[str, list[Endpoint]] = {method: [] for method in METHODS}
    for route in request.app.routes:
        if isinstance(route, Endpoint) and route.surface & surfaces_of(request.scope):
            for method in sorted(earlier.keys() & (route.methods or METHODS)):
                if not any(other.path_regex.match(route.path_format) for other in earlier[method]):
                    earlier[method].append(route)
                    yield method, route


def _operation(endpoint: Endpoint, method: str, path: str, details: Json, keys: Keys) -> Json:
    summary, _, description = (inspect.getdoc(endpoint.endpoint) or endpoint.name).partition("\n\n")
    by_method = details["paths"].get(shape_of(endpoint.path_format), {})
    extra = by_method.get(method.lower()) or by_method.get("any") or details["generic"]
    operation: Json = {
        "operationId": re.sub(r"\W+", "_", f"{method.lower()}{path}").strip("_"),
        "summary": " ".join(summary.split()),
        "description": description,
        "tags": [str(surface.name).lower() for surface in endpoint.surface],
        "parameters": [*map(_path_parameter, _PARAMETER.findall(path)), *extra.get("parameters", ())],
        "requestBody": extra.get("requestBody") if method in ("POST", "PUT", "PATCH") else None,
        "responses": {"default": ERROR, **extra["responses"]},
        "security": [] if keys.allows(endpoint.access, None) else [{"key": []}],
    }
    return {name: value for name, value in operation.items() if value}


def _path_parameter(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}


def shape_of(path: str) -> str:
    """A path without the names of its parameters, which is how the details are filed."""
    return _PARAMETER.sub("{}", path)
