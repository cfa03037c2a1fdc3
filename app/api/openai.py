"""OpenAI's embeddings API, over hub models. The worker reads the inputs and writes the reply."""

from typing import TYPE_CHECKING

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from app.http.bodies import read_body
from app.http.replies import answer
from app.http.responses import error_response, json_response
from app.http.routing import Endpoint, Surface, server_of
from app.registry.model import Model
from app.service.access import Access
from app.sources.hub.describe import PREFIX
from workers import hub
from workers.errors import BadRequest, ModelNotFound, ServingError
from workers.messages import Field
from workers.messages import Request as Work

if TYPE_CHECKING:
    from app.server import Server

_CODES = {401: "invalid_api_key", 404: "model_not_found"}


async def embed(request: Request) -> Response:
    """Embed texts with a hub model, in the format of OpenAI's API."""
    body = await read_body(request)
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise BadRequest(f"The body is not valid JSON: {error}") from None
    name = document.get("model") if isinstance(document, dict) else None
    if not isinstance(name, str):
        raise BadRequest('The body must be a JSON object with "model" and "input"')
    model = await _find(server_of(request), name)
    if not _embeds(model):
        raise BadRequest(f"Model {model.name} is not an embedding model from the hub")
    fields, headers = [Field("body", body, "application/json")], [(b"url_path", hub.OPENAI_PATH.encode())]
    return await answer(
        request, model.pool, Work(request.scope["relight.id"], fields, headers, envelope="body")
    )


async def _find(server: "Server", name: str) -> Model:
    """By its name here, or by its name on the hub."""
    try:
        return await server.find_model(name)
    except ModelNotFound:
        models = [model for model in server.registry.models() if _embeds(model)]
    for model in sorted(models, key=server.registry.is_default, reverse=True):
        if model.url.partition("@")[0] == PREFIX + name.removeprefix(PREFIX):
            return model
    known = ", ".join(sorted({model.name for model in models})) or "none"
    raise ModelNotFound(f"There is no model {name!r:.200}. Embedding models here: {known}")


def _embeds(model: Model) -> bool:
    spec = model.spec
    return spec.handler == hub.HANDLER and spec.yaml_config.get("hub", {}).get("task") == "embeddings"


class _OpenAIEndpoint(Endpoint):
    """Its errors, a wrong key's too, are in the format that OpenAI's clients read."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().handle(scope, receive, send)
        except ServingError as error:
            kind = "invalid_request_error" if error.status < 500 else "server_error"
            details = {
                "message": error.message,
                "type": kind,
                "param": None,
                "code": _CODES.get(error.status),
            }
            response = json_response({"error": details}, error.status)
            for name, value in error_response(error, scope["path"]).headers.items():
                response.headers.setdefault(name, value)  # Such as Retry-After.
            await response(scope, receive, send)


routes: list[Endpoint] = [
    _OpenAIEndpoint(
        "/v1/embeddings", embed, methods=["POST"], surface=Surface.INFERENCE, access=Access.PREDICT
    )
]
