"""An OpenAPI description: the routes give the paths and summaries, and pydantic models the schemas."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from app.api.openapi.details import ERROR, load_details
from app.config.address import Address, join_host_port
from app.config.listen import Surface, is_loopback, main_address
from app.http.responses import json_response
from app.http.routing import Endpoint, server_of, surfaces_of
from app.registry.model import Model
from app.service.access import Access, Keys
from workers import __version__
from workers.description import Json

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")  # HEAD goes without saying.
_ABOUT = "A PyTorch model server that speaks TorchServe's API. This describes the routes of one listener."
_PARAMETER = re.compile(r"\{(\w+)\}")
_JSON = "application/json"
_ROLES = {"management": Access.TRACEBACKS, "inference": Access.PREDICT, "API": Access.TOKEN}
_INVALID = {"description": "An input is missing or invalid, and the message names it.", **ERROR}


async def describe_api(request: Request) -> Response:
    """The routes of this listener, as OpenAPI."""
    document, server = await _document(request), server_of(request)
    authorization = request.headers.get("authorization")
    # The pages check a key by these, and say what is missing from the document and where it is.
    document["x-allowed"] = {role: server.keys.allows(each, authorization) for role, each in _ROLES.items()}
    document["x-other-listeners"] = _other_listeners(request)
    if _may_list_models(request):
        registry = server.registry
        for model in sorted(registry.models(), key=lambda model: model.name):
            _add_model(document, model, registry.is_default(model), "/predictions/{model_name}")
    elif Surface.INFERENCE in surfaces_of(request.scope):
        document["x-models-need"] = server.keys.roles_for(Access.PREDICT)[0]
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
        path = f"/predictions/{model.name}" + ("" if is_default else f"/{quote(model.version, safe='')}")
        generic = document["paths"][like]["post"]
        if operation := operation_for(model, path, generic, document["components"]["schemas"]):
            document["paths"].setdefault(path, {})["post"] = operation


def _may_list_models(request: Request) -> bool:
    """Whether this listener takes predictions, and would give this caller the models' names."""
    surfaces, authorization = surfaces_of(request.scope), request.headers.get("authorization")
    needed = [Access.PREDICT, Access.READ] if Surface.MANAGEMENT in surfaces else [Access.PREDICT]
    keys = server_of(request).keys
    return Surface.INFERENCE in surfaces and any(keys.allows(access, authorization) for access in needed)


def _other_listeners(request: Request) -> Json:
    """Where the API that this listener lacks is. Only a loopback host is named: a browser knows the rest."""
    settings, surfaces = server_of(request).settings, surfaces_of(request.scope)
    addresses = {Surface.INFERENCE: main_address(settings), Surface.MANAGEMENT: settings.management_address}
    found = {}
    for surface, text in addresses.items():
        if text and surface not in surfaces and surfaces is not Surface.METRICS:
            with contextlib.suppress(ValueError):  # It may come from uvicorn's arguments.
                at = Address.parse(text)
                host = join_host_port(at.host, "").removesuffix(":") if is_loopback(at.host) else ""
                found[str(surface.name).lower()] = {"scheme": at.scheme, "host": host, "port": at.port}
    return found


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
    as_job = details["as_job"] if endpoint.as_job else {"parameters": [], "responses": {}}
    in_path = map(_path_parameter, _PARAMETER.findall(path))
    operation: Json = {
        "operationId": re.sub(r"\W+", "_", f"{method.lower()}{path}").strip("_"),
        "summary": " ".join(summary.split()),
        "description": description,
        "tags": [str(surface.name).lower() for surface in endpoint.surface],
        "parameters": [*in_path, *extra.get("parameters", ()), *as_job["parameters"]],
        "requestBody": extra.get("requestBody") if method in ("POST", "PUT", "PATCH") else None,
        "responses": {"default": ERROR, **extra["responses"], **as_job["responses"]},
        "security": [] if keys.allows(endpoint.access, None) else [{"key": []}],
        "x-keys": list(keys.roles_for(endpoint.access)),
    }
    return {name: value for name, value in operation.items() if value}


def _path_parameter(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}


def shape_of(path: str) -> str:
    """A path without the names of its parameters, which is how the details are filed."""
    return _PARAMETER.sub("{}", path)


def operation_for(model: Model, path: str, generic: Json, schemas: Json) -> Json:
    """The model's operation, or nothing if its types are not known. No model is loaded for it.

    `generic` describes any prediction. The definitions that the model needs are added to `schemas`.
    """
    known = model.pool.description
    if known is None or known.input is None or model.spec.envelope:  # An envelope has a body of its own.
        return {}
    prefix = re.sub(r"[^\w.-]", "_", path.removeprefix("/predictions/"), flags=re.ASCII)
    takes, gives = (
        {kind: {"schema": _hoisted(each, f"{prefix}.{side}.", schemas)} for kind, each in types.items()}
        for side, types in (("input", known.input), ("output", known.output or {}))
    )
    if _JSON in takes and (shown := known.template if known.example is None else known.example) is not None:
        takes[_JSON]["example"] = shown
    query = [
        {"name": name, "in": "query", "schema": _hoisted(schema, f"{prefix}.input.", schemas)}
        for name, schema in (known.query or {}).items()
    ]
    summary, _, description = (known.doc or "").partition("\n\n")
    kind = f"{known.task} model" if known.task else "model"
    result = {"description": "The result.", "content": gives}
    own = {
        "operationId": f"predict_{prefix}",
        "summary": " ".join(summary.split()) or f"Run this {kind} on one request.",
        "description": description,
        "tags": ["models"],
        "parameters": query,
        "requestBody": takes and {"content": takes},
        "responses": generic["responses"] | {"200": result, "422": _INVALID, "default": ERROR},
    }
    return {name: value for name, value in (generic | own).items() if value}


def _hoisted(schema: Any, prefix: str, schemas: Json) -> Any:
    """In OpenAPI a reference is to the whole document, so definitions move there under names of their own."""
    if isinstance(schema, list):
        return [_hoisted(each, prefix, schemas) for each in schema]
    if isinstance(schema, str) and schema.startswith("#/$defs/"):
        return f"#/components/schemas/{prefix}{schema.removeprefix('#/$defs/')}"
    if not isinstance(schema, dict):
        return schema
    moved = {key: _hoisted(value, prefix, schemas) for key, value in schema.items()}
    if isinstance(moved.get("$defs"), dict):
        schemas.update({prefix + name: each for name, each in moved.pop("$defs").items()})
    return moved
