"""An OpenAPI description, read off the routes themselves so that it cannot fall behind them."""

import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import anyio.to_thread
import yaml
from starlette.requests import Request
from starlette.responses import Response

from app.http.responses import json_response
from app.http.routing import Endpoint, Surface, server_of, surfaces_of
from app.service.access import Access, Keys
from workers import __version__

Json = dict[str, Any]

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")  # HEAD goes without saying.
_PARAMETER = re.compile(r"\{(\w+)\}")
_ERROR = {"$ref": "#/components/responses/Error"}


async def describe_api(request: Request) -> Response:
    """The routes of this listener, as OpenAPI."""
    return json_response(await _document(request))


async def describe_predictions(request: Request) -> Response:
    """How to call one model, as OpenAPI."""
    return await _describe_model(request, "/predictions/")


async def describe_management(request: Request) -> Response:
    """How to manage one model, as OpenAPI."""
    return await _describe_model(request, "/models/")


async def _describe_model(request: Request, prefix: str) -> Response:
    params = request.path_params
    model = server_of(request).registry.get(params["model_name"], params.get("model_version"))
    return json_response(await _document(request, prefix, model_name=model.name))


async def _document(request: Request, prefix: str = "/", **known: str) -> Json:
    """Describe the paths under `prefix`. `known` gives the values of path parameters that are settled."""
    details = await anyio.to_thread.run_sync(load_details)
    paths: dict[str, Json] = {}
    for method, endpoint in _reachable(request):
        path = endpoint.path_format
        for name, value in known.items():
            path = path.replace(f"{{{name}}}", quote(value, safe=""))
        if endpoint.path.startswith(prefix):
            operation = _operation(endpoint, method, path, details, server_of(request).keys)
            paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.0.3",
        "info": {"title": "relight", "version": __version__, "description": details["description"]},
        "servers": [{"url": request.scope.get("root_path") or "/"}],
        "paths": paths,
        "components": details["components"],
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
        "responses": {"default": _ERROR, **extra["responses"]},
        "security": [] if keys.allows(endpoint.access, None) else [{"key": []}],
    }
    return {name: value for name, value in operation.items() if value}


def _path_parameter(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}


def shape_of(path: str) -> str:
    """A path without the names of its parameters, which is how the details are filed."""
    return _PARAMETER.sub("{}", path)


@functools.cache
def load_details() -> Json:
    details: Json = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return details


_APIS = Surface.INFERENCE | Surface.MANAGEMENT
routes = [
    Endpoint(path, handler, methods=[method], surface=surface, access=access)
    for method, path, handler, surface, access in [
        ("GET", "/openapi.json", describe_api, _APIS | Surface.METRICS, Access.OPEN),
        ("GET", "/api-description", describe_api, _APIS, Access.OPEN),
        ("OPTIONS", "/", describe_api, _APIS, Access.OPEN),
        ("OPTIONS", "/predictions/{model_name}", describe_predictions, Surface.INFERENCE, Access.PREDICT),
        (
            "OPTIONS",
            "/predictions/{model_name}/{model_version}",
            describe_predictions,
            Surface.INFERENCE,
            Access.PREDICT,
        ),
        ("OPTIONS", "/models/{model_name}", describe_management, Surface.MANAGEMENT, Access.READ),
    ]
]
